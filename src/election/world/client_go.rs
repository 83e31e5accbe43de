//! client-go's leader election, twice: against the real Lease, and against a sidecar's.

use super::{Breach, News};
use crate::{
    election::machine::{
        Acquisition, Election, LeaseRecord, Reply, Request, Term, Timings, WallMicros,
        controller_session::{ControllerSession, LeaseWrite, View, WriteOutcome},
    },
    support::clock::Instant,
};

/// A replica without a sidecar. It counts as leading for a renew deadline after it sent a
/// successful write, as it would behind the gate of KEP-6361.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Rival {
    identity: String,
    timings: Timings,
    seen: Option<LeaseRecord>,
    changed_at: Instant,
    /// The last reply is good to base a write on.
    may_write: bool,
    /// When the request that is out was sent, and whether it is a write.
    attempt: Option<(Instant, bool)>,
    next_attempt: Instant,
    pub(super) leads: Option<(LeaseRecord, Instant)>,
}

impl Rival {
    pub(super) fn new(identity: String, timings: Timings) -> Self {
        let (seen, changed_at, next_attempt) = (None, Instant::ZERO, Instant::ZERO);
        let (may_write, attempt, leads) = (false, None, None);
        Self { identity, timings, seen, changed_at, may_write, attempt, next_attempt, leads }
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.attempt.is_none().then_some(self.next_attempt)
    }

    pub(super) fn poll_request(&mut self, now: Instant, stamp: WallMicros) -> Option<Request> {
        self.wake_at().filter(|&at| at <= now)?;
        self.attempt = Some((now, self.may_write));
        if !self.may_write {
            return Some(Request::Read);
        }
        let base = self.seen.clone().unwrap_or_default();
        let acquisition = if base.acquisition.holder == self.identity {
            base.acquisition.clone()
        } else {
            let transitions = base.acquisition.transitions + i32::from(self.seen.is_some());
            Acquisition { holder: self.identity.clone(), transitions, acquired: stamp }
        };
        let record = LeaseRecord {
            acquisition,
            renewed: stamp,
            duration: self.timings.lease_duration(),
            ..base
        };
        Some(if self.seen.is_some() { Request::Update(record) } else { Request::Create(record) })
    }

    pub(super) fn handle_reply(&mut self, now: Instant, reply: Reply) {
        let (sent, wrote) = self.attempt.take().unwrap();
        self.next_attempt = now + self.timings.retry_period();
        self.may_write = false;
        let record = match reply {
            Reply::Found(record) => Some(record),
            Reply::Missing => None,
            Reply::Conflict | Reply::Failed | Reply::Unreachable => return,
        };
        // It compares whole seconds, and neither the uid nor the version.
        let blurred = |LeaseRecord { acquisition, renewed, duration, .. }: &LeaseRecord| {
            let seconds = [acquisition.acquired, *renewed].map(|stamp| stamp / 1_000_000);
            (acquisition.holder.clone(), acquisition.transitions, seconds, *duration)
        };
        if record.as_ref().map(blurred) != self.seen.as_ref().map(blurred) {
            self.changed_at = now;
        }
        self.may_write =
            record.as_ref().is_none_or(|LeaseRecord { acquisition, duration, .. }| {
                ["", &self.identity].contains(&&*acquisition.holder)
                    || self.changed_at + *duration <= now
            });
        if wrote {
            self.leads = record.clone().map(|r| (r, sent + self.timings.renew_deadline()));
        } else if self.may_write {
            self.next_attempt = now;
        }
        self.seen = record;
    }
}

/// A controller behind `--controller-lease`. It takes any success for leadership, and exits only
/// after a whole renew deadline of failures.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Controller {
    name: u32,
    pub(super) next_attempt: Instant,
    awaits_claim: bool,
    /// The term in which this process began to lead, and whether that is known to be over.
    led: Option<(Term, bool)>,
    failing_since: Option<Instant>,
}

impl Controller {
    pub(super) fn restart(&mut self, renamed: bool) {
        *self = Self { name: self.name + u32::from(renamed), ..Self::default() };
    }

    /// Makes its next call, if that is due. `sidecar` is `None` if nothing answers.
    pub(super) fn call(
        &mut self,
        now: Instant,
        timings: &Timings,
        sidecar: Option<(&mut ControllerSession, &mut Election)>,
    ) -> Option<News> {
        if now < self.next_attempt {
            return None;
        }
        if self.failing_since.is_some_and(|since| since + timings.renew_deadline() <= now) {
            self.restart(false);
        }
        self.next_attempt = now + timings.retry_period();
        self.awaits_claim = false;
        let failing_since = self.led.as_ref().map(|_| self.failing_since.unwrap_or(now));
        self.failing_since = failing_since;
        let (session, election) = sidecar?;
        let identity = format!("controller-{}", self.name);
        session.sync(election, now);
        let view = session.view(election, now);
        if self.led.is_none() && view != View::Free && view != View::Own(&identity) {
            return None;
        }
        let resumes = election.term().is_none();
        let declared = timings.lease_duration();
        match session.bid(election, now, LeaseWrite { identity, declared, connection: 0 }) {
            WriteOutcome::Accepted => {
                self.succeed(election).or(resumes.then_some(News::TermResumed))
            }
            WriteOutcome::Pending => {
                self.awaits_claim = true;
                None
            }
            WriteOutcome::Deposed => self.led.as_ref().map(|_| News::DeposedRefused),
            WriteOutcome::Held => None,
        }
    }

    /// Call whenever the sidecar has moved.
    pub(super) fn observe(
        &mut self,
        session: &ControllerSession,
        election: &Election,
    ) -> Option<News> {
        if let Some((_, over)) = &mut self.led {
            *over |= session.memory().is_some_and(|memory| memory.ended);
        }
        let answered = !session.is_claiming() && std::mem::take(&mut self.awaits_claim);
        (answered && election.term().is_some()).then(|| self.succeed(election))?
    }

    pub(super) fn lose_connection(&mut self) {
        self.awaits_claim = false;
    }

    fn succeed(&mut self, election: &Election) -> Option<News> {
        self.failing_since = None;
        let term = election.term().expect("a success outside any term");
        let (first, over) = self.led.get_or_insert_with(|| (term.clone(), false));
        (*over || first != term).then_some(News::Breach(Breach::ControllerRevived))
    }
}
