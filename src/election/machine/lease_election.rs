//! client-go's leader election on one Lease, with the recovery mode of KEP-6361.
//!
//! The caller sends each request from [`Election::poll_request`], and passes the result to
//! [`Election::handle_reply`] within [`Timings::attempt_timeout`]. At most one request is in
//! flight. The time passed in never goes backwards. A controller's own calls become requests through
//! the methods in [`forwarding`].
//!
//! Why no two gates are open at once: a holder's gate closes one renew deadline after it *sent*
//! its last successful renewal. A rival starts counting when it *receives* that renewal's record,
//! which is later, and counts a lease duration, which is longer. Its claim is conditional on the
//! record's version, so it fails if the holder has renewed since.

mod forwarding;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use serde_json::Value;

use super::{
    event::{EndReason, Event},
    observed_lease::ObservedLease,
    record::{
        Acquisition, LeaseRecord, MICROS_PER_SECOND, Reply, Request, Term, WallMicros,
        WriteFingerprint,
    },
    timings::{Recovery, Timings},
};
use crate::{gate::WritesStatus, support::clock::Instant};

/// How soon to try again when no server was reached, since such a try costs the apiserver nothing.
const REDIAL_INTERVAL: Duration = Duration::from_millis(200);
/// The `leaseDurationSeconds` that client-go writes into a released Lease.
pub(super) const RELEASED_DURATION: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum State {
    /// We hold no term. This lasts until a claim succeeds.
    Standby {
        /// Our last claim, which may have committed although we got no answer.
        claim: Option<Acquisition>,
    },
    /// The gate is open until `until`. Each renewal moves that time.
    Leading { term: Term, until: Instant },
    /// The gate is closed. This lasts until a renewal, a read that shows the term to be over, the
    /// recovery deadline, or [`Election::resign`].
    Recovering { term: Term, since: Instant },
    /// The term is over. This lasts until the release is done and [`Timings::cooldown`] has passed.
    Ended { reason: EndReason, at: Instant, release: Release },
}

/// How far the release of the Lease has come, after a term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Release {
    /// We resigned, and writes may still be in flight. This lasts until [`Election::end_drain`].
    Draining(Term),
    /// A write with an unknown outcome is given until this time to commit.
    Delayed { term: Term, until: Instant },
    /// We are clearing the holder. This lasts until that succeeds, or until `deadline`.
    Sending { term: Term, deadline: Instant },
    /// The Lease is released, is somebody else's, or is left to expire.
    Done,
}

/// The request that is in flight.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Attempt {
    sent: Instant,
    purpose: Purpose,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Purpose {
    Read,
    /// A claim, a renewal or a release. If it succeeds, we renew after `next_renewal_in`.
    Write {
        acquisition: Acquisition,
        next_renewal_in: Duration,
    },
    /// A write that neither begins, extends nor releases a term.
    Edit,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Election {
    /// The timings of the present term, or outside a term the configured ones.
    timings: Timings,
    /// The timings from the flags. A standby always uses these to decide when it may claim.
    configured_timings: Timings,
    state: State,
    /// The identity to campaign under, if any.
    identity: Option<String>,
    /// `None` until the first answer.
    observed: Option<ObservedLease>,
    /// What we observed may be out of date, so the next request is a read.
    must_read: bool,
    last_write_conflicted: bool,
    /// The last attempt got no answer, or an error that says nothing about the Lease.
    is_failing: bool,
    /// The `renewTime` of our last acknowledged write. Within a term it never goes back, unless etcd
    /// was restored.
    earliest_renewal: WallMicros,
    /// Our last acknowledged claim, renewal or release.
    last_written: Option<WriteFingerprint>,
    /// The `acquireTime` of our last term.
    last_acquire_time: WallMicros,
    /// The Lease as it was before somebody deleted it in our term.
    deleted_document: Arc<Value>,
    claims_suspended: bool,
    /// We neither renew nor release unless the controller does.
    only_forwards: bool,
    attempt: Option<Attempt>,
    /// When to send the next request, unless that is a renewal.
    next_attempt: Instant,
    next_renewal: Instant,
    events: VecDeque<Event>,
}

impl Election {
    pub(super) fn new(timings: Timings) -> Self {
        Self {
            timings,
            configured_timings: timings,
            state: State::Standby { claim: None },
            identity: None,
            observed: None,
            must_read: true,
            last_write_conflicted: false,
            is_failing: false,
            earliest_renewal: WallMicros::MIN,
            last_written: None,
            last_acquire_time: 0,
            deleted_document: Arc::default(),
            claims_suspended: false,
            only_forwards: false,
            attempt: None,
            next_attempt: Instant::ZERO,
            next_renewal: Instant::ZERO,
            events: VecDeque::new(),
        }
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    pub(crate) fn timings(&self) -> Timings {
        self.timings
    }

    /// Our term, while leading or recovering.
    pub(crate) fn term(&self) -> Option<&Term> {
        match &self.state {
            State::Leading { term, .. } | State::Recovering { term, .. } => Some(term),
            State::Standby { .. } | State::Ended { .. } => None,
        }
    }

    /// The Lease as last seen.
    pub(crate) fn record(&self) -> Option<&LeaseRecord> {
        self.observed.as_ref()?.record()
    }

    /// When the apiserver last showed us the Lease, or said that there is none.
    pub(crate) fn last_contact(&self) -> Option<Instant> {
        self.observed.as_ref().map(ObservedLease::seen_at)
    }

    /// Whether a claim could be sent now.
    pub(crate) fn is_claimable(&self, now: Instant) -> bool {
        let recently_read =
            self.observed.as_ref().is_some_and(|o| o.is_recent(now, &self.configured_timings));
        recently_read && self.claimable_at().is_some_and(|at| at <= now)
    }

    /// Brings the next attempt forward, if the last one has failed.
    pub(super) fn retry_at_once(&mut self, now: Instant) {
        if self.must_read {
            self.next_attempt = self.next_attempt.min(now);
        }
    }

    /// Whether a claim, a renewal or a release is in flight.
    pub(super) fn is_writing(&self) -> bool {
        self.attempt
            .as_ref()
            .is_some_and(|attempt| matches!(attempt.purpose, Purpose::Write { .. }))
    }

    /// Sets the identity under which to claim the Lease. A term in progress is not affected.
    pub(super) fn campaign(&mut self, identity: Option<String>) {
        self.identity = identity;
    }

    /// While claims are suspended, the Lease never counts as claimable.
    pub(super) fn suspend_claims(&mut self, suspended: bool) {
        self.claims_suspended = suspended;
    }

    /// Takes up a term that an earlier process held. The gate stays closed until it is renewed.
    /// The recovery deadline counts from `since`.
    pub(super) fn resume(&mut self, term: Term, since: Instant, now: Instant) {
        self.enter(State::Recovering { term, since }, Event::Resumed);
        self.must_read = true;
        self.next_attempt = now;
        self.next_renewal = now;
    }

    /// Ends the term, if there is one. [`Self::end_drain`] must follow.
    pub(super) fn resign(&mut self, reason: EndReason, now: Instant) {
        self.tick(now);
        if let Some(term) = self.term().cloned() {
            let release = Release::Draining(term);
            self.enter(State::Ended { reason, at: now, release }, Event::Resigned);
        }
    }

    /// Stops waiting for the writes of the term that we resigned. The event resets their sockets,
    /// so none can reach the apiserver after `now`.
    pub(super) fn end_drain(&mut self, writes: WritesStatus, now: Instant) {
        let State::Ended { release, reason, .. } = &mut self.state else { return };
        let Release::Draining(term) = release else { return };
        if self.only_forwards && *reason != EndReason::Released {
            *release = Release::Done;
            self.events.push_back(Event::DrainEnded { is_release_delayed: false });
            return;
        }
        let until = match writes {
            WritesStatus::Finished => now,
            WritesStatus::InFlight => now + self.timings.release_delay(),
            WritesStatus::OutcomeUnknown { sent_by } => {
                sent_by.min(now) + self.timings.release_delay()
            }
        };
        *release = Release::Delayed { term: term.clone(), until };
        self.events.push_back(Event::DrainEnded { is_release_delayed: now < until });
        self.tick(now);
    }

    /// Applies every deadline that has passed.
    pub(super) fn tick(&mut self, now: Instant) {
        while let Some(deadline) = self.state_deadline()
            && deadline <= now
        {
            match &mut self.state {
                State::Leading { .. } if self.timings.recovery() == Recovery::Off => {
                    self.lose(EndReason::RenewDeadline, now);
                }
                State::Leading { term, .. } => {
                    let recovering = State::Recovering { term: term.clone(), since: deadline };
                    self.enter(recovering, Event::RenewDeadlinePassed);
                }
                State::Recovering { .. } => self.lose(EndReason::RecoveryDeadline, now),
                State::Ended { release: Release::Done, .. } => {
                    self.timings = self.configured_timings;
                    self.enter(State::Standby { claim: None }, Event::StandingBy);
                }
                State::Ended { release, .. } => {
                    *release = match release {
                        Release::Delayed { term, .. } => {
                            self.next_attempt = now;
                            let deadline = now + self.timings.release_timeout();
                            Release::Sending { term: term.clone(), deadline }
                        }
                        _ => Release::Done,
                    };
                }
                State::Standby { .. } => return,
            }
        }
    }

    /// When [`Self::tick`] or [`Self::poll_request`] next has something to do.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        if self.attempt.is_some() {
            return self.state_deadline();
        }
        [self.state_deadline(), Some(self.next_request_at())].into_iter().flatten().min()
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub(super) fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The request to send now, if any. `wall` is for the Lease's timestamps.
    pub(super) fn poll_request(&mut self, now: Instant, wall: WallMicros) -> Option<Request> {
        self.tick(now);
        if self.attempt.is_some() || now < self.next_request_at() {
            return None;
        }
        let acquisition = if self.must_read { None } else { self.acquisition_to_write(now, wall) };
        let Some(acquisition) = acquisition else { return Some(self.begin_read(now)) };
        let is_release = acquisition.holder.is_empty();
        let duration = if is_release { RELEASED_DURATION } else { self.timings.lease_duration() };
        let mut record = LeaseRecord { acquisition, renewed: wall, duration, ..Default::default() };
        if let (Some(_), Some(last)) = (self.term(), self.record()) {
            // A rival that saw a `renewTime` twice would miss the renewals in between.
            if wall <= last.renewed {
                record.renewed = last.renewed + MICROS_PER_SECOND;
            }
            record.duration = self.timings.duration_to_write(last.duration);
        }
        Some(self.begin_write(now, record, self.timings.renewal_period()))
    }

    fn begin_read(&mut self, now: Instant) -> Request {
        self.attempt = Some(Attempt { sent: now, purpose: Purpose::Read });
        Request::Read
    }

    /// Begins a claim, a renewal or a release.
    fn begin_write(
        &mut self,
        now: Instant,
        record: LeaseRecord,
        next_renewal_in: Duration,
    ) -> Request {
        let acquisition = record.acquisition.clone();
        if let State::Standby { claim } = &mut self.state {
            *claim = Some(acquisition.clone());
        }
        let purpose = Purpose::Write { acquisition, next_renewal_in };
        self.attempt = Some(Attempt { sent: now, purpose });
        self.conditional_write(record)
    }

    /// A request that writes `record` only if the Lease is still as we last saw it.
    fn conditional_write(&self, record: LeaseRecord) -> Request {
        match self.record().cloned() {
            Some(LeaseRecord { uid, version, document, .. }) => {
                Request::Update(LeaseRecord { uid, version, document, ..record })
            }
            None => {
                let document = self.deleted_document.clone();
                let (uid, version) = Default::default();
                Request::Create(LeaseRecord { uid, version, document, ..record })
            }
        }
    }

    pub(super) fn handle_reply(&mut self, now: Instant, reply: Reply) {
        // Deadlines come first, so that a success after the recovery deadline finds the term ended.
        self.tick(now);
        let Some(Attempt { sent, purpose }) = self.attempt.take() else { return };
        self.next_attempt = sent + self.timings.retry_period();
        let is_recreating = self.term().is_some() && self.record().is_none();
        // A claim that was refused is not ours, even if a rival has written the very same.
        if let (Reply::Conflict | Reply::Invalid, State::Standby { claim }) =
            (&reply, &mut self.state)
        {
            *claim = None;
        }
        match (reply, purpose) {
            (Reply::Found(record), Purpose::Write { acquisition, next_renewal_in })
                if record.acquisition == acquisition =>
            {
                self.next_renewal = sent + next_renewal_in;
                if is_recreating {
                    self.handle_recreated(&record, now);
                }
                self.handle_written(record, sent, now);
            }
            (Reply::Found(record), Purpose::Read) => self.handle_read(Some(record), now),
            (Reply::Missing, Purpose::Read) => self.handle_read(None, now),
            (Reply::Found(record), Purpose::Edit) => self.handle_edited(record, now),
            (Reply::Missing, Purpose::Edit) => self.handle_deleted(now),
            (Reply::Invalid, _) => self.next_attempt = now,
            (Reply::Conflict, Purpose::Write { .. }) if is_recreating => {
                self.must_read = true;
                self.lose(EndReason::Recreated, now);
            }
            (Reply::Conflict, _) => {
                // Only the first conflict in a row is retried at once, or a Lease that somebody
                // keeps editing would make us spin.
                if !self.last_write_conflicted {
                    self.next_attempt = now;
                }
                self.last_write_conflicted = true;
                self.must_read = true;
            }
            (failure, purpose) => self.handle_failure(&failure, &purpose, sent, now),
        }
    }

    fn handle_failure(&mut self, failure: &Reply, purpose: &Purpose, sent: Instant, now: Instant) {
        self.must_read = true;
        self.is_failing = true;
        self.next_renewal = self.next_renewal.min(now);
        if *failure == Reply::Unreachable {
            self.next_attempt = self.next_attempt.min(sent + REDIAL_INTERVAL);
        }
        // Our write failed, so the holder's renewals may be failing too. Give it time to renew
        // before we claim again.
        if let (Purpose::Write { .. }, Some(observed)) = (purpose, &mut self.observed) {
            match failure {
                Reply::Unreachable => {
                    observed.give_holder_remaining_grace(now, &self.configured_timings)
                }
                _ => observed.give_holder_full_grace(now, &self.configured_timings),
            }
        }
    }

    /// We have created the Lease again after somebody deleted it in our term. The term goes on only
    /// if the gate has been open all the while.
    fn handle_recreated(&mut self, record: &LeaseRecord, now: Instant) {
        match &mut self.state {
            State::Leading { term, .. } => *term = record.term(),
            _ => self.lose(EndReason::Deleted, now),
        }
    }

    /// A claim, a renewal or a release that was sent at `sent` has succeeded.
    fn handle_written(&mut self, record: LeaseRecord, sent: Instant, now: Instant) {
        let term = record.term();
        self.earliest_renewal = record.renewed;
        self.last_written = Some(record.fingerprint());
        self.deleted_document = Arc::default();
        self.observe(Some(record), now);
        self.last_write_conflicted = false;

        let until = sent + self.timings.renew_deadline();
        let is_renewal = self.term() == Some(&term);
        let still_campaigning = self.identity.as_ref() == Some(&term.acquisition.holder);
        match &mut self.state {
            State::Ended { release: release @ Release::Sending { .. }, .. } => {
                if term.acquisition.holder.is_empty() {
                    *release = Release::Done;
                } else {
                    // This answers a renewal from before we resigned, so the release is still due.
                    self.next_attempt = now;
                }
            }
            // An answer that comes this late says nothing about who holds the Lease now.
            _ if until <= now => {}
            State::Standby { claim: Some(_) } if still_campaigning => {
                self.last_acquire_time = term.acquisition.acquired;
                self.enter(State::Leading { term, until }, Event::Acquired { until });
            }
            // We have stopped campaigning, so release the Lease without opening the gate.
            State::Standby { claim: Some(_) } => {
                let release = Release::Draining(term);
                let ended = State::Ended { reason: EndReason::Withdrawn, at: now, release };
                self.enter(ended, Event::Resigned);
            }
            _ if is_renewal => {
                let was_recovering = matches!(self.state, State::Recovering { .. });
                self.enter(
                    State::Leading { term, until },
                    Event::Renewed { until, was_recovering },
                );
            }
            _ => {}
        }
    }

    /// A read has succeeded. That never opens the gate: only a write proves that we hold the Lease.
    fn handle_read(&mut self, record: Option<LeaseRecord>, now: Instant) {
        if record.is_none() && matches!(self.state, State::Leading { .. }) {
            self.prepare_to_recreate(now);
            return;
        }
        let is_restored = record.as_ref().is_some_and(|record| self.shows_restore(record));
        self.observe(record, now);
        if is_restored {
            self.lose(EndReason::EtcdRestored, now);
            return;
        }
        let term = match &self.state {
            State::Leading { term, .. }
            | State::Recovering { term, .. }
            | State::Ended { release: Release::Draining(term), .. }
            | State::Ended { release: Release::Delayed { term, .. }, .. }
            | State::Ended { release: Release::Sending { term, .. }, .. } => term,
            State::Standby { .. } | State::Ended { release: Release::Done, .. } => return,
        };
        match (self.observed_end_of(term), &mut self.state) {
            (Some(_), State::Ended { release, .. }) => {
                *release = Release::Done;
                self.events.push_back(Event::Lost);
            }
            (Some(reason), _) => self.lose(reason, now),
            // The Lease is still ours, so the release can follow at once.
            (None, State::Ended { release: Release::Sending { .. }, .. }) => {
                self.next_attempt = now
            }
            (None, _) => {}
        }
    }

    /// The Lease was deleted while the gate is open, so the next request creates it, as client-go's does.
    fn prepare_to_recreate(&mut self, now: Instant) {
        if let Some(record) = self.record() {
            self.deleted_document = record.document.clone();
        }
        // The deleted Lease was ours, so there is no holder to wait for.
        self.observed = None;
        self.observe(None, now);
        self.next_renewal = now;
    }

    /// Whether a read during our term shows the Lease as it was before a write that succeeded.
    /// The controller's caches then hold changes that the cluster no longer has.
    fn shows_restore(&self, record: &LeaseRecord) -> bool {
        let Some(term) = self.term() else { return false };
        let has_earlier_version = self.record().is_some_and(|last| record.precedes(last));
        let has_earlier_renewal = record.term() == *term && record.renewed < self.earliest_renewal;
        has_earlier_version || has_earlier_renewal
    }

    /// Why `term` is over, if the Lease as last seen shows that it is.
    pub(super) fn observed_end_of(&self, term: &Term) -> Option<EndReason> {
        match self.observed.as_ref()?.record() {
            None => Some(EndReason::Deleted),
            Some(record) if record.uid != term.uid => Some(EndReason::Recreated),
            Some(record) if record.acquisition != term.acquisition => Some(EndReason::Taken),
            Some(record) if record.coordinated => Some(EndReason::Coordinated),
            Some(_) => None,
        }
    }

    /// When the present state runs out.
    fn state_deadline(&self) -> Option<Instant> {
        match &self.state {
            State::Standby { .. } | State::Ended { release: Release::Draining(_), .. } => None,
            State::Leading { until, .. } => Some(*until),
            State::Recovering { since, .. } => match self.timings.recovery() {
                Recovery::Within(limit) => Some(*since + limit),
                Recovery::Unlimited => None,
                // With recovery off, only a resumed term is ever in this state.
                Recovery::Off => Some(*since + self.timings.renew_deadline()),
            },
            State::Ended { release: Release::Delayed { until, .. }, .. } => Some(*until),
            State::Ended { release: Release::Sending { deadline, .. }, .. } => Some(*deadline),
            // A controller that has released the Lease has no writes left to retry.
            State::Ended { at, release: Release::Done, reason: EndReason::Released } => Some(*at),
            State::Ended { at, release: Release::Done, .. } => Some(*at + self.timings.cooldown()),
        }
    }

    /// A candidate claims the Lease as soon as it expires, without waiting for its next attempt.
    fn next_request_at(&self) -> Instant {
        if self.has_renewals_to_send() && !self.must_read {
            return self.next_renewal;
        }
        match self.claimable_at() {
            Some(at) if self.identity.is_some() => at.min(self.next_attempt),
            _ => self.next_attempt,
        }
    }

    /// Creating a deleted Lease again counts as a renewal.
    fn has_renewals_to_send(&self) -> bool {
        self.term().is_some() && (!self.only_forwards || self.record().is_none())
    }

    /// When a standby may claim the Lease, if it stays as last seen.
    pub(super) fn claimable_at(&self) -> Option<Instant> {
        let State::Standby { claim } = &self.state else { return None };
        if self.must_read || self.claims_suspended {
            return None;
        }
        self.observed.as_ref()?.claimable_at(claim.as_ref(), &self.configured_timings)
    }

    /// What the next request is to write, or `None` if it is to be a read.
    fn acquisition_to_write(&self, now: Instant, wall: WallMicros) -> Option<Acquisition> {
        match &self.state {
            // Only an open gate lets us create a deleted Lease again.
            State::Recovering { .. } if self.record().is_none() => None,
            State::Leading { term, .. } | State::Recovering { term, .. } => {
                self.has_renewals_to_send().then(|| term.acquisition.clone())
            }
            State::Ended { release: Release::Sending { term, .. }, .. } => {
                Some(Acquisition { holder: String::new(), acquired: wall, ..term.acquisition })
            }
            State::Standby { claim } if self.is_claimable(now) => {
                let holder = self.identity.clone()?;
                let Some(LeaseRecord { acquisition: current, .. }) = self.record() else {
                    return Some(Acquisition { holder, transitions: 0, acquired: wall });
                };
                // Our last claim committed although we got no answer, so write the same again.
                if claim.as_ref() == Some(current) && current.holder == holder {
                    return Some(current.clone());
                }
                let transitions = current.transitions.saturating_add(1);
                Some(Acquisition { holder, transitions, acquired: wall })
            }
            State::Standby { .. } | State::Ended { .. } => None,
        }
    }

    fn observe(&mut self, record: Option<LeaseRecord>, now: Instant) {
        self.must_read = false;
        self.is_failing = false;
        match &mut self.observed {
            Some(observed) => observed.update(record, now, &self.configured_timings),
            None => self.observed = Some(ObservedLease::first(record, now)),
        }
    }

    fn lose(&mut self, reason: EndReason, now: Instant) {
        self.enter(State::Ended { reason, at: now, release: Release::Done }, Event::Lost);
    }

    fn enter(&mut self, state: State, event: Event) {
        self.state = state;
        self.events.push_back(event);
    }
}
