//! A controller behind `--controller-lease`. Like client-go's elector, it takes any successful
//! write for leadership, and exits only after a whole renew deadline of failures. Unlike it, it claims
//! the Lease whoever holds it, and with no `resourceVersion`.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde_json::json;

use super::client_go::ClientGo;
use crate::{
    election::machine::{CallId, Timings},
    k8s::lease::{Change, LeaseAnswer, Write, WriteOptions},
    support::clock::Instant,
};

/// The id of a call whose process has exited. It is even, like a read's.
const UNAWAITED: CallId = CallId(u64::MAX - 1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Controller {
    pub(super) next_attempt: Instant,
    /// How often the Lease had changed hands when this process began to lead. It cannot know that.
    pub(super) leads_after_changes: Option<u32>,
    timings: Timings,
    /// Part of its identity.
    number: u32,
    /// How many of its processes have sent a release.
    releases: u64,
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
    Write(CallId, Box<Write>),
    Leads,
    LeaderRefused,
}

impl Controller {
    pub(super) fn new(timings: Timings) -> Self {
        Self {
            next_attempt: Instant::ZERO,
            leads_after_changes: None,
            timings,
            number: 0,
            releases: 0,
            awaited: None,
            trying_since: None,
        }
    }

    pub(super) fn restart(&mut self, now: Instant, new_identity: bool) {
        let number = if new_identity { self.number + 1 } else { self.number };
        *self =
            Self { number, releases: self.releases, next_attempt: now, ..Self::new(self.timings) };
    }

    /// Gives up on any earlier call, and returns the first call of a new attempt.
    pub(super) fn begin_attempt(&mut self, now: Instant) -> (CallId, Option<Write>) {
        if self.trying_since.is_some_and(|since| since + self.timings.renew_deadline() <= now) {
            self.restart(now, false);
        }
        self.next_attempt = now + self.timings.retry_period();
        if self.leads_after_changes.is_none() {
            let id = self.read_id(now);
            self.awaited = Some(Awaited::Read(id));
            return (id, None);
        }
        self.trying_since.get_or_insert(now);
        let id = write_id(self.read_id(now));
        self.awaited = Some(Awaited::Write(id));
        (id, Some(self.write(self.identity(), now)))
    }

    /// Returns the release that the old process sends before it exits.
    pub(super) fn release_and_restart(&mut self, now: Instant) -> (CallId, Write) {
        self.releases += 1;
        self.restart(now, false);
        (UNAWAITED, self.write(String::new(), now))
    }

    pub(super) fn handle_answer(
        &mut self,
        now: Instant,
        id: CallId,
        answer: LeaseAnswer,
    ) -> Progress {
        let has_succeeded = answer.is_ok_and(|response| response.status.is_success());
        let is_write = id.0 % 2 == 1;
        if is_write && !has_succeeded && self.leads_after_changes.is_some() {
            return Progress::LeaderRefused;
        }
        let Some(awaited) = self.awaited.take_if(|awaited| awaited.id() == id) else {
            return Progress::None;
        };
        match awaited {
            Awaited::Read(_) => {
                let id = write_id(id);
                self.awaited = Some(Awaited::Write(id));
                Progress::Write(id, self.write(self.identity(), now).into())
            }
            Awaited::Write(_) if has_succeeded => {
                self.trying_since = None;
                Progress::Leads
            }
            Awaited::Write(_) => Progress::None,
        }
    }

    /// It has won the Lease with a call that passed through.
    pub(super) fn begin_to_lead(&mut self, holder_changes: u32, now: Instant) {
        self.restart(now + self.timings.retry_period(), false);
        self.leads_after_changes = Some(holder_changes);
    }

    /// Whether it would still act as the leader.
    pub(super) fn believes_that_it_leads(&self, now: Instant) -> bool {
        let has_given_up =
            self.trying_since.is_some_and(|since| since + self.timings.renew_deadline() <= now);
        self.leads_after_changes.is_some() && !has_given_up
    }

    /// The same controller as a standby whose calls go to the apiserver as they are.
    pub(super) fn as_client_go(&self) -> ClientGo {
        ClientGo::new(self.identity(), self.timings).starting_at(self.next_attempt)
    }

    /// Unlike a counter of calls, the time does not make two equal states differ by their histories.
    /// With `releases`, a process never gets the answer to a claim from before a release.
    fn read_id(&self, now: Instant) -> CallId {
        CallId(2 * ((now - Instant::ZERO).as_nanos() as u64 + self.releases))
    }

    fn identity(&self) -> String {
        format!("controller-{}", self.number)
    }

    fn write(&self, holder: String, now: Instant) -> Write {
        let spec = json!({
            "holderIdentity": holder,
            "leaseDurationSeconds": self.timings.lease_duration().as_secs(),
            "renewTime": MicroTime(Timestamp::UNIX_EPOCH + (now - Instant::ZERO)),
        });
        Write { change: Change::Apply(json!({"spec": spec})), options: WriteOptions::default() }
    }
}

impl Awaited {
    fn id(self) -> CallId {
        let (Self::Read(id) | Self::Write(id)) = self;
        id
    }
}

/// Differs from every read's, so that the late answer to a read is not taken for a write's.
fn write_id(read: CallId) -> CallId {
    CallId(read.0 + 1)
}
