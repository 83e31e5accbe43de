use crate::{
    node_lifecycle::objects::{PodMeta, Version},
    support::clock::Instant,
};

/// The request that a node is waiting on.
#[derive(Debug)]
pub(super) enum Job {
    /// A stalled watch looks just like a dead kubelet, so the Lease is read live.
    CheckLease(HealthCheck),
    MarkUnknown(HealthCheck),
    /// The node changed under the verdict.
    RereadExpiredNode(HealthCheck),
    PatchTaintsAndLabels {
        version: Version,
        evicts: bool,
    },
    /// The node changed under the taints.
    RereadAfterConflict {
        version: Version,
    },
    /// The node is read live before each pod, in case it has recovered.
    CheckNode,
    MarkPod(PodMeta),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct HealthCheck {
    pub(super) began: Instant,
    pub(super) tries: u8,
}
