//! Automatic mode: what we remember of the Leases whose calls pass through.

use std::collections::BTreeMap;

use super::machine::{LeaseRecord, PassingWrite, Reply, Timings, UnadoptedLease, WinningWrite};
use crate::{k8s::lease::LeaseName, support::clock::Instant};

/// Past this, the Lease that was seen longest ago is forgotten.
const MAX_REMEMBERED: usize = 8192;

pub(crate) struct UnadoptedLeases {
    timings: Timings,
    leases: BTreeMap<LeaseName, UnadoptedLease>,
    has_seen_election: bool,
}

/// An election that the controller keeps reading, and that somebody else holds.
pub(crate) struct WatchedElection {
    pub(crate) lease: LeaseName,
    pub(crate) record: LeaseRecord,
    pub(crate) seen_at: Instant,
}

impl UnadoptedLeases {
    pub(super) fn new(timings: Timings) -> Self {
        Self { timings, leases: BTreeMap::new(), has_seen_election: false }
    }

    /// Whether the controller has ever read or won an election.
    pub(crate) fn has_seen_election(&self) -> bool {
        self.has_seen_election
    }

    /// The elections that the controller has read within their lease duration, as a standby does.
    pub(crate) fn watched_elections(&self) -> impl Iterator<Item = WatchedElection> {
        self.leases.iter().filter_map(|(lease, known)| {
            let (record, seen_at) = (known.held_election()?, known.seen_at()?);
            let is_recent = seen_at.elapsed() < record.duration;
            is_recent.then(|| WatchedElection {
                lease: lease.clone(),
                record: record.clone(),
                seen_at,
            })
        })
    }

    /// What is known of `lease` now, which may be nothing.
    pub(crate) fn get(&self, lease: &LeaseName) -> UnadoptedLease {
        self.leases.get(lease).cloned().unwrap_or_default()
    }

    /// `write` is `None` for a read. Returns it if the Lease is to be adopted.
    pub(crate) fn handle_reply(
        &mut self,
        lease: &LeaseName,
        write: Option<PassingWrite>,
        reply: Reply,
        sent: Instant,
    ) -> Option<WinningWrite> {
        if self.leases.len() >= MAX_REMEMBERED && !self.leases.contains_key(lease) {
            self.forget_oldest();
        }
        let known = self.leases.entry(lease.clone()).or_default();
        let won = known.handle_reply(write, reply, sent, Instant::now(), &self.timings);
        self.has_seen_election |= won.is_some() || known.held_election().is_some();
        won
    }

    pub(super) fn forget(&mut self, lease: &LeaseName) {
        self.leases.remove(lease);
    }

    fn forget_oldest(&mut self) {
        let oldest = self.leases.iter().min_by_key(|(_, known)| known.seen_at());
        if let Some(lease) = oldest.map(|(lease, _)| lease.clone()) {
            self.forget(&lease);
        }
    }
}
