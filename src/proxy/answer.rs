//! The body of the apiserver's answer to a read or a write.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use crate::upstream::{Payload, SendError, Stream};

/// An answer up to this size arrives whole before the client gets any of it.
const MAX_SMALL_ANSWER: usize = 128 << 10;

/// A body whose start may have been read already.
pub(super) struct Answer {
    start: Bytes,
    /// `None` if `start` is all of it.
    rest: Option<Incoming>,
}

impl Answer {
    /// Sends `request`. If its answer `is_bounded` and small, this reads it to its end. Should the
    /// connection break meanwhile, the proxy can then still send the request again or say what
    /// happened, where the client would only see a broken body.
    pub(super) async fn receive(
        stream: &Stream,
        request: Request<Payload>,
        is_bounded: bool,
    ) -> Result<Response<Self>, SendError> {
        let response = stream.send(request).await?;
        let mut response = response.map(|body| Self { start: Bytes::new(), rest: Some(body) });
        if is_bounded {
            let read = response.body_mut().read_start().await;
            read.map_err(|error| SendError::Broken(error.into()))?;
        }
        Ok(response)
    }

    async fn read_start(&mut self) -> hyper::Result<()> {
        let mut chunks = Vec::new();
        while let Some(body) = &mut self.rest
            && self.start.len() + chunks.len() < MAX_SMALL_ANSWER
        {
            let Some(frame) = body.frame().await else {
                self.rest = None;
                break;
            };
            let chunk = frame?.into_data().unwrap_or_default();
            // Most answers are one chunk, which is then not copied.
            if self.start.is_empty() {
                self.start = chunk;
            } else {
                chunks.extend_from_slice(&chunk);
            }
        }
        if !chunks.is_empty() {
            self.start = [&self.start[..], &chunks].concat().into();
        }
        Ok(())
    }
}

impl Body for Answer {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        match &mut self.rest {
            Some(rest) => Pin::new(rest).poll_frame(cx),
            None => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        match self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact()) {
            Some(rest) => SizeHint::with_exact(self.start.len() as u64 + rest),
            None => SizeHint::default(),
        }
    }
}
