//! A client for health endpoints and admin ports. It never carries credentials.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::Empty;
use hyper::body::Incoming;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rustls::ClientConfig;

use super::tls::{self, AnyCertificate};
use crate::BoxError;

/// Sends a GET on a new connection, and waits up to `timeout` for the response's head.
pub(crate) async fn get(url: Uri, timeout: Duration) -> Result<Response<Incoming>, BoxError> {
    let response = tokio::time::timeout(timeout, send(Request::get(url).body(Empty::new())?));
    response.await.map_err(|_| "timed out")?
}

/// Sends a request on a new connection. Like the kubelet's probes, it accepts any HTTPS certificate.
pub(crate) async fn send(request: Request<Empty<Bytes>>) -> Result<Response<Incoming>, BoxError> {
    let tls = ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate))
        .with_no_client_auth();
    let connector =
        HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
    Ok(Client::builder(TokioExecutor::new()).build(connector).request(request).await?)
}
