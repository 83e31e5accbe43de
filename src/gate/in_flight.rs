//! Keeps track of admitted writes, so that the Lease is not released while one could still commit.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::Notify;

use super::open_period::OpenPeriod;
use crate::support::{clock::Instant, sync::lock};

/// The apiserver's request timeout: how long it may work on a write whose client has gone.
const APISERVER_TIMEOUT: Duration = Duration::from_secs(60);

/// What has become of the admitted writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WritesStatus {
    /// At least one is in flight.
    InFlight,
    /// None is in flight, but one that got no definite answer may still commit.
    OutcomeUnknown,
    Finished,
}

#[derive(Debug, Default)]
pub(super) struct InFlightWrites {
    tally: Mutex<Tally>,
    none_in_flight: Notify,
}

#[derive(Debug, Default)]
struct Tally {
    in_flight: usize,
    /// A write that got no definite answer may commit until this time.
    may_commit_until: Instant,
}

impl InFlightWrites {
    pub(super) fn begin(self: &Arc<Self>, period: OpenPeriod) -> WritePermit {
        lock(&self.tally).in_flight += 1;
        WritePermit { period, writes: self.clone(), outcome_unknown: false }
    }

    pub(super) fn summary(&self) -> WritesStatus {
        let tally = lock(&self.tally);
        if tally.in_flight > 0 {
            WritesStatus::InFlight
        } else if Instant::now() < tally.may_commit_until {
            WritesStatus::OutcomeUnknown
        } else {
            WritesStatus::Finished
        }
    }

    pub(super) async fn drained(&self) {
        loop {
            let none_in_flight = self.none_in_flight.notified();
            if self.summary() != WritesStatus::InFlight {
                return;
            }
            none_in_flight.await;
        }
    }

    pub(super) fn note_unknown_outcome(&self) {
        lock(&self.tally).may_commit_until = Instant::now() + APISERVER_TIMEOUT;
    }
}

/// Permission to send one write, which counts as in flight until this is dropped.
#[derive(Debug)]
pub(crate) struct WritePermit {
    period: OpenPeriod,
    writes: Arc<InFlightWrites>,
    outcome_unknown: bool,
}

impl WritePermit {
    /// The write may only use sockets of this period.
    pub(crate) fn period(&self) -> &OpenPeriod {
        &self.period
    }

    /// Set this before the write is sent, and clear it when a definite answer is back.
    pub(crate) fn set_outcome_unknown(&mut self, unknown: bool) {
        self.outcome_unknown = unknown;
    }
}

impl Drop for WritePermit {
    fn drop(&mut self) {
        if self.outcome_unknown {
            self.writes.note_unknown_outcome();
        }
        let mut tally = lock(&self.writes.tally);
        tally.in_flight -= 1;
        if tally.in_flight == 0 {
            self.writes.none_in_flight.notify_waiters();
        }
    }
}
