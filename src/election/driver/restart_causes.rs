//! Causes of a controller's restart that the sidecar can see and cannot cure. They are kept for a
//! while, so that they can be reported after the restart too.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::broadcast;
use tracing::warn;

use crate::{
    k8s::lease::LeaseName,
    support::{clock::Instant, sync::lock},
};

/// How long a cause is reported after it was last seen.
const MEMORY: Duration = Duration::from_secs(300);
/// How long a controller may take to shut down. It is a pod's default grace period.
const SHUTDOWN_TIME: Duration = Duration::from_secs(30);
/// How the apiserver words an error that comes from admission.
const ADMISSION_SIGNS: [&str; 3] =
    ["admission webhook", "failed calling webhook", "ValidatingAdmissionPolicy"];

/// Each message has the cause, a semicolon, and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum RestartCause {
    #[error(
        "the controller's elector was {late_by:.1?} late while the controller sent {requests} other \
         requests, so it probably waits behind them in its client's rate limiter; give the elector \
         a client of its own, or raise that client's QPS"
    )]
    ElectorThrottled { late_by: Duration, requests: u64 },
    #[error(
        "the controller's elector was {late_by:.1?} late while the controller sent next to nothing, \
         so it was probably starved of CPU, or stopped; raise its CPU request and limit, and look \
         for memory pressure on its node"
    )]
    ControllerStarved { late_by: Duration },
    #[error(
        "admission has refused a write of the Lease ({message:.300}); exempt leases in \
         coordination.k8s.io from that webhook or policy"
    )]
    LeaseRefused { message: String },
    #[error(
        "writes of the Lease take {took:.1?}; exempt leases in coordination.k8s.io from all \
         admission webhooks, and if none matches them, look at the load on the apiserver and etcd"
    )]
    SlowLeaseWrites { took: Duration },
    #[error(
        "the controller exited in an outage although the sidecar answered its renewals, probably \
         since its liveness probe calls the apiserver or it was still filling its caches; use a \
         probe that asks only the process"
    )]
    ExitedInOutage,
}

impl RestartCause {
    /// The cause, if the apiserver's error `message` comes from an admission webhook or policy.
    pub(crate) fn of_error(message: &str) -> Option<Self> {
        let is_from_admission = ADMISSION_SIGNS.iter().any(|sign| message.contains(sign));
        // The first semicolon in our message must be the one before the remedy.
        is_from_admission.then(|| Self::LeaseRefused { message: message.replace(';', ",") })
    }
}

#[derive(Clone)]
pub(crate) struct RestartCauses(Arc<Mutex<Seen>>);

struct Seen {
    /// The latest cause of each kind, among all Leases.
    causes: Vec<(RestartCause, Instant)>,
    release_in_outage: Option<(LeaseName, Instant)>,
    announcements: broadcast::Sender<RestartCause>,
}

impl RestartCauses {
    /// A subscriber that falls further behind than this misses announcements.
    const BACKLOG: usize = 8;

    pub(crate) fn new() -> Self {
        let announcements = broadcast::Sender::new(Self::BACKLOG);
        let seen = Seen { causes: Vec::new(), release_in_outage: None, announcements };
        Self(Arc::new(Mutex::new(seen)))
    }

    /// A cause is announced unless one of its kind is still remembered.
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<RestartCause> {
        lock(&self.0).announcements.subscribe()
    }

    pub(crate) fn recent(&self) -> Vec<RestartCause> {
        let causes = &mut lock(&self.0).causes;
        causes.retain(|(_, seen_at)| seen_at.elapsed() < MEMORY);
        causes.iter().map(|(cause, _)| cause.clone()).collect()
    }

    /// Logs `cause` too, unless one of its kind is recent.
    pub(crate) fn add(&self, lease: &LeaseName, cause: RestartCause) {
        let kind = std::mem::discriminant(&cause);
        let is_same_kind = |other: &RestartCause| std::mem::discriminant(other) == kind;
        if !self.recent().iter().any(is_same_kind) {
            warn!(%lease, cause = cause.to_string(), "found a cause of restarts");
            // An error means that there is no subscriber.
            let _ = lock(&self.0).announcements.send(cause.clone());
        }
        let causes = &mut lock(&self.0).causes;
        causes.retain(|(other, _)| !is_same_kind(other));
        causes.push((cause, Instant::now()));
    }

    /// A failed probe brings SIGTERM, at which many controllers release their Lease. But a program
    /// that used the Lease as a lock runs on, so a release counts only if an exit follows it.
    pub(super) fn note_release_in_outage(&self, lease: &LeaseName) {
        lock(&self.0).release_in_outage = Some((lease.clone(), Instant::now()));
    }

    /// The controller has closed all of its connections. In a shutdown it stops its watches first.
    pub(crate) fn note_disconnect(&self, watch_abandoned_at: Instant) {
        let Some((lease, released_at)) = lock(&self.0).release_in_outage.take() else { return };
        let is_part_of_shutdown = |time: Instant| time.elapsed() < SHUTDOWN_TIME;
        if is_part_of_shutdown(released_at) && is_part_of_shutdown(watch_abandoned_at) {
            self.add(&lease, RestartCause::ExitedInOutage);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_cause_is_announced_at_once_and_again_only_after_it_was_forgotten() {
        let (lease, causes) = ("a/b".parse().unwrap(), RestartCauses::new());
        let mut announcements = causes.subscribe();
        for (pause, is_announced) in [(Duration::ZERO, true), (MEMORY / 2, false), (MEMORY, true)] {
            sleep(pause).await;
            causes.add(&lease, RestartCause::ExitedInOutage);
            assert_eq!(announcements.try_recv().is_ok(), is_announced, "after {pause:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_release_counts_only_as_part_of_a_shutdown() {
        let lease = "a/b".parse().unwrap();
        let causes = RestartCauses::new();
        let long_ago = Instant::now();
        causes.note_release_in_outage(&lease);
        sleep(SHUTDOWN_TIME).await;
        causes.note_disconnect(Instant::now());
        assert_eq!(causes.recent(), [], "the release is old");

        causes.note_release_in_outage(&lease);
        causes.note_disconnect(long_ago);
        assert_eq!(causes.recent(), [], "it has not stopped a watch of late");

        causes.note_release_in_outage(&lease);
        causes.note_disconnect(Instant::now());
        assert_eq!(causes.recent(), [RestartCause::ExitedInOutage]);
    }
}
