//! Watches. Whatever happens upstream, a watch waits or ends cleanly, so that its informer resumes
//! it. Told of an error, the informer would list everything again.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use http::{Response, StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    Exchange, Proxy,
    body::{Body, RequestGuards},
    metrics::GaugeGuard,
    read::Read,
    relay::{self, REDIAL_INTERVAL},
};
use crate::{
    k8s::{request, status::Failure, watch::EventBuffer},
    support::telemetry::ErrorChain,
    upstream::Stream,
};

/// How long a watch waits for the apiserver before the client is told to ask again.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// The pause after a 502 or 503. It is longer than a redial's, since each try costs a server work.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// client-go relists if a watch ends within a second and without an event.
const MIN_DURATION: Duration = Duration::from_millis(1200);
/// A watch on a retired connection goes on until it has been silent for this long. It may be in the
/// middle of a streaming list, which the client would have to begin again.
const RETIRED_SILENCE: Duration = Duration::from_secs(1);

/// A watch that the apiserver has accepted.
struct OpenWatch {
    body: Incoming,
    events: EventBuffer,
    stream: Stream,
    cache_expiry: CancellationToken,
    began: Instant,
    guards: RequestGuards,
}

impl Proxy {
    /// If `cache_expiry` is cancelled, the watch ends with 410.
    pub(super) async fn watch(
        &self,
        exchange: Exchange,
        cache_expiry: CancellationToken,
    ) -> Result<Response<Body>, Failure> {
        let (read, client, mut guards) = self.prepare_read(exchange).await?;
        let (mut response, stream) = tokio::select! {
            answer = self.wait_for_watch(&read) => answer?,
            () = cache_expiry.cancelled() => return Err(etcd_restored()),
        };
        if !response.status().is_success() {
            guards.stream = Some(stream);
            return Ok(relay::respond(response, client, guards));
        }
        relay::prepare_response(&mut response, false);
        let events = EventBuffer::new(response.headers());
        Ok(response.map(|body| {
            let began = Instant::now();
            OpenWatch { body, events, stream, cache_expiry, began, guards }.into_body()
        }))
    }

    async fn wait_for_watch(
        &self,
        read: &Read<'_>,
    ) -> Result<(Response<Incoming>, Stream), Failure> {
        let _waiting = GaugeGuard::new(&self.metrics.watches_waiting);
        let mut problem = "the apiserver does not answer".to_owned();
        let tries = async {
            loop {
                match self.fetch(read).await {
                    Ok((response, _)) if has_no_backend(response.status()) => {
                        problem = format!("the apiserver answers {}", response.status());
                    }
                    Ok(answer) => return answer,
                    Err(error) => {
                        problem = ErrorChain(&*error).to_string();
                        sleep(REDIAL_INTERVAL).await;
                        continue;
                    }
                }
                sleep(RETRY_INTERVAL).await;
            }
        };
        let answer = tokio::time::timeout(wait_limit(read.request.uri()), tries).await;
        answer.map_err(|_| Failure::too_many_requests(problem))
    }
}

impl OpenWatch {
    fn into_body(self) -> Body {
        // Boxed, so that the watch is not copied for each event.
        let chunks = futures::stream::unfold(Some(Box::new(self)), async |watch| {
            Some(watch?.next_chunk().await)
        });
        Body::Watch(chunks.filter(|chunk| std::future::ready(!chunk.is_empty())).boxed())
    }

    /// Returns what to pass on, which may be nothing, and the watch unless it has ended.
    async fn next_chunk(mut self: Box<Self>) -> (Bytes, Option<Box<Self>>) {
        let silent_since = Instant::now();
        let retired_and_silent = async {
            self.stream.retired().await;
            sleep_until(silent_since + RETIRED_SILENCE).await;
        };
        tokio::select! {
            biased;
            frame = self.body.frame() => match frame {
                Some(Ok(frame)) => {
                    let events = self.events.push(frame.into_data().unwrap_or_default());
                    return (events, Some(self));
                }
                None => {
                    self.guards.note_end_of_watch();
                    return (self.events.take_rest(), None);
                }
                Some(Err(_connection_broke)) => {}
            },
            () = self.cache_expiry.cancelled() => {
                self.guards.note_end_of_watch();
                return (self.events.error_event(&etcd_restored()), None);
            }
            () = retired_and_silent => {}
        }
        let earliest_end = self.began + MIN_DURATION;
        self.guards.note_end_of_watch();
        drop(self);
        sleep_until(earliest_end).await;
        (Bytes::new(), None)
    }
}

fn etcd_restored() -> Failure {
    Failure::expired("etcd was restored from a backup, so list again")
}

/// [`MAX_WAIT`], or the watch's own timeout if that is shorter.
fn wait_limit(uri: &Uri) -> Duration {
    match request::parameter(uri, "timeoutSeconds").and_then(|seconds| seconds.parse().ok()) {
        None | Some(0) => MAX_WAIT,
        Some(seconds) => Duration::from_secs(seconds).min(MAX_WAIT),
    }
}

/// Whether `status` is what a load balancer answers when it has no apiserver behind it.
fn has_no_backend(status: StatusCode) -> bool {
    matches!(status, StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE)
}
