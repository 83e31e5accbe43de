//! A request's body, and the copy of it that lets the request be sent again.

use std::{
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::support::sync::lock;

/// The apiserver's own limit on a write.
pub(crate) const MAX_BODY: usize = 3 << 20;
/// What a kept chunk takes in memory, apart from its bytes.
const CHUNK_OVERHEAD: usize = 64;

#[derive(Debug)]
pub(crate) enum Payload {
    /// Still coming from the client.
    Streaming(Incoming),
    Buffered(Bytes),
    /// Still coming from the client, and copied as it passes.
    Recorded(Replay),
}

/// Reads the chunks that have been kept, and then the rest of the body.
#[derive(Clone, Debug)]
pub(crate) struct Replay {
    recording: Arc<Mutex<Recording>>,
    next_chunk: usize,
    bytes_read: u64,
}

#[derive(Debug)]
struct Recording {
    source: Incoming,
    /// The size of the whole body, as the client declared it.
    size: Option<u64>,
    /// `None` once a part of the body has passed that we could not keep.
    kept: Option<Kept>,
    budget: Arc<Semaphore>,
}

#[derive(Debug, Default)]
struct Kept {
    chunks: Vec<Bytes>,
    bytes: usize,
    memory: Vec<OwnedSemaphorePermit>,
}

impl Payload {
    /// Returns a body to send. `self` stays at the start, and can be sent in its turn for as long
    /// as [`Self::is_whole`]. `budget` has one permit for each byte that may be kept.
    pub(crate) fn copy(&mut self, budget: &Arc<Semaphore>) -> Self {
        match std::mem::replace(self, Self::Buffered(Bytes::new())) {
            Self::Streaming(source) => {
                let size = source.size_hint().exact();
                let recording =
                    Recording { source, size, kept: Some(Kept::default()), budget: budget.clone() };
                let recording = Arc::new(Mutex::new(recording));
                *self = Self::Recorded(Replay { recording, next_chunk: 0, bytes_read: 0 });
                self.copy(budget)
            }
            Self::Buffered(bytes) => {
                *self = Self::Buffered(bytes.clone());
                Self::Buffered(bytes)
            }
            Self::Recorded(replay) => {
                *self = Self::Recorded(replay.clone());
                Self::Recorded(replay)
            }
        }
    }

    /// False if a copy has read a part of the body that was not kept.
    pub(crate) fn is_whole(&self) -> bool {
        match self {
            Self::Recorded(replay) => lock(&replay.recording).kept.is_some(),
            Self::Streaming(_) | Self::Buffered(_) => true,
        }
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &mut *self {
            Self::Streaming(body) => Pin::new(body).poll_frame(cx),
            Self::Buffered(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Buffered(bytes) => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Self::Recorded(replay) => replay.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Streaming(body) => body.is_end_stream(),
            Self::Buffered(bytes) => bytes.is_empty(),
            Self::Recorded(replay) => {
                let recording = lock(&replay.recording);
                recording.chunk(replay.next_chunk).is_none() && recording.source.is_end_stream()
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Streaming(body) => body.size_hint(),
            Self::Buffered(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Recorded(replay) => match lock(&replay.recording).size {
                Some(size) => SizeHint::with_exact(size.saturating_sub(replay.bytes_read)),
                None => SizeHint::default(),
            },
        }
    }
}

impl Replay {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let mut recording = lock(&self.recording);
        let frame = match recording.chunk(self.next_chunk) {
            Some(chunk) => Frame::data(chunk.clone()),
            None => match ready!(recording.poll_source(cx)) {
                Some(Ok(frame)) => frame,
                end => return Poll::Ready(end),
            },
        };
        self.next_chunk += 1;
        self.bytes_read += frame.data_ref().map_or(0, |chunk| chunk.len() as u64);
        Poll::Ready(Some(Ok(frame)))
    }
}

impl Recording {
    fn chunk(&self, index: usize) -> Option<&Bytes> {
        self.kept.as_ref()?.chunks.get(index)
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.source).poll_frame(cx));
        if let Some(frame) = &frame {
            // Neither an error nor trailers can be replayed.
            let chunk = frame.as_ref().ok().and_then(Frame::data_ref);
            self.kept = self.kept.take().and_then(|kept| kept.with(chunk?, &self.budget));
        }
        Poll::Ready(frame)
    }
}

impl Kept {
    /// Adds `chunk`, unless that exceeds the limit on one body or the budget for all.
    fn with(mut self, chunk: &Bytes, budget: &Arc<Semaphore>) -> Option<Self> {
        self.bytes += chunk.len();
        if self.bytes > MAX_BODY {
            return None;
        }
        let cost = (chunk.len() + CHUNK_OVERHEAD) as u32;
        self.memory.push(budget.clone().try_acquire_many_owned(cost).ok()?);
        // A copy, because `chunk` would keep the connection's whole read buffer in memory.
        self.chunks.push(Bytes::copy_from_slice(chunk));
        Some(self)
    }
}
