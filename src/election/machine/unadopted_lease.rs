//! Automatic mode: a Lease whose calls go to the apiserver as they are.
//!
//! We read the answers for two things. One is a write which shows that the controller has won an
//! election. The other is an outage, after which the controller may not take the Lease until the
//! holder has had time to renew.

use serde_json::{Value, json};

use super::{
    observed_lease::ObservedLease,
    record::{LeaseRecord, Reply},
    timings::{SHORTEST_DECLARED, Timings},
};
use crate::{
    k8s::lease::{Change, Write},
    support::clock::Instant,
};

/// An election's Lease may belong to the workload that runs it. One that belongs to anything else,
/// such as a Node or a custom resource, is the heartbeat of that object.
const WORKLOAD_KINDS: [&str; 7] =
    ["Pod", "ReplicaSet", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"];

/// A write of the controller's that claimed or renewed the Lease of an election.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WinningWrite {
    pub(crate) write: Write,
    /// The Lease as the apiserver stored it.
    pub(crate) record: LeaseRecord,
    /// No later than when the write left.
    pub(crate) sent: Instant,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct UnadoptedLease {
    /// `None` until the first answer. It keeps only the spec and the version of the Lease.
    observed: Option<ObservedLease>,
    is_election: bool,
    /// A call has failed since the last answer.
    has_missed_contact: bool,
}

impl UnadoptedLease {
    /// The Lease as last seen, if it is an election that somebody holds.
    pub(crate) fn held_election(&self) -> Option<&LeaseRecord> {
        self.record().filter(|_| self.is_election)
    }

    pub(crate) fn seen_at(&self) -> Option<Instant> {
        self.observed.as_ref().map(ObservedLease::seen_at)
    }

    /// Whether `write` would take the Lease from a holder that has not had its grace yet.
    pub(crate) fn is_too_early(&self, write: &Write, now: Instant) -> bool {
        let Some(held) = self.held_election() else { return false };
        let is_in_grace = self.observed.as_ref().is_some_and(|observed| observed.is_in_grace(now));
        is_in_grace && self.wanted_by(write).is_some_and(|wanted| wanted.holder() != held.holder())
    }

    /// Whether `write` would leave the Lease as an election that somebody holds.
    pub(crate) fn would_be_held(&self, write: &Write) -> bool {
        self.wanted_by(write).as_ref().is_some_and(is_election)
    }

    /// `write` is `None` for a read. Returns it if the Lease is to be adopted.
    pub(crate) fn handle_reply(
        &mut self,
        write: Option<Write>,
        reply: Reply,
        sent: Instant,
        now: Instant,
        timings: &Timings,
    ) -> Option<WinningWrite> {
        self.has_missed_contact |= timings.attempt_timeout() < now - sent;
        match (reply, write) {
            (Reply::Found(record), Some(write)) if self.is_won_by(&write, &record) => {
                return Some(WinningWrite { write, record, sent });
            }
            (Reply::Found(record), _) => self.observe(Some(record), now, timings),
            (Reply::Missing, _) => self.observe(None, now, timings),
            (Reply::Conflict | Reply::Invalid, _) => {}
            (failure, write) => {
                self.has_missed_contact = true;
                // Reads may work while the holder's renewals fail as this write did.
                if let (Reply::Failed, Some(_), Some(observed)) =
                    (failure, write, &mut self.observed)
                {
                    observed.give_holder_full_grace(now, timings);
                }
            }
        }
        None
    }

    fn record(&self) -> Option<&LeaseRecord> {
        self.observed.as_ref()?.record()
    }

    fn wanted_by(&self, write: &Write) -> Option<LeaseRecord> {
        let wanted = write.outcome(self.record().map(|record| &*record.document)).ok()?;
        LeaseRecord::decode(&wanted).ok()
    }

    /// Whether `write` itself has claimed or renewed `stored`. An edit of somebody else's Lease must
    /// never count, or we would renew that Lease and later release it.
    fn is_won_by(&self, write: &Write, stored: &LeaseRecord) -> bool {
        let Some(wanted) = self.wanted_by(write) else { return false };
        if !is_election(stored)
            || wanted.acquisition != stored.acquisition
            || wanted.renewed != stored.renewed
        {
            return false;
        }
        let is_update = matches!(write.change, Change::Update(_));
        match self.record() {
            _ if matches!(write.change, Change::Create(_)) => true,
            // An update repeats every field, so only the version before it shows what it changed.
            Some(before) if is_update && before.version != wanted.version => false,
            None if is_update => self.observed.is_some() && wanted.version.is_empty(),
            Some(before) if before.holder() == stored.holder() => before.renewed < stored.renewed,
            Some(before) => before.renewed != stored.renewed,
            None => true,
        }
    }

    fn observe(&mut self, mut record: Option<LeaseRecord>, now: Instant, timings: &Timings) {
        self.is_election = record.as_ref().is_some_and(is_election);
        if let Some(record) = &mut record {
            let metadata = json!({"uid": record.uid, "resourceVersion": record.version});
            record.document = json!({"metadata": metadata, "spec": record.document["spec"]}).into();
        }
        let observed = self.observed.get_or_insert_with(|| ObservedLease::first(None, now));
        if self.has_missed_contact {
            observed.update_after_outage(record, now, timings);
        } else {
            observed.update_in_contact(record, now, timings);
        }
        self.has_missed_contact = false;
    }
}

/// Whether the Lease has the fields of an election that somebody holds. A heartbeat, such as a
/// kubelet's, has no `acquireTime`.
fn is_election(record: &LeaseRecord) -> bool {
    let owners = record.document["metadata"]["ownerReferences"].as_array();
    let is_workload = |owner: &Value| {
        let is_built_in =
            matches!(owner["apiVersion"].as_str(), Some("v1" | "apps/v1" | "batch/v1"));
        is_built_in && WORKLOAD_KINDS.iter().any(|&kind| owner["kind"] == kind)
    };
    record.holder().is_some()
        && record.duration >= SHORTEST_DECLARED
        && record.acquisition.acquired > 0
        && record.renewed > 0
        && !record.coordinated
        && owners.into_iter().flatten().all(is_workload)
}
