//! What we have seen of the Lease, and from that, when it may be taken.

use super::{Acquisition, LeaseRecord, Timings};
use crate::support::clock::Instant;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ObservedLease {
    /// `None` if there was no Lease.
    record: Option<LeaseRecord>,
    at: Instant,
    /// When we first saw the record as it is now. Expiry counts from here.
    unchanged_since: Instant,
    /// Until then the holder may still be finding its way back from an outage.
    grace_until: Instant,
    /// Until then the holder of a Lease that was deleted may still have its gate open.
    deleted_holder_until: Instant,
}

impl ObservedLease {
    pub(super) fn first(record: Option<LeaseRecord>, now: Instant) -> Self {
        let never = Instant::ZERO;
        Self {
            record,
            at: now,
            unchanged_since: now,
            grace_until: never,
            deleted_holder_until: never,
        }
    }

    pub(super) fn record(&self) -> Option<&LeaseRecord> {
        self.record.as_ref()
    }

    pub(super) fn at(&self) -> Instant {
        self.at
    }

    /// False after we have been cut off, or frozen, for more than a poll or two.
    pub(super) fn is_recent(&self, now: Instant, timings: &Timings) -> bool {
        now - self.at <= timings.out_of_contact_after()
    }

    pub(super) fn update(&mut self, record: Option<LeaseRecord>, now: Instant, timings: &Timings) {
        if !self.is_recent(now, timings) {
            self.defer_to_holder(now, timings);
        }
        if let Some(old) = &self.record
            && record.as_ref().is_none_or(|new| new.uid != old.uid)
        {
            let until = now + old.duration.max(timings.lease_duration());
            self.deleted_holder_until = self.deleted_holder_until.max(until);
        }
        // The version is left out: an edit to a label is no sign of life.
        fn heartbeat(record: &LeaseRecord) -> impl PartialEq {
            (&record.uid, &record.acquisition, record.renewed, record.duration)
        }
        if self.record.as_ref().map(heartbeat) != record.as_ref().map(heartbeat) {
            self.unchanged_since = now;
        }
        self.record = record;
        self.at = now;
    }

    /// Keeps the end of an outage from being a race that the replica with warm caches may lose.
    pub(super) fn defer_to_holder(&mut self, now: Instant, timings: &Timings) {
        self.grace_until = now + timings.grace();
    }

    /// When the Lease may be claimed, if ever. `claim` is ours, and no gate opened under it.
    pub(super) fn claimable_at(
        &self,
        claim: Option<&Acquisition>,
        timings: &Timings,
    ) -> Option<Instant> {
        let expiry = match &self.record {
            Some(record) if record.coordinated => return None,
            Some(record)
                if !record.acquisition.holder.is_empty() && Some(&record.acquisition) != claim =>
            {
                // Our own name on the record proves nothing: a twin may be using it.
                let declared = Some(record.duration).filter(|duration| !duration.is_zero());
                let duration = declared.unwrap_or(timings.lease_duration());
                (self.unchanged_since + duration).max(self.grace_until)
            }
            _ => Instant::ZERO,
        };
        Some(expiry.max(self.deleted_holder_until))
    }
}
