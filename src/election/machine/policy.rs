//! Which Leases the sidecar looks after, and who campaigns for them.

use std::time::Duration;

use super::timings::Timings;
use crate::k8s::lease::LeaseName;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Policy {
    /// `--lease`: the sidecar campaigns whenever the application is healthy.
    Campaign { lease: LeaseName, identity: String, exit_on_loss: bool },
    /// `--controller-lease`: the controller campaigns, and the sidecar answers all of its calls.
    Answer { lease: LeaseName },
    /// Automatic mode: calls on a Lease pass through until the controller has won it.
    Adopt {
        /// `--controller-lease` with `--standby-writes=allow`.
        only: Option<LeaseName>,
        ignored: Vec<LeaseName>,
        standby_writes: StandbyWrites,
    },
}

/// Whether a process that holds no Lease may write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum StandbyWrites {
    Allow,
    Reject,
}

impl Policy {
    /// The Lease that the sidecar looks after from its start to its exit. `None` in automatic mode.
    pub(crate) fn named_lease(&self) -> Option<&LeaseName> {
        match self {
            Self::Campaign { lease, .. } | Self::Answer { lease } => Some(lease),
            Self::Adopt { .. } => None,
        }
    }

    pub(crate) fn adopts_leases(&self) -> bool {
        matches!(self, Self::Adopt { .. })
    }

    /// Whether a term on `lease` that the sidecar's previous process has stored is taken up again.
    pub(crate) fn resumes_term_of(&self, lease: &LeaseName) -> bool {
        matches!(self, Self::Answer { lease: named } if named == lease) || self.may_adopt(lease)
    }

    pub(super) fn may_adopt(&self, lease: &LeaseName) -> bool {
        let Self::Adopt { only, .. } = self else { return false };
        !self.ignores(lease) && only.as_ref().is_none_or(|only| only == lease)
    }

    /// Whether a watch on the Leases of `namespace`, which is empty for all, may include one of ours.
    /// It may begin before its Lease is adopted.
    pub(crate) fn may_have_lease_in(&self, namespace: &str) -> bool {
        self.named_lease().is_none_or(|lease| ["", &lease.namespace].contains(&namespace))
    }

    /// [`Timings::retransmit_overrun`] for a socket that is opened now. That may still be open when a
    /// Lease with the shortest timings is adopted.
    pub(crate) fn retransmit_overrun(&self, timings: impl FnOnce() -> Timings) -> Duration {
        if self.adopts_leases() {
            Timings::SHORTEST_RETRANSMIT_OVERRUN
        } else {
            timings().retransmit_overrun()
        }
    }

    pub(super) fn ignores(&self, lease: &LeaseName) -> bool {
        matches!(self, Self::Adopt { ignored, .. } if ignored.contains(lease))
    }

    pub(super) fn standby_writes(&self) -> StandbyWrites {
        match self {
            Self::Adopt { standby_writes, .. } => *standby_writes,
            Self::Campaign { .. } | Self::Answer { .. } => StandbyWrites::Reject,
        }
    }

    /// False with `--lease`, where the program has no elector and does not know whether it leads.
    pub(crate) fn controller_runs_election(&self) -> bool {
        !matches!(self, Self::Campaign { .. })
    }
}
