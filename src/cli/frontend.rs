//! The flags that `proxy` and `kubelet-proxy` share.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use super::log::LogOptions;
use crate::{inject::pod::STATE_DIR, proxy::frontend::Config};

pub(super) const DEFAULT_ADMIN: &str = "127.0.0.1:16444";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connections")]
pub(super) struct FrontendOptions {
    /// The cluster, and the sidecar's credentials [default: KUBECONFIG, then in-cluster]
    #[arg(long, env = "WRITEGATE_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// Where to serve the Kubernetes API, with TLS. Loopback only; port 0 picks a free one
    #[arg(long, env = "WRITEGATE_LISTEN", default_value = "127.0.0.1:16443")]
    #[arg(value_name = "IP:PORT", value_parser = loopback)]
    listen: SocketAddr,

    /// Where to serve metrics, probes and status, without TLS
    #[arg(long, env = "WRITEGATE_ADMIN_LISTEN", default_value = DEFAULT_ADMIN)]
    #[arg(value_name = "IP:PORT", value_parser = address)]
    admin_listen: SocketAddr,

    /// Where to keep the client's `kubeconfig` and `ca.crt` [default: under ~/.local/state/writegate]
    #[arg(long, env = "WRITEGATE_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// Let other users read the generated kubeconfig; for a folder that is private to a pod
    #[arg(long, env = "WRITEGATE_SHARED_STATE")]
    shared_state: bool,

    /// Append these PEM certificates to the CA in the generated `ca.crt` and `kubeconfig`
    #[arg(long, env = "WRITEGATE_EXTRA_CA_FILE", value_name = "FILE")]
    extra_ca_file: Option<PathBuf>,

    #[command(flatten)]
    pub(super) log: LogOptions,
}

impl FrontendOptions {
    pub(super) fn config(&self) -> Result<Config, String> {
        if self.listen.port() != 0 && self.listen == self.admin_listen {
            return Err("--listen and --admin-listen are the same; change one's port".to_owned());
        }
        Ok(Config {
            kubeconfig: self.kubeconfig.clone(),
            listen: self.listen,
            admin_listen: self.admin_listen,
            state_dir: self.state_dir.clone(),
            shared_state: self.shared_state,
            is_injected: self.state_dir.as_deref() == Some(Path::new(STATE_DIR)),
            extra_ca_file: self.extra_ca_file.clone(),
        })
    }
}

pub(super) fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let parsed = match text.strip_prefix("localhost:") {
        Some(port) => format!("127.0.0.1:{port}").parse(),
        None => text.parse(),
    };
    parsed.map_err(|_| "write an IP address and a port, such as 127.0.0.1:16443")
}

fn loopback(text: &str) -> Result<SocketAddr, &'static str> {
    let address = address(text)?;
    if !address.ip().is_loopback() {
        return Err(
            "the proxy holds credentials, so it serves loopback only; use 127.0.0.1 or [::1]",
        );
    }
    Ok(address)
}
