//! What the detector knows of one node's Lease.

use std::time::Duration;

use crate::{
    nodes::objects::{Lease, Time},
    support::clock::Instant,
};

#[derive(Debug, Default)]
pub(super) struct LeaseRecord {
    /// It is only compared for equality, because it comes from the node's clock.
    renew_time: Option<Time>,
    /// When the watch last reported a renewal.
    renewed_at: Option<Instant>,
    is_regular: bool,
}

impl LeaseRecord {
    /// Returns whether the Lease has been renewed since it was last seen, or was never seen.
    pub(super) fn update(
        &mut self,
        lease: &Lease,
        was_just_written: bool,
        grace_period: Duration,
        now: Instant,
    ) -> bool {
        if self.renew_time == Some(lease.renew_time()) {
            return false;
        }
        self.renew_time = Some(lease.renew_time());
        // `leaseDurationSeconds` would not do. A kubelet sets it only when it creates the Lease.
        let follows_another = self.renewed_at.is_some_and(|at| now - at < grace_period);
        self.is_regular =
            lease.is_renewed_while_unprobed() || (was_just_written && follows_another);
        if was_just_written {
            self.renewed_at = Some(now);
        }
        true
    }

    /// Whether the node can be expected to send heartbeats, at least while it is not probed.
    pub(super) fn is_renewed_regularly(&self) -> bool {
        self.is_regular
    }
}
