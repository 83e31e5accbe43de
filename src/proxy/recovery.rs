//! Makes a controller that has lived through an outage end up as one that was restarted.
//!
//! A restart rereads the world, resets timers and forgets failures. In its place:
//!
//! - Within a term, requests wait for an apiserver that is away, so that no retry budget runs out.
//! - After a recovery, writes stay held until the controller's [`watches`] have caught up.
//! - What it decided meanwhile and cannot undo is refused, so that it decides again.
//! - A controller that is told of one failure cannot record that as final: see [`shared_failure`].
//! - Where none of this is enough the term is ended, so that the controller does restart.
//!
//! [`rules`] makes the decisions, and this file does the waiting.

mod kind;
mod rules;
mod shared_failure;
mod watches;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Request, StatusCode};
use tokio::{sync::Notify, time::timeout};
use tracing::{info, warn};

use self::rules::Rules;
pub(super) use self::{
    kind::Kind,
    rules::{Arrival, Refusal, Verdict},
    watches::{Collection, ListInProgress, WatchEnd, WatchProgress, Watches},
};
use super::{WritePolicy, relay::REDIAL_INTERVAL};
use crate::{
    election::{
        elections::Elections,
        machine::{EndReason, Notice},
    },
    gate::{GateStatus, State},
    k8s::{request::RequestInfo, status::Failure},
    support::{clock::Instant, sync::lock},
    upstream::{Payload, Upstream},
};

/// How often the watches that no client has resumed are forgotten.
const FORGETTING_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Recovery {
    elections: Elections,
    upstream: Arc<Upstream>,
    rules: Mutex<Rules>,
    caught_up: Notify,
    pub(super) watches: Arc<Watches>,
}

/// Counts a write that cannot be undone as held, until this is dropped.
pub(super) struct HeldIrreversible<'a>(&'a Recovery);

/// A request that the controller is waiting for. If this is dropped, the controller has given up.
pub(super) struct Unanswered<'a>(Option<&'a Recovery>);

impl Recovery {
    pub(super) fn new(elections: Elections, upstream: Arc<Upstream>, policy: &WritePolicy) -> Self {
        Self {
            elections,
            upstream,
            rules: Mutex::new(Rules::new(policy.node_status_settle, policy.pause)),
            caught_up: Notify::new(),
            watches: Arc::default(),
        }
    }

    pub(super) fn arrive<'a>(
        &self,
        info: &RequestInfo<'a>,
        request: &Request<Payload>,
    ) -> Arrival<'a> {
        let is_owed = |target| self.watches.is_owed(&Collection::new(target, request.uri()));
        let refills_cache = info.is_list(request.uri()) && info.target.is_some_and(is_owed);
        let kind = if refills_cache { Kind::Informer } else { Kind::of(info, request.headers()) };
        lock(&self.rules).arrive(info, kind, Instant::now())
    }

    /// What becomes of a request now. The refusal of an eviction for a taint also ends the term.
    pub(super) fn judge(&self, request: &Arrival<'_>) -> Verdict {
        let verdict = lock(&self.rules).judge(request, &self.gate_status(), Instant::now());
        if verdict == Verdict::Refuse(Refusal::TaintEviction) {
            if self.is_only_slow() {
                return Verdict::Wait;
            }
            self.elections.notify_all(Notice::RestartNeeded(EndReason::TaintEviction));
        }
        verdict
    }

    /// From the gate's closing until the watches have caught up.
    pub(crate) fn is_under_way(&self) -> bool {
        lock(&self.rules).is_in_recovery(&self.gate_status())
    }

    /// Whether the gate has closed between two renewals that are slow, which is no outage so far.
    pub(super) fn is_only_slow(&self) -> bool {
        let availability = &self.upstream.availability;
        let renew_deadline = self.elections.timings().renew_deadline();
        // After a quick renewal, the gate closes almost a whole renew deadline after its answer.
        self.gate_status().state == State::Recovering
            && availability.has_answered_within(renew_deadline * 4 / 5)
            && !availability.has_failed_within(renew_deadline)
    }

    /// Waits for as long as the request must. Cancel safe.
    pub(super) async fn wait(&self, request: &Arrival<'_>) -> Result<(), Refusal> {
        loop {
            let caught_up = self.caught_up.notified();
            let status = self.gate_status();
            match self.judge(request) {
                Verdict::Send => return Ok(()),
                Verdict::Refuse(refusal) => return Err(refusal),
                Verdict::Wait => {}
            }
            let change = async {
                tokio::select! {
                    () = caught_up => {}
                    _ = self.elections.gate.wait_for(|later| *later != status) => {}
                }
            };
            // Boxed, so that the futures of requests that do not wait stay small.
            Box::pin(change).await;
        }
    }

    pub(super) fn hold_irreversible(&self) -> HeldIrreversible<'_> {
        lock(&self.rules).held_irreversible += 1;
        HeldIrreversible(self)
    }

    /// Whether `request` may wait for an apiserver that is away.
    pub(super) fn may_wait(&self, request: &Arrival<'_>) -> bool {
        // With that lock, the renewal that would end the wait needs a ConfigMap to be read and written.
        let locks_config_map = self.elections.traffic.borrow().locks_config_map;
        self.gate_status().holds_lease() && request.kind != Kind::Lease && !locks_config_map
    }

    /// While the apiserver is away, only the election sends. The controller's own reads are spared the
    /// wait for as long as the gate is open, since one without a sidecar would still be making them.
    pub(super) fn must_wait_for_election(&self, read: &Arrival<'_>) -> bool {
        self.upstream.availability.is_away()
            && self.may_wait(read)
            && (read.kind == Kind::Informer || self.gate_status().state == State::Recovering)
    }

    /// Waits until the election has had an answer, or the term is over. Cancel safe.
    pub(super) async fn wait_for_election(&self) {
        tokio::select! {
            () = self.upstream.availability.wait_until_away_is(false) => {}
            _ = self.elections.gate.wait_for(|status| !status.holds_lease()) => {}
        }
    }

    /// Call this when a request has not reached a working apiserver, before asking [`Self::wait`] again.
    ///
    /// At its first failure, all requests wait for a renewal. If it fails after that too, the
    /// connections that exist still work, so this request waits alone.
    pub(super) async fn pause_after_failure(&self, failures: u32) {
        if failures > 1 {
            return tokio::time::sleep(REDIAL_INTERVAL).await;
        }
        let status = self.gate_status();
        let mut rules = lock(&self.rules);
        if !rules.is_away(&status) {
            rules.note_away(status);
            self.elections.notify_all(Notice::RenewalWanted);
        }
    }

    /// For a read that has failed: if a recovery may be why, waits for its end and returns true.
    pub(super) async fn outlast_recovery(&self, request: &Arrival<'_>, sent: Instant) -> bool {
        let status = self.gate_status();
        let has_met_recovery =
            status.state == State::Recovering || status.recovered_at.is_some_and(|at| sent < at);
        if !has_met_recovery || !self.may_wait(request) {
            return false;
        }
        self.elections.gate.wait_for(|status| status.state != State::Recovering).await;
        true
    }

    /// The controller is about to learn that a request has failed, perhaps because of an outage.
    pub(super) fn note_failure(&self) {
        lock(&self.rules).note_failure(&self.gate_status(), Instant::now());
    }

    pub(super) fn await_answer(&self) -> Unanswered<'_> {
        Unanswered(Some(self))
    }

    /// Lets the held writes go after each recovery, or ends the term.
    pub(super) async fn finish_each_recovery(&self) -> Infallible {
        let gate = &self.elections.gate;
        let is_in_recovery = |status: &GateStatus| lock(&self.rules).is_in_recovery(status);
        let mut is_interrupted = false;
        loop {
            let has_begun =
                timeout(FORGETTING_INTERVAL, gate.wait_for(is_in_recovery)).await.is_ok();
            if !is_interrupted {
                // An outage began one renew deadline before the gate closed, at the earliest.
                let renew_deadline = self.elections.timings().renew_deadline();
                self.watches.forget_lapsed(Instant::now() - renew_deadline);
            }
            is_interrupted = false;
            if !has_begun {
                continue;
            }
            let reopened = gate.wait_for(|status| status.state != State::Recovering).await;
            if !is_in_recovery(&reopened) {
                continue;
            }
            let is_over = |status: &GateStatus| {
                let is_same = status.recovered_at == reopened.recovered_at;
                !(is_same && status.is_open() && status.holds_lease())
            };
            tokio::select! {
                _ = gate.wait_for(is_over) => is_interrupted = true,
                () = self.catch_up(reopened) => {}
            }
        }
    }

    async fn catch_up(&self, reopened: GateStatus) {
        let limit = self.elections.timings().lease_duration();
        if let Err(behind) = self.watches.catch_up(limit).await {
            warn!(%behind, "a watch has not caught up after the outage; ending the term");
            self.elections.notify_all(Notice::RestartNeeded(EndReason::StaleCaches));
            return std::future::pending().await;
        }
        let are_refused = lock(&self.rules).note_caught_up(&reopened, Instant::now());
        self.caught_up.notify_waiters();
        if are_refused {
            info!("the watches have caught up; refusing the held writes, as one cannot be undone");
        } else {
            info!("the watches have caught up; writes pass again");
        }
    }

    /// With recovery off, this shows no term, so that nothing waits and nothing is refused here.
    fn gate_status(&self) -> GateStatus {
        if self.elections.is_recovery_on() {
            self.elections.gate.status()
        } else {
            GateStatus::default()
        }
    }
}

impl Drop for HeldIrreversible<'_> {
    fn drop(&mut self) {
        lock(&self.0.rules).held_irreversible -= 1;
    }
}

impl Unanswered<'_> {
    pub(super) fn finish(mut self, status: StatusCode) {
        let Some(recovery) = self.0.take() else { return };
        if status.is_server_error() {
            recovery.note_failure();
        }
    }
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        let Some(recovery) = self.0 else { return };
        if recovery.is_under_way() {
            recovery.note_failure();
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::gate_closed(refusal).stop_retries()
    }
}
