//! Runs a kubeconfig's credential plugin, and remembers its answer until that expires.

use std::{process::Stdio, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::config::{Cluster, ExecAuthCluster, ExecConfig};
use serde::Deserialize;
use serde_json::json;
use tokio::process::Command;

use super::Error;
use crate::support::clock::Instant;

const TIMEOUT: Duration = Duration::from_secs(30);
/// The least time between two refreshes of a credential, since a plugin often calls a cloud's API.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
/// How long before its expiry a credential is refreshed, unless that is over half its lifetime.
const REFRESH_AHEAD: Duration = Duration::from_secs(60);

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ExecCredentialStatus {
    pub(super) token: Option<String>,
    pub(super) client_certificate_data: Option<String>,
    pub(super) client_key_data: Option<String>,
    expiration_timestamp: Option<Time>,
}

#[derive(Default)]
pub(super) struct ExecPlugin {
    issued: Option<ExecCredentialStatus>,
    /// `None` while the credential has no expiry and has not been rejected.
    refresh_at: Option<Instant>,
    next_run_allowed: Instant,
}

impl ExecPlugin {
    /// Returns the cached credential, or runs the plugin if that is near its expiry or `rejected`.
    pub(super) async fn credential(
        &mut self,
        config: &ExecConfig,
        cluster: &Cluster,
        rejected: bool,
    ) -> Result<ExecCredentialStatus, Error> {
        let now = Instant::now();
        if rejected {
            self.refresh_at = Some(now);
        }
        let stale = self.refresh_at.is_some_and(|at| at <= now);
        let may_run = self.next_run_allowed <= now;
        if let Some(issued) = &self.issued
            && !(stale && may_run)
        {
            return Ok(issued.clone());
        }
        self.next_run_allowed = now + MIN_INTERVAL;
        let command = config.command.clone().unwrap_or_default();
        let outcome = run(&command, config, cluster).await;
        let issued = outcome.map_err(|problem| Error::Exec { command, problem })?;
        self.refresh_at = issued.expiration_timestamp.as_ref().map(refresh_time);
        self.issued = Some(issued.clone());
        Ok(issued)
    }
}

fn refresh_time(Time(expiry): &Time) -> Instant {
    let remaining = expiry.duration_since(Timestamp::now());
    let lifetime = Duration::try_from(remaining).unwrap_or(Duration::ZERO);
    let margin = REFRESH_AHEAD.min(lifetime / 2);
    Instant::now() + (lifetime - margin)
}

async fn run(
    program: &str,
    config: &ExecConfig,
    cluster: &Cluster,
) -> Result<ExecCredentialStatus, String> {
    #[derive(Deserialize)]
    struct ExecCredential {
        status: ExecCredentialStatus,
    }

    let mut info = json!({
        "apiVersion": config.api_version, "kind": "ExecCredential", "spec": {"interactive": false},
    });
    if config.provide_cluster_info {
        let cluster = ExecAuthCluster::try_from(cluster).map_err(|e| format!("needs a CA: {e}"))?;
        info["spec"]["cluster"] = json!(cluster);
    }
    let mut command = Command::new(program);
    command.args(config.args.iter().flatten());
    for variable in config.env.iter().flatten() {
        if let (Some(name), Some(value)) = (variable.get("name"), variable.get("value")) {
            command.env(name, value);
        }
    }
    command.env("KUBERNETES_EXEC_INFO", info.to_string()).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(TIMEOUT, command.output())
        .await
        .map_err(|_| format!("did not finish within {TIMEOUT:?}"))?
        .map_err(|error| format!("cannot be started: {error}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let last_line = stderr.trim().lines().last().unwrap_or_default();
        return Err(format!("failed with {}: {last_line:.300}", output.status));
    }
    // Drop the parser's error, because it would quote the plugin's output, which is secret.
    match serde_saphyr::from_slice(&output.stdout) {
        Ok(ExecCredential { status })
            if status.token.is_some() || status.client_key_data.is_some() =>
        {
            Ok(status)
        }
        _ => Err("did not print an ExecCredential with a token or a certificate".to_owned()),
    }
}
