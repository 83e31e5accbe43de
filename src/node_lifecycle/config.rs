//! The controller's settings.

use std::time::Duration;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) monitor_period: Duration,
    pub(crate) grace_period: Duration,
    pub(crate) startup_grace_period: Duration,
    pub(crate) status_report_frequency: Duration,
    pub(crate) eviction_rate: f32,
    pub(crate) secondary_eviction_rate: f32,
    pub(crate) large_zone_threshold: usize,
    pub(crate) unhealthy_zone_threshold: f32,
    /// No pods are marked in a zone in which at least this share of the nodes is Unknown.
    pub(crate) pod_marking_zone_threshold: Option<f32>,
    /// The source of nodes that have no `writegate.io/liveness-source` label.
    pub(crate) source: LivenessSource,
    /// The `ExternalNodeLivenessDetection` feature gate.
    pub(crate) external_allowed: bool,
    /// Run beside the stock controller, and only mark the pods of Unknown nodes.
    pub(crate) pods_only: bool,
}

/// Who decides that a node is dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LivenessSource {
    /// This controller, when the kubelet's heartbeats stop.
    Kubelet,
    /// A detector that writes Ready=Unknown.
    External,
}

impl LivenessSource {
    pub(super) const ALL: [Self; 2] = [Self::Kubelet, Self::External];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::External => "external",
        }
    }
}
