//! The accept loop behind every port that we serve.

mod coalesce;

use std::{
    collections::VecDeque, convert::Infallible, fmt::Display, io, net::SocketAddr, sync::Arc,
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
use rustls::pki_types::CertificateDer;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    task::JoinHandle,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tracing::{debug, warn};

use self::coalesce::Coalesce;
use crate::{BoxError, support::telemetry::LogThrottle};

/// How long a client may take over the TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an HTTP/1.1 connection may sit without a complete request head: the apiserver's own
/// idle timeout, which clients are built to expect.
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// The apiserver's own limit.
const MAX_HEADER_BYTES: u32 = 1 << 20;
const MAX_STREAMS: u32 = 32_000;
/// So small that all streams together cannot fill the connection's window: no request whose
/// body goes unread can hold up another.
const STREAM_WINDOW: u32 = 65_535;
const CONNECTION_WINDOW: u32 = MAX_STREAMS * STREAM_WINDOW;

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

/// A bound port that is not being served yet.
pub(crate) struct Server {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<TlsAcceptor>,
    max_connections: usize,
}

impl Server {
    /// Binds `address`, which the user gave as `flag`.
    pub(crate) fn bind(flag: &'static str, address: SocketAddr) -> Result<Self, BindError> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let listener = socket.listen(1024)?;
            Ok(Self { address: listener.local_addr()?, listener, tls: None, max_connections: 256 })
        };
        bind().map_err(|source| BindError { flag, address, source })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn tls(self, config: rustls::ServerConfig) -> Self {
        Self { tls: Some(TlsAcceptor::from(Arc::new(config))), ..self }
    }

    /// Past this number a new connection is closed at once or, without TLS, the oldest.
    pub(crate) fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// Serves until dropped. `on_connection` makes each connection's request handler, which is
    /// dropped when that connection ends.
    pub(crate) async fn serve<H, F, B>(self, mut on_connection: impl FnMut() -> H) -> Infallible
    where
        H: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let slots = Arc::new(Semaphore::new(self.max_connections));
        // A port without TLS serves the kubelet's probes, which idle clients must not crowd out.
        let mut probed = VecDeque::<JoinHandle<()>>::new();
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
            let mut slot = slots.clone().try_acquire_owned().ok();
            probed.retain(|connection| !connection.is_finished());
            if slot.is_none()
                && let Some(oldest) = probed.pop_front()
            {
                oldest.abort();
                slot = slots.clone().acquire_owned().await.ok();
            }
            let Some(slot) = slot else {
                refused(&format_args!("the limit of {} is reached", self.max_connections));
                continue;
            };
            let (tls, handler) = (self.tls.clone(), on_connection());
            let connection = tokio::spawn(async move {
                if let Err(error) = serve_connection(stream, tls, handler).await {
                    debug!(%error, "a client's connection failed");
                }
                drop(slot);
            });
            probed.extend(self.tls.is_none().then_some(connection));
        }
    }
}

async fn serve_connection<H, F, B>(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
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
        .max_buf_size(MAX_HEADER_BYTES as usize);
    http.http2()
        .timer(TokioTimer::new())
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_send_buf_size(128 << 10);
    let service = service_fn(move |mut request: Request<Incoming>| {
        if let Some(certificate) = &certificate {
            request.extensions_mut().insert(certificate.clone());
        }
        handler(request).map(Ok::<_, Infallible>)
    });
    if http2 {
        http.http2_only().serve_connection(TokioIo::new(Coalesce::new(stream)), service).await
    } else {
        http.serve_connection_with_upgrades(TokioIo::new(stream), service).await
    }
}

/// A complete response.
pub(crate) fn respond(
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
