//! Gathers the frames of an HTTP/2 connection into few writes.
//!
//! h2 flushes after every DATA frame, so twenty watch events cost twenty system calls. It also
//! flushes a request's headers before the task that sends the body has run. Here the first write
//! only asks for the connection's task to be polled again, which lets all other ready tasks run
//! first. The frames leave at the first flush of that next poll.
//!
//! h2 begins each poll by reading, which is how a new poll is recognised. HTTP/1.1 does not, and
//! must not use this.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// What rustls takes at once.
const CAPACITY: usize = 64 << 10;

pub(crate) struct Coalesce<T> {
    io: T,
    frames: Vec<u8>,
    /// How much of `frames` has been written, until all of it has been flushed too.
    written: usize,
    /// The task has been polled again since the first of `frames` was added.
    is_due: bool,
}

impl<T: AsyncWrite + Unpin> Coalesce<T> {
    pub(crate) fn new(io: T) -> Self {
        Self { io, frames: Vec::new(), written: 0, is_due: false }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.frames.is_empty() {
            return Poll::Ready(Ok(()));
        }
        while self.written < self.frames.len() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.frames[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.written += length,
            }
        }
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        self.frames.clear();
        self.written = 0;
        self.is_due = false;
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> AsyncRead for Coalesce<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.is_due = !self.frames.is_empty();
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Coalesce<T> {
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
        if self.frames.len() == CAPACITY {
            ready!(self.poll_send(cx))?;
        }
        let before = self.frames.len();
        if before == 0 {
            cx.waker().wake_by_ref();
        }
        for buf in bufs {
            let room = CAPACITY - self.frames.len();
            self.frames.extend_from_slice(&buf[..buf.len().min(room)]);
        }
        Poll::Ready(Ok(self.frames.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_due { self.poll_send(cx) } else { Poll::Ready(Ok(())) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn everything_arrives_in_order_whether_the_task_flushes_or_shuts_down() {
        let sent: Vec<u8> = (0..3 * CAPACITY + 5).map(|i| (i % 251) as u8).collect();
        let (near, mut far) = duplex(1000);
        let server = async {
            let mut io = Coalesce::new(near);
            io.write_all(&sent).await?;
            std::future::poll_fn(|cx| {
                // As h2 does in each poll.
                let read = Pin::new(&mut io).poll_read(cx, &mut ReadBuf::new(&mut [0]));
                let _ = Pin::new(&mut io).poll_flush(cx)?;
                read
            })
            .await?;
            io.write_all(b"the end").await?;
            io.shutdown().await
        };
        let client = async {
            let mut received = vec![0; sent.len()];
            far.read_exact(&mut received).await?;
            far.write_u8(0).await?;
            far.read_to_end(&mut received).await.map(|_| received)
        };
        let both = async { tokio::try_join!(server, client).unwrap().1 };
        let received = tokio::time::timeout(Duration::from_secs(60), both).await.unwrap();
        assert!(received == [&sent[..], b"the end"].concat());
    }
}
