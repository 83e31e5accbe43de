//! When the other end last dropped a connection without closing it in order.
//!
//! A load balancer that restarts, or a NAT that loses its table, drops all connections at once. If
//! no reset arrives, each of them looks healthy until something is next sent on it.

use std::{
    io::{self, ErrorKind, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::Instant,
};

use super::endpoint::Io;
use crate::support::sync::lock;

#[derive(Clone, Default)]
pub(super) struct LastReset(Arc<Mutex<Option<Instant>>>);

impl LastReset {
    pub(super) fn at(&self) -> Option<Instant> {
        *lock(&self.0)
    }

    /// `tls` is a connection after its handshake, so an end without TLS's closing alert counts too.
    pub(super) fn record_resets_of<T: Io>(&self, tls: T) -> impl Io + use<T> {
        Recording { io: tls, last_reset: self.clone() }
    }

    fn record_if_reset<T>(&self, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if let Poll::Ready(Err(error)) = &poll
            && matches!(error.kind(), ConnectionReset | BrokenPipe | UnexpectedEof)
        {
            *lock(&self.0) = Some(Instant::now());
        }
        poll
    }
}

struct Recording<T> {
    io: T,
    last_reset: LastReset,
}

impl<T: Io> AsyncRead for Recording<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.io).poll_read(cx, buf);
        self.last_reset.record_if_reset(poll)
    }
}

impl<T: Io> AsyncWrite for Recording<T> {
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
        let poll = Pin::new(&mut self.io).poll_write_vectored(cx, bufs);
        self.last_reset.record_if_reset(poll)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.io).poll_flush(cx);
        self.last_reset.record_if_reset(poll)
    }

    /// An error here is not recorded, since it only means that the other end closed first.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
