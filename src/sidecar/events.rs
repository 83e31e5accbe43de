//! The Events that a sidecar records on its pod: recoveries, ended terms and warnings.

mod sender;

use std::{collections::HashSet, convert::Infallible, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::sync::{broadcast, mpsc, watch};
use tracing::warn;

pub(super) use self::sender::EventSender;
use super::warnings::{Warnings, warning_of};
use crate::{
    election::driver::{EndedTerm, RestartCause},
    outside::RecoveryStatus,
};

/// How many Events may wait to be sent. Further ones are dropped.
const MAX_QUEUED: usize = 16;
/// The warnings are checked once in each lease duration, and at least this often.
const LONGEST_WARNING_CHECK_PERIOD: Duration = Duration::from_secs(15);

/// The pod in which the sidecar runs.
#[derive(Clone, Debug)]
pub(crate) struct PodReference {
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// `kubectl describe` shows only the Events that have the pod's uid.
    pub(crate) uid: Option<String>,
}

pub(super) struct Event {
    is_warning: bool,
    reason: &'static str,
    message: String,
    occurred: Timestamp,
}

/// Queues Events for an [`EventSender`], and never waits.
#[derive(Clone)]
pub(super) struct Recorder(mpsc::Sender<Event>);

impl Recorder {
    pub(super) fn new() -> (Self, mpsc::Receiver<Event>) {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        (Self(sender), receiver)
    }

    pub(super) fn record_recovery(&self, duration: Duration) {
        let seconds = duration.as_secs_f64();
        let message = format!(
            "The Lease was renewed again after writes had been blocked for {seconds:.1}s. The \
             controller has kept its term"
        );
        self.record(false, "LeaseRecovered", message);
    }

    pub(super) async fn record_ended_terms(
        self,
        mut terms: broadcast::Receiver<EndedTerm>,
    ) -> Infallible {
        loop {
            let EndedTerm { lease, reason } = next_announcement(&mut terms).await;
            let message = format!("The term on Lease {lease} has ended: {reason}");
            self.record(!reason.is_routine(), "TermEnded", message);
        }
    }

    /// Records each at once, so that its Event can come before the controller's exit.
    pub(super) async fn record_restart_causes(
        self,
        mut causes: broadcast::Receiver<RestartCause>,
    ) -> Infallible {
        loop {
            let warning = warning_of(&next_announcement(&mut causes).await);
            self.record(true, warning.kind.into(), warning.message);
        }
    }

    /// Also logs it.
    pub(super) async fn record_recovery_off(
        self,
        mut recovery: watch::Receiver<RecoveryStatus>,
    ) -> Infallible {
        let off = recovery.wait_for(|status| !status.enabled).await;
        if let Some(message) = off.ok().and_then(|status| status.warning()) {
            warn!("{message}");
            self.record(true, "RecoveryOff", message);
        }
        std::future::pending().await
    }

    /// Records a warning when two checks in a row find it, since some stand briefly while a pod or
    /// an apiserver starts. It is not recorded again until it has gone away.
    pub(super) async fn record_warnings(self, warnings: Warnings) -> Infallible {
        let mut found_before = HashSet::new();
        let mut recorded = HashSet::new();
        loop {
            let standing = warnings.of_present_state();
            let found: HashSet<_> = standing.iter().map(|warning| warning.kind).collect();
            recorded.retain(|kind| found.contains(kind));
            for warning in standing {
                if found_before.contains(&warning.kind) && !recorded.contains(&warning.kind) {
                    recorded.insert(warning.kind);
                    self.record(true, warning.kind.into(), warning.message);
                }
            }
            found_before = found;
            let lease_duration = warnings.elections.timings().lease_duration();
            tokio::time::sleep(lease_duration.min(LONGEST_WARNING_CHECK_PERIOD)).await;
        }
    }

    fn record(&self, is_warning: bool, reason: &'static str, message: String) {
        // An error means that the queue is full, or that the sidecar is not in a pod.
        let _ = self.0.try_send(Event { is_warning, reason, message, occurred: Timestamp::now() });
    }
}

/// Skips those that were missed, and waits for ever once the sender has gone.
async fn next_announcement<T: Clone>(announcements: &mut broadcast::Receiver<T>) -> T {
    loop {
        match announcements.recv().await {
            Ok(announcement) => return announcement,
            Err(broadcast::error::RecvError::Lagged(_)) => {}
            Err(broadcast::error::RecvError::Closed) => return std::future::pending().await,
        }
    }
}
