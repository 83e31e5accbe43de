//! What the process has lately seen of the apiserver, on any connection.

use std::{sync::Mutex, time::Duration};

use http::StatusCode;

use crate::support::{clock::Instant, sync::lock};

/// Half of the time that a kubelet gives to a heartbeat or a report of its status.
const SLOW_ANSWER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Observations {
    /// When data last arrived inside TLS, be it only the answer to a ping. A load balancer's own
    /// bytes do not count.
    pub(crate) contact: LastTime,
    /// When a request last got a 401 or a server error, or went unanswered for [`SLOW_ANSWER`].
    pub(crate) error: LastTime,
    /// When the other end last dropped a connection without closing it in order. A load balancer
    /// that restarts, or a NAT that loses its table, drops all connections at once. If no reset
    /// arrives, each of them looks healthy until something is next sent on it.
    pub(super) reset: LastTime,
    shortest_round_trip: Mutex<Option<Duration>>,
}

#[derive(Default)]
pub(crate) struct LastTime(Mutex<Instant>);

/// A request that has been sent. When it is dropped, a failure or a long wait is recorded.
pub(super) struct SentRequest<'a> {
    error: &'a LastTime,
    sent_at: Instant,
    pub(super) status: Option<StatusCode>,
}

impl Observations {
    /// The shortest sample so far, so that a busy apiserver does not pass for a distant one. The
    /// kernel's estimate would not do, because it ends at the first load balancer or proxy.
    pub(crate) fn round_trip(&self) -> Option<Duration> {
        *lock(&self.shortest_round_trip)
    }

    pub(crate) fn note_round_trip(&self, sample: Duration) {
        let mut shortest = lock(&self.shortest_round_trip);
        *shortest = Some(shortest.map_or(sample, |shortest| shortest.min(sample)));
    }

    pub(super) fn begin_request(&self) -> SentRequest<'_> {
        SentRequest { error: &self.error, sent_at: Instant::now(), status: None }
    }
}

impl LastTime {
    /// [`Instant::ZERO`] if it has never happened.
    pub(crate) fn at(&self) -> Instant {
        *lock(&self.0)
    }

    pub(super) fn set_to_now(&self) {
        *lock(&self.0) = Instant::now();
    }
}

impl Drop for SentRequest<'_> {
    fn drop(&mut self) {
        let is_error =
            |status: StatusCode| status == StatusCode::UNAUTHORIZED || status.is_server_error();
        if self.status.is_some_and(is_error) || self.sent_at.elapsed() >= SLOW_ANSWER {
            self.error.set_to_now();
        }
    }
}
