//! A stream that reports when it is reset, which the HTTP library above it does not.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Whether the other end has dropped the connection without closing it in order. On a TLS stream,
/// that includes an end without TLS's closing alert.
pub(crate) fn is_reset(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), ConnectionReset | BrokenPipe | UnexpectedEof)
}

/// Calls `on_reset` if a read ends in [a reset](is_reset).
///
/// A write can meet a reset although the other end has sent TLS's closing alert, if we have not read
/// that yet. So that write and all later ones are discarded, and a read shows how the stream has ended.
pub(crate) struct InspectResets<T, F> {
    io: T,
    on_reset: F,
    discards_writes: bool,
}

impl<T: Unpin, F> InspectResets<T, F> {
    pub(crate) fn new(io: T, on_reset: F) -> Self {
        Self { io, on_reset, discards_writes: false }
    }

    fn poll_unless_reset<R>(
        &mut self,
        if_discarded: R,
        write: impl FnOnce(Pin<&mut T>) -> Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        if !self.discards_writes {
            match ready!(write(Pin::new(&mut self.io))) {
                Err(error) if is_reset(&error) => self.discards_writes = true,
                result => return Poll::Ready(result),
            }
        }
        Poll::Ready(Ok(if_discarded))
    }
}

impl<T: AsyncRead + Unpin, F: Fn() + Unpin> AsyncRead for InspectResets<T, F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut self.io).poll_read(cx, buf));
        if result.as_ref().is_err_and(is_reset) {
            (self.on_reset)();
        }
        Poll::Ready(result)
    }
}

impl<T: AsyncWrite + Unpin, F: Unpin> AsyncWrite for InspectResets<T, F> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = bufs.iter().map(|buf| buf.len()).sum();
        self.poll_unless_reset(length, |io| io.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_unless_reset((), |io| io.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, sync::Arc};

    use rustls::{ClientConfig, RootCertStore, ServerConfig, pki_types::PrivatePkcs8KeyDer};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
    };
    use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

    use super::*;
    use crate::support::tls::provider;

    async fn connect() -> (client::TlsStream<TcpStream>, server::TlsStream<TcpStream>) {
        let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let key = PrivatePkcs8KeyDer::from(issued.signing_key.serialize_der());
        let mut roots = RootCertStore::empty();
        roots.add(issued.cert.der().clone()).unwrap();
        let client =
            ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let client = client.unwrap().with_root_certificates(roots);
        let client = TlsConnector::from(Arc::new(client.with_no_client_auth()));
        let server =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let server = server.unwrap().with_no_client_auth();
        let server = server.with_single_cert(vec![issued.cert.into()], key.into()).unwrap();

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        near.set_nodelay(true).unwrap();
        let (far, _) = listener.accept().await.unwrap();
        let client = client.connect("localhost".try_into().unwrap(), near);
        tokio::try_join!(client, TlsAcceptor::from(Arc::new(server)).accept(far)).unwrap()
    }

    #[tokio::test]
    async fn after_a_failed_write_the_closing_alert_still_decides() {
        for sends_alert in [true, false] {
            let (mut client, server) = connect().await;
            let is_reset = Cell::new(false);
            let mut server = InspectResets::new(server, || is_reset.set(true));
            if sends_alert {
                client.shutdown().await.unwrap();
            }
            drop(client);
            for _ in 0..1000 {
                server.write_all(&[0; 16 << 10]).await.unwrap();
                server.flush().await.unwrap();
            }
            assert!(server.discards_writes && !is_reset.get());
            assert_eq!(server.read(&mut [0]).await.is_ok(), sends_alert);
            assert_eq!(is_reset.get(), !sends_alert);
        }
    }
}
