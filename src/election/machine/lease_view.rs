//! The Lease as the controller is to see it. That is the real one, with three exceptions:
//!
//! - A renewal that we answered ourselves is shown until the real Lease is written again.
//! - A leader is shown the duration that it declared, whatever the timing flags put in the Lease.
//! - Any other controller is never shown as the holder, since some electors start to lead as soon
//!   as they read their own identity.

use serde_json::{Value, json};

use super::{
    controller_session::{ControllerSession, StoredTerm},
    lease_election::Election,
    record::LeaseRecord,
};
use crate::{
    k8s::{
        lease::{self, Change, LeaseName},
        status::Failure,
    },
    support::clock::Now,
};

/// Shown instead of a holder that could be mistaken for the controller.
const PLACEHOLDER_HOLDER: &str = "writegate";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct LeaseView {
    name: LeaseName,
    /// Many electors use the host name as their identity.
    host_name: String,
    /// The last Lease that we answered with.
    shown: Option<Value>,
    /// The last renewal that we answered ourselves, if the real Lease has not been written since.
    vouched: Option<Value>,
}

impl LeaseView {
    pub(super) fn new(name: LeaseName, host_name: String) -> Self {
        Self { name, host_name, shown: None, vouched: None }
    }

    /// `None` if there is no Lease, or if we know nothing about it.
    pub(super) fn current(
        &self,
        election: &Election,
        session: &ControllerSession,
        now: Now,
    ) -> Option<Value> {
        let real = election.record().map(|record| &*record.document);
        let from_disk = || session.last_term().map(|stored| self.reconstruct(stored, now));
        if let Some(leader) = session.leader() {
            let known = self.vouched.as_ref().or(real).or(self.shown.as_ref());
            let mut lease = known.cloned().or_else(from_disk)?;
            lease["spec"]["leaseDurationSeconds"] = leader.lease_duration.as_secs().into();
            return Some(lease);
        }
        let mut lease =
            if election.last_contact().is_some() { real?.clone() } else { from_disk()? };
        if self.could_be_controller(&lease["spec"]["holderIdentity"], session) {
            let is_free = election.is_claimable(now.instant);
            lease["spec"]["holderIdentity"] = if is_free { "" } else { PLACEHOLDER_HOLDER }.into();
        }
        Some(lease)
    }

    /// Whether the real Lease is held by somebody who cannot be the controller.
    pub(super) fn shows_rival(&self, election: &Election, session: &ControllerSession) -> bool {
        let holder = election.record().and_then(LeaseRecord::holder);
        holder.is_some_and(|holder| !self.could_be_controller(&holder.into(), session))
    }

    pub(super) fn note_shown(&mut self, lease: &Value) {
        self.shown = Some(lease.clone());
    }

    /// Shows `wanted` from now on, as if the apiserver had stored it over `current`.
    pub(super) fn vouch_for(&mut self, wanted: &Value, mut current: Value) {
        current["spec"] = wanted["spec"].clone();
        let metadata = lease::metadata_patch(&current, wanted);
        json_patch::merge(&mut current, &metadata);
        self.vouched = Some(current);
    }

    pub(super) fn forget_vouched(&mut self) {
        self.vouched = None;
    }

    /// Refuses what an apiserver would refuse for the Lease's existence, `uid` or `resourceVersion`.
    pub(super) fn check_preconditions(
        &self,
        change: &Change,
        wanted: &LeaseRecord,
        current: Option<&Value>,
        is_leader: bool,
    ) -> Result<(), Failure> {
        let name = &self.name;
        let conflict = |what| Err(Failure::conflict(format_args!("Lease {name} {what}")));
        let is_create = matches!(change, Change::Create(_));
        let Some(current) = current else {
            return if is_create || wanted.uid.is_empty() { Ok(()) } else { conflict("is gone") };
        };
        if is_create {
            return conflict("exists");
        }
        let has_other_uid = !wanted.uid.is_empty() && current["metadata"]["uid"] != wanted.uid;
        let is_update = matches!(change, Change::Update(_));
        if has_other_uid && (is_update || matches!(change, Change::Delete(_))) {
            return conflict("has another uid");
        }
        if is_update && wanted.version.is_empty() {
            return Err(Failure::invalid("an update must have a metadata.resourceVersion"));
        }
        let is_current = wanted.version.is_empty()
            || current["metadata"]["resourceVersion"] == wanted.version
            || (is_leader && self.has_only_been_renewed_since(&wanted.version, current));
        if !is_current {
            return conflict("has been modified; read it again");
        }
        if has_other_uid {
            return Err(Failure::invalid("metadata.uid is immutable"));
        }
        Ok(())
    }

    /// Our own renewals must not make the leader's next write conflict. After a restart we do not
    /// know which version it has, so we accept any.
    fn has_only_been_renewed_since(&self, version: &str, current: &Value) -> bool {
        self.shown.as_ref().is_none_or(|shown| {
            shown["metadata"]["resourceVersion"] == version
                && lease::has_same_metadata(shown, current)
        })
    }

    fn could_be_controller(&self, holder: &Value, session: &ControllerSession) -> bool {
        let holder = holder.as_str().filter(|holder| !holder.is_empty());
        holder.is_some_and(|holder| holder == self.host_name || session.has_used(holder))
    }

    /// The Lease of a stored term, for a sidecar that has restarted and cannot read the real one.
    fn reconstruct(&self, stored: &StoredTerm, now: Now) -> Value {
        let record = LeaseRecord {
            acquisition: stored.term.acquisition.clone(),
            renewed: now.wall.as_microsecond(),
            duration: std::time::Duration::from_secs(stored.declared_seconds),
            ..LeaseRecord::default()
        };
        json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": self.name.name,
                "namespace": self.name.namespace,
                "uid": stored.term.uid,
                "resourceVersion": "1",
            },
            "spec": record.spec(),
        })
    }
}
