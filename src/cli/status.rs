//! `writegate status`.

use std::{fmt::Write as _, io::Write as _, net::SocketAddr, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::{
    BoxError,
    sidecar::{DEFAULT_ADMIN, Leader},
    support::telemetry::ErrorChain,
};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Options {
    /// The sidecar's admin address
    #[arg(long, env = "WRITEGATE_ADMIN_LISTEN", default_value = DEFAULT_ADMIN, value_name = "IP:PORT")]
    admin_listen: SocketAddr,
}

/// Succeeds whenever the sidecar answers, whatever its state.
pub(super) async fn run(Options { admin_listen }: Options) -> Result<(), BoxError> {
    let leader = (tokio::time::timeout(TIMEOUT, fetch(admin_listen)).await)
        .unwrap_or_else(|_| Err("timed out".into()))
        .map_err(|error| {
            let error = ErrorChain(&*error);
            format!("no sidecar answers at {admin_listen} ({error}); pass its --admin-listen")
        })?;
    Ok(std::io::stdout().write_all(describe(&leader).as_bytes())?)
}

async fn fetch(mut address: SocketAddr) -> Result<Leader, BoxError> {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => std::net::Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => std::net::Ipv6Addr::LOCALHOST.into(),
        });
    }
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let response = client.get(format!("http://{address}/leader").parse()?).await?;
    let body = Limited::new(response.into_body(), 1 << 20).collect().await?;
    Ok(serde_json::from_slice(&body.to_bytes())?)
}

fn describe(leader: &Leader) -> String {
    let ago = |age: Option<f64>| age.map(|seconds| format!("{seconds:.1}s ago"));
    let gate = if leader.open { "open" } else { "closed" };
    let holder = leader.holder.as_deref().unwrap_or("nobody");
    let rows = [
        ("Lease", Some(leader.lease.clone())),
        ("State", Some(format!("{} (the gate is {gate})", leader.state))),
        ("Why", leader.reason.clone()),
        ("Identity", leader.identity.clone()),
        (
            "Holder",
            ago(leader.last_contact_age_seconds).map(|ago| format!("{holder} (seen {ago})")),
        ),
        ("Renewed", ago(leader.last_renewal_age_seconds)),
        ("Last term", leader.last_term_ended.clone()),
    ];
    let warnings = leader.warnings.iter().map(|warning| ("Warning", Some(warning.clone())));
    let rules = leader.needed_rules.iter().map(|rule| ("Needs", Some(format!("--allow {rule}"))));
    let mut text = String::new();
    for (label, value) in rows.into_iter().chain(warnings).chain(rules) {
        // A holder's name is anybody's to choose, and must not drive the terminal.
        if let Some(value) = value.map(|value| value.replace(char::is_control, "\u{fffd}")) {
            let _ = writeln!(text, "{:<11}{value}", format!("{label}:"));
        }
    }
    text
}
