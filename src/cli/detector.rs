//! `writegate detector`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use tracing::info;

use super::{frontend, gated_client, log::LogOptions};
use crate::{
    BoxError,
    detector::{self, Config, Settings},
    k8s::duration,
    nodes::probe::MAX_PERIOD,
    pause::Gate,
    support::{server::Server, signals},
};

const USER_AGENT: &str = concat!("writegate/", env!("CARGO_PKG_VERSION"), "/detector");
const SOURCE_LABEL: &str = "writegate.io/liveness-source";
const MIN_PERIOD: Duration = Duration::from_millis(500);
/// A healthy node's silence is at most a quarter of the grace period. The rest must last for the
/// four periods within which it sends a heartbeat when its probes stop.
const MIN_PERIODS_OF_GRACE: u32 = 6;

#[derive(Debug, clap::Args)]
#[command(args_override_self = true)]
pub(super) struct Options {
    /// The kubeconfig that the sidecar generated [default: KUBECONFIG, then in-cluster]
    #[arg(long, value_name = "PATH")]
    kubeconfig: Option<PathBuf>,

    /// The sidecar's admin address, such as http://127.0.0.1:16444. Only a dry run needs none
    #[arg(long, value_name = "URL")]
    gate_url: Option<String>,

    /// Log and count verdicts, but write none, and leave the nodes' heartbeats on
    #[arg(long)]
    dry_run: bool,

    /// A label selector for the nodes whose liveness source is `external` [default:
    /// writegate.io/liveness-source=external, and in a dry run all nodes]
    #[arg(long, value_name = "SELECTOR", value_parser = selector)]
    selector: Option<String>,

    /// The port of kubelet-proxy's --probe-listen, at each node's first InternalIP
    #[arg(long, value_name = "PORT", default_value_t = 16440)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    probe_port: u16,

    /// The time between two probes of a node. A dead machine is marked after four of these
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = probe_period)]
    probe_period: Duration,

    /// How long any other failure may last before the node is marked
    #[arg(long, value_name = "DURATION", default_value = "50s", value_parser = duration::positive)]
    grace_period: Duration,

    /// Where /metrics, /livez and /readyz are served
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:16445")]
    #[arg(value_parser = frontend::address)]
    admin_listen: SocketAddr,

    #[command(flatten)]
    log: LogOptions,
}

pub(super) async fn run(options: Options) -> Result<(), BoxError> {
    let Options { probe_period, grace_period, dry_run, .. } = options;
    let is_gated = options.gate_url.is_some();
    if !is_gated && !dry_run {
        return Err("the detector has no election of its own; pass --gate-url with the admin \
                    address of its sidecar, or --dry-run"
            .into());
    }
    if grace_period < probe_period * MIN_PERIODS_OF_GRACE {
        return Err(format!(
            "--grace-period must be at least {MIN_PERIODS_OF_GRACE} times --probe-period, or a \
             node could be marked before its heartbeats resume; change one of them"
        )
        .into());
    }
    let cluster = gated_client::config(options.kubeconfig.as_deref(), is_gated, USER_AGENT)?;
    let settings = Settings {
        config: Config { probe_period, grace_period, dry_run },
        selector: probed_nodes(options.selector, dry_run),
        probe_port: options.probe_port,
        client: cluster.try_into()?,
        gate: options.gate_url.as_deref().map(Gate::connect).transpose()?,
    };
    let termination = signals::termination()?;
    let admin = Server::bind("--admin-listen", options.admin_listen)?;
    options.log.init();
    info!(admin = %admin.address(), version = env!("CARGO_PKG_VERSION"), dry_run, "starting");
    tokio::select! {
        () = termination => Ok(()),
        Err(error) = detector::run(settings, admin) => Err(error),
    }
}

/// A probed node stops its heartbeats, which the node controller expects unless the node's source
/// is `external`. A dry run stops none.
fn probed_nodes(selector: Option<String>, dry_run: bool) -> Option<String> {
    match selector {
        _ if dry_run => selector,
        None => Some(format!("{SOURCE_LABEL}=external")),
        Some(selector) => Some(format!("{selector},{SOURCE_LABEL}!=kubelet")),
    }
}

/// An empty selector, as from a variable that is not set, would select every node.
fn selector(text: &str) -> Result<String, String> {
    if text.trim().is_empty() {
        return Err(format!(
            "it is empty; if the source of all nodes is `external`, write {SOURCE_LABEL}!=kubelet"
        ));
    }
    Ok(text.to_owned())
}

fn probe_period(text: &str) -> Result<Duration, String> {
    let period = duration::parse(text)?;
    if !(MIN_PERIOD..=MAX_PERIOD).contains(&period) {
        return Err(format!("it must be from {MIN_PERIOD:?} to {MAX_PERIOD:?}"));
    }
    Ok(period)
}
