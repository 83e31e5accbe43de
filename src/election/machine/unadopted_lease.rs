//! Automatic mode: a Lease whose calls go to the apiserver as they are.
//!
//! We read the answers for two things. One is a write which shows that the controller has won an
//! election. The other is an outage, after which the controller may not take the Lease until the
//! holder has had time to renew.

use serde_json::json;

use super::{
    observed_lease::ObservedLease,
    record::{LeaseRecord, Reply},
    timings::{SHORTEST_DECLARED, Timings},
};
use crate::{
    k8s::lease::{Change, Write},
    support::clock::Instant,
};

/// A write of the controller's on its way to the apiserver.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct PassingWrite {
    write: Write,
    /// The Lease as the write would leave it, if that is a claim or a renewal.
    claimed: Option<LeaseRecord>,
}

/// A write of the controller's that claimed or renewed the Lease of an election.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct WinningWrite {
    pub(super) write: Write,
    /// The Lease as the apiserver stored it.
    pub(super) record: LeaseRecord,
    /// No later than when the write left.
    pub(super) sent: Instant,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct UnadoptedLease {
    /// `None` until the first answer. It keeps only the spec and the version of the Lease.
    observed: Option<ObservedLease>,
    is_adoptable: bool,
    /// A call has failed since the last answer.
    has_missed_contact: bool,
}

impl UnadoptedLease {
    /// The Lease as last seen, if it is an election that somebody holds.
    pub(super) fn held_election(&self) -> Option<&LeaseRecord> {
        self.record().filter(|_| self.is_adoptable)
    }

    pub(super) fn seen_at(&self) -> Option<Instant> {
        self.observed.as_ref().map(ObservedLease::seen_at)
    }

    /// Whether `write` would take the Lease from a holder that has not had its grace yet.
    pub(super) fn is_too_early(&self, write: &Write, now: Instant) -> bool {
        let Some(held) = self.held_election() else { return false };
        let is_in_grace = self.observed.as_ref().is_some_and(|observed| observed.is_in_grace(now));
        is_in_grace && self.wanted_by(write).is_some_and(|wanted| wanted.holder() != held.holder())
    }

    /// Whether `write` would leave the Lease as an election that somebody holds.
    pub(super) fn would_be_held(&self, write: &Write) -> bool {
        self.wanted_by(write).as_ref().is_some_and(is_adoptable)
    }

    /// Whether `write` may win an election, and may change a version of the Lease that we have not
    /// seen. Only a read can then tell a claim from an edit of somebody else's Lease.
    pub(super) fn needs_read_before(&self, write: &Write) -> bool {
        match write.change {
            Change::Create(_) | Change::Delete(_) => false,
            Change::Update(_) => self.would_be_held(write) && self.names_unseen_version(write),
            // A patch need not name the version that it changes.
            _ if self.observed.is_none() => true,
            _ => self.wanted_by(write).as_ref().is_none_or(is_adoptable),
        }
    }

    /// Whether `write` is conditional on another version of the Lease than the one last seen.
    pub(super) fn names_unseen_version(&self, write: &Write) -> bool {
        let seen_version = self.record().map_or("", |record| &record.version);
        let is_unseen =
            |wanted: LeaseRecord| self.observed.is_none() || wanted.version != seen_version;
        self.wanted_by(write).is_some_and(is_unseen)
    }

    /// Call this as `write` leaves. By the time of its answer, a read may have shown its result.
    pub(super) fn begin_write(&self, write: Write) -> PassingWrite {
        let wanted = self.wanted_by(&write);
        let claimed = wanted.filter(|wanted| self.is_claim_or_renewal(&write.change, wanted));
        PassingWrite { write, claimed }
    }

    /// `write` is `None` for a read. Returns it if the Lease is to be adopted.
    pub(super) fn handle_reply(
        &mut self,
        write: Option<PassingWrite>,
        reply: Reply,
        sent: Instant,
        now: Instant,
        timings: &Timings,
    ) -> Option<WinningWrite> {
        self.has_missed_contact |= timings.elector_timeout() < now - sent;
        match (reply, write) {
            (Reply::Found(record), Some(passing)) if passing.has_won(&record) => {
                return Some(WinningWrite { write: passing.write, record, sent });
            }
            (Reply::Found(record), _) => self.observe(Some(record), now, timings),
            (Reply::Missing, _) => self.observe(None, now, timings),
            (Reply::Conflict | Reply::Invalid, _) => {}
            (failure, write) => {
                self.has_missed_contact = true;
                // Reads may work while the holder's renewals fail as this write did.
                if let (Reply::Failed | Reply::Throttled(_), Some(_), Some(observed)) =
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

    /// An edit of somebody else's Lease must never count, or we would renew that Lease and later
    /// release it.
    fn is_claim_or_renewal(&self, change: &Change, wanted: &LeaseRecord) -> bool {
        let is_update = matches!(change, Change::Update(_));
        match self.record() {
            _ if matches!(change, Change::Create(_)) => true,
            // An update repeats every field, so only the version before it shows what it changed.
            Some(before) if is_update && before.version != wanted.version => false,
            None if is_update => self.observed.is_some() && wanted.version.is_empty(),
            Some(before) if before.holder() == wanted.holder() => before.renewed < wanted.renewed,
            // Some electors write whole seconds, so a claim may have the time of the release before it.
            Some(before) if before.holder().is_none() && before.renewed == wanted.renewed => {
                before.acquisition.transitions < wanted.acquisition.transitions
            }
            Some(before) => before.renewed != wanted.renewed,
            None => true,
        }
    }

    fn observe(&mut self, mut record: Option<LeaseRecord>, now: Instant, timings: &Timings) {
        self.is_adoptable = record.as_ref().is_some_and(is_adoptable);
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

impl PassingWrite {
    /// Whether this write itself has claimed or renewed `stored`.
    fn has_won(&self, stored: &LeaseRecord) -> bool {
        let is_stored = |claimed: &LeaseRecord| {
            claimed.holder() == stored.holder() && claimed.renewed == stored.renewed
        };
        is_adoptable(stored) && self.claimed.as_ref().is_some_and(is_stored)
    }
}

/// Whether the Lease is held in an election that we could take part in.
fn is_adoptable(record: &LeaseRecord) -> bool {
    let is_held = record.is_election() && record.holder().is_some();
    is_held && record.duration >= SHORTEST_DECLARED && !record.coordinated
}
