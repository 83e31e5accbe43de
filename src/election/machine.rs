//! The Lease election of client-go, with the recovery mode of KEP-6361, as a pure state machine.
//!
//! A driver calls [`Election::poll_request`], performs the request, and reports the result to
//! [`Election::handle_reply`]; it also calls [`Election::tick`] at [`Election::wake_at`]. At most
//! one request is out at a time, and the driver gives up on it after
//! [`Timings::attempt_timeout`]. The time passed in never goes backwards.
//!
//! Why no two gates are open at once: a holder's gate closes one renew deadline after it *sent*
//! its last successful renewal. A rival starts counting when it *receives* that renewal's record,
//! which is later, and counts a lease duration, which is longer. Its claim is conditional on the
//! record's version, so it fails if the holder has renewed since.

pub(crate) mod controller_session;
mod observed_lease;
#[cfg(test)]
mod tests;
mod timings;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::observed_lease::ObservedLease;
pub(crate) use self::timings::{Recovery, Timings};
use crate::support::clock::Instant;

/// How soon to try again when nothing answered, which costs the apiserver nothing.
const REDIAL: Duration = Duration::from_millis(200);

/// A wall-clock time in microseconds. Compared with others for equality, never with a clock.
pub(crate) type WallMicros = i64;

/// One unbroken hold on the Lease. Renewals keep all of it, and every takeover changes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Acquisition {
    /// Empty in a released Lease.
    pub(crate) holder: String,
    pub(crate) transitions: i32,
    pub(crate) acquired: WallMicros,
}

/// A term on one incarnation of the Lease.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Term {
    pub(crate) uid: String,
    #[serde(rename = "term")]
    pub(crate) acquisition: Acquisition,
}

/// What matters of a Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct LeaseRecord {
    pub(crate) uid: String,
    pub(crate) version: String,
    pub(crate) acquisition: Acquisition,
    pub(crate) renewed: WallMicros,
    pub(crate) duration: Duration,
    /// It has a `strategy` or a `preferredHolder`.
    pub(crate) coordinated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Request {
    Read,
    Create(LeaseRecord),
    /// Conditional on the record's `uid` and `version`.
    Update(LeaseRecord),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reply {
    /// The Lease as read, or as written.
    Found(LeaseRecord),
    /// A read found no Lease.
    Missing,
    /// A write's condition did not hold.
    Conflict,
    /// The server answered with an error, or too slowly. A write may still commit.
    Failed,
    /// No connection could be made, or it broke. A write may still commit.
    Unreachable,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum State {
    /// Left when a claim succeeds.
    Standby {
        /// Our last claim, which may have committed without our hearing of it.
        claim: Option<Acquisition>,
    },
    /// The gate is open. Left at `until`, unless a renewal moves that.
    Leading { term: Term, until: Instant },
    /// The gate is closed. Left by a renewal, a sign that the term is over, the recovery
    /// deadline, or [`Election::resign`].
    Recovering { term: Term, since: Instant },
    /// Left for standby once the parting is done and [`Timings::cooldown`] has passed.
    Ended { why: EndReason, at: Instant, parting: Release },
}

/// What is left to do for the Lease after a term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Release {
    /// We resigned, and wait for [`Election::settled`].
    AwaitingWrites(Term),
    Sending {
        term: Term,
        give_up: Instant,
    },
    Done,
}

/// Why a term ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum EndReason {
    #[error("the Lease changed hands")]
    Taken,
    #[error("the Lease was deleted")]
    Deleted,
    #[error("the Lease was deleted and created again")]
    Recreated,
    #[error("the Lease went over to coordinated leader election, which is not supported")]
    Coordinated,
    #[error("the Lease was not renewed within the renew deadline, and recovery is switched off")]
    RenewDeadline,
    #[error("the Lease was not renewed within the recovery deadline")]
    RecoveryDeadline,
    #[error("the sidecar is shutting down")]
    Shutdown,
    #[error("the application's health check fails")]
    Unhealthy,
    #[error("the controller released its Lease")]
    Released,
    #[error("the controller stopped renewing its Lease")]
    ControllerSilent,
    #[error("the controller hung up and did not come back")]
    ControllerDisconnected,
    #[error("the claim was withdrawn before it succeeded")]
    Withdrawn,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Attempt {
    sent: Instant,
    /// The term that it writes, unless it is a read.
    writes: Option<Acquisition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Election {
    timings: Timings,
    state: State,
    /// The identity to campaign under, if any.
    candidate: Option<String>,
    observed: Option<ObservedLease>,
    /// The observed may be out of date, so the next request is a read.
    stale: bool,
    /// The last write met a conflict. Only the first in a row is retried at once.
    conflicted: bool,
    attempt: Option<Attempt>,
    next_attempt: Instant,
}

impl Election {
    pub(crate) fn new(timings: Timings) -> Self {
        Self {
            timings,
            state: State::Standby { claim: None },
            candidate: None,
            observed: None,
            stale: true,
            conflicted: false,
            attempt: None,
            next_attempt: Instant::ZERO,
        }
    }

    pub(crate) fn state(&self) -> &State {
        &self.state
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

    pub(crate) fn last_contact(&self) -> Option<Instant> {
        self.observed.as_ref().map(ObservedLease::at)
    }

    /// Whether a claim could be sent now.
    pub(crate) fn is_claimable(&self, now: Instant) -> bool {
        let recently_read = self.observed.as_ref().is_some_and(|s| s.is_recent(now, &self.timings));
        recently_read && self.claimable_at().is_some_and(|at| at <= now)
    }

    /// Whether a write of ours is out.
    pub(crate) fn is_writing(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.writes.is_some())
    }

    /// Sets the identity under which to claim the Lease. A term in progress is not affected.
    pub(crate) fn campaign(&mut self, identity: Option<String>) {
        self.candidate = identity;
    }

    /// Takes up a term that an earlier process held. The gate stays closed until it is renewed.
    pub(crate) fn resume(&mut self, term: Term, now: Instant) {
        self.state = State::Recovering { term, since: now };
        self.stale = true;
        self.next_attempt = now;
    }

    /// Ends the term, if there is one. [`Self::settled`] must follow.
    pub(crate) fn resign(&mut self, why: EndReason, now: Instant) {
        self.tick(now);
        if let Some(term) = self.term().cloned() {
            self.state = State::Ended { why, at: now, parting: Release::AwaitingWrites(term) };
        }
    }

    /// No write of the resigned term is in flight any more. With `release`, the Lease is handed
    /// back; without, it is left to expire.
    pub(crate) fn settled(&mut self, release: bool, now: Instant) {
        if let State::Ended { parting, .. } = &mut self.state
            && let Release::AwaitingWrites(term) = parting
        {
            let give_up = now + self.timings.release_timeout();
            let releasing = Release::Sending { term: term.clone(), give_up };
            *parting = if release { releasing } else { Release::Done };
            self.next_attempt = now;
        }
    }

    /// Applies every deadline that has passed.
    pub(crate) fn tick(&mut self, now: Instant) {
        while let Some(deadline) = self.deadline().filter(|&deadline| deadline <= now) {
            match &mut self.state {
                State::Leading { .. } if self.timings.recovery() == Recovery::Off => {
                    self.end(EndReason::RenewDeadline, now);
                }
                State::Leading { term, .. } => {
                    self.state = State::Recovering { term: term.clone(), since: deadline };
                }
                State::Recovering { .. } => self.end(EndReason::RecoveryDeadline, now),
                State::Ended { parting: Release::Done, .. } | State::Standby { .. } => {
                    self.state = State::Standby { claim: None };
                }
                State::Ended { parting, .. } => *parting = Release::Done,
            }
        }
    }

    /// When [`Self::tick`] or [`Self::poll_request`] next has something to do.
    pub(crate) fn wake_at(&self) -> Option<Instant> {
        let request = self.attempt.is_none().then_some(self.next_attempt);
        let claim = request.and(self.candidate.as_ref()).and_then(|_| self.claimable_at());
        [self.deadline(), request, claim].into_iter().flatten().min()
    }

    /// The request to send now, if any. `stamp` is the wall clock, for the Lease's timestamps.
    pub(crate) fn poll_request(&mut self, now: Instant, stamp: WallMicros) -> Option<Request> {
        self.tick(now);
        let may_claim = self.candidate.is_some() && self.claimable_at().is_some_and(|at| at <= now);
        if self.attempt.is_some() || (now < self.next_attempt && !may_claim) {
            return None;
        }
        let writes = if self.stale { None } else { self.term_to_write(now, stamp) };
        self.attempt = Some(Attempt { sent: now, writes: writes.clone() });
        let Some(acquisition) = writes else { return Some(Request::Read) };
        if let State::Standby { claim } = &mut self.state {
            *claim = Some(acquisition.clone());
        }
        let released = acquisition.holder.is_empty();
        let duration =
            if released { Duration::from_secs(1) } else { self.timings.lease_duration() };
        let written = |base| LeaseRecord { acquisition, renewed: stamp, duration, ..base };
        Some(match self.record() {
            Some(record) => Request::Update(written(record.clone())),
            None => Request::Create(written(LeaseRecord::default())),
        })
    }

    pub(crate) fn handle_reply(&mut self, now: Instant, reply: Reply) {
        // First, so that a success after the recovery deadline finds the term ended.
        self.tick(now);
        let Some(Attempt { sent, writes }) = self.attempt.take() else { return };
        self.next_attempt = sent + self.timings.retry_period();
        match (reply, writes) {
            (Reply::Found(record), Some(acquisition)) if record.acquisition == acquisition => {
                self.conflicted = false;
                let term = Term { uid: record.uid.clone(), acquisition };
                self.observe(Some(record), now);
                self.wrote(term, sent, now);
            }
            (Reply::Found(record), None) => self.read(Some(record), now),
            (Reply::Missing, None) => self.read(None, now),
            (Reply::Conflict, _) => {
                self.stale = true;
                if !std::mem::replace(&mut self.conflicted, true) {
                    self.next_attempt = now;
                }
            }
            (failure, writes) => {
                self.stale = true;
                if failure == Reply::Unreachable {
                    self.next_attempt = self.next_attempt.min(sent + REDIAL);
                }
                // If we cannot write, then perhaps neither can the holder.
                if let Some(observed) = self.observed.as_mut().filter(|_| writes.is_some()) {
                    observed.defer_to_holder(now, &self.timings);
                }
            }
        }
    }

    /// When the present state runs out.
    fn deadline(&self) -> Option<Instant> {
        match &self.state {
            State::Standby { .. } | State::Ended { parting: Release::AwaitingWrites(_), .. } => {
                None
            }
            State::Leading { until, .. } => Some(*until),
            State::Recovering { since, .. } => match self.timings.recovery() {
                Recovery::Within(limit) => Some(*since + limit),
                Recovery::Unlimited => None,
                // Only a resumed term recovers with recovery off.
                Recovery::Off => Some(*since + self.timings.renew_deadline()),
            },
            State::Ended { parting: Release::Sending { give_up, .. }, .. } => Some(*give_up),
            State::Ended { at, parting: Release::Done, .. } => Some(*at + self.timings.cooldown()),
        }
    }

    /// When a standby may claim the Lease, if it stays as last seen.
    fn claimable_at(&self) -> Option<Instant> {
        let State::Standby { claim } = &self.state else { return None };
        self.observed.as_ref().filter(|_| !self.stale)?.claimable_at(claim.as_ref(), &self.timings)
    }

    fn term_to_write(&self, now: Instant, stamp: WallMicros) -> Option<Acquisition> {
        let seen = self.record().map(|record| &record.acquisition);
        match &self.state {
            State::Leading { term, .. } | State::Recovering { term, .. } => {
                Some(term.acquisition.clone())
            }
            State::Ended { parting: Release::Sending { term, .. }, .. } => {
                Some(Acquisition { holder: String::new(), acquired: stamp, ..term.acquisition })
            }
            State::Standby { claim } if self.is_claimable(now) => {
                let holder = self.candidate.clone()?;
                let landed = seen.filter(|&t| Some(t) == claim.as_ref() && t.holder == holder);
                let transitions =
                    seen.map_or(0, |acquisition| acquisition.transitions.saturating_add(1));
                Some(landed.cloned().unwrap_or(Acquisition {
                    holder,
                    transitions,
                    acquired: stamp,
                }))
            }
            State::Standby { .. } | State::Ended { .. } => None,
        }
    }

    /// A write of ours succeeded.
    fn wrote(&mut self, term: Term, sent: Instant, now: Instant) {
        let claimed = matches!(self.state, State::Standby { claim: Some(_) });
        if claimed || self.term() == Some(&term) {
            let wanted = self.candidate.as_ref() == Some(&term.acquisition.holder);
            let until = sent + self.timings.renew_deadline();
            // A success that comes too late says nothing about who holds the Lease now.
            if until > now {
                self.state = State::Leading { term, until };
                if claimed && !wanted {
                    self.resign(EndReason::Withdrawn, now);
                }
            }
        } else if let State::Ended { parting: parting @ Release::Sending { .. }, .. } =
            &mut self.state
        {
            if term.acquisition.holder.is_empty() {
                *parting = Release::Done;
            } else {
                // A last renewal was still on its way when we resigned.
                self.next_attempt = now;
            }
        }
    }

    /// A read succeeded. That never opens the gate: only a write proves that we hold the Lease.
    fn read(&mut self, record: Option<LeaseRecord>, now: Instant) {
        self.observe(record, now);
        let ours = match &self.state {
            State::Leading { term, .. }
            | State::Recovering { term, .. }
            | State::Ended { parting: Release::AwaitingWrites(term), .. }
            | State::Ended { parting: Release::Sending { term, .. }, .. } => term,
            State::Standby { .. } | State::Ended { parting: Release::Done, .. } => return,
        };
        let why = match self.record() {
            None => EndReason::Deleted,
            Some(record) if record.uid != ours.uid => EndReason::Recreated,
            Some(record) if record.acquisition != ours.acquisition => EndReason::Taken,
            Some(record) if record.coordinated => EndReason::Coordinated,
            Some(_) => {
                if !matches!(self.state, State::Ended { parting: Release::AwaitingWrites(_), .. }) {
                    self.next_attempt = now;
                }
                return;
            }
        };
        match &mut self.state {
            State::Ended { parting, .. } => *parting = Release::Done,
            _ => self.end(why, now),
        }
    }

    fn observe(&mut self, record: Option<LeaseRecord>, now: Instant) {
        self.stale = false;
        match &mut self.observed {
            Some(observed) => observed.update(record, now, &self.timings),
            None => self.observed = Some(ObservedLease::first(record, now)),
        }
    }

    fn end(&mut self, why: EndReason, now: Instant) {
        self.state = State::Ended { why, at: now, parting: Release::Done };
    }
}
