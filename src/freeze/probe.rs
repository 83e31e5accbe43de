//! Runs a container's probe from inside it, in the kubelet's place. While the controller is frozen,
//! the result is fixed. The sidecar has no part in this, so its restart fails no probe.

mod grpc;
mod http_get;

use std::{env, ffi::OsString, io, time::Duration};

use http::uri::Authority;
use k8s_openapi::{api::core::v1::Probe, apimachinery::pkg::util::intstr::IntOrString};
use tokio::{net::TcpStream, process::Command};

use super::{container::FREEZER_COMMAND, own_container::OwnContainer, process::Process};
use crate::BoxError;

/// The injection sets this in the container, since the kubelet probes that address by default.
pub(crate) const POD_IP_VARIABLE: &str = "WRITEGATE_POD_IP";
/// Servers recognise the kubelet's requests by the part before the slash.
const USER_AGENT: &str = "kube-probe/writegate";
const FROZEN_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum WhileFrozen {
    /// For liveness and startup probes.
    Pass,
    /// For readiness probes.
    Fail,
}

/// `probe` has the action, with its port as a number, and the timeout. An exec probe's action is
/// `command` instead, in which the kubelet has expanded the container's variables.
pub(crate) async fn run(
    probe: &Probe,
    command: &[OsString],
    while_frozen: WhileFrozen,
) -> Result<(), BoxError> {
    let container = OwnContainer::find()?;
    let seconds = probe.timeout_seconds.unwrap_or(1).max(1);
    let timeout = Duration::from_secs(seconds.unsigned_abs().into());
    tokio::select! {
        biased;
        frozen = wait_until_frozen(&container) => {
            frozen?;
            match while_frozen {
                WhileFrozen::Pass => Ok(()),
                WhileFrozen::Fail => Err("the controller is frozen".into()),
            }
        }
        // Inside the block, the timeout begins only after the first look at the processes.
        result = async { tokio::time::timeout(timeout, perform(probe, command)).await } => {
            result.map_err(|_| format!("the probe timed out after {timeout:?}"))?
        }
    }
}

/// A controller that is stopped and has no freezer will never be continued, so it must fail its probe.
async fn wait_until_frozen(container: &OwnContainer) -> io::Result<()> {
    loop {
        let first_process = container.first_process().and_then(Process::refresh);
        let is_stopped = first_process.is_some_and(|process| process.is_stopped());
        if is_stopped && container.has_own_process_with(FREEZER_COMMAND)? {
            return Ok(());
        }
        tokio::time::sleep(FROZEN_POLL_INTERVAL).await;
    }
}

async fn perform(probe: &Probe, command: &[OsString]) -> Result<(), BoxError> {
    if let Some(action) = &probe.http_get {
        http_get::check(address(action.host.as_deref(), &action.port)?, action).await
    } else if let Some(action) = &probe.tcp_socket {
        let address = address(action.host.as_deref(), &action.port)?;
        TcpStream::connect(address.as_str()).await?;
        Ok(())
    } else if let Some(action) = &probe.grpc {
        let service = action.service.clone().unwrap_or_default();
        grpc::check(address(None, &IntOrString::Int(action.port))?, service).await
    } else {
        let (program, arguments) = command.split_first().ok_or("the probe has no action")?;
        let status = Command::new(program).args(arguments).kill_on_drop(true).status().await;
        match status.map_err(|error| format!("cannot run {program:?}: {error}"))? {
            status if status.success() => Ok(()),
            status => Err(format!("{program:?} ended with {status}").into()),
        }
    }
}

fn address(host: Option<&str>, port: &IntOrString) -> Result<Authority, BoxError> {
    let IntOrString::Int(port) = port else { return Err("the port is not a number".into()) };
    let host = match host {
        None | Some("") => env::var(POD_IP_VARIABLE)
            .map_err(|_| format!("{POD_IP_VARIABLE} is not set; inject the pod again"))?,
        Some(host) => host.to_owned(),
    };
    let is_ipv6 = host.contains(':');
    Ok(if is_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") }.parse()?)
}
