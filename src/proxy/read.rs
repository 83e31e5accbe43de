//! Reads, which pass whatever the gate says.

use bytes::Bytes;
use http::{Request, Response};
use hyper::{body::Incoming, upgrade::OnUpgrade};

use super::{
    Exchange, Proxy,
    body::{self, Body, RequestGuards},
    relay::{self, Resends},
};
use crate::{
    BoxError,
    k8s::status::Failure,
    support::telemetry::ErrorChain,
    upstream::{Payload, Pool, SendError, SocketPolicy, Stream},
};

/// No read needs a body, but some clients send one.
const MAX_READ_BODY: usize = 16 << 10;

/// A request that has no effect, and so may be sent any number of times.
pub(super) struct Read<'a> {
    pub(super) request: Request<Bytes>,
    pub(super) pool: &'a Pool,
    pub(super) upgrade: bool,
}

impl Proxy {
    pub(super) async fn read(&self, exchange: Exchange) -> Result<Response<Body>, Failure> {
        let needs_etcd = exchange.needs_etcd;
        let (read, client, mut guards) = self.prepare_read(exchange).await?;
        let (response, stream) = match self.fetch(&read).await {
            Ok(answer) => answer,
            Err(error) => return Err(Failure::unavailable(ErrorChain(&*error)).invite_retry(true)),
        };
        if needs_etcd && response.status().is_success() {
            stream.note_useful_answer();
        }
        guards.stream = Some(stream);
        Ok(relay::respond(response, client, guards))
    }

    /// Reads the request's body in, and chooses its pool. Also returns the client's side of the
    /// tunnel, if it asked for one.
    pub(super) async fn prepare_read(
        &self,
        exchange: Exchange,
    ) -> Result<(Read<'_>, Option<OnUpgrade>, RequestGuards), Failure> {
        let Exchange { mut request, authenticate_as, upgrade, is_list, mut guards, .. } = exchange;
        let body = body::buffer(request.body_mut(), MAX_READ_BODY).await?;
        let client = request.extensions_mut().remove();
        self.pools.expect_more_from(authenticate_as);
        if is_list {
            guards.high_latency_list = self.pools.open_high_latency_list(authenticate_as).await;
        }
        let class = match guards.high_latency_list {
            Some(_) => &self.pools.high_latency_lists,
            None => &self.pools.reads,
        };
        guards.open_read = Some(class.pool(authenticate_as).open_reads.token());
        let read =
            Read { request: request.map(|_| body), pool: class.pool(authenticate_as), upgrade };
        Ok((read, client, guards))
    }

    /// Keep the stream until the response's body has ended.
    pub(super) async fn fetch(
        &self,
        read: &Read<'_>,
    ) -> Result<(Response<Incoming>, Stream), BoxError> {
        let result = read.send().await;
        self.metrics.upstream_up.set(result.is_ok().into());
        result
    }
}

impl Read<'_> {
    async fn send(&self) -> Result<(Response<Incoming>, Stream), BoxError> {
        let mut resends = Resends::default();
        let mut has_broken = false;
        loop {
            let stream = relay::connect(self.pool, self.upgrade, &SocketPolicy::Ordinary).await?;
            let result = tokio::select! {
                biased;
                result = stream.send(self.request.clone().map(Payload::Buffered)) => result,
                // The apiserver may have processed this read, but it is safe to send it again.
                () = stream.retired() => Err(SendError::NotProcessed),
            };
            match result {
                Ok(response) => return Ok((response, stream)),
                Err(SendError::NotProcessed) if resends.remain() => resends.wait_for_next().await,
                // The server may have closed an idle connection just as we began to use it.
                Err(SendError::Broken(_)) if !has_broken => has_broken = true,
                Err(error) => return Err(error.into()),
            }
        }
    }
}
