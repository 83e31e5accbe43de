//! Checks that a pool's connections lead to an apiserver that works, and replaces those that do not.
//!
//! An answer is *useful* if it shows that the apiserver works. A connection whose check is overdue
//! is *suspect*, and gets a request only if no other has room. A *retired* connection gets no new
//! requests, and closes when its last one ends.
//!
//! A check is a GET of the Lease, which needs etcd. Pings would prove too little, because an
//! apiserver that has lost etcd answers them. A connection that fails is retired only once another
//! has passed: while no apiserver works, closing it would gain nothing.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::join_all, stream::FuturesUnordered};
use http::{Request, StatusCode, header};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::warn;

use super::{
    AuthenticateAs, Payload, Pool, SocketPolicy, Stream, connection::Connection, dial::jitter,
};
use crate::{
    gate::{Gate, State},
    support::{clock, sync::lock, token_bucket::TokenBucket},
};

const USER_AGENT: &str = concat!("writegate/", env!("CARGO_PKG_VERSION"), "/health-check");
/// How often a failed check is repeated, and how often a new connection is tried.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The same once checks have failed for [`LONG_FAILURE`], to spare an apiserver that is in trouble.
const SLOW_RETRY_INTERVAL: Duration = Duration::from_secs(3);
const LONG_FAILURE: Duration = Duration::from_secs(30);
/// This many replacements may fail in quick succession, and then one in each interval. A slow
/// apiserver fails the checks of all sidecars at once, and their handshakes must not keep it slow.
const FAILED_REPLACEMENT_BURST: u32 = 8;
const FAILED_REPLACEMENT_INTERVAL: Duration = Duration::from_secs(15);
/// An apiserver that has lost etcd is quick with handshakes, and an overloaded one is slow. The next
/// dial waits this many times as long as the server has delayed the last.
const OVERLOAD_FACTOR: u32 = 30;
const ROUND_TRIPS_PER_HANDSHAKE: u32 = 3;
const MAX_PROXY_PERIOD: Duration = Duration::from_secs(3);
const CREDENTIALS_POLL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckTimings {
    /// A connection is checked when it has given no useful answer for this long.
    pub(crate) period: Duration,
    /// It is suspect when its check takes this much longer than twice the last one.
    pub(crate) suspect_after: Duration,
    /// It is retired no sooner than this after its check began.
    pub(crate) retire_after: Duration,
    /// The limit on one request.
    pub(crate) timeout: Duration,
}

impl CheckTimings {
    /// For checks that are made only after an error.
    pub(crate) const AFTER_ERROR: Self = Self {
        period: MAX_PROXY_PERIOD,
        suspect_after: Duration::from_secs(1),
        retire_after: Duration::from_secs(2),
        timeout: Duration::from_secs(5),
    };

    /// The period is longer than the election's retry period, so that renewals make checks of the
    /// election's own connection unnecessary.
    pub(crate) fn for_election(retry_period: Duration, renew_deadline: Duration) -> Self {
        const SECOND: Duration = Duration::from_secs(1);
        Self {
            period: (retry_period * 3 / 2).max(SECOND / 2),
            suspect_after: (retry_period / 2).clamp(SECOND / 4, SECOND),
            retire_after: (renew_deadline / 5).min(2 * SECOND),
            timeout: renew_deadline / 2,
        }
    }

    /// Long Lease timings do not make these checks rarer, since a node's grace period stays the same.
    pub(crate) fn for_proxy(retry_period: Duration, renew_deadline: Duration) -> Self {
        let timings = Self::for_election(retry_period, renew_deadline);
        Self { period: timings.period.min(MAX_PROXY_PERIOD), ..timings }
    }
}

pub(crate) struct HealthChecker<'a> {
    pool: &'a Pool,
    lease_path: String,
    timings: CheckTimings,
    /// While this gate is recovering, only the election looks for an apiserver that works.
    gate: Option<Gate>,
    /// How long the last round of checks took, or [`CheckTimings::retire_after`] if that is less.
    latency: Duration,
    /// It lasts from one round to the next, since an overloaded apiserver passes a round now and then.
    failed_replacements: Mutex<TokenBucket>,
}

/// One round of checks. It lasts until the pool has only connections that work.
struct Round<'a> {
    checker: &'a HealthChecker<'a>,
    policy: &'a SocketPolicy,
    began: Instant,
}

impl<'a> HealthChecker<'a> {
    pub(crate) fn new(
        pool: &'a Pool,
        lease_path: String,
        timings: CheckTimings,
        gate: Option<Gate>,
    ) -> Self {
        let failed_replacements =
            TokenBucket::every(FAILED_REPLACEMENT_INTERVAL, FAILED_REPLACEMENT_BURST).into();
        Self { pool, lease_path, timings, gate, latency: Duration::ZERO, failed_replacements }
    }

    /// Waits until the pool is in use and can be checked. Cancel safe.
    pub(crate) async fn wait_until_checkable(&self) {
        self.pool.wait_until_wanted().await;
        // A check uses the sidecar's credentials. If those are a client certificate, a caller's
        // connection cannot present it, so wait until they change.
        while self.pool.authenticate_as != AuthenticateAs::Sidecar
            && self.pool.upstream.has_certificate()
        {
            sleep(CREDENTIALS_POLL_INTERVAL).await;
        }
    }

    /// Waits until the next round is due. Cancel safe.
    pub(crate) async fn wait_for_next_round(&self, policy: &SocketPolicy) {
        let connections = self.connections_to_check(policy);
        let answers = connections.iter().filter_map(|connection| connection.last_useful_answer());
        let oldest_answer = answers.min().unwrap_or_else(Instant::now);
        drop(connections);
        // A round may leave a connection overdue, which must not make us spin.
        let earliest = Instant::now() + self.timings.period / 4;
        sleep_until(earliest.max(oldest_answer + self.timings.period)).await;
    }

    /// Returns once the pool has a connection that works, and none that is known not to.
    /// Cancel safe.
    pub(crate) async fn run_round(&mut self, policy: &SocketPolicy) {
        let round = Round { checker: self, policy, began: Instant::now() };
        while !round.check_or_replace().await {
            round.pause(round.retry_interval()).await;
        }
        let latency = round.began.elapsed();
        self.latency = latency.min(self.timings.retire_after);
    }

    /// The connections that carry requests, and the one that would get the next.
    fn connections_to_check(&self, policy: &SocketPolicy) -> Vec<Arc<Connection>> {
        let mut connections = self.pool.usable(policy);
        connections.retain(|connection| connection.has_room_for_check());
        let first = connections.first().map(|connection| connection.generation);
        connections.retain(|other| Some(other.generation) == first || other.is_in_use());
        connections
    }
}

impl Round<'_> {
    /// Returns false if it could not find out whether the pool works.
    async fn check_or_replace(&self) -> bool {
        let HealthChecker { pool, timings, .. } = self.checker;
        let connections = self.checker.connections_to_check(self.policy).into_iter();
        let mut streams: Vec<_> =
            connections.filter_map(|connection| connection.reserve_for_check()).collect();
        if streams.is_empty() {
            let Ok(stream) = pool.stream(self.policy).await else { return false };
            streams.push(stream);
        }
        for stream in &streams {
            stream.0.note_checked_for(timings.period + timings.timeout);
        }
        streams.retain(|stream| {
            stream.0.is_suspect() || !stream.0.has_answered_within(timings.period)
        });

        let mut unconfirmed = pool.closed_while_suspect(self.policy);
        unconfirmed.extend(streams.iter().map(|stream| stream.0.clone()));
        let all_answer = async {
            let checks = streams.into_iter().map(|stream| self.check_until_answered(stream));
            let answered = join_all(checks).await;
            // A connection that closed while suspect can never pass. Wait until it is replaced.
            if !pool.closed_while_suspect(self.policy).is_empty() {
                std::future::pending::<()>().await;
            }
            !answered.contains(&false)
        };
        tokio::select! {
            biased;
            have_all_answered = all_answer => have_all_answered,
            () = self.replace_those_that_fail(&unconfirmed) => true,
        }
    }

    /// Returns false if the connection closes first, or has no room for the next check.
    async fn check_until_answered(&self, mut stream: Stream) -> bool {
        let connection = stream.0.clone();
        loop {
            let next_try = Instant::now() + self.retry_interval();
            self.check(&stream).await;
            drop(stream);
            if self.has_answered(&connection) {
                return true;
            }
            if connection.is_closed() {
                return false;
            }
            sleep_until(next_try).await;
            match connection.reserve_for_check() {
                Some(next) => stream = next,
                None => return false,
            }
        }
    }

    async fn replace_those_that_fail(&self, connections: &[Arc<Connection>]) {
        let HealthChecker { pool, timings, latency, .. } = self.checker;
        let upstream = &pool.upstream;
        let checks_began = Instant::now();
        let failing = || connections.iter().filter(|connection| !self.has_answered(connection));

        sleep(timings.suspect_after + 2 * upstream.round_trip.estimate().max(*latency)).await;
        let mut failures = Vec::new();
        for connection in failing() {
            connection.mark_suspect();
            failures.push((connection, upstream.note_failure_of(connection, self.began)));
        }
        if !pool.usable(self.policy).iter().any(|connection| self.has_answered(connection)) {
            pool.add_replacement(self.dial_until_one_passes().await);
        }

        sleep_until(checks_began + timings.retire_after).await;
        for (connection, failure) in failures {
            if !self.has_answered(connection) {
                let Connection { address, generation, .. } = **connection;
                warn!(%address, generation, "retiring a connection that fails while another works");
                connection.retire();
                upstream.retire_unchecked_connections(&failure);
            }
        }
    }

    /// The tries overlap, since a check on an apiserver without etcd hangs instead of failing.
    async fn dial_until_one_passes(&self) -> Arc<Connection> {
        let mut checks = FuturesUnordered::new();
        let dial = || async { self.checker.pool.spec(self.policy).dial().await.ok() };
        let dial_again = |handshake_time: Option<Duration>| async move {
            match handshake_time {
                Some(handshake_time) => self.pause_after_connecting(handshake_time).await,
                None => self.pause(self.retry_interval()).await,
            }
            dial().await
        };
        // This waits only if the gate is recovering.
        self.pause(Duration::ZERO).await;
        let mut dialling = dial().boxed();
        loop {
            tokio::select! {
                connection = &mut dialling => {
                    dialling = dial_again(connection.as_ref().map(|new| new.handshake_time)).boxed();
                    checks.extend(connection.map(|connection| self.check_new(connection)));
                }
                Some(passed) = checks.next() => {
                    if let Some(connection) = passed {
                        return connection;
                    }
                }
            }
        }
    }

    /// Gives a new connection time to pass its check, and then counts it as a failed replacement.
    async fn pause_after_connecting(&self, handshake_time: Duration) {
        let round_trip = self.checker.pool.upstream.round_trip.estimate();
        let delay_by_server = handshake_time.saturating_sub(round_trip * ROUND_TRIPS_PER_HANDSHAKE);
        let overload_pause = (delay_by_server * OVERLOAD_FACTOR).min(FAILED_REPLACEMENT_INTERVAL);
        self.pause(self.retry_interval().max(jitter(overload_pause))).await;

        let failures = &self.checker.failed_replacements;
        let wait = lock(failures).ready_at() - clock::Instant::now();
        self.pause(jitter(wait)).await;
        lock(failures).take(clock::Instant::now());
    }

    /// Waits for `time`. If the gate is recovering meanwhile, waits until it no longer is instead.
    async fn pause(&self, time: Duration) {
        let Some(gate) = &self.checker.gate else { return sleep(time).await };
        let _ = timeout(time, gate.wait_for(|status| status.state == State::Recovering)).await;
        gate.wait_for(|status| status.state != State::Recovering).await;
    }

    /// Returns the connection if it passes. Until then, other dials try other addresses first.
    async fn check_new(&self, connection: Arc<Connection>) -> Option<Arc<Connection>> {
        let resolver = &self.checker.pool.upstream.dialer.resolver;
        resolver.avoid(connection.address);
        self.check(&connection.take_stream()).await;
        if !self.has_answered(&connection) {
            return None;
        }
        resolver.stop_avoiding(connection.address);
        Some(connection)
    }

    /// Sends one check, and records on the connection how it went.
    async fn check(&self, stream: &Stream) {
        let HealthChecker { pool, lease_path, timings, .. } = self.checker;
        let exchange = async {
            let uri = format!("{lease_path}?timeout={}ms", timings.timeout.as_millis());
            let request = Request::get(uri).header(header::USER_AGENT, USER_AGENT);
            let mut request = request.body(Payload::Buffered(Bytes::new())).ok()?;
            pool.upstream.authorize(request.headers_mut());
            let sent = Instant::now();
            let response = stream.send(request).await.ok()?;
            if is_useful_answer(response.status()) {
                stream.note_useful_answer();
                pool.upstream.round_trip.add_sample(sent.elapsed());
            } else {
                stream.0.mark_suspect();
            }
            // An HTTP/1.1 connection can be used again only after the whole body has been read.
            let mut body = response.into_body();
            while let Some(Ok(_)) = body.frame().await {}
            Some(())
        };
        tokio::select! {
            _ = timeout(timings.timeout, exchange) => {}
            () = stream.retired() => {}
        }
    }

    fn has_answered(&self, connection: &Connection) -> bool {
        connection.has_answered_since(self.began) && !connection.is_suspect()
    }

    fn retry_interval(&self) -> Duration {
        let is_long_failure = self.began.elapsed() > LONG_FAILURE;
        jitter(if is_long_failure { SLOW_RETRY_INTERVAL } else { RETRY_INTERVAL })
    }
}

/// Whether an answer to a request for the Lease came from etcd. An apiserver that has lost etcd may
/// answer 401, since it cannot check a service account's token, or 429, as its queues fill up.
pub(crate) fn is_useful_answer(status: StatusCode) -> bool {
    status.is_success() || matches!(status, StatusCode::NOT_FOUND | StatusCode::CONFLICT)
}
