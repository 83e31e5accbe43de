//! `writegate-node-lifecycle`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use tracing::{info, warn};

use super::{gated_client, log::LogOptions};
use crate::{
    BoxError,
    k8s::{duration, feature_gates::FeatureGates},
    node_lifecycle::{self, Config, LivenessSource},
    pause::Gate,
    support::{server::Server, signals, token_bucket::TokenBucket},
};

const USER_AGENT: &str = concat!("writegate-node-lifecycle/", env!("CARGO_PKG_VERSION"));

/// Replaces Kubernetes' node-lifecycle-controller, and lets an external detector decide which
/// nodes are dead.
#[derive(clap::Parser)]
#[command(name = "writegate-node-lifecycle", version, args_override_self = true)]
pub(super) struct Cli {
    /// The kubeconfig that the sidecar generated [default: KUBECONFIG, then in-cluster]
    #[arg(long, value_name = "PATH")]
    kubeconfig: Option<PathBuf>,

    /// The sidecar's admin address, such as http://127.0.0.1:16444. Work pauses while its gate is
    /// closed
    #[arg(long, value_name = "URL")]
    gate_url: Option<String>,

    /// Run without a sidecar. Nothing then keeps a second copy from writing too
    #[arg(long, conflicts_with = "gate_url")]
    no_gate: bool,

    /// Where /metrics, /livez and /readyz are served
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:16445")]
    admin_listen: SocketAddr,

    /// Who decides that a node is dead, unless its label writegate.io/liveness-source says
    #[arg(long, value_name = "SOURCE", value_enum, default_value_t = SourceFlag::Kubelet)]
    node_liveness_source: SourceFlag,

    /// ExternalNodeLivenessDetection=true allows the source `external`
    #[arg(long, value_name = "NAME=BOOL,...")]
    feature_gates: Option<FeatureGates>,

    /// Run beside the stock controller, and only mark the pods of Unknown nodes
    #[arg(long)]
    pods_only: bool,

    /// The pause between two passes over all nodes
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration::positive)]
    node_monitor_period: Duration,

    /// How long a node may be silent before it is marked Unknown
    #[arg(long, value_name = "DURATION", default_value = "50s", value_parser = duration::positive)]
    node_monitor_grace_period: Duration,

    /// The same, for a node that has no Ready condition yet
    #[arg(long, value_name = "DURATION", default_value = "1m0s", value_parser = duration::positive)]
    node_startup_grace_period: Duration,

    /// The kubelets' nodeStatusReportFrequency. A Ready condition three times as old counts as
    /// stale in the metrics
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration::positive)]
    node_status_report_frequency: Duration,

    /// NoExecute taints per second in each zone
    #[arg(long, value_name = "RATE", default_value_t = 0.1, value_parser = non_negative_number)]
    node_eviction_rate: f32,

    /// The same, in a large zone that is partly disrupted
    #[arg(long, value_name = "RATE", default_value_t = 0.01, value_parser = non_negative_number)]
    secondary_node_eviction_rate: f32,

    /// A zone with more nodes than this is large
    #[arg(long, value_name = "NODES", default_value_t = 50)]
    large_cluster_size_threshold: usize,

    /// The share of nodes not Ready, three at least, at which a zone is partly disrupted
    #[arg(long, value_name = "SHARE", default_value_t = 0.55, value_parser = non_negative_number)]
    unhealthy_zone_threshold: f32,

    /// Mark no pods in a zone while this share of its nodes, three at least, is Unknown
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pod_marking_zone_threshold: Option<f32>,

    /// Writes per second, each with the reads that guard it. Events get as many again
    #[arg(long, value_name = "RATE", default_value_t = 200.0, value_parser = non_negative_number)]
    kube_api_qps: f32,

    /// How many writes may go at once before --kube-api-qps applies
    #[arg(long, value_name = "COUNT", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    kube_api_burst: u32,

    #[command(flatten)]
    log: LogOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SourceFlag {
    /// This controller, when the kubelet's heartbeats stop
    #[value(alias = "")]
    Kubelet,
    /// A detector that writes Ready=Unknown
    External,
}

impl Cli {
    pub(super) fn run(self) -> Result<(), BoxError> {
        let config = self.config()?;
        let limit = TokenBucket::per_second(self.kube_api_qps, self.kube_api_burst)
            .ok_or("--kube-api-qps must be above zero")?;
        let is_gated = self.gate_url.is_some();
        let cluster = gated_client::config(self.kubeconfig.as_deref(), is_gated, USER_AGENT)?;
        self.log.init();
        super::block_on(async {
            let terminated = signals::termination()?;
            let admin = Server::bind("--admin-listen", self.admin_listen)?;
            let gate = self.gate_url.as_deref().map(Gate::connect).transpose()?;
            info!(admin = %admin.address(), version = env!("CARGO_PKG_VERSION"), "starting");
            if self.no_gate {
                warn!("there is no gate and no election; run exactly one copy");
            }
            tokio::select! {
                () = terminated => Ok::<_, BoxError>(()),
                Err(error) = node_lifecycle::run(config, cluster, gate, limit, admin) => {
                    Err(error.into())
                }
            }
        })
    }

    fn config(&self) -> Result<Config, &'static str> {
        let gates = self.feature_gates.unwrap_or_default();
        let source = match self.node_liveness_source {
            SourceFlag::Kubelet => LivenessSource::Kubelet,
            SourceFlag::External => LivenessSource::External,
        };
        let external = source == LivenessSource::External;
        if external && !gates.external_node_liveness_detection {
            return Err("--node-liveness-source=external is behind a feature gate; \
                        add --feature-gates=ExternalNodeLivenessDetection=true");
        }
        if external && self.pods_only {
            return Err("with --pods-only the stock controller still judges nodes by their \
                        heartbeats; drop either it or --node-liveness-source=external");
        }
        if self.gate_url.is_none() && !self.no_gate {
            return Err("this controller has no election of its own; pass --gate-url with the \
                        admin address of its sidecar, or --no-gate to run a single copy without");
        }
        Ok(Config {
            monitor_period: self.node_monitor_period,
            grace_period: self.node_monitor_grace_period,
            startup_grace_period: self.node_startup_grace_period,
            status_report_frequency: self.node_status_report_frequency,
            eviction_rate: self.node_eviction_rate,
            secondary_eviction_rate: self.secondary_node_eviction_rate,
            large_zone_threshold: self.large_cluster_size_threshold,
            unhealthy_zone_threshold: self.unhealthy_zone_threshold,
            pod_marking_zone_threshold: self.pod_marking_zone_threshold,
            source,
            external_allowed: gates.external_node_liveness_detection,
            pods_only: self.pods_only,
        })
    }
}

fn share(text: &str) -> Result<f32, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or("write a number from 0 to 1, such as 0.55")
}

fn non_negative_number(text: &str) -> Result<f32, &'static str> {
    match text.parse::<f32>() {
        Ok(number) if number.is_finite() && number.is_sign_positive() => Ok(number),
        _ => Err("write a number that is zero or more, such as 0.5"),
    }
}
