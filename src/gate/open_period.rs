//! One unbroken stretch of open gate, and the sockets that live and die with it.

use std::{
    io::{
        IoSlice, {self},
    },
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use crate::support::{
    clock::{
        Instant, {self},
    },
    sync::lock,
};

/// Once closed or past its deadline, an period never opens again.
#[derive(Clone, Debug)]
pub(crate) struct OpenPeriod(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    deadline: Mutex<Instant>,
    sockets: Mutex<Vec<Weak<Mutex<Slot>>>>,
    closed: CancellationToken,
}

#[derive(Debug)]
struct Slot {
    socket: Option<TcpStream>,
    /// The task that last waited on the socket; a dropped socket wakes nobody.
    waker: Waker,
}

impl OpenPeriod {
    pub(super) fn until(deadline: Instant) -> Self {
        let (deadline, closed) = (Mutex::new(deadline), CancellationToken::new());
        Self(Arc::new(Shared { deadline, sockets: Mutex::default(), closed }))
    }

    pub(crate) fn deadline(&self) -> Instant {
        *lock(&self.0.deadline)
    }

    pub(crate) fn is_open(&self) -> bool {
        // The clock is read under the lock, so that `extend` cannot undo a "no".
        let deadline = lock(&self.0.deadline);
        Instant::now() < *deadline
    }

    /// Runs `work`, unless the period closes first.
    pub(crate) async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.closed.run_until_cancelled(work).await
    }

    /// Ties `socket` to this period. It is reset when the period closes or the process dies.
    pub(crate) fn attach(&self, socket: TcpStream) -> io::Result<GatedSocket> {
        socket.set_zero_linger()?;
        let slot =
            Arc::new(Mutex::new(Slot { socket: Some(socket), waker: Waker::noop().clone() }));
        let mut sockets = lock(&self.0.sockets);
        if !self.is_open() {
            return Err(closed());
        }
        sockets.retain(|slot| slot.strong_count() > 0);
        sockets.push(Arc::downgrade(&slot));
        Ok(GatedSocket { slot, period: self.clone() })
    }

    /// Moves the deadline, unless it has passed.
    pub(super) fn extend(&self, new: Instant) -> bool {
        let mut deadline = lock(&self.0.deadline);
        let open = Instant::now() < *deadline;
        if open {
            *deadline = new;
        }
        open
    }

    /// When this returns, the kernel has dropped whatever the sockets had queued.
    pub(super) fn close(&self) {
        *lock(&self.0.deadline) = Instant::ZERO;
        for slot in lock(&self.0.sockets).drain(..).filter_map(|slot| slot.upgrade()) {
            let mut slot = lock(&slot);
            slot.socket = None;
            slot.waker.wake_by_ref();
        }
        self.0.closed.cancel();
    }

    /// Closes the period when its deadline passes.
    pub(super) async fn expire(&self) {
        while self.is_open() {
            self.run(clock::sleep_until(self.deadline())).await;
        }
        self.close();
    }
}

impl PartialEq for OpenPeriod {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the write gate closed")
}

/// A socket that takes no byte after its period's deadline. One task drives both directions.
#[derive(Debug)]
pub(crate) struct GatedSocket {
    slot: Arc<Mutex<Slot>>,
    period: OpenPeriod,
}

impl GatedSocket {
    fn poll<T>(
        &self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let Slot { socket, waker } = &mut *lock(&self.slot);
        let Some(socket) = socket else { return Poll::Ready(Err(closed())) };
        waker.clone_from(cx.waker());
        operation(Pin::new(socket), cx)
    }
}

impl AsyncRead for GatedSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(cx, |socket, cx| socket.poll_read(cx, buf))
    }
}

impl AsyncWrite for GatedSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // A process that was frozen wakes with requests in its buffers and its timers unfired.
        if !self.period.is_open() {
            return Poll::Ready(Err(closed()));
        }
        self.poll(cx, |socket, cx| socket.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, |socket, cx| socket.poll_shutdown(cx))
    }
}
