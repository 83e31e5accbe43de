//! One candidate's whole part in the election for one Lease: when to campaign, when to resign,
//! and when the process may exit.
//!
//! After each `handle_*` method, and at [`Elector::wake_at`], call [`Elector::poll_action`] until that
//! returns `None`, and carry out each action before asking for the next.

use std::{ops::Range, time::Duration};

use super::{
    adoption::Adoption,
    controller_session::StoredTerm,
    deposed::Deposed,
    event::{EndReason, Event, Notice},
    joint_gate::Requirement,
    lease_election::{Election, Release, State},
    leases::Process,
    policy::StandbyWrites,
    record::Reply,
    timings::Timings,
    unadopted_lease::WinningWrite,
    virtual_lease::{CallId, Outgoing, VirtualLease},
};
use crate::{
    freeze::{Confirmation, FreezeState, TermStatus},
    gate::WritesStatus,
    k8s::lease::{LeaseAnswer, LeaseResponse, Write},
    support::clock::{Instant, Now},
};

/// Who decides when to campaign, and under which identity.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(Hash))]
pub(super) enum Candidate {
    /// `--lease`: the sidecar campaigns whenever the application is healthy.
    Sidecar { identity: String, exit_on_loss: bool },
    /// `--controller-lease` and automatic mode: the sidecar campaigns when the controller does.
    Controller(Box<VirtualLease>),
}

/// `Event`, `Require` and `Store` come before `Answer`. [`LeaseOutput`](super::LeaseOutput) describes most.
#[derive(Debug)]
pub(super) enum Action {
    Event(Event),
    /// Only an adopted Lease has this.
    Require(Requirement),
    Store(StoredTerm),
    Answer(CallId, Box<LeaseAnswer>),
    Send(Box<Outgoing>),
    Exit(Result<(), TermEnded>),
    Forget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("the term has ended: {0}")]
pub(crate) struct TermEnded(EndReason);

/// Where a Lease stands while it has no term.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BetweenTerms {
    /// It waits for the next claim.
    StandingBy,
    /// It waits for the controller's first renewal since the sidecar has restarted.
    AwaitingRenewal,
    /// Writes are blocked until the controller has learnt that its term is over.
    BlockingWrites,
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(test, derive(Hash))]
pub(crate) struct Elector {
    election: Election,
    candidate: Candidate,
    /// `None` unless the Lease was adopted in automatic mode.
    adoption: Option<Adoption>,
    app_is_healthy: bool,
    /// The controller is to have a freezer, and has none that works.
    lacks_freezer: bool,
    /// After a restart in mid-term, the controller's calls wait for our first read of the Lease,
    /// which may show that the term is over. In an outage they wait only until this time.
    first_read_deadline: Option<Instant>,
    phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    /// Lasts until a shutdown, or until a term ends and the process is to exit with it.
    Running,
    /// Lasts until no claim is in flight and no release is due.
    Stopping(Result<(), TermEnded>),
    /// The election has stopped. We exit when the last write has ended, or at `deadline`.
    Exiting { result: Result<(), TermEnded>, deadline: Instant },
}

impl Elector {
    pub(super) fn new(timings: Timings, candidate: Candidate, now: Instant) -> Self {
        let is_restarted =
            matches!(&candidate, Candidate::Controller(lease) if lease.session().is_restarted());
        let mut elector = Self {
            election: Election::new(timings),
            candidate,
            adoption: None,
            app_is_healthy: true,
            lacks_freezer: false,
            first_read_deadline: is_restarted.then(|| now + timings.first_read_wait()),
            phase: Phase::Running,
        };
        elector.handle_stored(true);
        elector
    }

    /// For automatic mode. Without `won`, `lease` must have the term that an earlier process stored.
    pub(super) fn adopt(
        timings: Timings,
        mut lease: VirtualLease,
        won: Option<WinningWrite>,
        standby_writes: StandbyWrites,
        now: Instant,
    ) -> Self {
        let mut election = Election::new(timings);
        if let Some(won) = won {
            lease.adopt(won, &mut election, now);
        }
        let adoption = Some(Adoption::new(standby_writes));
        Self { election, adoption, ..Self::new(timings, Candidate::Controller(lease.into()), now) }
    }

    pub(crate) fn election(&self) -> &Election {
        &self.election
    }

    /// With `--lease`, the sidecar's. Otherwise the one under which the controller last led.
    pub(crate) fn identity(&self) -> Option<&str> {
        match &self.candidate {
            Candidate::Sidecar { identity, .. } => Some(identity),
            Candidate::Controller(lease) => lease.identity(),
        }
    }

    /// The timings of the present term, or outside a term the configured ones.
    pub(crate) fn timings(&self) -> Timings {
        self.election.timings()
    }

    pub(crate) fn warning(&self) -> Option<&str> {
        self.virtual_lease()?.warning()
    }

    pub(crate) fn app_is_healthy(&self) -> bool {
        self.app_is_healthy
    }

    pub(crate) fn lacks_freezer(&self) -> bool {
        self.lacks_freezer
    }

    /// While this is false, the controller's calls must wait.
    pub(crate) fn accepts_calls(&self) -> bool {
        let has_room = self.virtual_lease().is_none_or(VirtualLease::has_room);
        has_room && self.first_read_deadline.is_none() && !self.is_exiting()
    }

    /// Whether the sidecar restarted in a term that the controller has not renewed since.
    pub(crate) fn is_term_resumable(&self) -> bool {
        self.virtual_lease().is_some_and(|lease| lease.session().is_restarted())
    }

    pub(super) fn is_adopted(&self) -> bool {
        self.adoption.is_some()
    }

    /// An adopted Lease never stands by, since its adoption is over by then.
    pub(crate) fn between_terms(&self) -> BetweenTerms {
        match self.adoption {
            None => BetweenTerms::StandingBy,
            Some(_) if self.is_term_resumable() => BetweenTerms::AwaitingRenewal,
            Some(_) => BetweenTerms::BlockingWrites,
        }
    }

    /// How long a controller takes to exit after a lost term. With `--lease` it is not told, and stays.
    pub(crate) fn deposed_controller_exit(&self) -> Duration {
        self.virtual_lease().map_or(Duration::ZERO, |_| self.timings().deposed_controller_exit())
    }

    pub(crate) fn is_exiting(&self) -> bool {
        matches!(self.phase, Phase::Exiting { .. })
    }

    /// Why the term has ended, until we stand by for the next.
    pub(crate) fn end_reason(&self) -> Option<EndReason> {
        let State::Ended { reason, .. } = self.election.state() else { return None };
        Some(*reason)
    }

    /// When the controller may be running as the leader beside a rival, because we have vouched for it.
    /// `earlier` is the last result. It begins early enough for the kubelet's probe to see it in time.
    pub(crate) fn possible_overlap(
        &self,
        earlier: Option<Range<Instant>>,
    ) -> Option<Range<Instant>> {
        let lease = self.virtual_lease()?;
        match *self.election.state() {
            State::Recovering { since, .. } => {
                Some(since + self.timings().retransmit_overrun()..Instant::NEVER)
            }
            State::Leading { .. } => None,
            _ if !lease.relies_on_our_word() => None,
            State::Ended { at, .. } => {
                Some(at..at + lease.knowledge(&self.election).lease_duration)
            }
            State::Standby { .. } => earlier,
        }
    }

    /// The term, as far as the freezer must know it.
    pub(crate) fn term_status(&self, next_renewal: Option<Range<Instant>>) -> TermStatus {
        if self.virtual_lease().is_some_and(|lease| lease.session().has_exited()) {
            return TermStatus::Released;
        }
        match *self.election.state() {
            State::Leading { until, .. } => TermStatus::Confirmed(Confirmation {
                until,
                renew_deadline: self.timings().renew_deadline(),
                overrun: self.timings().retransmit_overrun(),
                next_renewal,
            }),
            // Only the controller can renew this Lease, which it could not do while frozen.
            State::Recovering { .. } if self.election.only_forwards() => TermStatus::Ended,
            State::Recovering { .. } => TermStatus::Unconfirmed,
            State::Ended { reason, .. } => self.status_of_ended_term(reason),
            State::Standby { .. } => self.status_between_terms(),
        }
    }

    fn status_of_ended_term(&self, reason: EndReason) -> TermStatus {
        match reason {
            EndReason::Released => TermStatus::Released,
            // The gate may stay open for the controller's other Leases, but a rival is leading.
            EndReason::Taken | EndReason::Recreated => TermStatus::Ended,
            // The adoption ends with the term, which must not let a frozen controller run again.
            _ if self.election.is_recovery_off() => TermStatus::Ended,
            _ => self.status_between_terms(),
        }
    }

    /// A controller that may still believe in its last term is killed, unless that term can go on.
    fn status_between_terms(&self) -> TermStatus {
        if self.is_term_resumable() {
            return TermStatus::Unconfirmed;
        }
        let Some(adoption) = &self.adoption else { return TermStatus::Ended };
        if adoption.is_over() {
            return TermStatus::Released;
        }
        // The adoption learns of the term's end from an event. Until it has, we cannot tell whether
        // the controller gave the term up or lost it.
        let is_undecided = adoption.is_holding() && self.election.has_events();
        if is_undecided { TermStatus::Unconfirmed } else { TermStatus::Ended }
    }

    /// `response` is what the apiserver sent, if it sent a Lease or a `Status`.
    pub(super) fn handle_reply(&mut self, now: Now, reply: Reply, response: Option<LeaseResponse>) {
        self.election.handle_reply(now.instant, reply.clone());
        self.first_read_deadline = None;
        if let Candidate::Controller(lease) = &mut self.candidate {
            lease.handle_reply(&mut self.election, now, &reply, response);
        }
    }

    /// `write` is `None` for a read.
    pub(super) fn handle_call(&mut self, now: Instant, id: CallId, write: Option<Write>) {
        if let Some(process) = self.blocked_process() {
            process.note_call();
        }
        if let Some(lease) = self.virtual_lease_mut() {
            lease.handle_call(now, id, write);
        }
    }

    /// Whether the term in the last [`Action::Store`] is on disk.
    pub(super) fn handle_stored(&mut self, is_on_disk: bool) {
        let may_vouch = is_on_disk && !self.election.is_recovery_off();
        if let Some(lease) = self.virtual_lease_mut() {
            lease.allow_vouching(may_vouch);
        }
    }

    pub(super) fn handle_notice(&mut self, now: Instant, notice: Notice) {
        match notice {
            Notice::ControllerHungUp => {
                if let Some(lease) = self.virtual_lease_mut() {
                    lease.session_mut().handle_hang_up();
                    lease.abandon_calls();
                }
            }
            Notice::RenewalWanted => self.election.renew_soon(),
            Notice::RestartNeeded(reason) => self.election.end_term_until_exit(reason, now),
        }
    }

    /// The freezer has shown that every process which could believe in this election's term is gone.
    pub(super) fn handle_controller_exit(&mut self) {
        if let Some(lease) = self.virtual_lease_mut() {
            lease.session_mut().handle_exit();
            lease.abandon_calls();
        }
    }

    pub(super) fn handle_process(&mut self, process: &Process, now: Instant) {
        let freeze_state = process.freezer.map(|freezer| freezer.state);
        self.lacks_freezer = freeze_state == Some(FreezeState::Unavailable);
        self.app_is_healthy = !process.is_unhealthy;
        if process.is_recovery_off {
            self.election.switch_recovery_off(now);
        }
        if process.locks_config_map {
            self.election.only_forward_from_now_on();
        }
        if let Some(adoption) = &mut self.adoption {
            adoption.handle_last_request(process.last_request_at);
        }
        let Some(lease) = self.virtual_lease_mut() else { return };
        lease.session_mut().set_frozen(freeze_state == Some(FreezeState::Frozen));
        if process.is_recovery_off {
            lease.allow_vouching(false);
        }
        if process.watches_lease {
            lease.session_mut().note_watch();
        }
    }

    /// This process has not run for `duration`. Call this before anything else that follows.
    pub(super) fn handle_stall(&mut self, duration: Duration) {
        if let Some(process) = self.blocked_process() {
            process.note_stall(duration);
        }
        if let Some(lease) = self.virtual_lease_mut() {
            lease.session_mut().handle_stall(duration);
        }
    }

    /// Call this before each [`Self::poll_action`], since the action before may have changed the result.
    pub(super) fn handle_surroundings(&mut self, is_idle: bool, has_other_leases: bool) {
        if let Some(adoption) = &mut self.adoption {
            adoption.set_has_other_leases(has_other_leases);
        }
        let has_skipped = self.virtual_lease().is_some_and(VirtualLease::has_skipped_renewal);
        self.election.set_idle(is_idle, has_skipped);
    }

    pub(super) fn handle_shutdown(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Stopping(Ok(()));
        }
    }

    /// While we wait for the writes in flight, the time at which we give up on them. Also call
    /// [`Self::poll_action`] when the last of them ends.
    pub(crate) fn drain_deadline(&self) -> Option<Instant> {
        match (self.phase, self.election.state()) {
            (Phase::Exiting { deadline, .. }, _) => Some(deadline),
            (_, State::Ended { at, release: Release::Draining(_), .. }) => {
                Some(*at + self.timings().release_timeout())
            }
            _ => None,
        }
    }

    /// When [`Self::poll_action`] next has something to do, if nothing happens before then.
    pub(crate) fn wake_at(&self) -> Option<Instant> {
        if let Phase::Exiting { deadline, .. } = self.phase {
            return Some(deadline);
        }
        let session = self.virtual_lease().and_then(VirtualLease::wake_at);
        let adoption = self.adoption.as_ref().and_then(|a| a.ends_at(self.is_controller_gone()));
        let drain = self.drain_deadline();
        let times = [self.election.wake_at(), session, adoption, drain, self.first_read_deadline];
        times.into_iter().flatten().min()
    }

    /// `writes` must have been read from the gate after the previous action was carried out.
    pub(super) fn poll_action(&mut self, now: Now, writes: WritesStatus) -> Option<Action> {
        if let Some(requirement) = self.adoption.as_mut().and_then(Adoption::poll_requirement) {
            return Some(Action::Require(requirement));
        }
        // Once the adoption is over, this Lease no longer closes the gate. Writes keep flowing, so
        // do not wait for them to drain.
        let is_adoption_over = self.adoption.as_ref().is_some_and(Adoption::is_over);
        let writes = if is_adoption_over { WritesStatus::Finished } else { writes };
        let drain_is_over = |deadline| writes != WritesStatus::InFlight || deadline <= now.instant;
        if let Phase::Exiting { result, deadline } = self.phase {
            return drain_is_over(deadline).then_some(Action::Exit(result));
        }

        if self.first_read_deadline.is_some_and(|deadline| deadline <= now.instant) {
            self.first_read_deadline = None;
        }
        self.follow_candidate(now);
        if let Some(output) = self.poll_queued_action(now.instant) {
            return Some(output);
        }
        // Every event has reached the gate by now. So if we have resigned, the gate has stopped
        // admitting writes, and `writes` covers all that it ever admitted.
        if self.drain_deadline().is_some_and(drain_is_over) {
            self.election.end_drain(writes, now.instant);
            return self.poll_queued_action(now.instant);
        }
        if self.can_forget() {
            return Some(Action::Forget);
        }
        if let Phase::Stopping(result) = self.phase
            && self.can_stop()
        {
            let deadline = now.instant + self.timings().release_timeout();
            self.phase = Phase::Exiting { result, deadline };
            self.follow_event(Event::Exiting, now.instant);
            return Some(Action::Event(Event::Exiting));
        }
        let request = self.election.poll_request(now.instant, now.wall.as_microsecond())?;
        let form = self.virtual_lease_mut().and_then(|lease| lease.form_of(&request));
        Some(Action::Send(Box::new(Outgoing { request, form, is_forwarded: false })))
    }

    /// Campaigns or resigns, as the candidate wants.
    fn follow_candidate(&mut self, now: Now) {
        let election = &mut self.election;
        election.tick(now.instant);
        let is_stopping = self.phase != Phase::Running;
        match &mut self.candidate {
            Candidate::Sidecar { identity, exit_on_loss } => {
                let reason_to_resign = if is_stopping {
                    Some(EndReason::Shutdown)
                } else if self.lacks_freezer {
                    Some(EndReason::NoFreezer)
                } else {
                    (!self.app_is_healthy).then_some(EndReason::Unhealthy)
                };
                if let Some(reason) = reason_to_resign {
                    election.campaign(None);
                    election.resign(reason, now.instant);
                } else {
                    election.campaign(Some(identity.clone()));
                }
                if let State::Ended { reason, .. } = *election.state()
                    && reason != EndReason::Withdrawn
                    && *exit_on_loss
                    && !is_stopping
                {
                    self.phase = Phase::Stopping(Err(TermEnded(reason)));
                }
            }
            // A running controller keeps its term through a shutdown of ours: it believes that it
            // leads, and after a release a rival would start beside it.
            Candidate::Controller(lease) => lease.sync(election, now),
        }
    }

    fn poll_queued_action(&mut self, now: Instant) -> Option<Action> {
        if let Some(event) = self.election.poll_event() {
            self.follow_event(event, now);
            return Some(Action::Event(event));
        }
        let Candidate::Controller(lease) = &mut self.candidate else { return None };
        if let Some(adoption) = &mut self.adoption {
            if lease.session().leader().is_none() {
                adoption.handle_stored_term_ended(lease.knowledge(&self.election), now);
            }
            adoption.tick(lease.session().is_gone(), now);
            if let Some(requirement) = adoption.poll_requirement() {
                return Some(Action::Require(requirement));
            }
        }
        if let Some(term) = lease.poll_store() {
            return Some(Action::Store(term));
        }
        if let Some((id, answer)) = lease.poll_answer() {
            if !lease.shows_leadership(&answer)
                && let Some(process) = self.blocked_process()
            {
                process.note_refusal(now);
            }
            return Some(Action::Answer(id, Box::new(answer)));
        }
        lease.poll_forwarded().map(Box::new).map(Action::Send)
    }

    fn follow_event(&mut self, event: Event, now: Instant) {
        let reason = self.end_reason();
        if let (Some(adoption), Candidate::Controller(lease)) =
            (&mut self.adoption, &self.candidate)
        {
            adoption.handle_event(event, reason, lease.knowledge(&self.election), now);
        }
    }

    /// In automatic mode, the process while its writes are refused after a term.
    fn blocked_process(&mut self) -> Option<&mut Deposed> {
        self.adoption.as_mut()?.blocked_process()
    }

    fn is_controller_gone(&self) -> bool {
        self.virtual_lease().is_some_and(|lease| lease.session().is_gone())
    }

    fn can_forget(&self) -> bool {
        let has_calls = self.virtual_lease().is_some_and(VirtualLease::has_calls);
        self.adoption.as_ref().is_some_and(Adoption::is_over) && self.can_stop() && !has_calls
    }

    /// False while a claim is in flight, which may leave the Lease held by a process that has
    /// exited, and while a release is due.
    fn can_stop(&self) -> bool {
        match self.election.state() {
            State::Standby { .. } => !self.election.is_writing(),
            State::Ended { release, .. } => {
                matches!(release, Release::Done | Release::AwaitingExit(_))
            }
            State::Leading { .. } | State::Recovering { .. } => true,
        }
    }

    fn virtual_lease(&self) -> Option<&VirtualLease> {
        match &self.candidate {
            Candidate::Sidecar { .. } => None,
            Candidate::Controller(lease) => Some(lease),
        }
    }

    fn virtual_lease_mut(&mut self) -> Option<&mut VirtualLease> {
        match &mut self.candidate {
            Candidate::Sidecar { .. } => None,
            Candidate::Controller(lease) => Some(lease),
        }
    }
}
