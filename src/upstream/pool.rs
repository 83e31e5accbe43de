//! Connections for one kind of traffic. Pools share nothing, so none can starve another.
//!
//! Unlike hyper-util's pool, this one never sends a request twice, and it opens another HTTP/2
//! connection when the streams run out, as they do under a large controller's watches.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderValue, Request, Response, StatusCode, Uri, Version, header::HOST, uri::Scheme};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use super::{DialError, Identity, Payload, SocketPolicy, Upstream, trust::Tls};
use crate::{
    BoxError,
    support::{clock::Instant, sync::lock},
};

/// The apiserver's default. A server that allows fewer says so, and is obeyed.
const MAX_STREAMS: usize = 100;
/// What a slow reader can leave in our memory. The connection's window covers all streams, so
/// that such a reader holds up nobody else.
const STREAM_WINDOW: u32 = 512 << 10;
/// A silent connection is pinged, and is dead if the answer takes too long.
const PING_AFTER: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(4);
/// Spare connections are closed after this.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub(crate) enum SendError {
    /// The connection had closed; here is the request as it was given, to send on another.
    #[error("the connection to the apiserver closed")]
    Unsent(Box<Request<Payload>>),
    /// The apiserver may have seen the request.
    #[error("the connection to the apiserver broke")]
    Broken(#[source] BoxError),
}

pub(crate) struct Pool {
    upstream: Arc<Upstream>,
    identity: Identity,
    connections: Mutex<Vec<Arc<Connection>>>,
    /// Held while dialling, so that a crowd makes one connection; remembers the last failure.
    dialler: tokio::sync::Mutex<Option<(Instant, DialError)>>,
}

struct Connection {
    sender: Sender,
    tls: Arc<Tls>,
    policy: SocketPolicy,
    capacity: Arc<AtomicUsize>,
    last_used: Mutex<Instant>,
}

enum Sender {
    Http1(Mutex<http1::SendRequest<Payload>>),
    Http2(http2::SendRequest<Payload>),
}

/// The right to one request on a connection. Keep it until the response's body has ended.
pub(crate) struct Stream(Arc<Connection>);

impl Pool {
    pub(crate) fn new(upstream: Arc<Upstream>, identity: Identity) -> Self {
        Self { upstream, identity, connections: Mutex::default(), dialler: Default::default() }
    }

    /// Finds room on a connection of `policy`'s period, or makes a new one. Cancel safe.
    pub(crate) async fn stream(&self, policy: &SocketPolicy) -> Result<Stream, DialError> {
        if let Some(stream) = self.spare(policy) {
            return Ok(stream);
        }
        let queued = Instant::now();
        let mut last_failure = self.dialler.lock().await;
        if let Some(stream) = self.spare(policy) {
            return Ok(stream);
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| *at > queued) {
            return Err(error.clone());
        }
        let dialled = self.connect(policy, &[b"h2", b"http/1.1"]).await;
        match &dialled {
            Ok(Stream(connection)) => lock(&self.connections).push(connection.clone()),
            Err(error) => *last_failure = Some((Instant::now(), error.clone())),
        }
        dialled
    }

    /// A connection of its own for an upgrade, which only HTTP/1.1 can carry.
    pub(crate) async fn upgradable(&self, policy: &SocketPolicy) -> Result<Stream, DialError> {
        self.connect(policy, &[b"http/1.1"]).await
    }

    /// Stops using the present connections. Each closes when its last request has ended.
    pub(crate) fn clear(&self) {
        lock(&self.connections).clear();
    }

    /// Sends a request that has only a path for its URI, and waits for the response's head.
    pub(crate) async fn send(
        &self,
        Stream(connection): &Stream,
        mut request: Request<Payload>,
    ) -> Result<Response<Incoming>, SendError> {
        let original = request.uri().clone();
        self.address(&mut request, &connection.sender).map_err(|e| SendError::Broken(e.into()))?;
        if self.identity == Identity::Sidecar {
            self.upstream.authorize(request.headers_mut());
        }
        let outcome = match &connection.sender {
            Sender::Http2(sender) => sender.clone().try_send_request(request).await,
            Sender::Http1(sender) => {
                let sending = lock(sender).try_send_request(request);
                sending.await
            }
        };
        let response =
            outcome.map_err(|mut error: TrySendError<_>| match error.take_message() {
                Some(mut request) => {
                    lock(&self.connections).retain(|other| !Arc::ptr_eq(other, connection));
                    *request.uri_mut() = original;
                    SendError::Unsent(Box::new(request))
                }
                None => SendError::Broken(error.into_error().into()),
            })?;
        if self.identity == Identity::Sidecar && response.status() == StatusCode::UNAUTHORIZED {
            self.upstream.note_rejected();
        }
        Ok(response)
    }

    fn address(&self, request: &mut Request<Payload>, sender: &Sender) -> Result<(), http::Error> {
        let endpoint = self.upstream.endpoint();
        let (authority, path) = (endpoint.authority(), endpoint.path(request.uri())?);
        if let Sender::Http1(_) = sender {
            request.headers_mut().insert(HOST, HeaderValue::try_from(authority.as_str())?);
            (*request.version_mut(), *request.uri_mut()) = (Version::HTTP_11, path.into());
        } else {
            let uri = Uri::builder().scheme(Scheme::HTTPS).authority(authority.clone());
            request.headers_mut().remove(HOST);
            *request.version_mut() = Version::HTTP_2;
            *request.uri_mut() = uri.path_and_query(path).build()?;
        }
        Ok(())
    }

    fn spare(&self, policy: &SocketPolicy) -> Option<Stream> {
        let (tls, now) = (self.upstream.credentials().tls.clone(), Instant::now());
        let mut found = None;
        lock(&self.connections).retain(|connection| {
            // A connection that predates a new certificate or CA only finishes what it has begun.
            if connection.is_closed() || !Arc::ptr_eq(&connection.tls, &tls) {
                return false;
            }
            // One reference is the pool's, and each of the others is a `Stream`.
            let streams = Arc::strong_count(connection) - 1;
            let mut last_used = lock(&connection.last_used);
            if found.is_none()
                && connection.policy.period == policy.period
                && connection.fits(streams)
            {
                (found, *last_used) = (Some(Stream(connection.clone())), now);
            }
            streams > 0 || now - *last_used < IDLE_TIMEOUT
        });
        found
    }

    async fn connect(
        &self,
        policy: &SocketPolicy,
        protocols: &[&[u8]],
    ) -> Result<Stream, DialError> {
        let tls = self.upstream.credentials().tls.clone();
        let connect = async {
            let io = self.upstream.endpoint().dial(&tls, self.identity, protocols, policy).await?;
            let http2 = io.get_ref().1.alpn_protocol() == Some(b"h2");
            let capacity = Arc::new(AtomicUsize::new(if http2 { MAX_STREAMS } else { 1 }));
            let sender = handshake(TokioIo::new(io), http2, capacity.clone()).await;
            Ok::<_, DialError>((sender.map_err(BoxError::from)?, capacity))
        };
        let (sender, capacity) = Box::pin(connect).await?;
        let (policy, last_used) = (policy.clone(), Mutex::new(Instant::now()));
        Ok(Stream(Arc::new(Connection { sender, tls, policy, capacity, last_used })))
    }
}

async fn handshake(
    io: impl hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
    http2: bool,
    capacity: Arc<AtomicUsize>,
) -> hyper::Result<Sender> {
    if !http2 {
        let (sender, connection) = http1::handshake(io).await?;
        tokio::spawn(connection.with_upgrades());
        return Ok(Sender::Http1(Mutex::new(sender)));
    }
    let (sender, mut connection) = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * 2 * MAX_STREAMS as u32)
        .max_frame_size(128 << 10)
        .max_header_list_size(1 << 20)
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .keep_alive_while_idle(true)
        .handshake(io)
        .await?;
    tokio::spawn(std::future::poll_fn(move |cx| {
        capacity.store(connection.current_max_send_streams().clamp(1, MAX_STREAMS), Relaxed);
        std::pin::Pin::new(&mut connection).poll(cx)
    }));
    Ok(Sender::Http2(sender))
}

impl Connection {
    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => lock(sender).is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }

    fn fits(&self, streams: usize) -> bool {
        let ready = match &self.sender {
            Sender::Http1(sender) => lock(sender).is_ready(),
            Sender::Http2(_) => true,
        };
        ready && streams < self.capacity.load(Relaxed)
    }
}
