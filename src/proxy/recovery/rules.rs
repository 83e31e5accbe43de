//! Whether a request is sent, waits or is refused, in an outage and after it. There is no I/O here.

#[cfg(test)]
mod tests;

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use super::{Kind, shared_failure::SharedFailure};
use crate::{
    gate::{GateStatus, State},
    k8s::request::{Class, RequestInfo, Target},
    support::clock::Instant,
};

/// A client's rate limiter sends the deletes of one decision less than this far apart.
const DELETE_SPACING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::proxy) enum Verdict {
    Send,
    /// Ask again when the gate has moved, or the watches have caught up.
    Wait,
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(in crate::proxy) enum Refusal {
    #[error("an outage has just failed another request, so this one fails with it; try again")]
    SharedFailure,
    #[error("this was decided while the caches were out of date; decide again")]
    StaleDecision,
    #[error("this eviction's timer may have run through an outage, so the controller must restart")]
    TaintEviction,
}

/// A request, as it arrived.
#[derive(Clone, Copy, Debug)]
pub(in crate::proxy) struct Arrival<'a> {
    pub(in crate::proxy) kind: Kind,
    pub(in crate::proxy) target: Option<Target<'a>>,
    pub(in crate::proxy) at: Instant,
    is_write: bool,
    /// It arrived just after another request had failed.
    follows_failure: bool,
    follows_failure_in_recovery: bool,
}

#[derive(Debug)]
pub(super) struct Rules {
    /// How long after a recovery the controller's timers may still be from before it.
    settle_time: Duration,
    /// False with `--pause-writes=false`. Writes then fail together by themselves.
    holds_writes: bool,
    /// The gate as it stood when a dial last failed. A later deadline shows that a renewal has succeeded.
    gate_when_away: Option<GateStatus>,
    /// The gate's `recovered_at` when the watches last caught up.
    last_finished_recovery: Option<Instant>,
    pub(super) held_irreversible: usize,
    /// A write that arrived by this time, and is still unsent, is refused.
    stale_until: Instant,
    stale_deletes: StaleDeletes,
    failure: SharedFailure,
    /// Without a sidecar, the controller would have exited before it could record this one.
    failure_in_recovery: SharedFailure,
    paths: RandomState,
}

/// The deletes that have been refused since the watches caught up. More of the same decision may
/// still be waiting in the client's rate limiter, and one that comes again has been decided anew.
#[derive(Debug, Default)]
struct StaleDeletes {
    paths: HashSet<u64>,
    expected_until: Instant,
}

impl Arrival<'_> {
    /// A request that would wait would have failed without a sidecar. One that would not is refused only
    /// if it could record a failure, since any refusal may itself be recorded.
    fn shares_failure(&self, would_wait: bool) -> bool {
        let could_record = matches!(self.kind, Kind::Update | Kind::Status);
        (self.follows_failure && would_wait)
            || (self.follows_failure_in_recovery && (would_wait || could_record))
    }
}

impl Rules {
    pub(super) fn new(settle_time: Duration, holds_writes: bool) -> Self {
        Self {
            settle_time,
            holds_writes,
            gate_when_away: None,
            last_finished_recovery: None,
            held_irreversible: 0,
            stale_until: Instant::ZERO,
            stale_deletes: StaleDeletes::default(),
            failure: SharedFailure::default(),
            failure_in_recovery: SharedFailure::default(),
            paths: RandomState::new(),
        }
    }

    pub(super) fn arrive<'a>(
        &self,
        info: &RequestInfo<'a>,
        kind: Kind,
        now: Instant,
    ) -> Arrival<'a> {
        let path = || self.paths.hash_one(info.target);
        Arrival {
            kind,
            target: info.target,
            at: now,
            is_write: info.class == Class::Write,
            follows_failure: self.failure.includes(kind, path, now),
            follows_failure_in_recovery: self.failure_in_recovery.includes(kind, path, now),
        }
    }

    pub(super) fn judge(
        &mut self,
        request: &Arrival<'_>,
        gate: &GateStatus,
        now: Instant,
    ) -> Verdict {
        if !gate.holds_lease() || request.kind == Kind::Lease {
            return Verdict::Send;
        }
        if !self.is_away(gate) {
            // The deadline goes back when the gate next closes, which must not count as away.
            self.gate_when_away = None;
        }
        let is_in_recovery = self.is_in_recovery(gate);
        // The taint controller does not look again once its timer has fired, and soon gives up.
        if request.kind == Kind::TaintEviction && (is_in_recovery || self.is_settling(gate, now)) {
            return Verdict::Refuse(Refusal::TaintEviction);
        }
        let must_wait = if request.is_write {
            is_in_recovery || (self.holds_writes && self.is_away(gate))
        } else {
            self.is_away(gate)
        };
        let refusal = if self.is_stale(request, gate, now) {
            Refusal::StaleDecision
        } else if request.shares_failure(must_wait || gate.state == State::Recovering) {
            Refusal::SharedFailure
        } else {
            return if must_wait { Verdict::Wait } else { Verdict::Send };
        };
        self.note_refusal(request, now);
        Verdict::Refuse(refusal)
    }

    /// From the gate's closing until the watches have caught up.
    pub(super) fn is_in_recovery(&self, gate: &GateStatus) -> bool {
        let is_catching_up =
            gate.recovered_at.is_some() && gate.recovered_at != self.last_finished_recovery;
        gate.state == State::Recovering || (gate.holds_lease() && is_catching_up)
    }

    /// Whether a dial has failed, and no renewal has succeeded since. An apiserver that is starting
    /// accepts connections before it knows who may do what, and answers 403.
    pub(super) fn is_away(&self, gate: &GateStatus) -> bool {
        self.gate_when_away.is_some_and(|before| {
            before.term_number == gate.term_number && gate.deadline <= before.deadline
        })
    }

    pub(super) fn note_away(&mut self, gate: GateStatus) {
        self.gate_when_away = Some(gate);
    }

    pub(super) fn note_failure(&mut self, gate: &GateStatus, now: Instant) {
        if !self.holds_writes || !gate.holds_lease() {
            return;
        }
        if self.is_in_recovery(gate) {
            self.failure_in_recovery.begin(now);
        } else {
            self.failure.begin(now);
        }
    }

    /// Returns whether the held writes are to be refused. The other writes of a decision must not
    /// go on without the one that cannot be undone, so all are refused or none.
    pub(super) fn note_caught_up(&mut self, reopened: &GateStatus, now: Instant) -> bool {
        self.last_finished_recovery = reopened.recovered_at;
        self.stale_deletes = StaleDeletes::default();
        if self.held_irreversible == 0 {
            return false;
        }
        self.stale_until = now;
        self.failure_in_recovery.begin(now);
        true
    }

    fn is_settling(&self, gate: &GateStatus, now: Instant) -> bool {
        gate.recovered_at.is_some_and(|at| now < at + self.settle_time)
    }

    fn is_stale(&self, request: &Arrival<'_>, gate: &GateStatus, now: Instant) -> bool {
        if request.is_write && request.at <= self.stale_until {
            return request.kind != Kind::Event;
        }
        request.kind == Kind::Delete
            && request.at < self.stale_deletes.expected_until
            && self.is_settling(gate, now)
            && !self.stale_deletes.paths.contains(&self.paths.hash_one(request.target))
    }

    fn note_refusal(&mut self, request: &Arrival<'_>, now: Instant) {
        let path = self.paths.hash_one(request.target);
        for failure in [&mut self.failure, &mut self.failure_in_recovery] {
            failure.note_refusal(request.kind, path, now);
        }
        let deletes = &mut self.stale_deletes;
        let is_stale = request.at <= self.stale_until || request.at < deletes.expected_until;
        if request.kind == Kind::Delete && is_stale {
            deletes.paths.insert(path);
            deletes.expected_until = now + DELETE_SPACING;
        }
    }
}
