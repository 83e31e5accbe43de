//! The safety rules that the fake cluster checks at each of the machine's writes.

use std::collections::BTreeMap;

/// What really happened to the nodes, and what the machine has read of it. Times are in seconds.
#[derive(Default)]
pub(super) struct Invariants {
    resumed_at: u64,
    last_heartbeat_at: BTreeMap<String, u64>,
    /// How long each node had been silent when the machine last read its Lease.
    silence_at_lease_read: BTreeMap<String, u64>,
    /// Whether each node has been down since the machine last read it, until a pod patch relies on
    /// that. The watch can show a later failure before the answer to the read arrives.
    was_down_since_node_read: BTreeMap<String, bool>,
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

    pub(super) fn note_node_read(&mut self, node: &str, readiness: &str) {
        self.was_down_since_node_read.insert(node.to_owned(), readiness != "True");
    }

    pub(super) fn note_readiness(&mut self, node: &str, readiness: &str) {
        if let Some(was_down) = self.was_down_since_node_read.get_mut(node) {
            *was_down |= readiness != "True";
        }
    }

    /// Each pod patch needs a read of its own, and the node must have been down then or later.
    pub(super) fn check_pod_patch(&mut self, node: &str) {
        let was_down = self.was_down_since_node_read.remove(node);
        assert_eq!(was_down, Some(true), "{node} has not been down since a read of it");
    }

    /// A node may become Unknown only after a read of its Lease that followed a whole grace period
    /// of silence, and only once the machine has been running for a grace period.
    pub(super) fn check_marked_unknown(&mut self, node: &str, now: u64, grace_period: u64) {
        let silence = self.silence_at_lease_read.remove(node).unwrap_or_default();
        assert!(silence > grace_period, "{node} was marked Unknown after {silence} s of silence");
        assert!(now - self.resumed_at > grace_period, "no fresh grace period");
    }
}
