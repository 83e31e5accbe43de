//! The Lease that a controller behind `--controller-lease` reads and writes instead of the real one.
//!
//! This file translates: from the controller's calls to a [`ControllerSession`], which decides,
//! and from that session's view back to a Lease object.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};

use super::{
    controller_session::{ControllerSession, LeaseWrite, StoredTerm, View, WriteOutcome},
    lease_election::Election,
    timings::Timings,
};
use crate::{
    k8s::{
        lease::{ConnectionId, LeaseAnswer, LeaseCall, LeaseName},
        status::Failure,
    },
    support::clock::{Instant, Now},
};

/// Shown as the holder when the real one is unknown, or could be mistaken for the controller.
const PLACEHOLDER_HOLDER: &str = "writegate";

/// Matches an answer to its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CallId(pub(crate) u64);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct VirtualLease {
    name: LeaseName,
    timings: Timings,
    /// Many electors use the host name as their identity.
    host_name: String,
    session: ControllerSession,
    /// The controller's last write that was accepted, or for which we are claiming the real Lease.
    written: Lease,
    /// The `holderIdentity` of a free Lease: empty, or absent if the controller has removed it.
    free_holder: Option<String>,
    resource_version: u64,
    /// The call that waits for the real claim.
    pending_claim: Option<CallId>,
    /// The calls that wait for a read of the real Lease, each with the time at which it came.
    pending_reads: VecDeque<(CallId, Instant)>,
    answers: VecDeque<(CallId, LeaseAnswer)>,
    /// The term that we last asked the driver to store.
    stored: Option<StoredTerm>,
    warning: Option<String>,
}

impl VirtualLease {
    /// `stored` is what the sidecar's previous process left in the state folder.
    pub(crate) fn new(
        name: LeaseName,
        timings: Timings,
        host_name: String,
        stored: Option<StoredTerm>,
        now: Instant,
    ) -> Self {
        let session = match &stored {
            Some(stored) => ControllerSession::after_restart(stored.clone(), now),
            None => ControllerSession::default(),
        };
        Self {
            name,
            timings,
            host_name,
            session,
            written: Lease::default(),
            free_holder: Some(String::new()),
            resource_version: 1,
            pending_claim: None,
            pending_reads: VecDeque::new(),
            answers: VecDeque::new(),
            stored,
            warning: None,
        }
    }

    /// The identity under which the controller last led.
    pub(super) fn identity(&self) -> Option<&str> {
        self.session.last_term().map(|stored| stored.term.acquisition.holder.as_str())
    }

    /// The controller's labels, which are copied to the real Lease.
    pub(super) fn labels(&self) -> BTreeMap<String, String> {
        self.written.metadata.labels.clone().unwrap_or_default()
    }

    pub(super) fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    pub(super) fn session(&self) -> &ControllerSession {
        &self.session
    }

    pub(super) fn handle_disconnect(&mut self, connection: ConnectionId) {
        self.session.handle_disconnect(connection);
    }

    /// When [`Self::sync`] next has something to do.
    pub(super) fn wake_at(&self, election: &Election) -> Option<Instant> {
        let Some(&(_, came)) = self.pending_reads.front() else { return self.session.wake_at() };
        let deadline = came + self.timings.standby_read_wait();
        let claimable_at = election.claimable_at().filter(|&at| at > came);
        Some(claimable_at.map_or(deadline, |at| at.min(deadline)))
    }

    /// Follows the election, and answers the calls that need wait for it no longer.
    pub(super) fn sync(&mut self, election: &mut Election, now: Now) {
        self.session.sync(election, now.instant);
        if !self.session.is_claiming()
            && let Some(id) = self.pending_claim.take()
        {
            let answer = match self.session.view(election, now.instant) {
                View::Own(_) => Ok(self.current(election, now)),
                View::Free | View::Taken => Err(self.not_free()),
            };
            self.answers.push_back((id, answer));
        }
        while let Some(&(id, came)) = self.pending_reads.front()
            && !self.must_wait_for_read(election, came, now.instant)
        {
            self.pending_reads.pop_front();
            self.answers.push_back((id, Ok(self.current(election, now))));
        }
    }

    /// A standby's read waits for a read of the real Lease, as it would without a sidecar. It also
    /// waits for a Lease that is about to become free. Otherwise the controller would find a free
    /// Lease later than it would by itself.
    fn must_wait_for_read(&self, election: &Election, came: Instant, now: Instant) -> bool {
        let deadline = came + self.timings.standby_read_wait();
        if deadline <= now || !self.session.is_standby() || !election.could_gain_from_read(now) {
            return false;
        }
        if let Some(free_at) = election.claimable_at()
            && came < free_at
            && free_at <= deadline
        {
            return now < free_at;
        }
        let is_fresh = |seen_at| came < seen_at + self.timings.fresh_read_age();
        !election.last_contact().is_some_and(is_fresh)
    }

    /// The controller's term, if it has changed since the last call.
    pub(super) fn poll_store(&mut self) -> Option<StoredTerm> {
        if self.session.last_term() == self.stored.as_ref() {
            return None;
        }
        self.stored = self.session.last_term().cloned();
        self.stored.clone()
    }

    pub(super) fn poll_answer(&mut self) -> Option<(CallId, LeaseAnswer)> {
        self.answers.pop_front()
    }

    pub(super) fn handle_call(
        &mut self,
        election: &mut Election,
        now: Now,
        id: CallId,
        call: LeaseCall,
    ) {
        self.sync(election, now);
        let current = self.current(election, now);
        let Some(change) = call.change else {
            if self.must_wait_for_read(election, now.instant, now.instant) {
                election.read_at_once(now.instant);
                self.pending_reads.push_back((id, now.instant));
            } else {
                self.answers.push_back((id, Ok(current)));
            }
            return;
        };
        let answer = match change.apply(&current) {
            Err(failure) => Some(Err(failure)),
            Ok(wanted) if call.dry_run => Some(Ok(wanted)),
            Ok(wanted) => self.write(election, now, wanted, current.metadata, call.connection),
        };
        match answer {
            Some(answer) => self.answers.push_back((id, answer)),
            None => self.pending_claim = Some(id),
        }
    }

    /// Returns `None` if the answer must wait for a claim of the real Lease.
    fn write(
        &mut self,
        election: &mut Election,
        now: Now,
        wanted: Lease,
        metadata: ObjectMeta,
        connection: ConnectionId,
    ) -> Option<LeaseAnswer> {
        let spec = wanted.spec.clone().unwrap_or_default();
        let is_set = |field: &Option<String>| field.as_ref().is_some_and(|text| !text.is_empty());
        if is_set(&spec.strategy) || is_set(&spec.preferred_holder) {
            return Some(Err(Failure::bad_request("coordinated leader election is not supported")));
        }
        let identity = spec.holder_identity.clone().unwrap_or_default();
        if identity.is_empty() {
            let is_free = self.session.view(election, now.instant) == View::Free;
            let held_it = self.session.handle_release(election, now.instant);
            if !held_it && !is_free {
                return Some(Err(self.not_free()));
            }
            self.free_holder = spec.holder_identity;
            return Some(Ok(Lease { metadata, ..wanted }));
        }
        let lease_duration = match spec.lease_duration_seconds {
            Some(seconds @ 1..) => Duration::from_secs(seconds.unsigned_abs().into()),
            _ => self.timings.lease_duration(),
        };

        let write = LeaseWrite { identity, lease_duration, connection };
        match self.session.handle_write(election, now.instant, write) {
            WriteOutcome::Accepted => {
                self.keep(wanted, lease_duration);
                Some(Ok(self.current(election, now)))
            }
            WriteOutcome::Pending => {
                self.keep(wanted, lease_duration);
                None
            }
            WriteOutcome::NotFree => Some(Err(self.not_free())),
            WriteOutcome::Deposed => {
                let message = format!("your term on Lease {} has ended", self.name);
                Some(Err(Failure::conflict(message)))
            }
        }
    }

    /// Makes `written` the Lease that the controller reads back.
    fn keep(&mut self, written: Lease, lease_duration: Duration) {
        self.written = written;
        self.resource_version += 1;
        self.warning = None;
        if lease_duration <= self.timings.renew_deadline() {
            self.warning = Some(format!(
                "the controller's lease duration ({lease_duration:?}) is within the sidecar's renew \
                 deadline, so a replica without a sidecar could lead beside it; lower \
                 --leader-elect-renew-deadline"
            ));
        }
    }

    /// The Lease as the controller is to see it.
    fn current(&self, election: &Election, now: Now) -> Lease {
        let record = election.record();
        let held_by = |holder: &str| LeaseSpec {
            holder_identity: Some(holder.to_owned()),
            lease_duration_seconds: self.timings.lease_duration().as_secs().try_into().ok(),
            lease_transitions: Some(record.map_or(0, |record| record.acquisition.transitions)),
            acquire_time: Some(MicroTime(Timestamp::UNIX_EPOCH)),
            // The time changes at every read, so that the controller never sees the Lease expire.
            renew_time: Some(MicroTime(now.wall)),
            ..LeaseSpec::default()
        };
        let spec = match self.session.view(election, now.instant) {
            View::Own(identity) => self.written.spec.clone().unwrap_or_else(|| held_by(identity)),
            View::Free => LeaseSpec {
                holder_identity: self.free_holder.clone(),
                lease_duration_seconds: Some(1),
                renew_time: Some(MicroTime(Timestamp::UNIX_EPOCH)),
                ..held_by("")
            },
            // Some electors start to lead as soon as they read their own identity.
            View::Taken => match record.and_then(|record| record.holder()) {
                Some(holder) if !self.could_be_controller(holder) => held_by(holder),
                _ => held_by(PLACEHOLDER_HOLDER),
            },
        };
        let metadata = ObjectMeta {
            name: Some(self.name.name.clone()),
            namespace: Some(self.name.namespace.clone()),
            uid: record.map(|record| record.uid.clone()),
            resource_version: Some(self.resource_version.to_string()),
            labels: self.written.metadata.labels.clone(),
            annotations: self.written.metadata.annotations.clone(),
            ..ObjectMeta::default()
        };
        Lease { metadata, spec: Some(spec) }
    }

    fn could_be_controller(&self, identity: &str) -> bool {
        identity == self.host_name || Some(identity) == self.identity()
    }

    fn not_free(&self) -> Failure {
        Failure::conflict(format_args!("Lease {} is not free", self.name))
    }
}

/// The model checker needs a hash, which `Lease` lacks. This one covers all that decides anything.
#[cfg(test)]
impl std::hash::Hash for VirtualLease {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        let holder = self.written.spec.as_ref().map(|spec| &spec.holder_identity);
        (&self.session, holder, self.pending_claim, &self.pending_reads, &self.stored).hash(hasher);
    }
}
