//! client-go's leader election, in a replica without a sidecar.

use std::time::Duration;

use super::apiserver::uid_of;
use crate::{
    election::machine::{Acquisition, LeaseRecord, Reply, Request, Timings, WallMicros},
    support::clock::Instant,
};

/// It counts as leading for a renew deadline after it sent a successful write, as it would behind
/// the gate of KEP-6361.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ClientGo {
    identity: String,
    timings: Timings,
    observed: Option<LeaseRecord>,
    observed_time: Instant,
    /// The last reply allows a claim or a renewal, so the next request is a write.
    may_write: bool,
    /// When the request that is in flight was sent.
    sent: Option<Instant>,
    next_attempt: Instant,
    /// The `uid` of the Lease that it last wrote.
    leads_under: usize,
    leads_until: Instant,
}

impl ClientGo {
    pub(super) fn new(identity: String, timings: Timings) -> Self {
        Self {
            identity,
            timings,
            observed: None,
            observed_time: Instant::ZERO,
            may_write: false,
            sent: None,
            next_attempt: Instant::ZERO,
            leads_under: 0,
            leads_until: Instant::ZERO,
        }
    }

    pub(super) fn starting_at(self, next_attempt: Instant) -> Self {
        Self { next_attempt, ..self }
    }

    pub(super) fn writes_under(&self, now: Instant) -> Option<usize> {
        (now < self.leads_until).then_some(self.leads_under)
    }

    pub(super) fn renew_deadline(&self) -> Duration {
        self.timings.renew_deadline()
    }

    /// Whether `record` has the acquisition and the `renewTime` that it last saw.
    pub(super) fn has_observed(&self, record: &LeaseRecord) -> bool {
        self.observed.as_ref().is_some_and(|observed| {
            observed.acquisition == record.acquisition && observed.renewed == record.renewed
        })
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.sent.is_none().then_some(self.next_attempt)
    }

    pub(super) fn poll_request(&mut self, now: Instant) -> Option<Request> {
        if self.sent.is_some() || now < self.next_attempt {
            return None;
        }
        self.sent = Some(now);
        if !self.may_write {
            return Some(Request::Read);
        }
        // A time of zero would mean that the field is not set.
        let wall = (now - Instant::ZERO).as_micros().max(1) as WallMicros;
        let mut record = self.observed.clone().unwrap_or_default();
        record.document = Default::default();
        record.renewed = wall;
        record.duration = self.timings.lease_duration();
        if record.acquisition.holder != self.identity {
            let transitions =
                self.observed.as_ref().map_or(0, |old| old.acquisition.transitions + 1);
            record.acquisition =
                Acquisition { holder: self.identity.clone(), transitions, acquired: wall };
        }
        Some(if self.observed.is_some() {
            Request::Update(record)
        } else {
            Request::Create(record)
        })
    }

    pub(super) fn handle_reply(&mut self, now: Instant, reply: Reply) {
        let sent = self.sent.take().unwrap();
        let was_write = self.may_write;
        self.next_attempt = now + self.timings.retry_period();
        self.may_write = false;
        let record = match reply {
            Reply::Found(record) => Some(record),
            Reply::Missing => None,
            _ => return,
        };
        if record.as_ref().map(compared_fields) != self.observed.as_ref().map(compared_fields) {
            self.observed_time = now;
        }
        self.may_write = record.as_ref().is_none_or(|record| {
            let has_expired = self.observed_time + record.duration <= now;
            record.holder().is_none_or(|holder| holder == self.identity) || has_expired
        });
        if was_write {
            self.leads_under = uid_of(record.as_ref().unwrap());
            self.leads_until = sent + self.timings.renew_deadline();
        } else if self.may_write {
            self.next_attempt = now;
        }
        self.observed = record;
    }
}

/// client-go compares times in whole seconds, and compares neither the uid nor the version.
fn compared_fields(record: &LeaseRecord) -> LeaseRecord {
    let mut fields = LeaseRecord { uid: String::new(), version: String::new(), ..record.clone() };
    fields.renewed /= 1_000_000;
    fields.acquisition.acquired /= 1_000_000;
    fields
}
