//! Plays the apiserver for the controller's Lease: turns its calls into events for the [`ControllerSession`]
//! machine, and that machine's view back into a Lease.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use tokio::sync::oneshot;
use tracing::warn;

use crate::{
    election::machine::{
        Election, Timings,
        controller_session::{ControllerSession, LeaseWrite, StoredTerm, View, WriteOutcome},
    },
    k8s::{
        lease::{Change, LeaseCall, LeaseMessage, LeaseName},
        status::Failure,
    },
    support::{
        clock::Instant,
        state_dir::StateDir,
        telemetry::{ErrorChain, LogThrottle},
    },
};

/// Shown as the holder when the real one is unknown, or must not be shown.
const SOMEBODY: &str = "writegate";
const TERM_FILE: &str = "term.json";

type Answer = oneshot::Sender<Result<Lease, Failure>>;

pub(crate) struct VirtualLease {
    lease: LeaseName,
    timings: Timings,
    host_name: String,
    session: ControllerSession,
    /// The controller's last write that was accepted, or is being claimed for.
    written: Lease,
    version: u64,
    claim: Option<Answer>,
    state_dir: StateDir,
    saved: Option<StoredTerm>,
    failed_saves: LogThrottle,
    warning: Option<String>,
}

impl VirtualLease {
    pub(crate) fn new(
        lease: LeaseName,
        timings: Timings,
        host_name: String,
        state_dir: StateDir,
    ) -> Result<Self, crate::support::state_dir::Error> {
        let saved: Option<StoredTerm> = state_dir.load(TERM_FILE)?;
        let session = saved.clone().map(|memory| ControllerSession::recall(memory, Instant::now()));
        Ok(Self {
            lease,
            timings,
            host_name,
            session: session.unwrap_or_default(),
            written: Lease::default(),
            version: 1,
            claim: None,
            state_dir,
            saved,
            failed_saves: LogThrottle::default(),
            warning: None,
        })
    }

    /// The identity under which the controller last led.
    pub(super) fn identity(&self) -> Option<&str> {
        self.session.memory().map(|memory| memory.term.acquisition.holder.as_str())
    }

    pub(super) fn recalls_a_term(&self) -> bool {
        self.session.memory().is_some_and(|memory| !memory.ended)
    }

    pub(super) fn labels(&self) -> BTreeMap<String, String> {
        self.written.metadata.labels.clone().unwrap_or_default()
    }

    pub(super) fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    pub(super) fn is_present(&self) -> bool {
        self.session.is_present()
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.session.wake_at()
    }

    pub(super) fn sync(&mut self, election: &mut Election, now: Instant) {
        self.session.sync(election, now);
        let unsaved = self.session.memory().filter(|&memory| Some(memory) != self.saved.as_ref());
        let Some(memory) = unsaved else { return };
        match self.state_dir.save(TERM_FILE, memory) {
            Ok(()) => self.saved = Some(memory.clone()),
            Err(error) if self.failed_saves.count_if_due().is_some() => {
                let error = ErrorChain(&error).to_string();
                warn!(error, "the controller's term will not survive a restart of the sidecar");
            }
            Err(_) => {}
        }
    }

    /// Call after the gate has moved, so that a controller that has won finds it open.
    pub(super) fn answer_claim(&mut self, election: &Election, now: Instant) {
        if let Some(answer) = self.claim.take_if(|_| !self.session.is_claiming()) {
            let won = matches!(self.session.view(election, now), View::Own(_));
            let _ = answer.send(if won { Ok(self.show(election, now)) } else { Err(self.held()) });
        }
    }

    pub(super) fn handle(&mut self, election: &mut Election, now: Instant, event: LeaseMessage) {
        let (LeaseCall { change, dry_run, connection }, answer) = match event {
            LeaseMessage::Call { call, answer } => (call, answer),
            LeaseMessage::Disconnected(connection) => return self.session.hang_up(connection.0),
        };
        self.session.sync(election, now);
        let shown = self.show(election, now);
        let outcome = match change {
            None => Ok(Some(shown)),
            Some(change) if dry_run => change.apply(&shown).map(Some),
            Some(change) => self.write(election, now, change, shown, connection.0),
        };
        match outcome.transpose() {
            Some(outcome) => drop(answer.send(outcome)),
            None => self.claim = Some(answer),
        }
    }

    /// `None` if the answer depends on a claim of the real Lease.
    fn write(
        &mut self,
        election: &mut Election,
        now: Instant,
        change: Change,
        shown: Lease,
        connection: u64,
    ) -> Result<Option<Lease>, Failure> {
        let wanted = change.apply(&shown)?;
        let spec = wanted.spec.clone().unwrap_or_default();
        if [&spec.strategy, &spec.preferred_holder].into_iter().flatten().any(|f| !f.is_empty()) {
            return Err(Failure::bad_request("coordinated leader election is not supported"));
        }
        let Some(identity) = spec.holder_identity.filter(|identity| !identity.is_empty()) else {
            let released = self.session.release(election, now);
            let lease = Lease { metadata: shown.metadata, ..wanted };
            return if released { Ok(Some(lease)) } else { Err(self.held()) };
        };
        let seconds = spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
        let declared = seconds.filter(|&seconds| seconds > 0).map(Duration::from_secs);
        let declared = declared.unwrap_or(self.timings.lease_duration());

        let verdict =
            self.session.bid(election, now, LeaseWrite { identity, declared, connection });
        match verdict {
            WriteOutcome::Held => return Err(self.held()),
            WriteOutcome::Deposed => {
                let message = format_args!("your term on Lease {} has ended", self.lease);
                return Err(Failure::conflict(message));
            }
            WriteOutcome::Accepted | WriteOutcome::Pending => {}
        }
        self.written = wanted;
        self.version += 1;
        self.warning = (declared <= self.timings.renew_deadline()).then(|| {
            format!(
                "the controller's lease duration ({declared:?}) is within the sidecar's renew \
                 deadline, so a replica without a sidecar could lead beside it; lower \
                 --leader-elect-renew-deadline"
            )
        });
        Ok((verdict == WriteOutcome::Accepted).then(|| self.show(election, now)))
    }

    /// The Lease as the controller is to see it.
    fn show(&self, election: &Election, now: Instant) -> Lease {
        let record = election.record();
        let held_by = |holder: &str| LeaseSpec {
            holder_identity: Some(holder.to_owned()),
            lease_duration_seconds: self.timings.lease_duration().as_secs().try_into().ok(),
            lease_transitions: Some(record.map_or(0, |record| record.acquisition.transitions)),
            acquire_time: Some(MicroTime(Timestamp::UNIX_EPOCH)),
            // Always fresh, so that the controller never takes it for expired.
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let spec = match self.session.view(election, now) {
            View::Own(identity) => self.written.spec.clone().unwrap_or_else(|| held_by(identity)),
            View::Free => LeaseSpec {
                holder_identity: None,
                lease_duration_seconds: Some(1),
                renew_time: Some(MicroTime(Timestamp::UNIX_EPOCH)),
                ..held_by("")
            },
            View::Taken => {
                // Some clients start to lead on merely seeing their own name.
                let is_rival = |holder: &&str| {
                    !["", &self.host_name].contains(holder) && Some(*holder) != self.identity()
                };
                let holder = record.map(|record| record.acquisition.holder.as_str());
                held_by(holder.filter(is_rival).unwrap_or(SOMEBODY))
            }
        };
        let metadata = ObjectMeta {
            name: Some(self.lease.name.clone()),
            namespace: Some(self.lease.namespace.clone()),
            uid: record.map(|record| record.uid.clone()),
            resource_version: Some(self.version.to_string()),
            labels: self.written.metadata.labels.clone(),
            annotations: self.written.metadata.annotations.clone(),
            ..ObjectMeta::default()
        };
        Lease { metadata, spec: Some(spec) }
    }

    fn held(&self) -> Failure {
        Failure::conflict(format_args!("Lease {} is not free", self.lease))
    }
}
