//! The request path. [`Client::handle`] classifies each request, and passes it to one of:
//!
//! - [`local_lease`], for the calls on a Lease that this process answers itself;
//! - [`passing_lease`], in automatic mode, for the calls on all other Leases;
//! - [`read`] and [`watch`], for requests that always pass;
//! - [`write`], for writes, which [`admission`] lets through, holds or rejects.

pub(crate) mod admin;
mod admission;
mod allow;
mod body;
pub(crate) mod frontend;
mod lease_access;
mod local_lease;
mod local_secrets;
mod lock_config_map;
mod metrics;
mod observer;
mod passing_lease;
mod pools;
mod presence;
mod read;
mod refused_tokens;
mod relay;
mod repeats;
mod sending;
mod stale_caches;
mod version;
mod watch;
mod write;

use std::{
    convert::Infallible,
    sync::{Arc, atomic::AtomicBool},
};

use http::{HeaderValue, Method, Request, Response, header::AUTHORIZATION, request::Parts};
use hyper::body::Incoming;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    admission::{WriteGate, WritePolicy},
    allow::Rules,
    local_lease::LocalLeases,
    metrics::Metrics,
    observer::Observer,
};
use self::{
    body::{Body, RequestGuards},
    local_lease::Routing,
    pools::Pools,
    presence::{OpenConnection, Presence},
    refused_tokens::RefusedTokens,
    stale_caches::{StaleCaches, Validity},
    version::LastVersion,
};
use crate::{
    election::runner::{Elections, Leases},
    k8s::{
        request::{self, Class, RequestInfo},
        status::Failure,
    },
    support::{
        clock::Instant,
        server::{ClientCertificate, Server},
        tls,
    },
    upstream::{AuthenticateAs, Payload, SocketPolicy, Upstream},
};

// The limits on open requests. Each class has its own, so that none can use up another's. Their
// sum is below the streams that `Limits::apiserver` allows a client's connection, so a stream is
// always free for the controller's renewals.
const MAX_READS: usize = 2_000;
const MAX_WATCHES: usize = 16_000;
const MAX_WRITES: usize = 12_000;
/// The memory for the copies of writes in flight, from which a write can be sent again.
const RESEND_BYTES: usize = 32 << 20;

pub(crate) struct Settings {
    pub(crate) upstream: Arc<Upstream>,
    /// The token in the generated kubeconfig.
    pub(crate) local_token: String,
    /// Without one, every write is forwarded.
    pub(crate) write_gate: Option<WriteGate>,
    pub(crate) local_leases: Option<LocalLeases>,
    pub(crate) observer: Arc<Observer>,
    pub(crate) metrics: Metrics,
}

pub(crate) struct Proxy {
    upstream: Arc<Upstream>,
    local_token: String,
    write_gate: Option<WriteGate>,
    local_leases: Option<LocalLeases>,
    observer: Arc<Observer>,
    metrics: Metrics,
    pools: Pools,
    presence: Arc<Presence>,
    refused_tokens: RefusedTokens,
    stale_caches: StaleCaches,
    last_version: LastVersion,
    resend_budget: Arc<Semaphore>,
    open_reads: Arc<Semaphore>,
    open_watches: Arc<Semaphore>,
    open_writes: Arc<Semaphore>,
}

/// One connection from a client.
struct Client {
    proxy: Arc<Proxy>,
    connection: Arc<OpenConnection>,
    /// It has shown credentials that allow calls on all local Leases.
    may_call_leases: AtomicBool,
    /// Whether its client certificate, if it has one, is the sidecar's own.
    has_sidecar_certificate: OnceCell<bool>,
    /// Whether etcd has been restored since the client connected.
    caches: Validity,
}

/// One request on its way to the apiserver.
struct Exchange {
    request: Request<Payload>,
    authenticate_as: AuthenticateAs,
    upgrade: bool,
    is_list: bool,
    /// The apiserver needs etcd to answer it, so a success counts as a passed health check.
    needs_etcd: bool,
    /// It belongs to the controller's campaign, and so passes a closed gate.
    is_part_of_election: bool,
    guards: RequestGuards,
}

impl Proxy {
    pub(crate) fn new(settings: Settings) -> Self {
        let Settings { upstream, local_token, write_gate, local_leases, observer, metrics } =
            settings;
        let traffic = write_gate.as_ref().map(|gate| gate.elections.traffic.clone());
        Self {
            presence: Presence::new(traffic.unwrap_or_default()),
            pools: Pools::new(upstream.clone()),
            refused_tokens: RefusedTokens::default(),
            stale_caches: StaleCaches::default(),
            last_version: LastVersion::default(),
            resend_budget: Arc::new(Semaphore::new(RESEND_BYTES)),
            open_reads: Arc::new(Semaphore::new(MAX_READS)),
            open_watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            open_writes: Arc::new(Semaphore::new(MAX_WRITES)),
            upstream,
            local_token,
            write_gate,
            local_leases,
            observer,
            metrics,
        }
    }

    async fn serve(self: Arc<Self>, server: Server) -> Infallible {
        keep_heap();
        let on_connection = || {
            let client = Arc::new(Client {
                proxy: self.clone(),
                connection: self.presence.connect(),
                may_call_leases: AtomicBool::new(false),
                has_sidecar_certificate: OnceCell::new(),
                caches: self.stale_caches.validity(),
            });
            move |request| {
                let client = client.clone();
                async move { client.handle(request).await.unwrap_or_else(Body::refusal) }
            }
        };
        server.serve(on_connection).await
    }

    /// Checks the connections' health, and acts on a restore of etcd. Both need a Lease.
    async fn monitor_upstream(self: Arc<Self>) -> Infallible {
        let Some(gate) = &self.write_gate else { return std::future::pending().await };
        tokio::select! {
            never = gate.elections.with_any_lease(|lease| self.pools.check_health(gate, lease)) => never,
            never = self.stale_caches.expire_after_each_restore(&gate.elections) => never,
        }
    }

    fn elections(&self) -> Option<&Elections> {
        self.write_gate.as_ref().map(|gate| &gate.elections)
    }

    /// Sends a read or a write to the apiserver.
    async fn forward(
        &self,
        exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        match info.class {
            Class::Write => self.write(exchange, info).await,
            Class::Read | Class::Watch => self.read(exchange).await,
        }
    }

    fn connect_ahead_for_writes(&self, authenticate_as: AuthenticateAs) {
        self.pools.connect_ahead(authenticate_as);
        let Some(gate) = &self.write_gate else { return };
        match gate.elections.gate.present_period() {
            Some(period) => {
                let policy = gate.socket_policy(period);
                self.pools.gated_writes.pool(authenticate_as).connect_ahead(&policy);
            }
            None => {
                let pool = self.pools.exempt_writes.pool(authenticate_as);
                pool.connect_ahead(&SocketPolicy::Ordinary);
            }
        }
    }

    /// Counts a request against the limit on open requests of its class.
    fn open_request(&self, class: Class) -> Result<OwnedSemaphorePermit, Failure> {
        let limit = match class {
            Class::Read => &self.open_reads,
            Class::Watch => &self.open_watches,
            Class::Write => &self.open_writes,
        };
        let slot = limit.clone().try_acquire_owned();
        slot.map_err(|_| Failure::too_many_requests("too many requests of this kind are open"))
    }

    /// Whether the apiserver last answered `token` with 401. The pod's own token is exempt, because
    /// requests with refused tokens use a pool that has no health checks.
    fn is_refused(&self, token: &HeaderValue) -> bool {
        self.refused_tokens.contains(token) && !self.upstream.is_own(token.as_bytes())
    }

    fn is_local_token(&self, authorization: &HeaderValue) -> bool {
        const SCHEME: &[u8] = b"bearer ";
        let Some((scheme, token)) = authorization.as_bytes().split_at_checked(SCHEME.len()) else {
            return false;
        };
        scheme.eq_ignore_ascii_case(SCHEME) && tls::same_secret(token, self.local_token.as_bytes())
    }
}

/// Allocates and frees one 1 MiB block. glibc then keeps up to 2 MiB of free heap instead of giving
/// it back to the kernel, so a large list does not page-fault its buffers in again and again.
/// Without this, the list in `cargo bench --bench proxy` takes about a quarter more CPU.
fn keep_heap() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(1 << 20)));
}

impl Client {
    async fn handle(&self, request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let proxy = &*self.proxy;
        let (head, body) = request.into_parts();
        let uri = head.uri.clone();
        let path = request::decode_path(&uri);
        let info = RequestInfo::new(&head, &path);
        let authenticate_as = self.authenticate_as(&head).await?;
        proxy.observer.saw_request(&head, &info);
        let automatic = proxy.elections().and_then(|all| Some((all, all.automatic()?)));
        if let Some((elections, _)) = automatic {
            elections.traffic.send_if_modified(|traffic| {
                traffic.last_request_at = Instant::now();
                false
            });
        }

        let mut request = Request::from_parts(head, Payload::Streaming(body));
        let mut is_part_of_election = false;
        if let Some(leases) = &proxy.local_leases
            && let Some(target) = info.lease()
        {
            // Boxed, so that the futures of all other requests stay small.
            match Box::pin(leases.answer(self, authenticate_as, target, &mut request)).await? {
                Routing::Answered(response) => return Ok(response.map(Body::Local)),
                Routing::DryRun => is_part_of_election = true,
                Routing::NotOurs => {}
            }
        }

        proxy.metrics.count(info.class);
        let guards = RequestGuards::new(proxy.open_request(info.class)?, self.connection.clone());
        if let (Class::Write, Some(elections), Some(leases)) =
            (info.class, proxy.elections(), &proxy.local_leases)
            && info.target.is_some_and(|target| leases.has_any_in(target.namespace))
        {
            let is_local = |lease: &_| leases.contains(lease);
            if Box::pin(lock_config_map::is_written_by(&mut request, &info, is_local)).await? {
                is_part_of_election = true;
                elections.traffic.send_modify(|traffic| traffic.locks_config_map = true);
            }
        }
        relay::strip_hop_headers(request.headers_mut(), info.upgrade);
        // A CONNECT is never forwarded. While writes pass it gets 400, and otherwise it goes on to
        // get the same 503 as any other write.
        if request.method() == Method::CONNECT
            && proxy.write_gate.as_ref().is_none_or(WriteGate::passes_writes)
        {
            return Err(Failure::bad_request("this is an apiserver's address, not an HTTP proxy"));
        }
        let callers_token = match authenticate_as {
            AuthenticateAs::Sidecar => None,
            _ => request.headers().get(AUTHORIZATION).cloned(),
        };
        let exchange = Exchange {
            request,
            authenticate_as,
            upgrade: info.upgrade,
            is_list: info.is_list(&uri),
            needs_etcd: info.needs_etcd(&uri),
            is_part_of_election,
            guards,
        };
        if exchange.is_list {
            self.caches.wait_if_about_to_expire().await;
        }
        let response = match (automatic, info.lease()) {
            _ if info.class == Class::Watch => self.watch(exchange, &info).await?,
            (Some((elections, automatic)), Some(target)) => {
                Box::pin(self.pass_lease_call(elections, automatic, exchange, &info, target))
                    .await?
            }
            (Some((elections, _)), None) if version::is_asked_for(&exchange) && !info.upgrade => {
                Box::pin(proxy.version(&elections.gate, exchange)).await?
            }
            _ => proxy.forward(exchange, &info).await?,
        };
        if let Some(token) = callers_token {
            proxy.refused_tokens.note_answer(token, response.status());
        }
        Ok(response)
    }

    async fn watch(
        &self,
        mut exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        if let (Some(elections), Some(namespace)) = (self.proxy.elections(), info.lease_namespace())
        {
            let may_include_ours = match &elections.leases {
                Leases::Named(lease) => ["", &lease.name.namespace].contains(&namespace),
                // The watch may begin before its Lease is adopted.
                Leases::Automatic(_) => true,
            };
            if may_include_ours && !elections.traffic.borrow().watches_lease {
                elections.traffic.send_modify(|traffic| traffic.watches_lease = true);
            }
        }
        let watch = self.connection.begin_watch();
        exchange.guards.watch = Some(watch.clone());
        let answer = self.proxy.watch(exchange, self.cache_expiry_for_new_watch()).await;
        if !answer.as_ref().is_ok_and(|response| response.status().as_u16() < 300) {
            watch.note_end();
        }
        answer
    }

    /// A client is told once to list again, and its later watches last until the next restore.
    fn cache_expiry_for_new_watch(&self) -> CancellationToken {
        if self.caches.expired.is_cancelled() {
            return self.proxy.stale_caches.validity().expired;
        }
        self.caches.expired.clone()
    }

    /// A request goes out with the sidecar's credentials if it has the local token, or if its
    /// client presented the sidecar's own certificate and so has those credentials already.
    async fn authenticate_as(&self, head: &Parts) -> Result<AuthenticateAs, Failure> {
        match (head.headers.get(AUTHORIZATION), head.extensions.get()) {
            (Some(token), _) if self.proxy.is_local_token(token) => Ok(AuthenticateAs::Sidecar),
            (Some(token), _) if self.proxy.is_refused(token) => {
                Ok(AuthenticateAs::UnauthenticatedCaller)
            }
            (Some(_), _) => Ok(AuthenticateAs::Caller),
            (None, None) => Ok(AuthenticateAs::UnauthenticatedCaller),
            (None, Some(ClientCertificate(certificate))) => {
                let compare = || self.proxy.upstream.presents(certificate);
                if *self.has_sidecar_certificate.get_or_init(compare).await {
                    return Ok(AuthenticateAs::Sidecar);
                }
                Err(Failure::unauthorized(
                    "a client certificate cannot be passed on; use the generated kubeconfig, and \
                     give the certificate to the proxy with --kubeconfig",
                ))
            }
        }
    }
}
