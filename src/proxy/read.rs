//! Reads and watches, which pass whatever the gate says.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;

use super::{
    Exchange, Proxy,
    body::{self, Body},
    metrics::GaugeGuard,
    relay::{self, REDIAL_INTERVAL},
};
use crate::{
    BoxError,
    k8s::{request, status::Failure},
    support::telemetry::ErrorChain,
    upstream::{Identity, Payload, SendError, SocketPolicy, Stream},
};

/// How long a watch waits for the apiserver before the client is told to ask again.
const WATCH_WAIT: Duration = Duration::from_secs(60);
/// Slower than redialling, since here there is a server to spare.
const REASK: Duration = Duration::from_secs(1);
/// No read needs a body, but some clients send one.
const MAX_READ_BODY: usize = 16 << 10;

impl Proxy {
    pub(super) async fn read(&self, mut exchange: Exchange) -> Result<Response<Body>, Failure> {
        let body = body::buffer(exchange.request.body_mut(), MAX_READ_BODY).await?;
        let client = exchange.take_upgrade();
        let Exchange { request, identity, upgrade, mut guards } = exchange;
        let (response, stream) = (self.fetch(request.map(|_| body), identity, upgrade).await)
            .map_err(|error| Failure::unavailable(ErrorChain(&*error)).invite_retry(true))?;
        guards.stream = Some(stream);
        Ok(relay::respond(response, client, guards))
    }

    /// An informer that is told 502 or 503 lists everything again, so a watch waits instead.
    pub(super) async fn watch(&self, mut exchange: Exchange) -> Result<Response<Body>, Failure> {
        let body = body::buffer(exchange.request.body_mut(), MAX_READ_BODY).await?;
        let client = exchange.take_upgrade();
        let Exchange { request, identity, upgrade, mut guards } = exchange;
        let request = request.map(|_| body);
        let asked =
            request::parameter(request.uri(), "timeoutSeconds").and_then(|s| s.parse().ok());
        let asked = asked.filter(|&seconds| seconds > 0).map(Duration::from_secs);
        let patience = asked.map_or(WATCH_WAIT, |asked| asked.min(WATCH_WAIT));

        let _waiting = GaugeGuard::new(&self.metrics.watches_waiting);
        let mut problem = "the apiserver does not answer".to_owned();
        let attempts = async {
            loop {
                let pause = match self.fetch(request.clone(), identity, upgrade).await {
                    Ok((response, _)) if is_away(response.status()) => {
                        problem = format!("the apiserver answers {}", response.status());
                        REASK
                    }
                    Ok(answer) => return answer,
                    Err(error) => {
                        problem = ErrorChain(&*error).to_string();
                        REDIAL_INTERVAL
                    }
                };
                tokio::time::sleep(pause).await;
            }
        };
        let Ok((response, stream)) = tokio::time::timeout(patience, attempts).await else {
            return Err(Failure::too_many_requests(problem));
        };
        guards.stream = Some(stream);
        let response = relay::respond(response, client, guards);
        Ok(if response.status().is_success() { response.map(Body::into_watch) } else { response })
    }

    /// Sends a request that has no effect, on the connections for reads.
    pub(super) async fn fetch(
        &self,
        request: Request<Bytes>,
        identity: Identity,
        upgrade: bool,
    ) -> Result<(Response<Incoming>, Stream), BoxError> {
        let pool = self.reads.pool(identity);
        let mut request = request.map(Payload::Buffered);
        let mut tries = 0;
        let outcome = loop {
            let stream = match relay::connect(pool, upgrade, &SocketPolicy::default()).await {
                Ok(stream) => stream,
                Err(error) => break Err(error.into()),
            };
            match pool.send(&stream, request).await {
                Ok(response) => break Ok((response, stream)),
                Err(SendError::Unsent(unsent)) if tries < relay::MAX_UNSENT => request = *unsent,
                Err(error) => break Err(error.into()),
            }
            tries += 1;
        };
        self.metrics.upstream_up.set(outcome.is_ok().into());
        outcome
    }
}

/// What a load balancer says when it has no apiserver behind it.
fn is_away(status: StatusCode) -> bool {
    matches!(status, StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE)
}
