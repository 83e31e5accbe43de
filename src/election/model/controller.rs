//! A controller behind `--controller-lease`. Like client-go's elector, it takes any successful
//! write for leadership, and exits only after a whole renew deadline of failures.

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};

use crate::{
    election::machine::{CallId, Term, Timings},
    k8s::lease::{Change, ConnectionId, LeaseAnswer, LeaseCall},
    support::clock::Instant,
};

pub(super) const CONNECTION: ConnectionId = ConnectionId(0);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Controller {
    pub(super) next_attempt: Instant,
    /// The term in which this process began to lead, which it cannot know itself.
    pub(super) first_term: Option<Term>,
    timings: Timings,
    /// Part of its identity.
    number: u32,
    awaited: Option<Awaited>,
    /// While it leads, when the first attempt since its last success began.
    trying_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Awaited {
    Read(CallId),
    Write(CallId),
}

/// What follows from an answer.
pub(super) enum Progress {
    None,
    Call(CallId, LeaseCall),
    Leads,
    LeaderRefused,
}

impl Controller {
    pub(super) fn new(timings: Timings) -> Self {
        Self {
            next_attempt: Instant::ZERO,
            first_term: None,
            timings,
            number: 0,
            awaited: None,
            trying_since: None,
        }
    }

    pub(super) fn restart(&mut self, now: Instant, new_identity: bool) {
        let number = if new_identity { self.number + 1 } else { self.number };
        *self = Self { number, next_attempt: now, ..Self::new(self.timings) };
    }

    /// Gives up on any earlier call, and returns the first call of a new attempt.
    pub(super) fn begin_attempt(&mut self, now: Instant) -> (CallId, LeaseCall) {
        if self.trying_since.is_some_and(|since| since + self.timings.renew_deadline() <= now) {
            self.restart(now, false);
        }
        self.next_attempt = now + self.timings.retry_period();
        if self.first_term.is_none() {
            let id = read_id(now);
            self.awaited = Some(Awaited::Read(id));
            return (id, LeaseCall { change: None, dry_run: false, connection: CONNECTION });
        }
        self.trying_since.get_or_insert(now);
        let id = write_id(read_id(now));
        self.awaited = Some(Awaited::Write(id));
        (id, self.write(self.identity()))
    }

    /// Returns the release that the old process sends before it exits.
    pub(super) fn release_and_restart(&mut self, now: Instant) -> (CallId, LeaseCall) {
        self.restart(now, false);
        (write_id(read_id(now)), self.write(String::new()))
    }

    pub(super) fn handle_answer(&mut self, id: CallId, answer: LeaseAnswer) -> Progress {
        let Some(awaited) = self.awaited.take_if(|awaited| awaited.id() == id) else {
            return Progress::None;
        };
        match (awaited, answer) {
            (Awaited::Read(_), Ok(lease)) => {
                let holder = lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default();
                if !holder.is_empty() && holder != self.identity() {
                    return Progress::None;
                }
                let id = write_id(id);
                self.awaited = Some(Awaited::Write(id));
                Progress::Call(id, self.write(self.identity()))
            }
            (Awaited::Write(_), Ok(_)) => {
                self.trying_since = None;
                Progress::Leads
            }
            (_, Err(_)) if self.first_term.is_some() => Progress::LeaderRefused,
            (_, Err(_)) => Progress::None,
        }
    }

    fn identity(&self) -> String {
        format!("controller-{}", self.number)
    }

    fn write(&self, holder: String) -> LeaseCall {
        let spec = LeaseSpec {
            holder_identity: Some(holder),
            lease_duration_seconds: Some(self.timings.lease_duration().as_secs() as i32),
            ..LeaseSpec::default()
        };
        let change = Change::Replace(Box::new(Lease { spec: Some(spec), ..Lease::default() }));
        LeaseCall { change: Some(change), dry_run: false, connection: CONNECTION }
    }
}

impl Awaited {
    fn id(self) -> CallId {
        let (Self::Read(id) | Self::Write(id)) = self;
        id
    }
}

/// Unlike a counter, the time does not make two equal states differ by their histories.
fn read_id(now: Instant) -> CallId {
    CallId(2 * (now - Instant::ZERO).as_nanos() as u64)
}

/// Differs from every read's, so that the late answer to a read is not taken for a write's.
fn write_id(read: CallId) -> CallId {
    CallId(read.0 + 1)
}
