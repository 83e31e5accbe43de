//! The shipped machine and gate, with a state folder and a controller around them.

mod checks;
mod process;

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use self::{
    checks::OpeningRecord,
    process::{AdmittedWrite, Process},
};
use super::{
    apiserver::add_document,
    automatic::{self, Automatic},
    controller::Controller,
    vocabulary::{Finding, Violation},
};
use crate::{
    election::machine::{
        CallId, Elector, Input, LeaseInput, LeaseOutput, Notice, Output, Policy, Recovery, Reply,
        Request, StandbyWrites, StoredTerm, Timings, gate_move,
    },
    freeze::TermStatus,
    gate::{Admission, State, WritesStatus},
    k8s::lease::Write,
    support::clock::{Instant, Now},
};

#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Sidecar {
    pub(super) findings: Vec<Finding>,
    policy: Policy,
    timings: Timings,
    process: Process,
    /// `None` with `--lease`.
    controller: Option<Controller>,
    /// `None` with a named Lease.
    automatic: Option<Automatic>,
    /// `term.json`.
    stored: Option<StoredTerm>,
    /// Some process of this sidecar has had proof that the stored term is over.
    stored_term_is_over: bool,
    /// The last time that any process of this sidecar opened its gate.
    last_opening: Option<OpeningRecord>,
    /// It renews half as often, whatever happens. The driver would stop that at the first fault.
    pub(super) is_idle: bool,
}

impl Sidecar {
    /// With timings for a controller, it runs with `--controller-lease`.
    pub(super) fn new(timings: Timings, controller: Option<Timings>) -> Self {
        let lease = automatic::name();
        let policy = match controller {
            Some(_) => Policy::Answer { lease },
            None => Policy::Campaign { lease, identity: "sidecar".to_owned(), exit_on_loss: false },
        };
        Self {
            findings: Vec::new(),
            timings,
            process: Process::start(&policy, timings, None, Instant::ZERO),
            policy,
            controller: controller.map(Controller::new),
            automatic: None,
            stored: None,
            stored_term_is_over: false,
            last_opening: None,
            is_idle: false,
        }
    }

    pub(super) fn switch_to_automatic_mode(&mut self) {
        let elector = self.controller.as_ref().unwrap().as_client_go();
        self.policy =
            Policy::Adopt { only: None, ignored: Vec::new(), standby_writes: StandbyWrites::Allow };
        self.process = Process::start(&self.policy, self.timings, None, Instant::ZERO);
        self.automatic = Some(Automatic::start(elector, &self.process.leases, Instant::ZERO));
    }

    pub(super) fn is_automatic(&self) -> bool {
        self.automatic.is_some()
    }

    /// The guarantee of automatic mode.
    pub(super) fn is_open_while_unconfirmed(&self, now: Instant) -> bool {
        let is_open = self.automatic.as_ref().is_some_and(|a| a.gate.at(now).is_open());
        let believes = self.controller.as_ref().is_some_and(|c| c.believes_that_it_leads(now));
        // With recovery off, it believes only what the apiserver has told it.
        let may_vouch = self.timings.recovery() != Recovery::Off;
        is_open && believes && may_vouch && !self.process.gate.at(now).is_open()
    }

    /// What a transcript tells of a sidecar that has a controller, by subject.
    pub(super) fn facts(&self, now: Instant) -> Vec<(&'static str, String)> {
        let Some(controller) = &self.controller else { return Vec::new() };
        let gate = self.automatic.as_ref().map_or(self.process.gate, |automatic| automatic.gate);
        let gate = match gate.at(now).state {
            State::Leading => "open",
            State::Recovering => "holds writes",
            State::Standby | State::Ended => "rejects writes",
        };
        let freezer =
            match self.process.elector().map_or(TermStatus::Ended, |it| it.term_status(None)) {
                TermStatus::Confirmed(_) => "term confirmed",
                TermStatus::Unconfirmed => "term unconfirmed",
                TermStatus::Released => "term released",
                TermStatus::Ended => "no term",
            };
        let believes = controller.believes_that_it_leads(now);
        let controller = if believes { "believes that it leads" } else { "does not lead" };
        let facts = [("gate", gate), ("freezer", freezer), ("controller", controller)];
        facts.map(|(subject, fact)| (subject, fact.to_owned())).into()
    }

    /// Automatic mode, while the controller's calls pass through.
    fn passing(&self) -> Option<&Automatic> {
        self.automatic.as_ref().filter(|automatic| !automatic.is_adopted)
    }

    pub(super) fn writes_under(&self, now: Instant) -> Option<usize> {
        if let Some(automatic) = self.passing() {
            return automatic.writes_as_stock_under(now);
        }
        let gate = self.process.gate;
        let is_draining = self.has_write_in_flight() && now < gate.deadline;
        let opening = self.last_opening.as_ref()?;
        (gate.at(now).is_open() || is_draining).then_some(opening.uid)
    }

    /// That of the term in which the gate last opened, or the controller's own while its calls pass
    /// through.
    pub(super) fn renew_deadline(&self) -> Option<Duration> {
        if let Some(automatic) = self.passing() {
            return Some(automatic.renew_deadline());
        }
        self.last_opening.as_ref().map(|opening| opening.renew_deadline)
    }

    pub(super) fn has_write_in_flight(&self) -> bool {
        self.process.write == AdmittedWrite::InFlight
    }

    pub(super) fn has_exited(&self) -> bool {
        self.process.exited
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        let Process { leases, unsent, exited, .. } = &self.process;
        let has_drained = leases.awaits_writes() && !self.has_write_in_flight();
        if unsent.is_some() || *exited || has_drained {
            return Some(Instant::ZERO);
        }
        leases.wake_at()
    }

    /// `None` while a running sidecar leaves the controller's calls waiting.
    pub(super) fn next_controller_attempt(&self, is_running: bool) -> Option<Instant> {
        if let Some(automatic) = self.passing() {
            return automatic.next_attempt();
        }
        if is_running && !self.process.accepts_calls() {
            return None;
        }
        self.controller.as_ref().map(|controller| controller.next_attempt)
    }

    /// Lets the controller make its next attempt, if that is due.
    pub(super) fn step_controller(&mut self, now: Instant, is_running: bool) {
        // An adoption can end only between two calls, so the answers that are due go first.
        if is_running && self.is_automatic() {
            self.carry_out_outputs(now);
        }
        if self.next_controller_attempt(is_running).is_none_or(|at| now < at) {
            return;
        }
        if let Some(automatic) = self.automatic.as_mut().filter(|a| !a.is_adopted) {
            if let Some(call) = automatic.poll_call(now, is_running) {
                self.process.handle(now, call);
                self.carry_out_outputs(now);
            }
            return;
        }
        let (id, write) = self.controller.as_mut().unwrap().begin_attempt(now);
        if is_running {
            self.process.change_facts(now, |facts| facts.last_request_at = now);
            self.call(now, id, write);
        }
    }

    pub(super) fn poll_request(&mut self, now: Instant) -> Option<Request> {
        self.carry_out_outputs(now);
        let request = self.process.unsent.take()?;
        self.process.awaits_reply = true;
        Some(request)
    }

    pub(super) fn handle_reply(&mut self, now: Instant, mut reply: Reply) {
        self.process.awaits_reply = false;
        let stored_term = self.stored.as_ref().map(|stored| &stored.term);
        let is_gate_open = self.process.gate.at(now).is_open();
        self.stored_term_is_over |= match &reply {
            Reply::Found(record) => Some(&record.term()) != stored_term,
            Reply::Missing => !is_gate_open,
            _ => false,
        };
        let response = self.controller.as_ref().and_then(|_| add_document(&mut reply));
        match &mut self.automatic {
            Some(automatic) if !automatic.is_adopted => {
                if let Some((input, must_adopt)) = automatic.handle_reply(reply.clone(), now) {
                    self.process.handle(now, input);
                    self.inspect_adoption(&reply, must_adopt, now);
                }
            }
            _ => self.process.deliver(now, LeaseInput::Reply(reply.into(), response)),
        }
        self.carry_out_outputs(now);
    }

    /// The controller is a standby from now on, and starts to observe the Lease anew.
    fn end_adoption(&mut self, now: Instant) {
        self.findings.push(Finding::AdoptionEnded);
        self.stored = None;
        let awaits_reply = self.process.awaits_reply;
        let leases = self.process.leases.clone();
        self.process = Process {
            leases,
            awaits_reply,
            ..Process::start(&self.policy, self.timings, None, now)
        };
        self.process.change_facts(now, |_| {});
        let controller = self.controller.as_mut().unwrap();
        // With recovery off, it believes only what the apiserver has told it.
        if controller.believes_that_it_leads(now) && self.timings.recovery() != Recovery::Off {
            self.findings.push(Finding::Violation(Violation::OpenWhileUnconfirmed));
        }
        controller.restart(controller.next_attempt, false);
        let elector = controller.as_client_go();
        self.process
            .handle(now, self.automatic.as_mut().unwrap().pass_through(elector, awaits_reply));
    }

    pub(super) fn thaw(&mut self, frozen_for: Duration, now: Instant) {
        self.process.handle(now, Input::Stalled(frozen_for));
    }

    pub(super) fn restart(&mut self, now: Instant) {
        self.process = Process::start(&self.policy, self.timings, self.stored.clone(), now);
        if let Some(automatic) = &mut self.automatic {
            automatic.restart(&self.process.leases, now);
            self.carry_out_outputs(now);
        }
    }

    pub(super) fn terminate(&mut self, now: Instant) {
        self.begin_write(now);
        self.process.handle(now, Input::Shutdown);
        self.carry_out_outputs(now);
    }

    pub(super) fn resign(&mut self, now: Instant) {
        if self.passing().is_some() {
            return;
        }
        self.begin_write(now);
        match &mut self.controller {
            None => {
                self.process.change_facts(now, |facts| facts.is_unhealthy = true);
                self.carry_out_outputs(now);
                self.process.change_facts(now, |facts| facts.is_unhealthy = false);
            }
            Some(controller) if self.process.accepts_calls() => {
                let (id, write) = controller.release_and_restart(now);
                self.call(now, id, Some(write));
            }
            Some(_) => {}
        }
    }

    pub(super) fn finish_write(&mut self) {
        self.process.write = AdmittedWrite::Finished;
    }

    pub(super) fn restart_controller(&mut self, now: Instant, new_identity: bool, hangs_up: bool) {
        if hangs_up {
            self.process.deliver(now, LeaseInput::Notice(Notice::ControllerHungUp));
        }
        let controller = self.controller.as_mut().unwrap();
        controller.restart(now, new_identity);
        if let Some(automatic) = self.automatic.as_mut().filter(|a| !a.is_adopted) {
            self.process.unsent = None;
            let end = automatic.pass_through(controller.as_client_go(), self.process.awaits_reply);
            self.process.handle(now, end);
        }
    }

    fn begin_write(&mut self, now: Instant) {
        let gate = self.process.gate.at(now);
        if gate.admission(gate.term_number) == Admission::Forward {
            self.process.write = AdmittedWrite::InFlight;
        }
    }

    fn call(&mut self, now: Instant, id: CallId, write: Option<Write>) {
        self.process.deliver(now, LeaseInput::Call(id, write.map(Box::new)));
        self.carry_out_outputs(now);
    }

    /// Does for each output what the driver does with real I/O.
    fn carry_out_outputs(&mut self, now: Instant) {
        let is_idle = self.is_idle;
        self.process.change_facts(now, |facts| facts.is_idle = is_idle);
        self.process.deliver(now, LeaseInput::Wake);
        while !self.process.exited {
            let writes = match self.process.write {
                AdmittedWrite::Finished => WritesStatus::Finished,
                AdmittedWrite::InFlight => WritesStatus::InFlight,
                AdmittedWrite::OutcomeUnknown { sent_by } => {
                    WritesStatus::OutcomeUnknown { sent_by }
                }
            };
            match self.process.leases.poll(both_clocks(now), writes) {
                None => return,
                Some(Output::Lease(_, output)) => self.carry_out(output, now),
                Some(Output::Gate(gate_move)) => {
                    let true_term = self.last_opening.as_ref().map(|opening| opening.true_term);
                    let automatic = self.automatic.as_mut().unwrap();
                    self.findings.extend(automatic.move_gate(gate_move, true_term, now));
                }
                Some(Output::Passing(_, instruction)) => {
                    let automatic = self.automatic.as_mut().unwrap();
                    if let Some(request) = automatic.follow(instruction, now, &mut self.findings) {
                        self.process.unsent = Some(request);
                    }
                }
                Some(Output::AdoptionEnded | Output::Watched(..)) => {}
                Some(Output::Exit(_)) => self.process.exited = true,
            }
        }
    }

    fn carry_out(&mut self, output: LeaseOutput, now: Instant) {
        match output {
            LeaseOutput::Event(event, shipped_move) => {
                assert_eq!(shipped_move, (!self.is_automatic()).then(|| gate_move(event)));
                self.process.gate.apply(gate_move(event), now);
                self.inspect_gate(event, now);
            }
            LeaseOutput::Store(stored) => {
                self.stored_term_is_over = stored.ended;
                self.stored = Some(stored);
                self.process.handle(now, Input::Stored(automatic::name(), true));
            }
            LeaseOutput::Answer(id, answer) => self.answer_controller(now, id, *answer),
            LeaseOutput::Send(outgoing) => {
                let request = outgoing.request;
                let is_ending = self.elector().end_reason().is_some();
                if is_ending
                    && matches!(&request, Request::Update(record) if record.holder().is_none())
                {
                    self.inspect_release(now);
                }
                self.process.unsent = Some(request);
            }
            LeaseOutput::Forget => self.end_adoption(now),
            LeaseOutput::Stopped => self.process.exited = true,
            LeaseOutput::Adopted | LeaseOutput::Term { .. } | LeaseOutput::Settled => {}
        }
    }

    fn elector(&self) -> &Elector {
        self.process.elector().unwrap()
    }
}

pub(super) fn both_clocks(instant: Instant) -> Now {
    Now { instant, wall: Timestamp::UNIX_EPOCH + (instant - Instant::ZERO) }
}
