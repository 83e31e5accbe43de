//! Takes the calls on one Lease out of the traffic, and has them answered in this process.

use std::{
    collections::VecDeque,
    sync::{Mutex, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use http_body_util::{BodyExt, Full, Limited};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::{Client, Proxy, body};
use crate::{
    BoxError,
    k8s::{
        lease::{Change, ConnectionId, LeaseAnswer, LeaseCall, LeaseMessage, LeaseName},
        request::{self, Target},
        status::Failure,
    },
    support::{server, sync::lock, telemetry::ErrorChain, tls},
    upstream::{Identity, Payload},
};

/// Twice what the apiserver allows for annotations, which are all that can make a Lease large.
const MAX_LEASE: usize = 512 << 10;
const REMEMBERED_TOKENS: usize = 8;

pub(crate) struct LocalLease {
    name: LeaseName,
    calls: mpsc::Sender<LeaseMessage>,
    /// Tokens that may call the Lease, so that a new connection need not wait for the apiserver.
    accepted_tokens: Mutex<VecDeque<HeaderValue>>,
}

/// The apiserver's answer to whether a token may update the real Lease.
enum Access {
    Allowed,
    Forbidden,
    InvalidToken,
}

impl LocalLease {
    /// Whoever receives from `calls` answers them.
    pub(crate) fn new(name: LeaseName, calls: mpsc::Sender<LeaseMessage>) -> Self {
        Self { name, calls, accepted_tokens: Mutex::default() }
    }

    /// Returns `None` if the request is not about this Lease, and must be forwarded.
    pub(super) async fn answer(
        &self,
        client: &Client,
        identity: Identity,
        target: Target<'_>,
        request: &mut Request<Payload>,
    ) -> Result<Option<Response<Full<Bytes>>>, Failure> {
        // A create names its Lease in the body alone.
        let is_create = request.method() == Method::POST && target.name.is_empty();
        let may_be_ours = is_create || target.name == self.name.name;
        if target.namespace != self.name.namespace || !may_be_ours {
            return Ok(None);
        }
        let change = read_change(request).await?;
        if is_create && change.as_ref().and_then(Change::name) != Some(&self.name.name) {
            return Ok(None);
        }

        // A call makes the sidecar write the real Lease with its own credentials, so the caller
        // must have the right to do that itself.
        if identity == Identity::Caller {
            self.authorize(client, request.headers().get(AUTHORIZATION)).await?;
        }
        client.may_call_lease.store(true, Relaxed);
        client.proxy.observer.saw_expected_lease();

        let dry_run = request::parameter(request.uri(), "dryRun").is_some();
        let answer = self.call(LeaseCall { change, dry_run, connection: client.id }).await;
        let (status, lease) = if is_create {
            (StatusCode::CREATED, answer.map_err(Failure::on_create)?)
        } else {
            (StatusCode::OK, answer?)
        };
        let json = serde_json::to_vec(&lease).map_err(Failure::bad_request)?;
        Ok(Some(server::respond(status, "application/json", json)))
    }

    /// The message is dropped if the queue is full. The term then ends a little later, when the
    /// controller's renewals are overdue.
    pub(super) fn disconnected(&self, connection: ConnectionId) {
        let _ = self.calls.try_send(LeaseMessage::Disconnected(connection));
    }

    async fn call(&self, call: LeaseCall) -> LeaseAnswer {
        let shutting_down = || Failure::unavailable("the sidecar is shutting down");
        let (answer, answered) = oneshot::channel();
        self.calls.send(LeaseMessage::Call { call, answer }).await.map_err(|_| shutting_down())?;
        answered.await.map_err(|_| shutting_down())?
    }

    async fn authorize(&self, client: &Client, token: Option<&HeaderValue>) -> Result<(), Failure> {
        let Some(token) = token else {
            return Err(Failure::unauthorized("calls on the controller's Lease need a token"));
        };
        // A token may rotate during an outage, when no review is possible. So a connection that
        // was authorized once stays authorized.
        if client.may_call_lease.load(Relaxed) || self.was_accepted(token) {
            return Ok(());
        }
        if !client.proxy.upstream.is_own(token.as_bytes()) {
            match self.review(&client.proxy, token).await {
                Ok(Access::Allowed) => {}
                Ok(Access::Forbidden) => {
                    let message = format!("you may not update Lease {}", self.name);
                    return Err(Failure::forbidden(message));
                }
                Ok(Access::InvalidToken) => {
                    return Err(Failure::unauthorized("the token is not valid"));
                }
                Err(error) => {
                    let message =
                        format!("cannot check the caller's token: {}", ErrorChain(&*error));
                    return Err(Failure::unavailable(message));
                }
            }
        }
        let mut accepted = lock(&self.accepted_tokens);
        accepted.push_front(token.clone());
        accepted.truncate(REMEMBERED_TOKENS);
        Ok(())
    }

    fn was_accepted(&self, token: &HeaderValue) -> bool {
        let accepted = lock(&self.accepted_tokens);
        accepted.iter().any(|known| tls::same_secret(known.as_bytes(), token.as_bytes()))
    }

    /// Asks the apiserver whether `token` may update the real Lease.
    async fn review(&self, proxy: &Proxy, token: &HeaderValue) -> Result<Access, BoxError> {
        let review = json!({"spec": {"resourceAttributes": {
            "verb": "update", "group": "coordination.k8s.io", "resource": "leases",
            "namespace": self.name.namespace, "name": self.name.name,
        }}});
        let request = Request::post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
            .header(AUTHORIZATION, token)
            .header(CONTENT_TYPE, "application/json")
            .body(review.to_string().into())?;
        let (response, _stream) = proxy.fetch(request, Identity::Caller, false).await?;
        match response.status() {
            StatusCode::UNAUTHORIZED => Ok(Access::InvalidToken),
            StatusCode::FORBIDDEN => Ok(Access::Forbidden),
            status if status.is_success() => {
                let body = Limited::new(response.into_body(), MAX_LEASE).collect().await?;
                let review: Value = serde_json::from_slice(&body.to_bytes())?;
                let allowed = review["status"]["allowed"] == true;
                Ok(if allowed { Access::Allowed } else { Access::Forbidden })
            }
            status => Err(format!("the apiserver answers {status}").into()),
        }
    }
}

/// What `request` asks to change, or `None` for a read.
async fn read_change(request: &mut Request<Payload>) -> Result<Option<Change>, Failure> {
    match *request.method() {
        Method::GET | Method::HEAD => Ok(None),
        // A delete releases the Lease, as a write with no holder does.
        Method::DELETE => Ok(Some(Change::Replace(Box::default()))),
        _ => {
            let body = body::buffer(request.body_mut(), MAX_LEASE).await?;
            let content_type = request.headers().get(CONTENT_TYPE);
            let content_type = content_type.and_then(|value| value.to_str().ok());
            Change::decode(content_type.unwrap_or_default(), &body).map(Some)
        }
    }
}
