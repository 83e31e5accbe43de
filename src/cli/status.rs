//! `writegate status`.

use std::{
    io::Write as _,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use http_body_util::{BodyExt, Limited};

use super::frontend::DEFAULT_ADMIN;
use crate::{
    BoxError,
    sidecar::LeaderStatus,
    support::{http_client, telemetry::ErrorChain},
};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY: usize = 1 << 20;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The sidecar's admin address
    #[arg(long, env = "WRITEGATE_ADMIN_LISTEN", default_value = DEFAULT_ADMIN, value_name = "IP:PORT")]
    admin_listen: SocketAddr,
}

/// Succeeds whenever the sidecar answers, whatever its state.
pub(super) async fn run(Options { admin_listen }: Options) -> Result<(), BoxError> {
    let status = fetch(admin_listen).await.map_err(|error| {
        let error = ErrorChain(&*error);
        format!("no sidecar answers at {admin_listen} ({error}); pass its --admin-listen")
    })?;
    Ok(std::io::stdout().write_all(describe(&status).as_bytes())?)
}

async fn fetch(mut address: SocketAddr) -> Result<LeaderStatus, BoxError> {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    let response = http_client::get(format!("http://{address}/leader").parse()?, TIMEOUT).await?;
    let body = Limited::new(response.into_body(), MAX_BODY).collect();
    let body = tokio::time::timeout(TIMEOUT, body).await??;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}

fn describe(status: &LeaderStatus) -> String {
    let mut text = String::new();
    let mut row = |label: &str, value: &str| {
        // Anybody may choose a holder's name, so it must not send control codes to the terminal.
        let value = value.replace(char::is_control, "\u{fffd}");
        text += &format!("{label:<11}{value}\n");
    };
    let gate = if status.open { "open" } else { "closed" };
    row("Lease:", &status.lease);
    row("State:", &format!("{} (the gate is {gate})", status.state));
    if let Some(reason) = &status.reason {
        row("Why:", reason);
    }
    if let Some(identity) = &status.identity {
        row("Identity:", identity);
    }
    if let Some(age) = status.last_contact_age_seconds {
        let holder = status.holder.as_deref().unwrap_or("nobody");
        row("Holder:", &format!("{holder} (seen {age:.1}s ago)"));
    }
    if let Some(age) = status.last_renewal_age_seconds {
        row("Renewed:", &format!("{age:.1}s ago"));
    }
    if let Some(reason) = &status.last_term_ended {
        row("Last term:", reason);
    }
    for warning in &status.warnings {
        row("Warning:", warning);
    }
    for rule in &status.needed_rules {
        row("Needs:", &format!("--allow {rule}"));
    }
    text
}
