//! The accept loop behind every port that we serve.

mod connections;

use std::{
    convert::Infallible,
    fmt::Display,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::{
    body::{Body, Incoming},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use prometheus::{Registry, TextEncoder};
use rustix::io::Errno;
use rustls::pki_types::CertificateDer;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tracing::{debug, warn};

use self::connections::{Activity, Connections};
use crate::{
    BoxError,
    support::{coalesce::Coalesce, resets::InspectResets, telemetry::LogThrottle},
};

/// How long a client may take over the TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an HTTP/1.1 connection may sit without a complete request head: the apiserver's own
/// idle timeout, which clients are built to expect.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// The connection's window is that of all its streams together, so that a request whose body goes
/// unread cannot hold up another.
const STREAM_WINDOW: u32 = 65_535;

/// What the clients of one port may use.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    connections: usize,
    when_full: WhenFull,
    /// On one HTTP/2 connection.
    streams: u32,
    header_bytes: u32,
}

#[derive(Clone, Copy)]
enum WhenFull {
    RefuseNew,
    /// So that idle connections cannot crowd out the kubelet's probes or the apiserver's calls.
    CloseLeastActive,
}

impl Limits {
    const ADMIN: Self = Self {
        connections: 256,
        when_full: WhenFull::CloseLeastActive,
        streams: 16,
        header_bytes: 32 << 10,
    };
    /// An apiserver calls a Service with HTTP/1.1, and so takes a connection for each open review.
    pub(crate) const WEBHOOK: Self = Self { connections: 2048, streams: 100, ..Self::ADMIN };

    /// For the port that stands in for the apiserver, where a quiet connection may carry watches.
    pub(crate) fn apiserver(connections: usize) -> Self {
        Self { connections, when_full: WhenFull::RefuseNew, streams: 32_000, header_bytes: 1 << 20 }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}; free that port or change {flag}")]
pub(crate) struct BindError {
    flag: &'static str,
    address: SocketAddr,
    source: io::Error,
}

/// In a request's extensions if its client has proved that it has this certificate's key.
#[derive(Clone)]
pub(crate) struct ClientCertificate(pub(crate) Arc<CertificateDer<'static>>);

/// Whether an HTTP/2 connection has ended without TLS's closing alert, as when its process exits.
#[derive(Clone, Default)]
pub(crate) struct AbruptEnd(Arc<AtomicBool>);

impl AbruptEnd {
    pub(crate) fn has_happened(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub(crate) fn record(&self) {
        self.0.store(true, Relaxed);
    }
}

/// A bound port that is not being served yet.
pub(crate) struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    limits: Limits,
}

impl Server {
    /// Binds `address`, which the user gave as `flag`. `[::]` stands for IPv4 too, and for IPv4
    /// alone if the kernel has no IPv6.
    pub(crate) fn bind(flag: &'static str, address: SocketAddr) -> Result<Self, BindError> {
        let bind = |address: SocketAddr| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            if address.is_ipv6() {
                SockRef::from(&socket).set_only_v6(false)?;
            }
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let listener = socket.listen(1024)?;
            Ok(Self { address: listener.local_addr()?, listener, tls: None, limits: Limits::ADMIN })
        };
        let lacks_ipv6 =
            |error: &io::Error| Errno::from_io_error(error) == Some(Errno::AFNOSUPPORT);
        let bound = match bind(address) {
            Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && lacks_ipv6(&error) => {
                bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
            }
            result => result,
        };
        bound.map_err(|source| BindError { flag, address, source })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn tls(self, config: rustls::ServerConfig) -> Self {
        Self { tls: Some(TlsAcceptor::from(Arc::new(config))), ..self }
    }

    /// Replaces the limits of an admin port, which are the default.
    pub(crate) fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Serves until dropped. `on_connection` makes each connection's request handler, which is
    /// dropped when that connection ends.
    pub(crate) async fn serve<H, F, B>(
        self,
        mut on_connection: impl FnMut(AbruptEnd) -> H,
    ) -> Infallible
    where
        H: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let limits = self.limits;
        let mut connections = Connections::default();
        let throttle = LogThrottle::default();
        let refused = |reason: &dyn Display| {
            if let Some(count) = throttle.count_if_due() {
                warn!(address = %self.address, count, %reason, "cannot accept a connection");
            }
        };
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    // Most likely out of file descriptors; do not spin until some come free.
                    refused(&error);
                    tokio::time::sleep(Duration::from_millis(50)).await;
                    continue;
                }
            };
            if connections.has_reached(limits.connections) {
                match limits.when_full {
                    WhenFull::CloseLeastActive => connections.close_least_active().await,
                    WhenFull::RefuseNew => {
                        refused(&format_args!("the limit of {} is reached", limits.connections));
                        continue;
                    }
                }
            }
            let tls = self.tls.clone();
            let end = AbruptEnd::default();
            let handler = on_connection(end.clone());
            connections.spawn(|activity| async move {
                if let Err(error) =
                    serve_connection(stream, tls, limits, activity, end, handler).await
                {
                    debug!(%error, "a client's connection failed");
                }
            });
        }
    }
}

async fn serve_connection<H, F, B>(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    limits: Limits,
    activity: Activity,
    end: AbruptEnd,
    handler: H,
) -> Result<(), BoxError>
where
    H: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    stream.set_nodelay(true)?;
    // A client that connects and says nothing must not keep its slot.
    let handshake = async {
        match tls {
            Some(tls) => tls.accept(stream).await.map(|tls| Either::Left(Box::new(tls))),
            None => stream.readable().await.map(|()| Either::Right(stream)),
        }
    };
    let stream = Box::pin(tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake)).await??;

    let session = match &stream {
        Either::Left(tls) => Some(tls.get_ref().1),
        Either::Right(_) => None,
    };
    let certificate = session.and_then(|session| session.peer_certificates()?.first());
    let certificate = certificate.map(|leaf| ClientCertificate(Arc::new(leaf.clone())));
    let http2 = session.is_some_and(|session| session.alpn_protocol() == Some(b"h2"));

    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(limits.header_bytes as usize);
    http.http2()
        .timer(TokioTimer::new())
        .max_header_list_size(limits.header_bytes)
        .max_concurrent_streams(limits.streams)
        .max_pending_accept_reset_streams(limits.streams as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(limits.streams * STREAM_WINDOW)
        .max_send_buf_size(128 << 10);
    let service = service_fn(move |mut request: Request<Incoming>| {
        activity.note_request();
        if let Some(certificate) = &certificate {
            request.extensions_mut().insert(certificate.clone());
        }
        handler(request).map(Ok::<_, Infallible>)
    });
    if http2 {
        let stream = InspectResets::new(stream, move || end.record());
        http.http2_only().serve_connection(TokioIo::new(Coalesce::new(stream)), service).await
    } else {
        http.serve_connection_with_upgrades(TokioIo::new(stream), service).await
    }
}

/// A response whose `body` is JSON.
pub(crate) fn json(status: StatusCode, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    respond(status, "application/json", body)
}

fn respond(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// The answer to `GET /metrics`.
pub(crate) fn metrics(registry: &Registry) -> Response<Full<Bytes>> {
    match TextEncoder::new().encode_to_string(&registry.gather()) {
        Ok(page) => respond(StatusCode::OK, prometheus::TEXT_FORMAT, page),
        Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, error),
    }
}

/// A response of one line of text.
pub(crate) fn text(status: StatusCode, line: impl Display) -> Response<Full<Bytes>> {
    respond(status, "text/plain; charset=utf-8", format!("{line}\n"))
}
