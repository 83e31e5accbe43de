//! `--app-health-url`: whether the application is fit to lead.

use std::{convert::Infallible, str::FromStr, time::Duration};

use http::Uri;
use tokio::{sync::watch, time::MissedTickBehavior};
use tracing::{info, warn};

use crate::{
    BoxError,
    election::machine::Timings,
    support::{http_client, telemetry::ErrorChain},
};

/// The application is unhealthy after this many failures in a row, the kubelet's default.
const FAILURE_THRESHOLD: u32 = 3;

#[derive(Clone, Debug)]
pub(crate) struct HealthUrl(Uri);

impl FromStr for HealthUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse::<Uri>() {
            Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) => Ok(Self(url)),
            _ => Err("write a URL such as http://127.0.0.1:8081/healthz"),
        }
    }
}

/// Probes `url`, if there is one, once per retry period, and keeps `healthy` up to date.
pub(super) async fn probe(
    url: Option<HealthUrl>,
    timings: Timings,
    healthy: watch::Sender<bool>,
) -> Infallible {
    let Some(HealthUrl(url)) = url else { return std::future::pending().await };
    let mut ticks = tokio::time::interval(timings.retry_period());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut failures: u32 = 0;
    loop {
        ticks.tick().await;
        match probe_once(&url, timings.retry_period()).await {
            Ok(()) => {
                failures = 0;
                let was_healthy = healthy.send_replace(true);
                if !was_healthy {
                    info!("the application's health check passes");
                }
            }
            Err(error) => {
                failures = failures.saturating_add(1);
                if failures == FAILURE_THRESHOLD {
                    let error = ErrorChain(&*error).to_string();
                    warn!(error, "the application's health check fails");
                    healthy.send_replace(false);
                }
            }
        }
    }
}

async fn probe_once(url: &Uri, timeout: Duration) -> Result<(), BoxError> {
    let status = http_client::get(url.clone(), timeout).await?.status();
    if status.is_success() { Ok(()) } else { Err(format!("it answers {status}").into()) }
}
