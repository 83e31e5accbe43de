//! A call on a Lease that is neither named nor adopted goes to the apiserver, as the election
//! instructs. If it wins the Lease, that is adopted before the controller gets the answer.

use std::time::Duration;

use bytes::Bytes;
use http::{
    Method, Request, Response, StatusCode,
    header::{ACCEPT, AUTHORIZATION},
    response::Parts,
};
use http_body_util::{BodyExt, Limited};
use hyper::body::Body as _;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::{
    Client, Exchange,
    body::{self, Body},
    local_lease::{self, MAX_LEASE},
};
use crate::{
    BoxError,
    election::{
        driver::RestartCause,
        elections::Elections,
        machine::{
            Instruction, LeaseRecord, PassingCall, PassingInput, REFUSAL_PAUSE, Refusal, Reply,
        },
    },
    k8s::{
        lease::{LeaseName, Write},
        protobuf,
        request::{Class, RequestInfo, Target},
        status::{self, Failure},
    },
    support::telemetry::ErrorChain,
    upstream::AuthenticateAs,
};

/// The limit on our own read of a Lease, which a write of the controller's waits for.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

impl Client {
    pub(super) async fn pass_lease_call(
        &self,
        elections: &Elections,
        mut exchange: Exchange<'_>,
        info: &RequestInfo<'_>,
        target: Target<'_>,
    ) -> Result<Response<Body>, Failure> {
        let Some((lease, write)) = read_call(&mut exchange, target).await? else {
            return self.proxy.forward(exchange, info).await;
        };
        let has_sidecars_credentials = self.has_sidecars_credentials(&exchange);
        let may_be_claim = write.as_ref().is_some_and(|write| write.change.may_be_from_elector());
        let call = PassingCall { lease: lease.clone(), write, has_sidecars_credentials };
        let handle = elections.passing_call();
        let ask = async |input| {
            let instruction = handle.next_instruction(input).await;
            instruction.ok_or_else(|| Failure::unavailable("the sidecar is shutting down"))
        };

        let mut instruction = ask(PassingInput::Begin(call.into())).await?;
        let mut read_problem = String::new();
        if instruction == Instruction::Read {
            let reply;
            (reply, read_problem) = self.read_lease(&exchange, &lease).await;
            instruction = ask(PassingInput::Reply(reply.map(Box::new))).await?;
        }
        match instruction {
            Instruction::Refuse(refusal) => {
                return Err(refuse(refusal, &lease, &read_problem).await);
            }
            Instruction::Forward { passes_closed_gate, has_other_credentials } => {
                if has_other_credentials {
                    self.proxy.observer.saw_other_credentials(exchange.request.headers(), &lease);
                }
                exchange.is_part_of_election |= passes_closed_gate;
                return self.proxy.forward(exchange, info).await;
            }
            Instruction::Send { passes_closed_gate } => {
                exchange.is_part_of_election |= passes_closed_gate;
            }
            Instruction::Read | Instruction::Answer { .. } => {}
        }

        let extensions = exchange.request.extensions().clone();
        let method = exchange.request.method().clone();
        let (head, body) = self.send_lease_call(elections, exchange, info).await?;
        let error = status::error_message(&head, &body).unwrap_or_default();
        let lacks_right = status::names_missing_right(head.status, &error);
        self.proxy.observer.saw_lease_answer(&lease, method, head.status, lacks_right);
        if may_be_claim && let Some(cause) = RestartCause::of_error(&error) {
            elections.restart_causes.add(&lease, cause);
        }
        let instruction = match ask(PassingInput::Reply(interpret(&head, &body).map(Box::new)))
            .await
        {
            // The election has stopped meanwhile. Only a freezer must know of every win.
            Err(_) if elections.freezing().is_none() => Instruction::Answer { is_adopted: false },
            instruction => instruction?,
        };
        match instruction {
            Instruction::Refuse(refusal) => {
                return Err(refuse(refusal, &lease, &read_problem).await);
            }
            Instruction::Answer { is_adopted: true } => {
                self.note_lease_write(&lease, &extensions);
                // If the answer came too late to begin a term, the controller is being killed.
                self.proxy.require_freezer().await?;
            }
            _ => {}
        }
        Ok(Response::from_parts(head, Body::Local(body.into())))
    }

    async fn send_lease_call(
        &self,
        elections: &Elections,
        exchange: Exchange<'_>,
        info: &RequestInfo<'_>,
    ) -> Result<(Parts, Bytes), Failure> {
        // While we renew no Lease, the standby's own reads show whether its apiserver works. A
        // controller that restarts would otherwise stay on the connection that has made it exit.
        let is_tracked = info.class == Class::Read && !elections.gate.status().holds_lease();
        let limit = elections.timings().attempt_timeout();
        let tracked = is_tracked.then(|| self.proxy.upstream.track(false, limit));
        // A claim may follow. On a slow link, a dial takes longer than an elector waits.
        self.proxy.connect_ahead(exchange.authenticate_as);
        let (head, body) = body::collect(self.proxy.forward(exchange, info).await?).await?;
        if let Some(tracked) = tracked {
            tracked.finish(head.status);
        }
        Ok((head, body))
    }

    /// Reads the Lease as the sender of `exchange` would. The text describes a reply that is a failure.
    async fn read_lease(
        &self,
        exchange: &Exchange<'_>,
        lease: &LeaseName,
    ) -> (Option<Reply>, String) {
        let fetch = async {
            let mut request = Request::get(lease.path()).body(Bytes::new())?;
            let token = exchange.request.headers().get(AUTHORIZATION).cloned();
            request.headers_mut().extend(token.map(|token| (AUTHORIZATION, token)));
            let read = self.proxy.read_of_object(request, exchange.authenticate_as);
            let (response, _stream) = self.proxy.fetch(&read).await?;
            let (head, body) = response.into_parts();
            Ok::<_, BoxError>((head, Limited::new(body, MAX_LEASE).collect().await?.to_bytes()))
        };
        match timeout(READ_TIMEOUT, fetch).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok((head, body)) => {
                (interpret(&head, &body), format!("the apiserver answers {}", head.status))
            }
            Err(error) => (Some(Reply::Unreachable), ErrorChain(&*error).to_string()),
        }
    }

    fn has_sidecars_credentials(&self, exchange: &Exchange<'_>) -> bool {
        let headers = exchange.request.headers();
        let tokens = self.proxy.local_leases.as_ref().zip(headers.get(AUTHORIZATION));
        let is_sidecar = exchange.authenticate_as == AuthenticateAs::Sidecar
            || tokens
                .is_some_and(|(leases, token)| leases.access.try_authorize_for_all(self, token));
        is_sidecar && !headers.contains_key("impersonate-user")
    }
}

async fn refuse(refusal: Refusal, lease: &LeaseName, read_problem: &str) -> Failure {
    let why = match refusal {
        Refusal::TooEarly => {
            sleep(REFUSAL_PAUSE).await;
            let message = format!("the holder of Lease {lease} may still renew it after an outage");
            return Failure::conflict(message);
        }
        Refusal::Modified => return Failure::conflict(format!("Lease {lease} has been modified")),
        Refusal::OtherCredentials => "it uses other credentials than the sidecar",
        Refusal::Unreadable => &format!("the sidecar cannot read it ({read_problem})"),
        Refusal::TooManyLeases => "too many Leases are adopted already",
        Refusal::NotAdopted => "the sidecar cannot take it up now",
    };
    Failure::gate_closed(format_args!(
        "the controller cannot be frozen for its election on Lease {lease}, since {why}; pass \
         --controller-lease {lease}, or --ignore-lease {lease}"
    ))
}

/// The Lease that a call is for, and its write unless it is a read. `None` for a call that cannot be
/// part of an election, or that we cannot read. The apiserver then decides what it means.
async fn read_call(
    exchange: &mut Exchange<'_>,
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
        StatusCode::CONFLICT => None,
        // Whatever refuses this call may be refusing the holder's renewals too.
        status if status.is_client_error() || status.is_server_error() => Some(Reply::Failed),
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
