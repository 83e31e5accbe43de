//! Bodies on their way through: responses are streamed, and requests are read only when needed.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::Response;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, Sleep},
};

use crate::{
    gate::WritePermit,
    k8s::status::Failure,
    upstream::{Payload, Stream},
};

/// The apiserver's own limit on a write.
pub(super) const MAX_BODY: usize = 3 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// client-go relists if a watch ends within a second and without an event.
const MIN_WATCH: Duration = Duration::from_millis(1200);

/// Reads a request's body into memory, where it stays for whoever sends the request on.
pub(super) async fn buffer(payload: &mut Payload, limit: usize) -> Result<Bytes, Failure> {
    if payload.is_end_stream() {
        *payload = Payload::Buffered(Bytes::new());
        return Ok(Bytes::new());
    }
    if payload.size_hint().lower() > limit as u64 {
        return Err(Failure::too_large(limit));
    }
    let broken = || Failure::bad_request("the body did not arrive whole");
    let collect = async {
        let mut bytes = Vec::new();
        while let Some(frame) = payload.frame().await {
            bytes.extend_from_slice(&frame.map_err(|_| broken())?.into_data().unwrap_or_default());
            if bytes.len() > limit {
                return Err(Failure::too_large(limit));
            }
        }
        Ok(Bytes::from(bytes.into_boxed_slice()))
    };
    let bytes = tokio::time::timeout(BODY_TIMEOUT, collect).await.map_err(|_| broken())??;
    *payload = Payload::Buffered(bytes.clone());
    Ok(bytes)
}

/// Reads and drops a refused request's body. A client that is still sending may otherwise see a
/// reset instead of our answer.
pub(super) async fn discard(payload: &mut Payload) {
    let drain = async { while let Some(Ok(_)) = payload.frame().await {} };
    let _ = tokio::time::timeout(Duration::from_secs(1), drain).await;
}

/// What an exchange keeps until its response, or its tunnel, has ended.
pub(super) struct RequestGuards {
    _room: OwnedSemaphorePermit,
    pub(super) stream: Option<Stream>,
    pub(super) permit: Option<WritePermit>,
}

impl RequestGuards {
    pub(super) fn new(room: OwnedSemaphorePermit) -> Self {
        Self { _room: room, stream: None, permit: None }
    }
}

pub(super) enum Body {
    Local(Full<Bytes>),
    /// If the upstream breaks, so does this: half a list must not pass for a whole one.
    Relayed {
        body: Incoming,
        _guards: RequestGuards,
    },
    /// If the upstream breaks, this ends cleanly, so that the client resumes where it was.
    Watch {
        body: Incoming,
        _guards: RequestGuards,
        not_before: Instant,
    },
    Ending(Pin<Box<Sleep>>),
}

impl Body {
    pub(super) fn refusal(failure: Failure) -> Response<Self> {
        failure.into_response().map(Self::Local)
    }

    pub(super) fn into_watch(self) -> Self {
        let Self::Relayed { body, _guards } = self else { return self };
        Self::Watch { body, _guards, not_before: Instant::now() + MIN_WATCH }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        match &mut *self {
            Self::Local(body) => Pin::new(body).poll_frame(cx).map_err(|never| match never {}),
            Self::Relayed { body, .. } => Pin::new(body).poll_frame(cx),
            Self::Watch { body, not_before, .. } => match ready!(Pin::new(body).poll_frame(cx)) {
                Some(Err(_)) => {
                    *self = Self::Ending(Box::pin(tokio::time::sleep_until(*not_before)));
                    self.poll_frame(cx)
                }
                frame => Poll::Ready(frame),
            },
            Self::Ending(sleep) => sleep.as_mut().poll(cx).map(|()| None),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Local(body) => body.is_end_stream(),
            Self::Relayed { body, .. } | Self::Watch { body, .. } => body.is_end_stream(),
            Self::Ending(_) => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Local(body) => body.size_hint(),
            Self::Relayed { body, .. } => body.size_hint(),
            Self::Watch { .. } | Self::Ending(_) => SizeHint::default(),
        }
    }
}
