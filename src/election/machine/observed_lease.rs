//! The Lease as we last saw it, and when it may be claimed.
//!
//! As in client-go, expiry depends on how long we have seen the record unchanged on our own clock.
//! The record's timestamps are never compared with a clock.
//!
//! *Grace* is extra time after an outage in which we do not claim an expired Lease, so that its
//! holder, whose caches are warm, can renew first.

use std::time::Duration;

use super::{
    record::{Acquisition, LeaseRecord},
    timings::Timings,
};
use crate::support::clock::Instant;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ObservedLease {
    /// `None` if there was no Lease.
    record: Option<LeaseRecord>,
    seen_at: Instant,
    /// When we first saw the record as it is now. Expiry counts from here.
    unchanged_since: Instant,
    /// After an outage, the holder has until this time to renew before we claim the Lease.
    grace_until: Instant,
    /// How much of its grace the holder has had since the record last changed. Time in which we
    /// could not read the Lease does not count.
    grace_used: Duration,
    /// The holder of a Lease that was deleted may have its gate open until this time.
    deleted_holder_until: Instant,
}

impl ObservedLease {
    pub(super) fn first(record: Option<LeaseRecord>, now: Instant) -> Self {
        Self {
            record,
            seen_at: now,
            unchanged_since: now,
            grace_until: Instant::ZERO,
            grace_used: Duration::ZERO,
            deleted_holder_until: Instant::ZERO,
        }
    }

    pub(super) fn record(&self) -> Option<&LeaseRecord> {
        self.record.as_ref()
    }

    pub(super) fn seen_at(&self) -> Instant {
        self.seen_at
    }

    /// False once several reads in a row have been missed, in an outage or while we were stopped.
    pub(super) fn is_recent(&self, now: Instant, timings: &Timings) -> bool {
        now - self.seen_at <= timings.out_of_contact_after()
    }

    pub(super) fn is_in_grace(&self, now: Instant) -> bool {
        now < self.grace_until
    }

    /// Records an answer. If the Lease is unchanged and the previous answer is old, assumes that there
    /// was an outage in between.
    pub(super) fn update(&mut self, record: Option<LeaseRecord>, now: Instant, timings: &Timings) {
        let is_unchanged = is_same_renewal(self.record.as_ref(), record.as_ref());
        if is_unchanged && !self.is_recent(now, timings) {
            self.update_after_outage(record, now, timings);
        } else {
            self.update_in_contact(record, now, timings);
        }
    }

    pub(super) fn update_in_contact(
        &mut self,
        record: Option<LeaseRecord>,
        now: Instant,
        timings: &Timings,
    ) {
        self.use_grace(now - self.seen_at, timings);
        self.replace(record, now, timings);
    }

    pub(super) fn update_after_outage(
        &mut self,
        record: Option<LeaseRecord>,
        now: Instant,
        timings: &Timings,
    ) {
        self.replace(record, now, timings);
        self.give_holder_remaining_grace(now, timings);
    }

    fn replace(&mut self, record: Option<LeaseRecord>, now: Instant, timings: &Timings) {
        if !is_same_renewal(self.record.as_ref(), record.as_ref()) {
            self.unchanged_since = now;
            self.grace_until = Instant::ZERO;
            self.grace_used = Duration::ZERO;
        }
        if let Some(old) = &self.record
            && record.as_ref().is_none_or(|new| new.uid != old.uid)
        {
            let until = now + old.duration.max(timings.lease_duration());
            self.deleted_holder_until = self.deleted_holder_until.max(until);
        }
        self.record = record;
        self.seen_at = now;
    }

    /// Call this after an outage that may have hit the holder too. Each call uses up one retry period
    /// of the grace, or a standby whose network keeps failing would never replace a dead holder.
    pub(super) fn give_holder_remaining_grace(&mut self, now: Instant, timings: &Timings) {
        self.grace_until = now + timings.holder_grace().saturating_sub(self.grace_used);
        self.use_grace(timings.retry_period(), timings);
    }

    /// For an outage of writes alone, in which the holder could not renew although we could read.
    pub(super) fn give_holder_full_grace(&mut self, now: Instant, timings: &Timings) {
        self.grace_used = Duration::ZERO;
        self.give_holder_remaining_grace(now, timings);
    }

    fn use_grace(&mut self, time: Duration, timings: &Timings) {
        self.grace_used = (self.grace_used + time).min(timings.holder_grace());
    }

    /// When the Lease may be claimed, if ever.
    ///
    /// `own_claim` is a claim of ours that got no answer. If the record shows it, there is nobody
    /// to wait for, since no gate opened under it.
    pub(super) fn claimable_at(
        &self,
        own_claim: Option<&Acquisition>,
        timings: &Timings,
    ) -> Option<Instant> {
        let expiry = match &self.record {
            Some(record) if record.coordinated => return None,
            // A holder with our own identity is waited out too: another process may be using it.
            Some(record) if record.holder().is_some() && Some(&record.acquisition) != own_claim => {
                let duration = if record.duration.is_zero() {
                    timings.lease_duration()
                } else {
                    record.duration
                };
                (self.unchanged_since + duration).max(self.grace_until)
            }
            _ => Instant::ZERO,
        };
        Some(expiry.max(self.deleted_holder_until))
    }
}

/// Ignores the `resourceVersion`, because an edit to a label does not show that the holder is alive.
fn is_same_renewal(old: Option<&LeaseRecord>, new: Option<&LeaseRecord>) -> bool {
    match (old, new) {
        (Some(old), Some(new)) => old.fingerprint() == new.fingerprint(),
        (None, None) => true,
        _ => false,
    }
}
