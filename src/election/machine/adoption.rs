//! Automatic mode: what one adopted Lease requires of the gate, and when its adoption is over.
//!
//! While the process holds the Lease, the gate follows its term. After a loss the gate stays closed
//! for as long as the process may still believe that it leads. From then on the Lease requires
//! nothing, and its calls go to the apiserver again.

use std::time::Duration;

use super::{
    deposed::Deposed,
    event::{EndReason, Event, gate_move},
    joint_gate::Requirement,
    policy::StandbyWrites,
    timings::OVERDUE_RENEWAL_WAIT,
};
use crate::{
    gate::{GateMove, State},
    support::clock::Instant,
};

/// What is known of the process when its term ends.
#[derive(Clone, Copy, Debug)]
pub(super) struct ControllerKnowledge {
    /// The `leaseDurationSeconds` that it declared. No elector keeps trying for longer.
    pub(super) lease_duration: Duration,
    /// The last answer that told it that it leads was ours, and not the apiserver's.
    pub(super) was_vouched_for: bool,
    pub(super) is_recovery_off: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Adoption {
    standby_writes: StandbyWrites,
    phase: Phase,
    requirement: Requirement,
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
    Blocking {
        term_ended_at: Instant,
        process: Deposed,
    },
    Over,
}

impl Adoption {
    /// Reports nothing until the first event. A Lease that has just been won must not close the gate
    /// meanwhile, and the gate starts closed for one that was restored.
    pub(super) fn new(standby_writes: StandbyWrites) -> Self {
        Self {
            standby_writes,
            phase: Phase::Holding,
            requirement: Requirement::Move(GateMove::Close(State::Recovering)),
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
    pub(super) fn poll_requirement(&mut self) -> Option<Requirement> {
        if self.is_requirement_reported {
            return None;
        }
        self.is_requirement_reported = true;
        Some(self.requirement)
    }

    pub(super) fn set_has_other_leases(&mut self, has_other_leases: bool) {
        self.has_other_leases = has_other_leases;
    }

    pub(super) fn handle_last_request(&mut self, last_request_at: Instant) {
        self.last_request_at = last_request_at;
        if let Phase::Blocking { term_ended_at, process } = &mut self.phase
            && *term_ended_at < last_request_at
        {
            process.note_request(last_request_at);
        }
    }

    /// The process, while its writes are refused after a term.
    pub(super) fn blocked_process(&mut self) -> Option<&mut Deposed> {
        let Phase::Blocking { process, .. } = &mut self.phase else { return None };
        Some(process)
    }

    /// `reason` is why the term has ended, if it has.
    pub(super) fn handle_event(
        &mut self,
        event: Event,
        reason: Option<EndReason>,
        knowledge: ControllerKnowledge,
        now: Instant,
    ) {
        match event {
            Event::Acquired { .. } => self.phase = Phase::Holding,
            Event::Resigned | Event::Lost if self.is_holding() => {
                self.phase = self.phase_after_term(reason, knowledge, now);
            }
            _ => {}
        }
        self.require(if self.is_over() {
            Requirement::Nothing
        } else {
            Requirement::Move(gate_move(event))
        });
    }

    /// For a term that ended without an event, because it was from before a restart of the sidecar.
    pub(super) fn handle_stored_term_ended(
        &mut self,
        knowledge: ControllerKnowledge,
        now: Instant,
    ) {
        if self.is_holding() {
            self.phase = self.phase_after_term(None, knowledge, now);
            self.require(Requirement::Move(GateMove::Close(State::Ended)));
        }
    }

    /// When the block on writes ends. `is_gone` says that the process is known to have exited.
    pub(super) fn ends_at(&self, is_gone: bool) -> Option<Instant> {
        let Phase::Blocking { process, .. } = self.phase else { return None };
        // The writes of the term are still draining.
        if self.requirement == Requirement::Move(GateMove::Drain) {
            return None;
        }
        if is_gone { Some(Instant::ZERO) } else { process.gives_up_at() }
    }

    pub(super) fn tick(&mut self, is_gone: bool, now: Instant) {
        if self.ends_at(is_gone).is_some_and(|at| at <= now) {
            self.phase = Phase::Over;
            self.require(Requirement::Nothing);
        }
    }

    fn phase_after_term(
        &self,
        reason: Option<EndReason>,
        knowledge: ControllerKnowledge,
        now: Instant,
    ) -> Phase {
        let was_confirmed =
            matches!(self.requirement, Requirement::Move(last) if last.deadline().is_some());
        let is_running = now - self.last_request_at < knowledge.lease_duration / 2;
        // In these cases the process knows as much about its term as it would without a sidecar.
        let needs_no_write_block = match reason {
            Some(EndReason::Released) => true,
            Some(
                EndReason::RenewDeadline
                | EndReason::ControllerSilent
                | EndReason::Taken
                | EndReason::SharedIdentity
                | EndReason::Deleted
                | EndReason::Recreated
                | EndReason::Coordinated,
            ) if knowledge.is_recovery_off => !knowledge.was_vouched_for,
            // It has stopped its elector without a release, or a new process has replaced it.
            Some(EndReason::ControllerSilent) => is_running && !knowledge.was_vouched_for,
            Some(EndReason::Taken | EndReason::Recreated) => {
                self.has_other_leases && was_confirmed && !knowledge.was_vouched_for
            }
            _ => false,
        };
        let gate_stays_open = self.standby_writes == StandbyWrites::Allow || self.has_other_leases;
        if needs_no_write_block && gate_stays_open {
            return Phase::Over;
        }
        let process = if needs_no_write_block {
            // The gate is about to close, so the writes in flight get their time to finish first.
            Deposed::informed(now)
        } else if reason == Some(EndReason::ControllerSilent) && !knowledge.was_vouched_for {
            // The process is either stopped, or idle after a lock that it has left to expire.
            Deposed::calling_within(OVERDUE_RENEWAL_WAIT, knowledge.lease_duration)
        } else {
            Deposed::new(knowledge.lease_duration)
        };
        Phase::Blocking { term_ended_at: now, process }
    }

    fn require(&mut self, requirement: Requirement) {
        if requirement != self.requirement {
            self.requirement = requirement;
            self.is_requirement_reported = false;
        }
    }
}
