//! What can happen in an election, and how each event moves the gate.

use crate::{
    gate::{GateMove, State},
    support::clock::Instant,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    /// A claim succeeded, and a term has begun. No rival can lead before `until`.
    Acquired { until: Instant },
    /// A renewal succeeded. No rival can lead before `until`.
    Renewed { until: Instant, was_recovering: bool },
    /// The same, after [`Event::RenewDeadlinePassed`] for no other reason than that each renewal is
    /// slow. A controller without a sidecar would have noticed nothing.
    RenewedLate { until: Instant },
    /// No renewal succeeded in time. The term goes on, in recovery.
    RenewDeadlinePassed,
    /// A restarted sidecar has taken up the term from before the restart, but not yet renewed it.
    Resumed,
    /// We gave the term up, or a claim succeeded that we no longer want. Writes that are in flight
    /// may finish.
    Resigned,
    /// The wait for the writes in flight after [`Event::Resigned`] is over. If one may still
    /// commit, the release is delayed.
    DrainEnded { is_release_delayed: bool },
    /// The term is over, and a rival may be leading already. It also follows [`Event::Resigned`]
    /// if the Lease is lost before we release it.
    Lost,
    /// The pause after a term is over, and we may campaign again.
    StandingBy,
    /// The process is about to exit. Writes that are in flight may finish.
    Exiting,
}

/// How each event of a named Lease moves the gate. Otherwise the gate only closes: at its deadline, and
/// when the driver stops. In automatic mode, `JointGate` combines these moves for all adopted Leases.
pub(crate) fn gate_move(event: Event) -> GateMove {
    match event {
        Event::Acquired { until } | Event::Renewed { until, .. } => GateMove::OpenUntil(until),
        Event::RenewedLate { until } => GateMove::ExtendLate(until),
        Event::RenewDeadlinePassed | Event::Resumed => GateMove::Close(State::Recovering),
        Event::Resigned | Event::Exiting => GateMove::Drain,
        Event::DrainEnded { .. } | Event::Lost => GateMove::Close(State::Ended),
        Event::StandingBy => GateMove::Close(State::Standby),
    }
}

/// What the proxy tells an election, apart from the controller's calls on the Lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    /// The kernel has closed the connection on which the controller renewed this Lease, so that
    /// process has exited.
    ControllerHungUp,
    /// Requests are waiting for a renewal to show that the apiserver works again.
    RenewalWanted,
    /// Only a restart can put the controller right, so its term is to end.
    RestartNeeded(EndReason),
}

/// Why a term ended. The variants' names are values of a metric's label, and so must not change.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    thiserror::Error,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum EndReason {
    #[error("the Lease changed hands")]
    Taken,
    #[error("another process renews the Lease under the same identity")]
    SharedIdentity,
    #[error("the Lease was deleted")]
    Deleted,
    #[error("the Lease was deleted and created again")]
    Recreated,
    #[error("the Lease went over to coordinated leader election, which is not supported")]
    Coordinated,
    #[error("the Lease was not renewed within the renew deadline, and recovery is switched off")]
    RenewDeadline,
    #[error("the controller may be acting outside the cluster while it is cut off")]
    OutsideEffects,
    #[error("the Lease was not renewed within the recovery deadline")]
    RecoveryDeadline,
    #[error("the Lease went back in time, so etcd was restored from a backup")]
    EtcdRestored,
    #[error("the controller's watches did not catch up after an outage")]
    StaleCaches,
    #[error("the controller tried to evict a pod on a timer that ran through an outage")]
    TaintEviction,
    #[error("the sidecar is shutting down")]
    Shutdown,
    #[error("the application's health check fails")]
    Unhealthy,
    #[error("the program has exited, or cannot be frozen")]
    NoFreezer,
    #[error("the controller released its Lease")]
    Released,
    #[error(
        "the controller stopped renewing its Lease; if it was still running, it may need more CPU"
    )]
    ControllerSilent,
    #[error("the controller has exited")]
    ControllerDisconnected,
    #[error("the claim was withdrawn before it succeeded")]
    Withdrawn,
}

impl EndReason {
    /// Whether the term ended because its holder wanted that.
    pub(crate) fn is_routine(self) -> bool {
        matches!(self, Self::Shutdown | Self::Released)
    }
}
