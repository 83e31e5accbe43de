//! `writegate status`, and the probe that an injected sidecar runs.

use std::{
    io::Write as _,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use http::Response;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use super::frontend::DEFAULT_ADMIN;
use crate::{
    BoxError,
    sidecar::{LeaderStatus, LeaseStatus},
    support::{http_client, telemetry::ErrorChain},
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Room for thousands of Leases.
const MAX_BODY: usize = 16 << 20;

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

/// An injected sidecar's exec probe. It succeeds if `path` answers with 2xx.
pub(super) async fn probe(Options { admin_listen }: Options, path: &str) -> Result<(), BoxError> {
    let status = get(admin_listen, path).await?.status();
    if !status.is_success() {
        return Err(format!("{path} answers {status}").into());
    }
    Ok(())
}

async fn get(mut address: SocketAddr, path: &str) -> Result<Response<Incoming>, BoxError> {
    // A sidecar on `[::]` serves IPv4 too, and a pod may have no `::1`.
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    http_client::get(format!("http://{address}{path}").parse()?, TIMEOUT).await
}

async fn fetch(address: SocketAddr) -> Result<LeaderStatus, BoxError> {
    let response = get(address, "/leader").await?;
    let body = Limited::new(response.into_body(), MAX_BODY).collect();
    let body = tokio::time::timeout(TIMEOUT, body).await??;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}

fn describe(status: &LeaderStatus) -> String {
    let mut rows = Rows::default();
    let gate = if status.open { "open" } else { "closed" };
    rows.add_lease(&status.main, &format!("{} (the gate is {gate})", status.main.state));
    for other in status.leases.iter().filter(|other| other.lease != status.main.lease) {
        rows.0.push('\n');
        rows.add_lease(other, other.state.as_str());
    }
    if let Some(freeze) = &status.freeze {
        let state = freeze.state.as_str();
        match &freeze.reason {
            Some(reason) => rows.add("Freeze:", &format!("{state}: {reason}")),
            None => rows.add("Freeze:", &format!("{state} ({} freezes so far)", freeze.freezes)),
        }
    }
    for warning in &status.warnings {
        rows.add("Warning:", warning);
    }
    for rule in &status.needed_rules {
        rows.add("Needs:", &format!("--allow {rule}"));
    }
    rows.0
}

#[derive(Default)]
struct Rows(String);

impl Rows {
    fn add(&mut self, label: &str, value: &str) {
        // Anybody may choose a holder's name, so it must not send control codes to the terminal.
        let value = value.replace(char::is_control, "\u{fffd}");
        self.0 += &format!("{label:<11}{value}\n");
    }

    fn add_lease(&mut self, lease: &LeaseStatus, state: &str) {
        self.add("Lease:", if lease.lease.is_empty() { "none found yet" } else { &lease.lease });
        self.add("State:", state);
        if let Some(reason) = &lease.reason {
            self.add("Why:", reason);
        }
        if let Some(identity) = &lease.identity {
            self.add("Identity:", identity);
        }
        if let Some(age) = lease.last_contact_age_seconds {
            let holder = lease.holder.as_deref().unwrap_or("nobody");
            self.add("Holder:", &format!("{holder} (seen {age:.1}s ago)"));
        }
        if let Some(age) = lease.last_renewal_age_seconds {
            self.add("Renewed:", &format!("{age:.1}s ago"));
        }
        if let Some(reason) = &lease.last_term_ended {
            self.add("Last term:", reason);
        }
    }
}
