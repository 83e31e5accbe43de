//! A drill's outage. While it lasts, nothing passes between this process and the apiserver, and
//! nothing is refused. The code above sees only what it would see in a network partition.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep_until},
};

use super::endpoint::Io;
use crate::support::sync::lock;

/// When the last drill ends. It is a time and not a switch, so every drill ends by itself.
#[derive(Clone, Default)]
pub(crate) struct Partition(Arc<Mutex<Option<Instant>>>);

impl Partition {
    /// Returns false if a drill is in progress, which is then not extended.
    pub(crate) fn begin(&self, duration: Duration) -> bool {
        let now = Instant::now();
        let mut end = lock(&self.0);
        if end.is_some_and(|end| now < end) {
            return false;
        }
        *end = Some(now + duration);
        true
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.end().map_or(Duration::ZERO, |end| end - Instant::now())
    }

    pub(super) async fn over(&self) {
        if let Some(end) = self.end() {
            sleep_until(end).await;
        }
    }

    pub(super) fn apply(&self, io: Box<dyn Io>) -> Box<dyn Io> {
        Box::new(Interruptible { io, partition: self.clone(), read_wait: None, write_wait: None })
    }

    /// `None` unless a drill is in progress.
    fn end(&self) -> Option<Instant> {
        lock(&self.0).filter(|&end| Instant::now() < end)
    }

    fn poll_over(&self, wait: &mut Option<Pin<Box<Sleep>>>, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(end) = self.end() {
            ready!(wait.insert(Box::pin(sleep_until(end))).as_mut().poll(cx));
        }
        *wait = None;
        Poll::Ready(())
    }
}

/// A write waits here, above the socket that the gate checks and resets.
struct Interruptible {
    io: Box<dyn Io>,
    partition: Partition,
    read_wait: Option<Pin<Box<Sleep>>>,
    write_wait: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Interruptible {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.partition.poll_over(&mut this.read_wait, cx));
        Pin::new(&mut this.io).poll_read(cx, buf)
    }
}

impl AsyncWrite for Interruptible {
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
        let this = self.get_mut();
        ready!(this.partition.poll_over(&mut this.write_wait, cx));
        Pin::new(&mut this.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
