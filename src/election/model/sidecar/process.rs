//! One process of a sidecar: the shipped machine, its gate, and the writes that have met the gate.

use super::both_clocks;
use crate::{
    election::{
        machine::{self, Elector, Input, LeaseInput, Leases, Policy, Request, StoredTerm, Timings},
        model::automatic,
    },
    gate::GateStatus,
    support::clock::Instant,
};

/// What is lost in a restart.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Process {
    pub(super) leases: Leases,
    pub(super) facts: machine::Process,
    /// Follows the events of the Lease. With a named Lease, it is the gate that writes meet.
    pub(super) gate: GateStatus,
    /// A request that the elector has put out, and that the next step sends.
    pub(super) unsent: Option<Request>,
    pub(super) write: AdmittedWrite,
    pub(super) held_write: Option<HeldWrite>,
    pub(super) awaits_reply: bool,
    pub(super) exited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum AdmittedWrite {
    Finished,
    InFlight,
    /// The gate closed on it, or it belonged to an earlier process.
    OutcomeUnknown {
        sent_by: Instant,
    },
}

/// A write that arrived during recovery. It asks the gate again as late as it could: when the gate
/// next opens, in whichever term.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) struct HeldWrite {
    pub(super) arrival_term_number: u64,
    pub(super) true_term: u32,
}

impl Process {
    pub(super) fn start(
        policy: &Policy,
        timings: Timings,
        stored: Option<StoredTerm>,
        now: Instant,
    ) -> Self {
        let was_in_term = stored.as_ref().is_some_and(|stored| !stored.ended);
        let stored = stored.into_iter().map(|term| (automatic::name(), term)).collect();
        let facts = machine::Process::default();
        Self {
            leases: Leases::new(
                policy.clone(),
                timings,
                String::new(),
                stored,
                facts,
                both_clocks(now),
            ),
            facts,
            gate: GateStatus::default(),
            unsent: None,
            write: if was_in_term {
                AdmittedWrite::OutcomeUnknown { sent_by: now }
            } else {
                AdmittedWrite::Finished
            },
            held_write: None,
            awaits_reply: false,
            exited: false,
        }
    }

    pub(super) fn elector(&self) -> Option<&Elector> {
        self.leases.elector(&automatic::name())
    }

    pub(super) fn accepts_calls(&self) -> bool {
        self.elector().is_some_and(Elector::accepts_calls)
    }

    pub(super) fn handle(&mut self, now: Instant, input: Input) {
        self.leases.handle(both_clocks(now), input);
    }

    pub(super) fn deliver(&mut self, now: Instant, input: LeaseInput) {
        self.handle(now, Input::Lease(automatic::name(), input));
    }

    pub(super) fn change_facts(
        &mut self,
        now: Instant,
        change: impl FnOnce(&mut machine::Process),
    ) {
        change(&mut self.facts);
        self.handle(now, Input::Process(self.facts));
    }
}
