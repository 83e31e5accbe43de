//! The checks that concern one sidecar alone. Each adds what it finds to the sidecar's findings.

use std::time::Duration;

use super::{
    Sidecar,
    process::{AdmittedWrite, HeldWrite},
};
use crate::{
    election::{
        machine::{CallId, EndReason, Event, LeaseInput, LeaseRecord, Reply, Term},
        model::{
            apiserver::{holder_changes_of, true_term_of, uid_of},
            controller::Progress,
            vocabulary::{Finding, Violation},
        },
    },
    gate::{Admission, State},
    k8s::lease::LeaseAnswer,
    support::clock::Instant,
};

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct OpeningRecord {
    pub(super) term: Term,
    pub(super) uid: usize,
    pub(super) true_term: u32,
    pub(super) holder_changes: u32,
    pub(super) renew_deadline: Duration,
}

impl Sidecar {
    /// Call this when the machine has had the reply to a call that passed through.
    pub(super) fn inspect_adoption(&mut self, reply: &Reply, must_adopt: bool, now: Instant) {
        let (Reply::Found(record), Some(_)) = (reply, self.process.elector()) else {
            // A sidecar that is shutting down leaves the controller to elect by itself.
            if must_adopt && !self.process.exited {
                self.findings.push(Finding::Violation(Violation::WonWithoutAdoption));
            }
            return;
        };
        self.findings.push(Finding::LeaseAdopted);
        self.automatic.as_mut().unwrap().is_adopted = true;
        self.controller.as_mut().unwrap().begin_to_lead(holder_changes_of(record), now);
        self.last_opening = Some(OpeningRecord::new(record, self.timings.renew_deadline()));
    }

    pub(super) fn answer_controller(&mut self, now: Instant, id: CallId, answer: LeaseAnswer) {
        let controller = self.controller.as_mut().unwrap();
        match controller.handle_answer(now, id, answer) {
            Progress::None => {}
            Progress::Write(id, write) => {
                self.process.deliver(now, LeaseInput::Call(id, Some(write)))
            }
            Progress::LeaderRefused => self.findings.push(Finding::DeposedControllerRefused),
            Progress::Leads => {
                let election = self.process.elector().unwrap().election();
                if election.is_recovery_off() && election.last_contact() != Some(now) {
                    self.findings.push(Finding::Violation(Violation::VouchedWithRecoveryOff));
                }
                let opening = self.last_opening.as_ref().expect("a success outside any term");
                let changes = *controller.leads_after_changes.get_or_insert(opening.holder_changes);
                if self.stored_term_is_over || changes != opening.holder_changes {
                    self.findings.push(Finding::Violation(Violation::DeposedControllerAccepted));
                }
            }
        }
    }

    pub(super) fn inspect_release(&mut self, now: Instant) {
        // In automatic mode a process that is running stays free to write after its term.
        let reason = self.elector().end_reason();
        if self.is_automatic()
            && matches!(reason, Some(EndReason::Released | EndReason::ControllerSilent))
        {
            return;
        }
        let timings = self.elector().timings();
        let gap = (timings.lease_duration() - timings.renew_deadline()).min(Duration::from_secs(5));
        match self.process.write {
            AdmittedWrite::Finished => {}
            AdmittedWrite::OutcomeUnknown { sent_by } if sent_by + gap <= now => {
                self.findings.push(Finding::ReleaseDelayed);
            }
            _ => self.findings.push(Finding::Violation(Violation::ReleasedTooSoon)),
        }
    }

    /// Call after each move of the gate.
    pub(super) fn inspect_gate(&mut self, event: Event, now: Instant) {
        if event == Event::Resumed {
            self.findings.push(Finding::TermResumed);
        }
        let gate = &mut self.process.gate;
        // Nothing in the model reads this time, and it would multiply the states to check.
        gate.recovered_at = None;
        let gate = *gate;
        if self.has_write_in_flight() && gate.deadline <= now {
            self.process.write = AdmittedWrite::OutcomeUnknown { sent_by: now };
        }
        if gate.is_open() {
            let record = self.elector().election().record().unwrap().clone();
            self.inspect_opening(event, &record);
        } else if gate.state == State::Recovering
            && let Some(OpeningRecord { true_term, .. }) = self.last_opening
        {
            self.process
                .held_write
                .get_or_insert(HeldWrite { arrival_term_number: gate.term_number, true_term });
        }
    }

    /// The gate is open because the apiserver has stored `record`.
    fn inspect_opening(&mut self, event: Event, record: &LeaseRecord) {
        let opening = OpeningRecord::new(record, self.elector().timings().renew_deadline());
        if let Some(last) = &self.last_opening {
            let is_recreated = is_renewal(event) && last.uid != opening.uid;
            if is_recreated {
                self.findings.push(Finding::LeaseRecreated);
            }
            // A rival's whole Lease came and went between two of our requests, which nobody can see.
            if is_recreated && last.uid + 1 < opening.uid {
                self.process.held_write = None;
                if let Some(automatic) = &mut self.automatic {
                    automatic.forget_held_write();
                }
                if let Some(controller) = &mut self.controller {
                    controller.leads_after_changes =
                        controller.leads_after_changes.and(Some(opening.holder_changes));
                }
                self.last_opening = Some(opening);
                return;
            }
            let has_led_before =
                self.controller.as_ref().is_some_and(|c| c.leads_after_changes.is_some());
            if matches!(event, Event::Acquired { .. }) && has_led_before {
                self.findings.push(Finding::SameProcessLeadsAgain);
            }
            let is_same_term = is_renewal(event) || last.term == opening.term;
            if is_same_term && last.true_term != opening.true_term {
                self.findings.push(Finding::Violation(Violation::ReopenedInAnotherTerm));
            }
        }
        if let Some(held) = self.process.held_write.take()
            && self.process.gate.admission(held.arrival_term_number) == Admission::Forward
        {
            self.findings.push(if held.true_term == opening.true_term {
                Finding::HeldWriteSent
            } else {
                Finding::Violation(Violation::HeldWriteCrossedTerms)
            });
        }
        if matches!(event, Event::Acquired { .. }) {
            self.process.write = AdmittedWrite::Finished;
        }
        self.last_opening = Some(opening);
    }
}

impl OpeningRecord {
    fn new(record: &LeaseRecord, renew_deadline: Duration) -> Self {
        Self {
            term: record.term(),
            uid: uid_of(record),
            true_term: true_term_of(record),
            holder_changes: holder_changes_of(record),
            renew_deadline,
        }
    }
}

fn is_renewal(event: Event) -> bool {
    matches!(event, Event::Renewed { .. } | Event::RenewedLate { .. })
}
