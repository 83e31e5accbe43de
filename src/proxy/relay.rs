//! The mechanics of passing a request up and its response, or its tunnel, back down.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, Response, StatusCode, header};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tracing::debug;

use super::{
    Exchange,
    body::{Body, RequestGuards},
};
use crate::{
    BoxError,
    upstream::{DialError, Identity, Pool, SocketPolicy, Stream, Upstream},
};

/// How many connections a request may find closed before we give up on it.
pub(super) const MAX_UNSENT: u32 = 3;
/// How often a request that waits for the apiserver tries to reach it.
pub(super) const REDIAL_INTERVAL: Duration = Duration::from_millis(250);

/// The connections for one kind of traffic, with and without the sidecar's client certificate.
pub(super) struct TrafficClass {
    sidecar: Pool,
    caller: Pool,
}

impl TrafficClass {
    pub(super) fn new(upstream: &Arc<Upstream>) -> Self {
        let pool = |identity| Pool::new(upstream.clone(), identity);
        Self { sidecar: pool(Identity::Sidecar), caller: pool(Identity::Caller) }
    }

    pub(super) fn pool(&self, identity: Identity) -> &Pool {
        match identity {
            Identity::Sidecar => &self.sidecar,
            Identity::Caller => &self.caller,
        }
    }
}

/// Room for one request. Cancel safe.
pub(super) async fn connect(
    pool: &Pool,
    upgrade: bool,
    policy: &SocketPolicy,
) -> Result<Stream, DialError> {
    if upgrade { pool.upgradable(policy).await } else { pool.stream(policy).await }
}

impl Exchange {
    /// The client's side of the tunnel, if it asked for one.
    pub(super) fn take_upgrade(&mut self) -> Option<OnUpgrade> {
        self.request.extensions_mut().remove()
    }
}

/// Turns the upstream's response into ours. On a 101 the two sides are joined.
pub(super) fn respond(
    mut response: Response<Incoming>,
    client: Option<OnUpgrade>,
    guards: RequestGuards,
) -> Response<Body> {
    let client = client.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    strip_hop_headers(response.headers_mut(), client.is_some());
    *response.version_mut() = http::Version::default();
    let Some(client) = client else {
        return response.map(|body| Body::Relayed { body, _guards: guards });
    };
    tokio::spawn(tunnel(client, hyper::upgrade::on(&mut response), guards));
    response.map(|_| Body::Local(Default::default()))
}

async fn tunnel(client: OnUpgrade, upstream: OnUpgrade, mut guards: RequestGuards) {
    // A tunnel has no outcome to wait for, so it must not hold up the settling of writes.
    let period = guards.permit.take().map(|permit| permit.period().clone());
    let copy = async {
        let (client, upstream) = tokio::try_join!(client, upstream)?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(upstream))
            .await?;
        Ok::<_, BoxError>(())
    };
    let outcome = match period {
        Some(period) => period.run(copy).await.unwrap_or(Ok(())),
        None => copy.await,
    };
    if let Err(error) = outcome {
        debug!(%error, "a tunnel broke");
    }
}

/// Removes the headers that speak of one connection only. An upgrade needs its two.
pub(super) fn strip_hop_headers(headers: &mut HeaderMap, upgrade: bool) {
    const HOP: [HeaderName; 7] = [
        header::EXPECT,
        header::PROXY_AUTHENTICATE,
        header::PROXY_AUTHORIZATION,
        header::TE,
        header::TRANSFER_ENCODING,
        HeaderName::from_static("keep-alive"),
        HeaderName::from_static("proxy-connection"),
    ];
    let is_hop = |name: &HeaderName| name == header::CONNECTION || HOP.contains(name);
    if !headers.keys().any(is_hop) {
        return;
    }
    for name in HOP {
        headers.remove(name);
    }
    if !upgrade {
        let listed: Vec<HeaderName> = (headers.get_all(header::CONNECTION).iter())
            .flat_map(|value| value.as_bytes().split(|&byte| byte == b','))
            .filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok())
            .collect();
        for name in listed.into_iter().chain([header::CONNECTION, header::UPGRADE]) {
            headers.remove(name);
        }
    }
}
