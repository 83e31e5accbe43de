//! The client of a program of ours that runs behind a sidecar.

use std::{net::IpAddr, path::Path, time::Duration};

use http::{HeaderValue, header::USER_AGENT};

use crate::{BoxError, k8s::kubeconfig, support::url};

/// Ends a list request that hangs. Watches time out sooner, so an idle one never reaches this.
const READ_TIMEOUT: Duration = Duration::from_secs(90);

/// If the program follows a gate, the kubeconfig must lead to a sidecar.
pub(super) fn config(
    kubeconfig: Option<&Path>,
    is_gated: bool,
    user_agent: &'static str,
) -> Result<kube::Config, BoxError> {
    let mut cluster = kubeconfig::Source::find(kubeconfig)?.client_config()?;
    let host = url::host(&cluster.cluster_url);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    if is_loopback {
        // HTTPS_PROXY must not apply to the sidecar.
        cluster.proxy_url = None;
    } else if is_gated {
        return Err(format!(
            "writes to {host} would go around the sidecar's gate; point --kubeconfig at the \
             kubeconfig in the sidecar's --state-dir"
        )
        .into());
    }
    // A write that the client retried later would be based on an outdated decision.
    cluster.default_retry = false;
    cluster.read_timeout = Some(READ_TIMEOUT);
    cluster.headers.push((USER_AGENT, HeaderValue::from_static(user_agent)));
    Ok(cluster)
}
