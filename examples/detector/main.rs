//! An external liveness detector for KEP-6371, to start your own from.
//!
//! It probes each node's kubelet port, and makes the node's Ready condition Unknown when that has
//! gone unanswered for a while. Replace [`probe`] with a signal of your own, and keep the rest:
//! it is the contract that `docs/detector.md` describes. `detector.yaml` deploys it.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use futures::{StreamExt, stream};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::{
    api::core::v1::{Node, NodeCondition},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api, Client, Config, ResourceExt,
    api::{Patch, PatchParams},
    config::Kubeconfig,
    runtime::{
        WatchStreamExt,
        reflector::{self, Store},
        watcher,
    },
};
use serde_json::json;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing::{info, warn};
use writegate::pause::Gate;

/// Any reason will do but `NodeStatusUnknown`, which is the controller's.
const REASON: &str = "KubeletUnreachable";
const CONCURRENT_PROBES: usize = 256;
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// Marks a node Unknown when its kubelet stops answering.
#[derive(Parser)]
#[command(args_override_self = true)]
pub(crate) struct Options {
    /// The kubeconfig that the sidecar generated
    #[arg(long, value_name = "PATH")]
    kubeconfig: PathBuf,

    /// The sidecar's admin address
    #[arg(long, value_name = "URL")]
    gate_url: String,

    /// Where to answer the sidecar's --app-health-url, so that a dead detector does not lead
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:16445")]
    health_listen: SocketAddr,

    /// A label selector for the nodes to probe [default: all]
    #[arg(long)]
    selector: Option<String>,

    /// The pause between two rounds of probes, and the time that a kubelet has to answer
    #[arg(long, value_name = "SECONDS", default_value_t = 5, value_parser = seconds())]
    probe_period: u64,

    /// How long every probe of a node must fail before it is marked
    #[arg(long, value_name = "SECONDS", default_value_t = 40, value_parser = seconds())]
    failure_interval: u64,
}

fn seconds() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=3600)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    tracing_subscriber::fmt().with_ansi(false).init();
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = run(Options::parse()) => result,
        _ = terminate.recv() => Ok(()),
    }
}

pub(crate) async fn run(options: Options) -> Result<()> {
    let kubeconfig = Kubeconfig::read_from(&options.kubeconfig).context("check --kubeconfig")?;
    let mut config = Config::try_from(kubeconfig)?;
    // The sidecar is on loopback, so HTTPS_PROXY must not apply.
    config.proxy_url = None;
    // After a failed patch, the node must be probed again before another patch is sent.
    config.default_retry = false;
    let api = Api::<Node>::all(config.try_into()?);
    let gate = Gate::connect(&options.gate_url)?;
    let health = TcpListener::bind(options.health_listen).await.context("check --health-listen")?;

    let (nodes, writer) = reflector::store();
    let selection = watcher::Config { label_selector: options.selector, ..Default::default() };
    let watch = watcher(api.clone(), selection)
        .default_backoff()
        // Keep the largest unused fields out of the cache.
        .modify(|node| {
            node.metadata.managed_fields = None;
            if let Some(status) = &mut node.status {
                status.images = None;
            }
        })
        .reflect(writer)
        .for_each(async |event| {
            if let Err(error) = event {
                warn!(%error, "cannot watch nodes");
            }
        });

    let mut detector = Detector {
        api,
        nodes,
        period: Duration::from_secs(options.probe_period),
        interval: Duration::from_secs(options.failure_interval),
        failures: HashMap::new(),
    };
    let detect = async {
        loop {
            gate.opened().await;
            info!("the gate is open; probing");
            tokio::select! {
                () = gate.closed() => detector.restart_intervals(),
                () = detector.probe_forever() => {}
            }
        }
    };
    tokio::select! {
        () = watch => bail!("the watch of nodes ended"),
        () = answer_health_checks(health) => bail!("the health server ended"),
        () = detect => bail!("the probing ended"),
    }
}

async fn answer_health_checks(listener: TcpListener) {
    let healthy = service_fn(async |_| Ok::<_, Infallible>(http::Response::new(String::new())));
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), healthy));
        }
    }
}

struct Detector {
    api: Api<Node>,
    nodes: Store<Node>,
    period: Duration,
    interval: Duration,
    /// By node uid. An entry lasts until a probe of that node succeeds.
    failures: HashMap<String, Failure>,
}

struct Failure {
    /// When the failure interval began. `None` makes it begin at the next failed probe.
    since: Option<Instant>,
    /// The node's Ready condition when the failure began.
    ready: NodeCondition,
    /// A patch to make `ready` Unknown has been sent, and may have been applied.
    patch_sent: bool,
}

impl Failure {
    fn new(target: &Target) -> Self {
        Self { since: None, ready: target.ready.clone(), patch_sent: false }
    }
}

impl Detector {
    async fn probe_forever(&mut self) {
        loop {
            self.round().await;
            tokio::time::sleep(self.period).await;
        }
    }

    /// Probes every node once, and marks those that have been failing for the whole interval.
    async fn round(&mut self) {
        let began = Instant::now();
        let timeout = self.period;
        let targets: Vec<_> = self.nodes.state().into_iter().filter_map(Target::of).collect();
        let not_unknown = targets.iter().filter(|target| !target.is_unknown()).count();
        let mut probes = stream::iter(targets)
            .map(async |target| (probe(target.address, timeout).await, target))
            .buffer_unordered(CONCURRENT_PROBES);
        let mut failed = HashMap::new();
        while let Some((result, target)) = probes.next().await {
            if result.is_err()
                && let Some(uid) = target.node.uid()
            {
                failed.insert(uid, target);
            }
        }
        self.failures.retain(|uid, _| failed.contains_key(uid));

        // Nodes that are Unknown already are left out: they say nothing about our own network.
        let failing = failed.values().filter(|target| !target.is_unknown()).count();
        if failing > 1 && failing * 2 > not_unknown {
            warn!(
                failing,
                of = not_unknown,
                "most nodes fail at once, so the fault is likely ours"
            );
            self.restart_intervals();
            return;
        }
        for (uid, target) in failed {
            self.handle_failed_probe(uid, &target, began).await;
        }
    }

    async fn handle_failed_probe(&mut self, uid: String, target: &Target, probed_at: Instant) {
        let failure = self.failures.entry(uid).or_insert_with(|| Failure::new(target));
        if failure.ready != target.ready {
            // Never overwrite a Ready condition that is newer than our own patch.
            if failure.patch_sent {
                return;
            }
            // The kubelet has reported, so it was alive after the failure began.
            *failure = Failure::new(target);
        }
        let since = *failure.since.get_or_insert_with(Instant::now);
        if probed_at.saturating_duration_since(since) < self.interval || target.is_unknown() {
            return;
        }
        // Record the patch before sending it, because a closing gate cancels this function.
        let sent_before = failure.patch_sent;
        failure.patch_sent = true;
        let node = target.node.name_any();
        match mark_unknown(&self.api, &target.node).await {
            Ok(()) => info!(node, "marked Unknown"),
            Err(error) => {
                if is_refusal(&error) {
                    failure.patch_sent = sent_before;
                }
                warn!(node, "not marked: {error:#}");
            }
        }
    }

    fn restart_intervals(&mut self) {
        for failure in self.failures.values_mut() {
            failure.since = None;
        }
    }
}

/// A node as it was before its probe.
struct Target {
    node: Arc<Node>,
    ready: NodeCondition,
    address: SocketAddr,
}

impl Target {
    /// A node that has never reported is left to the controller's startup grace period.
    fn of(node: Arc<Node>) -> Option<Self> {
        let status = node.status.as_ref()?;
        let ready =
            status.conditions.as_ref()?.iter().find(|found| found.type_ == "Ready")?.clone();
        let internal =
            status.addresses.as_ref()?.iter().find(|found| found.type_ == "InternalIP")?;
        let ip: IpAddr = internal.address.parse().ok()?;
        let port = status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?.port;
        let port = u16::try_from(port).ok().filter(|&port| port != 0)?;
        Some(Self { node, ready, address: SocketAddr::new(ip, port) })
    }

    fn is_unknown(&self) -> bool {
        self.ready.status == "Unknown"
    }
}

/// Succeeds if the kubelet answers at all, which without credentials it does with a 401. Just
/// connecting would prove too little: the kernel accepts connections for a frozen process.
async fn probe(kubelet: SocketAddr, timeout: Duration) -> Result<()> {
    let mut config = Config::new(format!("https://{kubelet}").parse()?);
    // A kubelet's certificate is often self-signed, and we send it nothing secret.
    config.accept_invalid_certs = true;
    config.root_cert = Some(Vec::new());
    config.default_retry = false;
    let request = http::Request::get("/healthz").body(kube::client::Body::empty())?;
    tokio::time::timeout(timeout, Client::try_from(config)?.send(request)).await??;
    Ok(())
}

/// Whether a failed write is known to have had no effect.
fn is_refusal(error: &anyhow::Error) -> bool {
    let Some(kube::Error::Api(status)) = error.downcast_ref() else { return false };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.code < 500 || causes.any(|cause| cause.reason == "WriteGateClosed")
}

/// Leaves `lastHeartbeatTime` alone, and fails if the node has changed since it was probed.
async fn mark_unknown(api: &Api<Node>, node: &Node) -> Result<()> {
    let version = node.resource_version();
    ensure!(version.is_some(), "the node has no resourceVersion");
    let patch = Patch::Strategic(json!({
        "metadata": {"resourceVersion": version},
        "status": {"conditions": [{
            "type": "Ready",
            "status": "Unknown",
            "reason": REASON,
            "message": "The kubelet does not answer on its port.",
            "lastTransitionTime": Time(Timestamp::now()),
        }]},
    }));
    let (name, params) = (node.name_any(), PatchParams::default());
    tokio::time::timeout(WRITE_TIMEOUT, api.patch_status(&name, &params, &patch)).await??;
    Ok(())
}
