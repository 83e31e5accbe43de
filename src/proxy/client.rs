//! Authenticates the requests on one client's connection, and routes each of them.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{Extensions, Method, Request, Response, header::AUTHORIZATION, request::Parts};
use hyper::body::Incoming;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::{
    Exchange, Proxy, WriteGate,
    body::{Body, RequestGuards},
    local_lease::Routing,
    lock_config_map,
    presence::OpenConnection,
    relay,
    stale_caches::Validity,
    version,
};
use crate::{
    k8s::{
        lease::LeaseName,
        request::{self, Class, RequestInfo},
        status::Failure,
    },
    support::{
        clock::Instant,
        server::{AbruptEnd, ClientCertificate},
        sync::lock,
    },
    upstream::{AuthenticateAs, Payload},
};

/// One connection from a client.
pub(super) struct Client {
    pub(super) proxy: Arc<Proxy>,
    pub(super) connection: Arc<OpenConnection>,
    /// It has shown credentials that allow calls on all local Leases.
    pub(super) may_call_leases: AtomicBool,
    /// The Leases for which a review has accepted its token.
    pub(super) granted_leases: Mutex<BTreeSet<LeaseName>>,
    /// Whether its client certificate, if it has one, is the sidecar's own.
    has_sidecar_certificate: OnceCell<bool>,
    /// Whether etcd has been restored since the client connected.
    caches: Validity,
}

impl Client {
    pub(super) fn new(proxy: Arc<Proxy>, end: AbruptEnd) -> Self {
        Self {
            connection: proxy.presence.connect(end),
            may_call_leases: AtomicBool::new(false),
            granted_leases: Mutex::default(),
            has_sidecar_certificate: OnceCell::new(),
            caches: proxy.stale_caches.validity(),
            proxy,
        }
    }

    pub(super) async fn handle(
        &self,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, Failure> {
        let proxy = &*self.proxy;
        let (head, body) = request.into_parts();
        let uri = head.uri.clone();
        let path = request::decode_path(&uri);
        let info = RequestInfo::new(&head, &path);
        let authenticate_as = self.authenticate_as(&head).await?;
        proxy.note_request(&head, &info);
        if info.class == Class::Write || info.lease().is_some() {
            proxy.require_freezer().await?;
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
        if proxy.is_lock_config_map_write(&mut request, &info).await? {
            is_part_of_election = true;
            proxy.note_lock_config_map();
        }
        relay::strip_hop_headers(request.headers_mut(), info.upgrade);
        proxy.refuse_connect(request.method())?;
        let callers_token = match authenticate_as {
            AuthenticateAs::Sidecar => None,
            _ => request.headers().get(AUTHORIZATION).cloned(),
        };
        let is_list = info.is_list(&uri);
        let arrival = proxy.recovery.as_ref().map(|it| it.arrive(&info, &request));
        let exchange = Exchange {
            request,
            arrival,
            authenticate_as,
            upgrade: info.upgrade,
            is_list,
            is_part_of_election,
            guards,
        };
        if is_list {
            self.caches.wait_if_about_to_expire().await;
        }
        let response = match (proxy.elections(), info.lease()) {
            _ if info.class == Class::Watch => self.watch(exchange, &info).await?,
            (Some(elections), Some(target)) => {
                Box::pin(self.pass_lease_call(elections, exchange, &info, target)).await?
            }
            (Some(elections), None) if version::is_asked_for(&exchange) && !info.upgrade => {
                Box::pin(proxy.version(&elections.gate, exchange, &info)).await?
            }
            _ => {
                let write = proxy.observer.failed_writes.begin(&info, uri.path());
                let response = proxy.forward(exchange, &info).await?;
                if let Some(write) = write {
                    write.note_answer(response.status());
                }
                response
            }
        };
        proxy.observer.saw_answer(&info, is_list, response.status());
        if let Some(token) = callers_token {
            proxy.refused_tokens.note_answer(token, response.status());
        }
        Ok(response)
    }

    async fn watch(
        &self,
        exchange: Exchange<'_>,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        if let (Some(elections), Some(namespace)) = (self.proxy.elections(), info.lease_namespace())
            && elections.may_have_lease_in(namespace)
            && !elections.traffic.borrow().watches_lease
        {
            elections.traffic.send_modify(|traffic| traffic.watches_lease = true);
        }
        let watch = self.connection.begin_watch();
        let cache_expiry = self.cache_expiry_for_new_watch();
        let answer = self.proxy.watch(exchange, info, watch.clone(), cache_expiry).await;
        if !answer.as_ref().is_ok_and(|response| response.status().as_u16() < 300) {
            watch.note_end();
        }
        answer
    }

    /// `extensions` are those of a successful write to a Lease that is named, or is or will be adopted.
    pub(super) fn note_lease_write(&self, lease: &LeaseName, extensions: &Extensions) {
        self.connection.note_lease_write(lease, extensions.get::<ClientCertificate>().is_some());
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

impl Proxy {
    /// Tells the observer, and the elections, that the controller is running.
    fn note_request(&self, head: &Parts, info: &RequestInfo<'_>) {
        self.observer.saw_request(head, info);
        if let Some(elections) = self.elections() {
            *lock(&elections.last_request_at) = Instant::now();
            elections.requests.fetch_add(1, Relaxed);
        }
    }

    /// Whether `request` writes the ConfigMap of a `configmapsleases` lock.
    async fn is_lock_config_map_write(
        &self,
        request: &mut Request<Payload>,
        info: &RequestInfo<'_>,
    ) -> Result<bool, Failure> {
        let (Class::Write, Some(leases)) = (info.class, &self.local_leases) else {
            return Ok(false);
        };
        if !info.target.is_some_and(|target| leases.has_any_in(target.namespace)) {
            return Ok(false);
        }
        let is_local = |lease: &_| leases.contains(lease);
        Box::pin(lock_config_map::is_written_by(request, info, is_local)).await
    }

    /// Tells the election that the controller has a `configmapsleases` lock.
    fn note_lock_config_map(&self) {
        if let Some(elections) = self.elections() {
            elections.traffic.send_modify(|traffic| traffic.locks_config_map = true);
        }
    }

    /// A CONNECT is never forwarded. While writes pass it gets 400, and otherwise it goes on to get
    /// the same rejection as any other write.
    fn refuse_connect(&self, method: &Method) -> Result<(), Failure> {
        let passes_writes = || self.write_gate.as_ref().is_none_or(WriteGate::passes_writes);
        if method == Method::CONNECT && passes_writes() {
            return Err(Failure::bad_request("this is an apiserver's address, not an HTTP proxy"));
        }
        Ok(())
    }
}
