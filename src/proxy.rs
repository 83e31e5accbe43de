//! The request path: classify, then answer locally, forward, hold or reject.

mod allow;
mod body;
mod local;
mod metrics;
mod observer;
mod read;
mod relay;
mod write;

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use http::{HeaderValue, Method, Request, Response, header::AUTHORIZATION, request::Parts};
use hyper::body::Incoming;
use tokio::sync::{OnceCell, Semaphore};

pub(crate) use self::{
    allow::Rules,
    local::LocalLease,
    metrics::Metrics,
    observer::Observer,
    write::{Gating, Policy},
};
use self::{
    body::{Body, RequestGuards},
    relay::TrafficClass,
};
use crate::{
    k8s::{
        request::{
            Class, RequestInfo, {self},
        },
        status::Failure,
    },
    support::{
        server::{ClientCertificate, Server},
        tls,
    },
    upstream::{Identity, Payload, Upstream},
};

/// Open requests of each class, watches included. Each class has its own, so that none can use
/// up another's; together they stay below a connection's streams, which leaves room for renewals.
const MAX_READS: usize = 2_000;
const MAX_WATCHES: usize = 16_000;
const MAX_WRITES: usize = 12_000;

pub(crate) struct Settings {
    pub(crate) upstream: Arc<Upstream>,
    /// The token in the generated kubeconfig.
    pub(crate) local_token: String,
    /// Without one, every write is forwarded.
    pub(crate) gating: Option<Gating>,
    pub(crate) local_lease: Option<LocalLease>,
    pub(crate) observer: Arc<Observer>,
    pub(crate) metrics: Metrics,
}

pub(crate) struct Proxy {
    upstream: Arc<Upstream>,
    local_token: String,
    gating: Option<Gating>,
    local_lease: Option<LocalLease>,
    observer: Arc<Observer>,
    metrics: Metrics,
    reads: TrafficClass,
    /// Writes that the gate let through, on sockets that it can reset.
    gated: TrafficClass,
    /// Writes that do not answer to the gate.
    exempt: TrafficClass,
    room: [Arc<Semaphore>; 3],
}

/// One connection from a client.
struct Client {
    proxy: Arc<Proxy>,
    id: u64,
    /// It has shown credentials that are good for the local Lease.
    trusted: AtomicBool,
    /// Its certificate was found to be the sidecar's own, if it has one.
    has_sidecar_certificate: OnceCell<bool>,
}

/// One request on its way through.
struct Exchange {
    request: Request<Payload>,
    identity: Identity,
    upgrade: bool,
    guards: RequestGuards,
}

impl Proxy {
    pub(crate) fn new(settings: Settings) -> Self {
        let Settings { upstream, local_token, gating, local_lease, observer, metrics } = settings;
        let [reads, gated, exempt] = [(); 3].map(|()| TrafficClass::new(&upstream));
        let room = [MAX_READS, MAX_WATCHES, MAX_WRITES].map(|n| Arc::new(Semaphore::new(n)));
        Self {
            upstream,
            local_token,
            gating,
            local_lease,
            observer,
            metrics,
            reads,
            gated,
            exempt,
            room,
        }
    }

    pub(crate) async fn serve(self, server: Server) -> Infallible {
        keep_heap();
        let (proxy, ids) = (Arc::new(self), AtomicU64::new(0));
        let on_connection = || {
            let (proxy, id) = (proxy.clone(), ids.fetch_add(1, Relaxed));
            let client = Arc::new(Client {
                proxy,
                id,
                trusted: AtomicBool::new(false),
                has_sidecar_certificate: OnceCell::new(),
            });
            move |request| {
                let client = client.clone();
                async move { client.handle(request).await.unwrap_or_else(Body::refusal) }
            }
        };
        server.serve(on_connection).await
    }

    fn is_local_token(&self, authorization: &HeaderValue) -> bool {
        let Some((scheme, token)) = authorization.as_bytes().split_at_checked(7) else {
            return false;
        };
        scheme.eq_ignore_ascii_case(b"bearer ")
            && tls::same_secret(token, self.local_token.as_bytes())
    }
}

/// glibc hands the top of its heap back to the kernel beyond twice the largest block ever freed.
/// Left at that, a large list faults its buffers in again and again.
fn keep_heap() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(1 << 20)));
}

impl Client {
    /// The sidecar's credentials are lent to the local token, and to a client that has the key of
    /// the sidecar's own certificate and so gains nothing by it.
    async fn identity(&self, head: &Parts) -> Result<Identity, Failure> {
        let authorization = head.headers.get(AUTHORIZATION);
        if authorization.is_some_and(|value| self.proxy.is_local_token(value)) {
            return Ok(Identity::Sidecar);
        }
        let Some(ClientCertificate(certificate)) =
            head.extensions.get().filter(|_| authorization.is_none())
        else {
            return Ok(Identity::Caller);
        };
        if *self
            .has_sidecar_certificate
            .get_or_init(|| self.proxy.upstream.presents(certificate))
            .await
        {
            return Ok(Identity::Sidecar);
        }
        Err(Failure::unauthorized(
            "a client certificate cannot be passed on; use the generated kubeconfig, and give the \
             certificate to the proxy with --kubeconfig",
        ))
    }

    async fn handle(&self, request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let proxy = &*self.proxy;
        let (head, body) = request.into_parts();
        let uri = head.uri.clone();
        let path = request::decode_path(&uri);
        let info = RequestInfo::new(&head, &path);
        let identity = self.identity(&head).await?;
        proxy.observer.saw_request(&head, &info);

        let mut request = Request::from_parts(head, Payload::Streaming(body));
        if let Some(lease) = &proxy.local_lease
            && let Some(target) = info.lease()
            && let Some(response) =
                Box::pin(lease.answer(self, identity, target, &mut request)).await?
        {
            return Ok(response.map(Body::from));
        }

        proxy.metrics.count(info.class);
        let Ok(room) = proxy.room[info.class as usize].clone().try_acquire_owned() else {
            return Err(Failure::too_many_requests("too many requests of this kind are open"));
        };
        relay::strip_hop_headers(request.headers_mut(), info.upgrade);
        let is_connect = request.method() == Method::CONNECT;
        let exchange =
            Exchange { request, identity, upgrade: info.upgrade, guards: RequestGuards::new(room) };
        match info.class {
            Class::Read => proxy.read(exchange).await,
            Class::Watch => proxy.watch(exchange).await,
            Class::Write if is_connect && proxy.gating.as_ref().is_none_or(Gating::is_open) => {
                Err(Failure::bad_request("this is an apiserver's address, not an HTTP proxy"))
            }
            Class::Write => proxy.write(exchange, &info).await,
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Some(lease) = self.proxy.local_lease.as_ref().filter(|_| *self.trusted.get_mut()) {
            lease.hang_up(self.id);
        }
    }
}
