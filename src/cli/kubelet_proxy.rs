//! `writegate kubelet-proxy`.

use std::net::SocketAddr;

use clap::{ArgAction, builder::BoolishValueParser};

use super::frontend::{self, FrontendOptions};
use crate::{
    BoxError,
    k8s::{
        feature_gates::FeatureGates,
        lease::{LeaseName, NODE_LEASE_NAMESPACE},
    },
    kubelet_proxy::{Config, KubeletProxy},
    support::signals,
};

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// The name of the kubelet's Node
    #[arg(long, env = "WRITEGATE_NODE_NAME", value_name = "NAME", value_parser = node_lease)]
    node_name: LeaseName,

    /// With false, the node's Lease heartbeats end here and do not reach the apiserver
    #[arg(long, env = "WRITEGATE_ENABLE_NODE_LEASE", default_value = "true", value_name = "BOOL")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    enable_node_lease: bool,

    /// Where to answer `writegate detector`, such as [::]:16440. Heartbeats then end here only
    /// while it probes the node
    #[arg(long, env = "WRITEGATE_PROBE_LISTEN", value_name = "IP:PORT")]
    #[arg(value_parser = frontend::address)]
    probe_listen: Option<SocketAddr>,

    /// ExternalNodeLivenessDetection=true allows --enable-node-lease=false
    #[arg(long, env = "WRITEGATE_FEATURE_GATES", value_name = "GATES")]
    #[arg(default_value = "ExternalNodeLivenessDetection=false")]
    feature_gates: FeatureGates,

    #[command(flatten)]
    frontend: FrontendOptions,
}

pub(super) async fn run(options: Options) -> Result<(), BoxError> {
    if !options.enable_node_lease && !options.feature_gates.external_node_liveness_detection {
        return Err("--enable-node-lease=false needs \
                    --feature-gates=ExternalNodeLivenessDetection=true; first make sure that the \
                    node controller takes this node's liveness from an external detector"
            .into());
    }
    let config = Config {
        node_lease: options.node_name,
        may_absorb: !options.enable_node_lease,
        probe_listen: options.probe_listen,
        frontend: options.frontend.config()?,
    };
    let termination = signals::termination()?;
    let proxy = KubeletProxy::bind(config).await?;
    options.frontend.log.init();
    proxy.serve(termination).await
}

fn node_lease(node: &str) -> Result<LeaseName, &'static str> {
    let lease = format!("{NODE_LEASE_NAMESPACE}/{node}").parse();
    lease.map_err(|_| "write the name as `kubectl get nodes` shows it, in lower case")
}
