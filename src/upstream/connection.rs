//! One connection to the apiserver, and the streams on it.

use std::{
    error::Error as _,
    net::SocketAddr,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{HeaderValue, Request, Response, StatusCode, Uri, Version, header::HOST, uri::Scheme};
use hyper::body::Incoming;
use tokio::{net::TcpStream, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    AuthenticateAs, DialError, FailedBackend, Payload, SocketPolicy, Upstream,
    handshake::{self, Sender, Windows},
    last_reset::LastReset,
    trust::Tls,
};
use crate::{BoxError, support::sync::lock};

#[derive(Debug, thiserror::Error)]
pub(crate) enum SendError {
    /// The request never left, or the server has said that it did not and will not process it.
    #[error("the apiserver keeps closing connections")]
    NotProcessed,
    /// The apiserver may have processed the request.
    #[error("the connection to the apiserver broke")]
    Broken(#[source] BoxError),
}

/// What kind of connection to make.
#[derive(Clone)]
pub(super) struct ConnectionSpec {
    pub(super) upstream: Arc<Upstream>,
    pub(super) authenticate_as: AuthenticateAs,
    pub(super) windows: Windows,
    pub(super) policy: SocketPolicy,
    /// It is for an upgrade, which only HTTP/1.1 can carry.
    pub(super) is_tunnel: bool,
}

pub(super) struct Connection {
    pub(super) spec: ConnectionSpec,
    /// The apiserver's address, or that of the load balancer or proxy in front of it.
    pub(super) address: SocketAddr,
    /// Of two connections, the one that was made later has the higher generation.
    pub(super) generation: u64,
    /// How long the TLS and HTTP handshakes took.
    pub(super) handshake_time: Duration,
    connected_at: Instant,
    tls: Arc<Tls>,
    sender: Sender,
    usage: Mutex<Usage>,
    retired: CancellationToken,
}

struct Usage {
    streams: usize,
    /// When a request other than a health check last began.
    last_used: Instant,
    /// When an answer last showed that the apiserver at the other end works.
    last_useful_answer: Option<Instant>,
    /// Its health check is overdue or has failed, or a request on it got a 401.
    is_suspect: bool,
    /// Until this time, its own health checks will find out if it fails.
    checked_until: Instant,
}

/// The right to one request on a connection. Keep it until the response's body has ended.
pub(crate) struct Stream(pub(super) Arc<Connection>);

impl ConnectionSpec {
    /// Cancel safe.
    pub(super) async fn dial(&self) -> Result<Arc<Connection>, DialError> {
        let dial = self.upstream.dialer.dial(|socket, address| self.handshake(socket, address));
        // Boxed, or every request's future would be as large as a handshake.
        let result = Box::pin(self.policy.while_open(dial)).await;
        result.unwrap_or_else(|| Err(DialError::unanswered("the write gate closed")))
    }

    async fn handshake(
        &self,
        socket: TcpStream,
        address: SocketAddr,
    ) -> Result<Arc<Connection>, DialError> {
        let upstream = &self.upstream;
        let tls = upstream.credentials().tls.clone();
        let protocols: &[&[u8]] =
            if self.is_tunnel { &[b"http/1.1"] } else { &[b"h2", b"http/1.1"] };
        let io = self.policy.apply(socket, upstream.keepalive, self.is_tunnel);
        let io = upstream.partition().apply(io.map_err(|error| DialError::new(&error))?);

        let began = Instant::now();
        let io = upstream.endpoint().handshake(io, &tls, self.authenticate_as, protocols).await;
        let io = io.map_err(|error| DialError::new(&*error))?;
        upstream.round_trip.add_sample(began.elapsed());

        let is_http2 = io.get_ref().1.alpn_protocol() == Some(b"h2");
        let io = upstream.last_contact.record_reads_of(io);
        // The apiserver drops a connection after each request that it cannot authenticate.
        let is_reset_expected = self.authenticate_as == AuthenticateAs::UnauthenticatedCaller;
        let io = if is_reset_expected {
            LastReset::default().record_resets_of(io)
        } else {
            upstream.last_reset.record_resets_of(io)
        };
        let sender = if is_http2 {
            handshake::http2(io, self.windows, upstream.keepalive).await
        } else {
            handshake::http1(io).await
        };
        let sender = sender.map_err(|error| DialError::new(&*error).after_tls_handshake())?;
        let usage = Usage {
            streams: 0,
            last_used: Instant::now(),
            last_useful_answer: None,
            is_suspect: false,
            checked_until: Instant::now(),
        };
        Ok(upstream.connections.register(|generation| Connection {
            spec: self.clone(),
            address,
            generation,
            handshake_time: began.elapsed(),
            connected_at: Instant::now(),
            tls,
            sender,
            usage: Mutex::new(usage),
            retired: CancellationToken::new(),
        }))
    }
}

impl Connection {
    /// Whether new requests may be sent on it. One that predates a new certificate or CA only
    /// finishes the requests that it has begun.
    pub(super) fn is_usable(&self, present_tls: &Arc<Tls>) -> bool {
        !self.is_closed() && Arc::ptr_eq(&self.tls, present_tls)
    }

    pub(super) fn serves(&self, policy: &SocketPolicy) -> bool {
        self.spec.policy == *policy && !self.is_closed()
    }

    /// True from a GOAWAY or from retirement on, even while earlier requests go on.
    pub(super) fn is_closed(&self) -> bool {
        let is_closed = match &self.sender {
            Sender::Http1(sender) => lock(sender).is_closed(),
            Sender::Http2 { sender, .. } => sender.is_closed(),
        };
        is_closed || self.retired.is_cancelled()
    }

    pub(super) fn is_http1(&self) -> bool {
        matches!(self.sender, Sender::Http1(_))
    }

    pub(super) fn is_in_use(&self) -> bool {
        lock(&self.usage).streams > 0
    }

    pub(super) fn is_idle_for(&self, time: Duration) -> bool {
        let usage = lock(&self.usage);
        usage.streams == 0 && usage.last_used.elapsed() >= time
    }

    /// Takes a stream if there is room. Where it can, it leaves one free for health checks.
    pub(super) fn reserve(self: &Arc<Self>) -> Option<Stream> {
        let stream = self.reserve_below(self.stream_limit().saturating_sub(1).max(1))?;
        lock(&self.usage).last_used = Instant::now();
        Some(stream)
    }

    pub(super) fn reserve_for_check(self: &Arc<Self>) -> Option<Stream> {
        self.reserve_below(self.stream_limit())
    }

    pub(super) fn has_room_for_check(&self) -> bool {
        self.has_room_below(self.stream_limit())
    }

    /// Takes a stream without looking for room, which a new connection always has.
    pub(super) fn take_stream(self: &Arc<Self>) -> Stream {
        lock(&self.usage).streams += 1;
        Stream(self.clone())
    }

    pub(super) fn last_useful_answer(&self) -> Option<Instant> {
        lock(&self.usage).last_useful_answer
    }

    pub(super) fn has_answered_within(&self, time: Duration) -> bool {
        self.last_useful_answer().is_some_and(|at| at.elapsed() < time)
    }

    pub(super) fn has_answered_since(&self, time: Instant) -> bool {
        self.last_useful_answer().is_some_and(|at| at >= time)
    }

    pub(super) fn has_worked_since(&self, time: Instant) -> bool {
        self.connected_at >= time || self.has_answered_since(time)
    }

    pub(super) fn note_checked_for(&self, time: Duration) {
        lock(&self.usage).checked_until = Instant::now() + time;
    }

    pub(super) fn is_checked(&self) -> bool {
        Instant::now() < lock(&self.usage).checked_until
    }

    /// Whether the server takes no more requests on it, while earlier ones go on. The apiserver
    /// sends a GOAWAY after a 401, for example.
    pub(super) fn is_draining(&self) -> bool {
        self.is_closed() && self.is_in_use() && !self.retired.is_cancelled()
    }

    pub(super) fn is_suspect(&self) -> bool {
        lock(&self.usage).is_suspect
    }

    /// Until its next useful answer, it gets only requests that no other connection has room for.
    pub(super) fn mark_suspect(&self) {
        lock(&self.usage).is_suspect = true;
    }

    /// Sends no more requests on it, and tells those in progress. It closes when they have ended.
    pub(super) fn retire(&self) {
        if !self.retired.is_cancelled() {
            self.spec.upstream.metrics.retired_connections.inc();
        }
        self.retired.cancel();
    }

    fn stream_limit(&self) -> usize {
        match &self.sender {
            Sender::Http1(_) => 1,
            Sender::Http2 { stream_limit, .. } => stream_limit.load(Relaxed),
        }
    }

    fn has_room_below(&self, limit: usize) -> bool {
        let is_ready = match &self.sender {
            Sender::Http1(sender) => lock(sender).is_ready(),
            Sender::Http2 { .. } => true,
        };
        is_ready && lock(&self.usage).streams < limit
    }

    /// Only one thread uses a pool, so nobody takes the room between these two steps.
    fn reserve_below(self: &Arc<Self>, limit: usize) -> Option<Stream> {
        self.has_room_below(limit).then(|| self.take_stream())
    }

    /// Gives a request that has only a path the apiserver's name, as this protocol wants it.
    fn add_authority(&self, request: &mut Request<Payload>) -> Result<(), http::Error> {
        let endpoint = self.spec.upstream.endpoint();
        let authority = endpoint.authority();
        let path = endpoint.path(request.uri())?;
        if self.is_http1() {
            request.headers_mut().insert(HOST, HeaderValue::try_from(authority.as_str())?);
            *request.version_mut() = Version::HTTP_11;
            *request.uri_mut() = path.into();
        } else {
            let uri = Uri::builder().scheme(Scheme::HTTPS).authority(authority.clone());
            request.headers_mut().remove(HOST);
            *request.version_mut() = Version::HTTP_2;
            *request.uri_mut() = uri.path_and_query(path).build()?;
        }
        Ok(())
    }
}

impl Stream {
    /// Sends a request that has only a path for its URI, and waits for the response's head.
    pub(crate) async fn send(
        &self,
        mut request: Request<Payload>,
    ) -> Result<Response<Incoming>, SendError> {
        let connection = &self.0;
        let ConnectionSpec { upstream, authenticate_as, .. } = &connection.spec;
        connection.add_authority(&mut request).map_err(|error| SendError::Broken(error.into()))?;
        if *authenticate_as == AuthenticateAs::Sidecar {
            upstream.authorize(request.headers_mut());
        }
        let is_read = request.method().is_safe();
        let sent = Instant::now();
        let mut sent_request = upstream.last_error.begin_request();
        let result = match &connection.sender {
            Sender::Http2 { sender, .. } => sender.clone().try_send_request(request).await,
            Sender::Http1(sender) => {
                let sending = lock(sender).try_send_request(request);
                sending.await
            }
        };
        let response = result.map_err(|error| {
            // hyper hands the request back if it never left.
            let was_never_sent = error.message().is_some();
            if was_never_sent || is_refusal(error.error()) {
                SendError::NotProcessed
            } else {
                SendError::Broken(error.into_error().into())
            }
        })?;
        upstream.metrics.observe_latency(is_read, sent.elapsed());
        sent_request.status = Some(response.status());
        if response.status() == StatusCode::UNAUTHORIZED {
            match authenticate_as {
                AuthenticateAs::Sidecar => {
                    upstream.note_rejected();
                    connection.mark_suspect();
                }
                AuthenticateAs::Caller => connection.mark_suspect(),
                AuthenticateAs::UnauthenticatedCaller => {}
            }
        }
        Ok(response)
    }

    /// Records an answer that the apiserver could not have given without etcd. It stands in for
    /// the connection's next health check.
    pub(crate) fn note_useful_answer(&self) {
        let mut usage = lock(&self.0.usage);
        usage.last_useful_answer = Some(Instant::now());
        usage.is_suspect = false;
    }

    /// Waits until the connection is retired. Cancel safe.
    pub(crate) async fn retired(&self) {
        self.0.retired.cancelled().await;
    }

    /// Has the next request made on a new connection, to another address if there is one. A
    /// suspect connection is left to its health check, which first finds a replacement.
    pub(crate) fn retire_unless_suspect(&self, failing_since: Instant) -> Option<FailedBackend> {
        let connection = &self.0;
        if connection.is_suspect() {
            return None;
        }
        connection.retire();
        Some(connection.spec.upstream.note_failure_of(connection, failing_since))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        lock(&self.0.usage).streams -= 1;
    }
}

/// Whether the server has guaranteed that it did not process the request (RFC 9113, section 8.7).
/// h2 reports a GOAWAY only to the streams beyond the last that the GOAWAY accepts.
fn is_refusal(error: &hyper::Error) -> bool {
    let Some(error) = error.source().and_then(|source| source.downcast_ref::<h2::Error>()) else {
        return false;
    };
    error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
}
