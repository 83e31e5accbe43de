//! The state of a job: one write for a node, together with the uncached reads that guard it.

use crate::{
    nodes::objects::{PodMeta, Version},
    support::clock::Instant,
};

/// A job, named after the request whose reply it is waiting for.
#[derive(Debug)]
pub(super) enum Job {
    /// Reading an expired node's Lease, because in the cache a stalled watch looks just like a
    /// dead kubelet.
    CheckLease(HealthCheck),
    /// Setting an expired node's conditions to Unknown.
    MarkUnknown(HealthCheck),
    /// Reading an expired node after [`Self::MarkUnknown`] met a conflict.
    RereadExpiredNode(HealthCheck),
    /// Patching the node, on condition that it is still at `version`.
    PatchTaintsAndLabels { version: Version, adds_no_execute: bool },
    /// Reading the node after a patch of its taints and labels at `version` met a conflict.
    RereadAfterConflict { version: Version },
    /// Reading the node before marking one of its pods, in case it has recovered.
    CheckNode,
    /// Setting the pod's Ready condition to False.
    MarkPod(PodMeta),
}

/// One pass's check of a node whose grace period has expired.
#[derive(Clone, Copy, Debug)]
pub(super) struct HealthCheck {
    pub(super) began: Instant,
    /// Counts from 1, and rises with each conflict.
    pub(super) attempt: u8,
}
