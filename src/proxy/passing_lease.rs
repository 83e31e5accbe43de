//! Automatic mode: a call on a Lease that is not adopted goes to the apiserver as it is. If the answer
//! shows that the controller has won an election, the Lease is adopted before the controller gets it.

use std::time::Duration;

use http::{
    HeaderValue, Method, Response, StatusCode,
    header::{ACCEPT, AUTHORIZATION},
    response::Parts,
};
use hyper::body::Body as _;
use serde_json::Value;

use super::{
    Client, Exchange,
    body::{self, Body},
    local_lease::{self, MAX_LEASE},
};
use crate::{
    election::{
        automatic::AutomaticHandle,
        elections::Elections,
        machine::{LeaseRecord, Reply, StandbyWrites, WinningWrite},
    },
    gate::State,
    k8s::{
        lease::{LeaseName, Write},
        protobuf,
        request::{RequestInfo, Target},
        status::Failure,
    },
    support::{clock::Instant, sync::lock},
    upstream::AuthenticateAs,
};

/// Some electors try again at once for as long as they get a 409.
const REFUSAL_PAUSE: Duration = Duration::from_millis(250);

/// A call that is on its way. If this is dropped without a reply, the call counts as failed.
struct PassingCall<'a> {
    automatic: &'a AutomaticHandle,
    lease: LeaseName,
    sent: Instant,
    is_settled: bool,
}

impl Client {
    pub(super) async fn pass_lease_call(
        &self,
        elections: &Elections,
        automatic: &AutomaticHandle,
        mut exchange: Exchange,
        info: &RequestInfo<'_>,
        target: Target<'_>,
    ) -> Result<Response<Body>, Failure> {
        let Some((lease, write)) = read_call(&mut exchange, target).await? else {
            return self.proxy.forward(exchange, info).await;
        };
        let config = &automatic.config;
        let must_campaign_first = config.standby_writes == StandbyWrites::Reject
            && elections.gate.status().state == State::Standby;
        exchange.is_part_of_election |= must_campaign_first || config.ignored.contains(&lease);
        if !config.may_adopt(&lease) {
            return self.proxy.forward(exchange, info).await;
        }
        let has_sidecars_credentials = self.has_sidecars_credentials(&exchange);
        // With freezing, the controller must not win an election that no freezer would know of.
        let must_adopt = elections.freezing().is_some();
        let is_claim = |write: &Write| lock(&automatic.unadopted).would_be_held(&lease, write);
        if must_adopt && write.as_ref().is_some_and(is_claim) {
            if !has_sidecars_credentials {
                self.proxy.observer.saw_other_credentials(exchange.request.headers(), &lease);
                return Err(not_adopted(&lease, "it uses other credentials than the sidecar"));
            }
            if automatic.is_full() {
                return Err(not_adopted(&lease, "too many Leases are adopted already"));
            }
        }
        if !has_sidecars_credentials {
            self.proxy.observer.saw_other_credentials(exchange.request.headers(), &lease);
            return self.proxy.forward(exchange, info).await;
        }
        if let Some(write) = &write
            && lock(&automatic.unadopted).is_too_early(&lease, write)
        {
            tokio::time::sleep(REFUSAL_PAUSE).await;
            let message = format!("the holder of Lease {lease} may still renew it after an outage");
            return Err(Failure::conflict(message));
        }

        if write.is_none() {
            // A claim may follow this read. Neither it nor our first renewal must have to wait for a
            // connection, which on a slow link takes longer than an elector waits.
            automatic.expect_election();
            self.proxy.connect_ahead_for_writes(exchange.authenticate_as);
        }
        let call = PassingCall { automatic, lease, sent: Instant::now(), is_settled: false };
        let method = exchange.request.method().clone();
        let (head, body) = body::collect(self.proxy.forward(exchange, info).await?).await?;
        let lease = call.lease.clone();
        self.proxy.observer.saw_lease_answer(&lease, method, head.status);
        if let Some(won) = call.settle(write, interpret(&head, &body)) {
            if !automatic.adopt(lease.clone(), won).await && must_adopt {
                return Err(not_adopted(&lease, "the sidecar cannot take it up now"));
            }
            // If the answer came too late to begin a term, the controller is being killed.
            self.proxy.require_freezer().await?;
        }
        Ok(Response::from_parts(head, Body::Local(body.into())))
    }

    /// We renew an adopted Lease with our own credentials, which may lack another caller's rights.
    fn has_sidecars_credentials(&self, exchange: &Exchange) -> bool {
        let headers = exchange.request.headers();
        let is_own = |token: &HeaderValue| {
            let local_leases = self.proxy.local_leases.as_ref();
            local_leases.is_some_and(|leases| leases.access.may_call_all(self, token))
        };
        let is_sidecar = exchange.authenticate_as == AuthenticateAs::Sidecar
            || headers.get(AUTHORIZATION).is_some_and(is_own);
        is_sidecar && !headers.contains_key("impersonate-user")
    }
}

impl PassingCall<'_> {
    /// `reply` is `None` for an answer that says nothing about the Lease or about an outage.
    fn settle(mut self, write: Option<Write>, reply: Option<Reply>) -> Option<WinningWrite> {
        self.is_settled = true;
        lock(&self.automatic.unadopted).handle_reply(&self.lease, write, reply?, self.sent)
    }
}

impl Drop for PassingCall<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            let mut unadopted = lock(&self.automatic.unadopted);
            unadopted.handle_reply(&self.lease, None, Reply::Unreachable, self.sent);
        }
    }
}

fn not_adopted(lease: &LeaseName, why: &str) -> Failure {
    Failure::gate_closed(format_args!(
        "the controller cannot be frozen for its election on Lease {lease}, since {why}; pass \
         --controller-lease {lease}, or --ignore-lease {lease}"
    ))
}

/// The Lease that a call is for, and its write unless it is a read. `None` for a call that cannot be
/// part of an election, or that we cannot read. The apiserver then decides what it means.
async fn read_call(
    exchange: &mut Exchange,
    target: Target<'_>,
) -> Result<Option<(LeaseName, Option<Write>)>, Failure> {
    let request = &mut exchange.request;
    let is_collection = target.name.is_empty() && request.method() != Method::POST;
    // With `as=`, the answer is a Table or only the metadata.
    let accept = request.headers().get(ACCEPT).and_then(|value| value.to_str().ok());
    let is_partial = accept.is_some_and(|accept| accept.contains(";as="));
    let is_large = request.body().size_hint().lower() > MAX_LEASE as u64;
    if is_collection || is_partial || is_large || request.method() == Method::HEAD {
        return Ok(None);
    }
    body::buffer(request.body_mut(), MAX_LEASE).await?;
    let Ok(write) = local_lease::decode_write(request).await else { return Ok(None) };
    let mut name = target.name;
    if let Some(Write { change, .. }) = &write {
        if local_lease::is_dry_run(request, change) != Ok(false) {
            return Ok(None);
        }
        name = change.created_name().unwrap_or(name);
    }
    let lease = format!("{}/{name}", target.namespace).parse().ok();
    Ok(lease.map(|lease| (lease, write)))
}

fn interpret(head: &Parts, body: &[u8]) -> Option<Reply> {
    match head.status {
        StatusCode::NOT_FOUND => Some(Reply::Missing),
        StatusCode::TOO_MANY_REQUESTS => Some(Reply::Failed),
        status if status.is_server_error() => Some(Reply::Failed),
        status if status.is_success() => {
            let lease: Value = if protobuf::is_content_type_of(&head.headers) {
                serde_json::to_value(protobuf::decode_lease(body).ok()?).ok()?
            } else {
                serde_json::from_slice(body).ok()?
            };
            let record = LeaseRecord::decode(&lease).ok()?;
            (!record.uid.is_empty() && !record.version.is_empty()).then_some(Reply::Found(record))
        }
        _ => None,
    }
}
