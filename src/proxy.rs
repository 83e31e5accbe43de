//! The request path. [`Client::handle`] classifies each request, and passes it to one of:
//!
//! - [`local_lease`], for the calls on a Lease that this process answers itself;
//! - [`passing_lease`], for the calls on all other Leases;
//! - [`read`] and [`watch`], for requests that always pass;
//! - [`write`], for writes, which [`admission`] lets through, holds or rejects.

pub(crate) mod admin;
mod admission;
mod allow;
mod body;
mod client;
mod failed_writes;
pub(crate) mod frontend;
mod lease_access;
mod local_lease;
mod local_secrets;
mod lock_config_map;
mod metrics;
mod object_order;
mod observer;
mod passing_lease;
mod pools;
mod presence;
mod read;
mod recovery;
mod refused_tokens;
mod relay;
mod repeats;
mod stale_caches;
mod version;
mod warning;
mod watch;
mod write;

use std::{convert::Infallible, sync::Arc};

use http::{HeaderValue, Request, Response};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) use self::{
    admission::{WriteGate, WritePolicy},
    allow::Rules,
    local_lease::LocalLeases,
    metrics::Metrics,
    observer::{ExpectedElection, Observer},
    recovery::Recovery,
    warning::{Warning, WarningKind},
    write::KUBELET_FAILURE_LIMIT,
};
use self::{
    body::{Body, RequestGuards},
    client::Client,
    pools::Pools,
    presence::Presence,
    recovery::{Arrival, Kind},
    refused_tokens::RefusedTokens,
    stale_caches::StaleCaches,
    version::LastVersion,
};
use crate::{
    election::elections::Elections,
    k8s::{
        request::{self, Class, RequestInfo},
        status::Failure,
    },
    outside::NewClients,
    support::{server::Server, tls},
    upstream::{AuthenticateAs, Payload, Pool, Upstream},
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
    /// The connections that the election uses too.
    pub(crate) shared_pool: Arc<Pool>,
    /// The token in the generated kubeconfig.
    pub(crate) local_token: String,
    /// Without one, every write is forwarded.
    pub(crate) write_gate: Option<WriteGate>,
    pub(crate) local_leases: Option<LocalLeases>,
    pub(crate) observer: Arc<Observer>,
    pub(crate) new_clients: Arc<NewClients>,
    pub(crate) metrics: Metrics,
}

pub(crate) struct Proxy {
    upstream: Arc<Upstream>,
    local_token: String,
    write_gate: Option<WriteGate>,
    local_leases: Option<LocalLeases>,
    observer: Arc<Observer>,
    new_clients: Arc<NewClients>,
    metrics: Metrics,
    pools: Pools,
    /// `None` if nothing is ever held: without a gate, and with `--audit`.
    pub(crate) recovery: Option<Arc<Recovery>>,
    presence: Arc<Presence>,
    refused_tokens: RefusedTokens,
    stale_caches: StaleCaches,
    last_version: LastVersion,
    resend_budget: Arc<Semaphore>,
    open_reads: Arc<Semaphore>,
    open_watches: Arc<Semaphore>,
    open_writes: Arc<Semaphore>,
}

/// One request on its way to the apiserver.
struct Exchange<'a> {
    request: Request<Payload>,
    /// `None` if the proxy has no [`Recovery`].
    arrival: Option<Arrival<'a>>,
    authenticate_as: AuthenticateAs,
    upgrade: bool,
    is_list: bool,
    /// It belongs to the controller's campaign, and so passes a closed gate.
    is_part_of_election: bool,
    guards: RequestGuards,
}

impl Proxy {
    pub(crate) fn new(settings: Settings) -> Self {
        let Settings {
            shared_pool,
            local_token,
            write_gate,
            local_leases,
            observer,
            new_clients,
            metrics,
        } = settings;
        let blocking_gate = write_gate.as_ref().filter(|gate| !gate.policy.audit);
        Self {
            recovery: blocking_gate.map(|gate| gate.recovery.clone()),
            presence: Presence::new(write_gate.as_ref().map(|gate| gate.elections.clone())),
            upstream: shared_pool.upstream.clone(),
            pools: Pools::new(shared_pool),
            refused_tokens: RefusedTokens::default(),
            stale_caches: StaleCaches::default(),
            last_version: LastVersion::default(),
            resend_budget: Arc::new(Semaphore::new(RESEND_BYTES)),
            open_reads: Arc::new(Semaphore::new(MAX_READS)),
            open_watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            open_writes: Arc::new(Semaphore::new(MAX_WRITES)),
            local_token,
            write_gate,
            local_leases,
            observer,
            new_clients,
            metrics,
        }
    }

    async fn serve(self: Arc<Self>, server: Server) -> Infallible {
        keep_freed_memory();
        let on_connection = |end| {
            self.new_clients.note_one();
            let client = Arc::new(Client::new(self.clone(), end));
            move |request| {
                let client = client.clone();
                // Boxed, since hyper and tokio move this large future many times before it runs.
                Box::pin(async move { client.handle(request).await.unwrap_or_else(Body::refusal) })
            }
        };
        server.serve(on_connection).await
    }

    /// Acts on recoveries, and on a restore of etcd.
    async fn follow_outages(self: Arc<Self>) -> Infallible {
        let Some(gate) = &self.write_gate else { return std::future::pending().await };
        let recoveries = async {
            match &self.recovery {
                Some(recovery) => recovery.finish_each_recovery().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            never = recoveries => never,
            never = self.report_outages() => never,
            never = self.stale_caches.expire_after_each_restore(&gate.elections) => never,
        }
    }

    /// A standby may make no reads but those of its Lease, and it gives up on each before that fails.
    async fn report_outages(&self) -> Infallible {
        loop {
            self.upstream.availability.wait_until_away_is(true).await;
            self.note_read(false);
            self.upstream.availability.wait_until_away_is(false).await;
            self.note_read(true);
        }
    }

    fn note_read(&self, is_answered: bool) {
        let is_up = is_answered && !self.upstream.availability.is_away();
        self.metrics.upstream_up.set(is_up.into());
        if !is_up {
            self.observer.saw_outage();
        }
    }

    fn elections(&self) -> Option<&Elections> {
        self.write_gate.as_ref().map(|gate| &gate.elections)
    }

    /// With `--freeze`, a controller that could not be frozen may neither campaign nor write.
    async fn require_freezer(&self) -> Result<(), Failure> {
        let Some(freezer) = self.elections().and_then(Elections::freezing) else { return Ok(()) };
        // Boxed, so that the futures of all other requests stay small.
        Box::pin(freezer.require_available()).await.map_err(Failure::gate_closed)
    }

    /// Sends a read or a write to the apiserver.
    async fn forward(
        &self,
        mut exchange: Exchange<'_>,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        // Only a call on a resource can be part of the controller's work.
        let is_work = |arrival: Arrival<'_>| {
            arrival.target.is_some() && !matches!(arrival.kind, Kind::Lease | Kind::Informer)
        };
        let recovery = self.recovery.as_ref().filter(|_| exchange.arrival.is_some_and(is_work));
        exchange.guards.recovery = recovery.filter(|_| info.has_bounded_answer()).cloned();
        let unanswered = recovery.map(|recovery| recovery.await_answer());
        let answer = match info.class {
            Class::Write => self.write(exchange, info).await,
            Class::Read | Class::Watch => self.read(exchange, info).await,
        };
        if let Some(unanswered) = unanswered {
            unanswered.finish(answer.as_ref().map_or_else(Failure::code, Response::status));
        }
        answer
    }

    fn connect_ahead(&self, authenticate_as: AuthenticateAs) {
        if let Some(gate) = &self.write_gate {
            self.pools.connect_ahead(gate, authenticate_as);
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
    /// requests with refused tokens use connections that no renewal tests.
    fn is_refused(&self, token: &HeaderValue) -> bool {
        self.refused_tokens.contains(token) && !self.upstream.is_own(token.as_bytes())
    }

    fn is_local_token(&self, authorization: &HeaderValue) -> bool {
        request::bearer_token(authorization)
            .is_some_and(|token| tls::same_secret(token, self.local_token.as_bytes()))
    }
}

/// Allocates and frees one 1 MiB block. glibc then keeps up to 2 MiB of free heap instead of giving
/// it back to the kernel, so a large list does not page-fault its buffers in again and again.
/// Without this, the list in `cargo bench --bench proxy` takes about a quarter more CPU.
fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(1 << 20)));
}
