//! A replacement for Kubernetes' node-lifecycle-controller, with KEP-6371's external liveness.
//!
//! [`machine`] takes every decision, without I/O. [`driver`] feeds it watches, the gate and the
//! time, and sends the requests that it asks for.

mod bucket;
mod client;
mod driver;
mod events;
mod machine;
mod metrics;
mod objects;
mod patches;
mod pods;
mod record;
mod taints;
mod watch;
mod zones;

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

pub(crate) use self::{bucket::Bucket, driver::run};
use crate::support::clock::Instant;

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
    /// For nodes that do not choose by label.
    pub(crate) source: Source,
    /// The `ExternalNodeLivenessDetection` feature gate.
    pub(crate) external_allowed: bool,
    pub(crate) pods_only: bool,
}

/// Who decides that a node is dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Source {
    /// This controller, when the kubelet's heartbeats stop
    #[value(alias = "")]
    Kubelet,
    /// A detector that writes Ready=Unknown
    External,
}

impl Source {
    const ALL: [Self; 2] = [Self::Kubelet, Self::External];

    fn name(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::External => "external",
        }
    }
}

/// One moment on both clocks: `instant` for deadlines, `wall` for what is written to the cluster.
#[derive(Clone, Copy, Debug)]
struct Now {
    instant: Instant,
    wall: Timestamp,
}

impl Now {
    fn read() -> Self {
        Self { instant: Instant::now(), wall: Timestamp::now() }
    }
}
