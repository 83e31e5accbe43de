//! `--app-health-url`: whether the application is fit to lead.

use std::{str::FromStr, sync::Arc};

use bytes::Bytes;
use http::{Request, Uri, header::HOST, uri::Scheme};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use tokio::sync::watch;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;
use tracing::{info, warn};

use crate::{BoxError, election::machine::Timings, support::telemetry::ErrorChain, upstream};

/// As with the kubelet's probes, one slow answer is forgiven.
const FAILURE_THRESHOLD: u32 = 3;

#[derive(Clone, Debug)]
pub(crate) struct HealthUrl(Uri);

impl FromStr for HealthUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = text.parse::<Uri>().ok();
        let url = url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        url.map(Self).ok_or("write a URL such as http://127.0.0.1:8081/healthz")
    }
}

impl HealthUrl {
    /// Probes once per retry period, until the receiver is dropped. Starts out unhealthy.
    pub(super) fn follow(&self, timings: Timings) -> watch::Receiver<bool> {
        let (sender, receiver) = watch::channel(false);
        let (url, period) = (self.clone(), timings.retry_period());
        tokio::spawn(async move {
            let mut failures: u32 = 0;
            while !sender.is_closed() {
                let next = tokio::time::Instant::now() + period;
                match tokio::time::timeout_at(next, url.probe()).await {
                    Ok(Ok(())) => {
                        failures = 0;
                        if !sender.send_replace(true) {
                            info!("the application's health check passes");
                        }
                    }
                    failure => {
                        failures = failures.saturating_add(1);
                        if failures == FAILURE_THRESHOLD {
                            let error = failure.ok().and_then(Result::err);
                            let error =
                                error.map_or("timed out".into(), |e| ErrorChain(&*e).to_string());
                            warn!(error, "the application's health check fails");
                            sender.send_replace(false);
                        }
                    }
                }
                tokio::time::sleep_until(next).await;
            }
        });
        receiver
    }

    async fn probe(&self) -> Result<(), BoxError> {
        let socket = upstream::tcp(&self.0).await?;
        let io = if self.0.scheme() == Some(&Scheme::HTTPS) {
            let connector = TlsConnector::from(Arc::new(upstream::insecure_client()?));
            Either::Left(connector.connect(socket.peer_addr()?.ip().into(), socket).await?)
        } else {
            Either::Right(socket)
        };
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
        tokio::spawn(connection);
        let request = Request::get(self.0.path_and_query().map_or("/", |path| path.as_str()))
            .header(HOST, self.0.authority().map_or("", |authority| authority.as_str()))
            .body(Empty::<Bytes>::new())?;
        match sender.send_request(request).await?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("it answers {status}").into()),
        }
    }
}
