//! Automatic mode: what one adopted Lease requires of the gate, and when its adoption is over.
//!
//! While the process holds the Lease, the gate follows its term. After a loss the gate stays closed
//! for as long as the process may still believe that it leads. From then on the Lease requires
//! nothing, and its calls go to the apiserver again.

use std::time::Duration;

use super::event::{EndReason, Event, gate_move};
use crate::{
    gate::{GateMove, State},
    support::clock::Instant,
};

/// An elector that was stopped is overdue when it runs again, and calls its Lease within this time.
const OVERDUE_RENEWAL_WAIT: Duration = Duration::from_secs(1);

/// Whether a process that holds no Lease may write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub(crate) enum StandbyWrites {
    Allow,
    Reject,
}

/// What is known of the process when its term ends.
#[derive(Clone, Copy, Debug)]
pub(super) struct Belief {
    /// The `leaseDurationSeconds` that it declared. No elector keeps trying for longer.
    pub(super) lease_duration: Duration,
    /// The last answer that told it that it leads was ours, and not the apiserver's.
    pub(super) is_on_our_word: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Adoption {
    standby_writes: StandbyWrites,
    phase: Phase,
    /// `None` if the Lease requires nothing of the gate.
    requirement: Option<GateMove>,
    is_requirement_reported: bool,
    /// The process has adopted other Leases too.
    has_other_leases: bool,
    /// When the process last sent a request of any kind.
    last_request_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    /// Lasts until the term ends.
    Holding,
    /// Lasts until the process has had time to learn of the end, has exited, or leads again.
    Refusing(Refusals),
    Over,
}

/// The time after a term in which the process may not write. It cannot count from the end of the
/// term, because the process may have been stopped then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Refusals {
    term_ended_at: Instant,
    duration: Duration,
    /// The first refusal of a call on the Lease.
    told_at: Option<Instant>,
    /// The first request of any kind. If no call on the Lease follows within `call_wait`, then the
    /// process is running and its elector is not.
    seen_running_at: Option<Instant>,
    call_wait: Duration,
}

impl Adoption {
    /// Reports nothing until the first event. A Lease that has just been won must not close the gate
    /// meanwhile, and the gate starts closed for one that was restored.
    pub(super) fn new(standby_writes: StandbyWrites) -> Self {
        Self {
            standby_writes,
            phase: Phase::Holding,
            requirement: Some(GateMove::Close(State::Recovering)),
            is_requirement_reported: true,
            has_other_leases: false,
            last_request_at: Instant::ZERO,
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.phase == Phase::Over
    }

    /// Whether the gate still follows a term.
    pub(super) fn is_holding(&self) -> bool {
        self.phase == Phase::Holding
    }

    /// The requirement, if it has changed since the last call.
    pub(super) fn poll_requirement(&mut self) -> Option<Option<GateMove>> {
        if self.is_requirement_reported {
            return None;
        }
        self.is_requirement_reported = true;
        Some(self.requirement)
    }

    pub(super) fn handle_process(&mut self, last_request_at: Instant, has_other_leases: bool) {
        self.last_request_at = last_request_at;
        self.has_other_leases = has_other_leases;
        if let Phase::Refusing(refusals) = &mut self.phase
            && refusals.term_ended_at < last_request_at
        {
            refusals.seen_running_at.get_or_insert(last_request_at);
        }
    }

    /// A call on the Lease has arrived, so the process's elector is running.
    pub(super) fn handle_call(&mut self) {
        if let Phase::Refusing(refusals) = &mut self.phase {
            refusals.call_wait = refusals.duration;
        }
    }

    /// A call on the Lease has got an answer from which the process cannot conclude that it leads.
    pub(super) fn handle_refused_call(&mut self, now: Instant) {
        if let Phase::Refusing(refusals) = &mut self.phase {
            refusals.told_at.get_or_insert(now);
        }
    }

    /// If the sidecar did not run for `duration`, the process and its clock may not have either.
    pub(super) fn handle_stall(&mut self, duration: Duration) {
        if let Phase::Refusing(refusals) = &mut self.phase {
            refusals.told_at = refusals.told_at.map(|at| at + duration);
            refusals.seen_running_at = refusals.seen_running_at.map(|at| at + duration);
        }
    }

    /// `reason` is why the term has ended, if it has.
    pub(super) fn handle_event(
        &mut self,
        event: Event,
        reason: Option<EndReason>,
        belief: Belief,
        now: Instant,
    ) {
        match event {
            Event::Acquired { .. } => self.phase = Phase::Holding,
            Event::Resigned | Event::Lost if self.is_holding() => {
                self.phase = self.phase_after_term(reason, belief, now);
            }
            _ => {}
        }
        self.require((!self.is_over()).then_some(gate_move(event)));
    }

    /// For a term that ended without an event, because it was from before a restart of the sidecar.
    pub(super) fn handle_stored_term_ended(&mut self, belief: Belief, now: Instant) {
        if self.is_holding() {
            self.phase = self.phase_after_term(None, belief, now);
            self.require(Some(GateMove::Close(State::Ended)));
        }
    }

    /// When the refusals end. `exited_at` is when we know, or will know, that the process has exited.
    pub(super) fn ends_at(&self, exited_at: Option<Instant>) -> Option<Instant> {
        let Phase::Refusing(refusals) = self.phase else { return None };
        // The writes of the term are still draining.
        if self.requirement == Some(GateMove::Drain) {
            return None;
        }
        let gave_up_at = match refusals.told_at {
            Some(at) => Some(at + refusals.duration),
            None => refusals.seen_running_at.map(|at| at + refusals.call_wait),
        };
        [gave_up_at, exited_at].into_iter().flatten().min()
    }

    pub(super) fn tick(&mut self, exited_at: Option<Instant>, now: Instant) {
        if self.ends_at(exited_at).is_some_and(|at| at <= now) {
            self.phase = Phase::Over;
            self.require(None);
        }
    }

    fn phase_after_term(&self, reason: Option<EndReason>, belief: Belief, now: Instant) -> Phase {
        let was_confirmed = matches!(self.requirement, Some(GateMove::OpenUntil(_)));
        let is_running = now - self.last_request_at < belief.lease_duration / 2;
        let is_like_stock = match reason {
            Some(EndReason::Released) => true,
            // It has stopped its elector without a release, or a new process has replaced it.
            Some(EndReason::ControllerSilent) => is_running && !belief.is_on_our_word,
            Some(EndReason::Taken | EndReason::Recreated) => {
                self.has_other_leases && was_confirmed && !belief.is_on_our_word
            }
            _ => false,
        };
        let gate_stays_open = self.standby_writes == StandbyWrites::Allow || self.has_other_leases;
        if is_like_stock && gate_stays_open {
            return Phase::Over;
        }
        let mut refusals = Refusals {
            term_ended_at: now,
            duration: belief.lease_duration,
            told_at: None,
            seen_running_at: None,
            call_wait: belief.lease_duration,
        };
        if is_like_stock {
            // The gate is about to close, so the writes in flight get their time to finish first.
            refusals.duration = Duration::ZERO;
            refusals.told_at = Some(now);
        } else if reason == Some(EndReason::ControllerSilent) && !belief.is_on_our_word {
            // The process is either stopped, or idle after a lock that it has left to expire.
            refusals.call_wait = OVERDUE_RENEWAL_WAIT;
        }
        Phase::Refusing(refusals)
    }

    fn require(&mut self, requirement: Option<GateMove>) {
        if requirement != self.requirement {
            self.requirement = requirement;
            self.is_requirement_reported = false;
        }
    }
}
