//! The safety rules that the fake cluster checks at each of the machine's writes.

use std::collections::BTreeMap;

/// What really happened to the nodes, and what the machine has read of it. Times are in seconds.
#[derive(Default)]
pub(super) struct Invariants {
    resumed_at: u64,
    last_heartbeat_at: BTreeMap<String, u64>,
    /// How long each node had been silent when the machine last read its Lease.
    silence_at_lease_read: BTreeMap<String, u64>,
    /// Each node's Ready status when the machine last read it, until a pod patch relies on that.
    readiness_at_node_read: BTreeMap<String, String>,
}

impl Invariants {
    pub(super) fn note_resume(&mut self, now: u64) {
        self.resumed_at = now;
    }

    pub(super) fn note_heartbeat(&mut self, node: &str, now: u64) {
        self.last_heartbeat_at.insert(node.to_owned(), now);
    }

    pub(super) fn note_lease_read(&mut self, node: &str, now: u64) {
        let last_heartbeat_at = self.last_heartbeat_at.get(node).copied().unwrap_or_default();
        self.silence_at_lease_read.insert(node.to_owned(), now - last_heartbeat_at);
    }

    pub(super) fn note_node_read(&mut self, node: &str, readiness: String) {
        self.readiness_at_node_read.insert(node.to_owned(), readiness);
    }

    /// Each pod patch needs a read of its own that showed the node to be down.
    pub(super) fn check_pod_patch(&mut self, node: &str) {
        let readiness = self.readiness_at_node_read.remove(node);
        assert!(readiness.is_some_and(|status| status != "True"), "{node} was not read as down");
    }

    /// A node may become Unknown only after a read of its Lease that followed a whole grace period
    /// of silence, and only once the machine has been running for a grace period.
    pub(super) fn check_marked_unknown(&mut self, node: &str, now: u64, grace_period: u64) {
        let silence = self.silence_at_lease_read.remove(node).unwrap_or_default();
        assert!(silence > grace_period, "{node} was marked Unknown after {silence} s of silence");
        assert!(now - self.resumed_at > grace_period, "no fresh grace period");
    }
}
