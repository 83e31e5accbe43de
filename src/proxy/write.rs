//! Sends writes to the apiserver.

use std::time::Duration;

use http::{Response, StatusCode, Uri};

use super::{
    Exchange, Proxy,
    admission::WriteGate,
    body::{self, Body},
    relay::{self, MAX_UNSENT, REDIAL_INTERVAL, TrafficClass},
};
use crate::{
    k8s::{
        duration,
        request::{self, RequestInfo},
        status::Failure,
    },
    support::{clock::Instant, telemetry::ErrorChain},
    upstream::{DialError, SendError, SocketPolicy},
};

/// How one try at sending a write went.
enum Outcome {
    Answered(Result<Response<Body>, Failure>),
    /// The apiserver has not processed the write, so it may be sent again.
    NotSent(Box<Exchange>, Option<DialError>),
}

impl Proxy {
    pub(super) async fn write(
        &self,
        exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        match &self.write_gate {
            None => self.write_exempt(exchange, info).await,
            Some(gate) if gate.policy.allow.permit(info) => self.write_exempt(exchange, info).await,
            Some(gate) if gate.policy.audit => {
                if !gate.arrive(info).would_pass() {
                    gate.metrics.audited.inc();
                    self.observer.would_block(info);
                }
                self.write_exempt(exchange, info).await
            }
            Some(gate) => self.write_gated(gate, exchange, info).await,
        }
    }

    async fn write_exempt(
        &self,
        mut exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        let mut tries = 0;
        loop {
            exchange =
                match self.send(&self.exempt_writes, exchange, &SocketPolicy::default()).await {
                    Outcome::Answered(answer) => return answer,
                    Outcome::NotSent(exchange, None) if tries < MAX_UNSENT => *exchange,
                    Outcome::NotSent(exchange, error) => {
                        return Err(unsent(*exchange, error, info).await);
                    }
                };
            tries += 1;
        }
    }

    async fn write_gated(
        &self,
        gate: &WriteGate,
        mut exchange: Exchange,
        info: &RequestInfo<'_>,
    ) -> Result<Response<Body>, Failure> {
        let mut pending = gate.arrive(info);
        let mut tries = 0;
        loop {
            let permit = pending.admit(&mut exchange.request).await?;
            let period = permit.period().clone();
            let policy = SocketPolicy {
                retransmit_limit: Some(gate.lease.timings.retransmit_limit()),
                period: Some(period.clone()),
            };
            exchange.guards.permit = Some(permit);
            let error;
            (exchange, error) = match self.send(&self.gated_writes, exchange, &policy).await {
                Outcome::Answered(answer) => return answer,
                Outcome::NotSent(exchange, error) => (*exchange, error),
            };
            exchange.guards.permit = None;
            tries += 1;
            if !period.is_open() || (error.is_none() && tries <= MAX_UNSENT) {
                continue;
            }
            if !pending.hold(&mut exchange.request).await? {
                return Err(unsent(exchange, error, info).await);
            }
            tokio::time::sleep(REDIAL_INTERVAL).await;
        }
    }

    async fn send(
        &self,
        class: &TrafficClass,
        mut exchange: Exchange,
        policy: &SocketPolicy,
    ) -> Outcome {
        let pool = class.pool(exchange.identity);
        let connecting = relay::connect(pool, exchange.upgrade, policy);
        let connected = match &policy.period {
            Some(period) => period.run(connecting).await,
            None => Some(connecting.await),
        };
        let stream = match connected {
            Some(Ok(stream)) => stream,
            failed => return Outcome::NotSent(Box::new(exchange), failed.and_then(Result::err)),
        };
        if let Some(period) = &policy.period
            && self.write_gate.as_ref().is_some_and(|gating| gating.policy.cap_timeout)
            && !exchange.upgrade
            && let Err(failure) =
                cap_timeout(exchange.request.uri_mut(), period.deadline() - Instant::now())
        {
            return Outcome::Answered(Err(failure));
        }

        let client = exchange.take_upgrade();
        let Exchange { request, identity, upgrade, mut guards } = exchange;
        let mut set_in_doubt =
            |doubt| guards.permit.iter_mut().for_each(|p| p.set_outcome_unknown(doubt));
        set_in_doubt(true);
        match pool.send(&stream, request).await {
            Ok(response) => {
                set_in_doubt(is_inconclusive(response.status()));
                guards.stream = Some(stream);
                Outcome::Answered(Ok(relay::respond(response, client, guards)))
            }
            Err(SendError::Unsent(mut request)) => {
                set_in_doubt(false);
                if let Some(client) = client {
                    request.extensions_mut().insert(client);
                }
                Outcome::NotSent(
                    Box::new(Exchange { request: *request, identity, upgrade, guards }),
                    None,
                )
            }
            Err(error) => {
                self.metrics.writes_cut.inc();
                Outcome::Answered(Err(match &policy.period {
                    Some(period) if !period.is_open() => {
                        Failure::outcome_unknown("the gate closed")
                    }
                    _ => Failure::outcome_unknown(ErrorChain(&error)),
                }))
            }
        }
    }
}

/// The answer to a write that is known not to have left.
async fn unsent(
    mut exchange: Exchange,
    error: Option<DialError>,
    info: &RequestInfo<'_>,
) -> Failure {
    body::discard(exchange.request.body_mut()).await;
    let error = error.map_or("the apiserver keeps closing connections".into(), |e| e.to_string());
    Failure::unavailable(error).invite_retry(!info.is_node_status())
}

/// The apiserver, or something in front of it, gave up waiting. etcd may not have. Even a 503
/// proves nothing: some load balancers answer so when their own connection breaks.
fn is_inconclusive(status: StatusCode) -> bool {
    status.is_server_error()
}

/// Has the apiserver abandon the write within `limit`. Of two values it takes the first.
fn cap_timeout(uri: &mut Uri, limit: Duration) -> Result<(), Failure> {
    let asked = request::parameter(uri, "timeout").and_then(|t| duration::parse(&t).ok());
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
