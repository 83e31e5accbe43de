//! Writes: forwarded while the gate is open, and otherwise held or rejected.

use std::time::Duration;

use http::{Request, Response, StatusCode, Uri};
use hyper::body::Body as _;
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::warn;

use super::{
    Exchange, Proxy, Rules,
    body::{
        Body, MAX_BODY, {self},
    },
    metrics::{GateMetrics, GaugeGuard},
    relay::{
        REDIAL, TrafficClass, {self},
    },
};
use crate::{
    gate::{Gate, GateStatus, State, WritePermit},
    k8s::{
        lease::LeaseName,
        request::{
            RequestInfo, {self},
        },
        status::Failure,
    },
    support::{
        clock::Instant,
        telemetry::{ErrorChain, LogThrottle},
    },
    upstream::{DialError, SendError, SocketPolicy},
};

/// What held writes may take up together. Each counts for at least [`MIN_HELD_COST`], which
/// also bounds their number, to 8,192.
const HELD_BYTES: usize = 64 << 20;
const MIN_HELD_COST: usize = 8 << 10;

/// How writes are treated, as the flags say.
pub(crate) struct Policy {
    pub(crate) lease: LeaseName,
    pub(crate) allow: Rules,
    pub(crate) audit: bool,
    pub(crate) pause: bool,
    pub(crate) node_status_settle: Duration,
    pub(crate) cap_timeout: bool,
    pub(crate) retransmit_limit: Duration,
}

pub(crate) struct Gating {
    gate: Gate,
    policy: Policy,
    metrics: GateMetrics,
    held_bytes: Semaphore,
    rejections: LogThrottle,
}

/// How one try at sending a write went.
enum Sent {
    Answered(Result<Response<Body>, Failure>),
    /// Nothing has left, so the write may be judged again.
    Not(Box<Exchange>, Option<DialError>),
}

impl Proxy {
    pub(super) async fn write(
        &self,
        exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        let Some(gating) = self.gating.as_ref().filter(|gating| !gating.policy.allow.permit(info))
        else {
            return self.write_exempt(exchange, info).await;
        };
        if gating.policy.audit {
            if gating.admit(info).1.is_none() {
                gating.metrics.audited.inc();
                self.observer.would_block(info);
            }
            return self.write_exempt(exchange, info).await;
        }
        self.write_gated(gating, exchange, info).await
    }

    async fn write_exempt(
        &self,
        mut exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        let mut tries = 0;
        loop {
            exchange = match self.send(&self.exempt, exchange, &SocketPolicy::default()).await {
                Sent::Answered(answer) => return answer,
                Sent::Not(exchange, None) if tries < relay::MAX_UNSENT => *exchange,
                Sent::Not(exchange, error) => return Err(unsent(*exchange, error, info).await),
            };
            tries += 1;
        }
    }

    async fn write_gated(
        &self,
        gating: &Gating,
        mut exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        // A verdict on a node goes stale while it waits.
        let may_hold = gating.policy.pause && !info.is_node_status();
        let (mut arrived_in, mut hold, mut tries) = (None, None, 0);
        loop {
            let (status, permit) = gating.admit(info);
            let term = *arrived_in.get_or_insert(status.term);
            let same_term = status.is_in_term() && status.term == term;

            let Some(permit) = permit.filter(|_| same_term) else {
                if may_hold && same_term && gating.hold(&mut hold, &mut exchange).await? {
                    gating.gate.wait_for(|p| p.state != State::Recovering || p.term != term).await;
                    continue;
                }
                return Err(gating.reject(exchange, info, &status, same_term).await);
            };

            let policy = SocketPolicy {
                retransmit_limit: Some(gating.policy.retransmit_limit),
                period: Some(permit.period().clone()),
            };
            exchange.guards.permit = Some(permit);
            let error;
            (exchange, error) = match self.send(&self.gated, exchange, &policy).await {
                Sent::Answered(answer) => return answer,
                Sent::Not(exchange, error) => (*exchange, error),
            };
            let still_open = exchange.guards.permit.take().is_some_and(|p| p.period().is_open());
            tries += 1;
            if !still_open || (error.is_none() && tries <= relay::MAX_UNSENT) {
                continue;
            }
            // The apiserver is away, and the gate has yet to close.
            if !(may_hold && gating.hold(&mut hold, &mut exchange).await?) {
                return Err(unsent(exchange, error, info).await);
            }
            tokio::time::sleep(REDIAL).await;
        }
    }

    async fn send(
        &self,
        class: &TrafficClass,
        mut exchange: Exchange,
        policy: &SocketPolicy,
    ) -> Sent {
        let pool = class.pool(exchange.identity);
        let connecting = relay::connect(pool, exchange.upgrade, policy);
        let connected = match &policy.period {
            Some(period) => period.run(connecting).await,
            None => Some(connecting.await),
        };
        let stream = match connected {
            Some(Ok(stream)) => stream,
            failed => return Sent::Not(Box::new(exchange), failed.and_then(Result::err)),
        };
        if let Some(period) = &policy.period
            && self.gating.as_ref().is_some_and(|gating| gating.policy.cap_timeout)
            && !exchange.upgrade
            && let Err(failure) =
                cap_timeout(exchange.request.uri_mut(), period.deadline() - Instant::now())
        {
            return Sent::Answered(Err(failure));
        }

        let client = exchange.take_upgrade();
        let Exchange { request, identity, upgrade, mut guards } = exchange;
        let mut set_in_doubt = |doubt| guards.permit.iter_mut().for_each(|p| p.set_in_doubt(doubt));
        set_in_doubt(true);
        match pool.send(&stream, request).await {
            Ok(response) => {
                set_in_doubt(is_inconclusive(response.status()));
                guards.stream = Some(stream);
                Sent::Answered(Ok(relay::respond(response, client, guards)))
            }
            Err(SendError::Unsent(mut request)) => {
                set_in_doubt(false);
                if let Some(client) = client {
                    request.extensions_mut().insert(client);
                }
                Sent::Not(Box::new(Exchange { request: *request, identity, upgrade, guards }), None)
            }
            Err(error) => {
                self.metrics.writes_cut.inc();
                Sent::Answered(Err(match &policy.period {
                    Some(period) if !period.is_open() => {
                        Failure::outcome_unknown("the gate closed")
                    }
                    _ => Failure::outcome_unknown(ErrorChain(&error)),
                }))
            }
        }
    }
}

impl Gating {
    pub(crate) fn new(
        gate: Gate,
        policy: Policy,
        registry: &prometheus::Registry,
    ) -> prometheus::Result<Self> {
        let metrics = GateMetrics::new(registry, &policy.lease.name)?;
        let held_bytes = Semaphore::new(HELD_BYTES);
        Ok(Self { gate, policy, metrics, held_bytes, rejections: LogThrottle::default() })
    }

    pub(super) fn is_open(&self) -> bool {
        self.policy.audit || self.gate.status().is_open()
    }

    /// A node controller that outlives an outage finds every heartbeat overdue, so its verdicts
    /// are kept out until the kubelets have had time to report again.
    fn admit(&self, info: &RequestInfo<'_>) -> (GateStatus, Option<WritePermit>) {
        let (status, permit) = self.gate.admit();
        let settling = info.is_node_status()
            && status.recovered_at.is_some_and(|at| at.elapsed() < self.policy.node_status_settle);
        (status, permit.filter(|_| !settling))
    }

    /// Makes room for a write to wait in, unless it has some or there is none. Its body is read
    /// in, so that it takes nothing of its connection's flow-control window.
    async fn hold<'a>(
        &'a self,
        hold: &mut Option<(SemaphorePermit<'a>, GaugeGuard<'a>)>,
        exchange: &mut Exchange,
    ) -> Result<bool, Failure> {
        if hold.is_some() {
            return Ok(true);
        }
        let request = &mut exchange.request;
        let declared = request.body().size_hint().upper();
        let size = declared.map_or(MAX_BODY, |size| size.min(MAX_BODY as u64) as usize);
        let head = head_size(request);
        let cost = (size + head).max(MIN_HELD_COST);
        let Ok(mut room) = self.held_bytes.try_acquire_many(cost as u32) else { return Ok(false) };
        let actual = body::buffer(request.body_mut(), MAX_BODY).await?.len();
        drop(room.split(cost.saturating_sub((actual + head).max(MIN_HELD_COST))));
        *hold = Some((room, GaugeGuard::new(&self.metrics.held)));
        Ok(true)
    }

    async fn reject(
        &self,
        exchange: Exchange,
        info: &RequestInfo<'_>,
        status: &GateStatus,
        same_term: bool,
    ) -> Failure {
        let GateStatus { state, report, .. } = status;
        let (lease, holder) = (&self.policy.lease, report.holder.as_deref().unwrap_or("nobody"));
        let why = match state {
            State::Leading if same_term => "node status is still settling after a recovery",
            State::Leading => "the write arrived in an earlier term",
            _ => "the write gate is closed",
        };
        let (method, path) = (exchange.request.method(), exchange.request.uri().path());
        self.metrics.count_rejection(method);
        if let Some(count) = self.rejections.count_if_due() {
            warn!(count, %state, %method, path, "rejecting writes: {why}");
        }
        body::discard(exchange.request.into_body()).await;
        Failure::gate_closed(format_args!("{why} (Lease {lease}, state {state}, holder {holder})"))
            .invite_retry(same_term && !info.is_node_status())
    }
}

/// The answer to a write that is known not to have left.
async fn unsent(exchange: Exchange, error: Option<DialError>, info: &RequestInfo<'_>) -> Failure {
    body::discard(exchange.request.into_body()).await;
    let error = error.map_or("the apiserver keeps closing connections".into(), |e| e.to_string());
    Failure::unavailable(error).invite_retry(!info.is_node_status())
}

/// About how much memory a request takes without its body.
fn head_size<B>(request: &Request<B>) -> usize {
    /// A header's place in the map.
    const ENTRY: usize = 128;
    let headers = request.headers().iter();
    let uri = request.uri().path_and_query().map_or(0, |uri| uri.as_str().len());
    uri + headers.map(|(name, value)| ENTRY + name.as_str().len() + value.len()).sum::<usize>()
}

/// The apiserver, or something in front of it, gave up waiting. etcd may not have. Even a 503
/// proves nothing: some load balancers answer so when their own connection breaks.
fn is_inconclusive(status: StatusCode) -> bool {
    status.is_server_error()
}

/// Has the apiserver abandon the write within `limit`. Of two values it takes the first.
fn cap_timeout(uri: &mut Uri, limit: Duration) -> Result<(), Failure> {
    let asked =
        request::parameter(uri, "timeout").and_then(|t| crate::k8s::duration::parse(&t).ok());
    if asked.is_some_and(|asked| !asked.is_zero() && asked <= limit) {
        return Ok(());
    }
    let rest = uri.query().map(|query| format!("&{query}")).unwrap_or_default();
    let capped = format!("{}?timeout={}ms{rest}", uri.path(), limit.as_millis().max(1));
    *uri = capped.try_into().map_err(Failure::bad_request)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_a_head_counts_towards_the_memory_for_held_writes() {
        let long = "x".repeat(50_000);
        let many = (0..1000).fold(Request::builder(), |request, _| request.header("a", ""));
        for request in [
            Request::builder().uri(format!("/?{long}")),
            Request::builder().header(&long, ""),
            Request::builder().header("a", &long),
            many,
        ] {
            assert!(head_size(&request.body(()).unwrap()) >= long.len());
        }
    }

    #[test]
    fn any_server_error_leaves_a_write_in_doubt() {
        for (status, doubt) in [(201, false), (409, false), (429, false), (500, true), (503, true)]
        {
            assert_eq!(is_inconclusive(status.try_into().unwrap()), doubt, "{status}");
        }
    }

    #[test]
    fn the_cap_only_ever_shortens_a_timeout() {
        for (query, capped) in [
            ("", "?timeout=2000ms"),
            ("?timeout=1s", "?timeout=1s"),
            ("?timeout=0s", "?timeout=2000ms&timeout=0s"),
            ("?timeout=-1s", "?timeout=2000ms&timeout=-1s"),
            ("?timeout=&timeout=1s", "?timeout=2000ms&timeout=&timeout=1s"),
            ("?t%69meout=1m&timeout=1s", "?timeout=2000ms&t%69meout=1m&timeout=1s"),
        ] {
            let mut uri = format!("/api{query}").parse().unwrap();
            assert!(cap_timeout(&mut uri, Duration::from_secs(2)).is_ok());
            assert_eq!(uri.to_string(), format!("/api{capped}"));
        }
    }
}
