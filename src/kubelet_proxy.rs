//! `writegate kubelet-proxy`: KEP-6371's `enableNodeLease: false` for a kubelet that lacks it.
//!
//! There is no election and no gate. The node's Lease is answered here, and everything else is
//! forwarded under the node's own identity.

use std::sync::Arc;

use clap::{ArgAction, builder::BoolishValueParser};
use k8s_openapi::api::coordination::v1::Lease;
use prometheus::{IntCounter, Registry};
use tokio::sync::mpsc;

use crate::{
    BoxError,
    k8s::{
        feature_gates::FeatureGates,
        lease::{LeaseCall, LeaseMessage, LeaseName},
    },
    proxy::{
        LocalLease, Proxy, {self},
    },
    sidecar::{admin::Admin, frontend::Frontend, options::Common},
    support::{server, telemetry::register},
};

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The name of the kubelet's Node
    #[arg(long, env = "WRITEGATE_NODE_NAME", value_name = "NAME", value_parser = node_lease)]
    node_name: LeaseName,

    /// With false, the node's Lease heartbeats end here and never reach the apiserver
    #[arg(long, env = "WRITEGATE_ENABLE_NODE_LEASE", default_value = "true", value_name = "BOOL")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    enable_node_lease: bool,

    /// ExternalNodeLivenessDetection=true allows --enable-node-lease=false
    #[arg(long, env = "WRITEGATE_FEATURE_GATES", value_name = "GATES")]
    #[arg(default_value = "ExternalNodeLivenessDetection=false")]
    feature_gates: FeatureGates,

    #[command(flatten)]
    common: Common,
}

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    if !options.enable_node_lease && !options.feature_gates.external_node_liveness_detection {
        return Err("--enable-node-lease=false needs \
                    --feature-gates=ExternalNodeLivenessDetection=true; first make sure that the \
                    node controller takes this node's liveness from an external detector"
            .into());
    }
    options.common.check()?;
    let termination = server::termination()?;
    let frontend = Frontend::prepare(&options.common, "kubelet").await?;

    let registry = Registry::new();
    let help = "Writes to the node's Lease that were answered locally.";
    let absorbed = IntCounter::new("writegate_node_heartbeats_absorbed_total", help);
    let absorbed = register(&registry, absorbed)?;
    let local_lease = (!options.enable_node_lease).then(|| {
        let (local_lease, calls) = LocalLease::new(options.node_name.clone());
        tokio::spawn(absorb(options.node_name, calls, absorbed));
        local_lease
    });
    let proxy = Proxy::new(proxy::Settings {
        upstream: Arc::clone(&frontend.upstream),
        local_token: frontend.token().to_owned(),
        gating: None,
        local_lease,
        observer: Arc::default(),
        metrics: proxy::Metrics::new(&registry)?,
    });
    tokio::spawn(frontend.bind(&options.common, proxy, Admin::new(registry, None)?)?);
    termination.await;
    Ok(())
}

/// Keeps the Lease in memory. It always exists, so the kubelet never has to create it.
async fn absorb(name: LeaseName, mut calls: mpsc::Receiver<LeaseMessage>, absorbed: IntCounter) {
    let stored = |mut lease: Lease| {
        lease.metadata.namespace = Some(name.namespace.clone());
        lease.metadata.name = Some(name.name.clone());
        lease.metadata.resource_version = Some((absorbed.get() + 1).to_string());
        lease
    };
    let mut lease = stored(Lease::default());
    while let Some(event) = calls.recv().await {
        let LeaseMessage::Call { call: LeaseCall { change, dry_run, .. }, answer } = event else {
            continue;
        };
        let _ = answer.send(match change.map(|change| change.apply(&lease)) {
            Some(Ok(written)) if !dry_run => {
                absorbed.inc();
                lease = stored(written);
                Ok(lease.clone())
            }
            Some(outcome) => outcome,
            None => Ok(lease.clone()),
        });
    }
}

fn node_lease(node: &str) -> Result<LeaseName, &'static str> {
    let lease = format!("kube-node-lease/{node}").parse();
    lease.map_err(|_| "write the name as `kubectl get nodes` shows it, in lower case")
}
