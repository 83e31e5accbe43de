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
        lease::{Change, ConnectionId, LeaseCall, LeaseMessage, LeaseName},
        request::{
            Target, {self},
        },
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
    events: mpsc::Sender<LeaseMessage>,
    /// Credentials that were found good, so that a new connection need not wait for the upstream.
    accepted_tokens: Mutex<VecDeque<HeaderValue>>,
}

impl LocalLease {
    /// Also returns the calls, for whoever keeps the Lease.
    pub(crate) fn new(name: LeaseName) -> (Self, mpsc::Receiver<LeaseMessage>) {
        let (events, calls) = mpsc::channel(64);
        (Self { name, events, accepted_tokens: Mutex::default() }, calls)
    }

    /// `None` if the request is about another Lease, or all of them, and should go on its way.
    pub(super) async fn answer(
        &self,
        client: &Client,
        identity: Identity,
        target: Target<'_>,
        request: &mut Request<Payload>,
    ) -> Result<Option<Response<Full<Bytes>>>, Failure> {
        let creates = request.method() == Method::POST && target.name.is_empty();
        if target.namespace != self.name.namespace || !(creates || target.name == self.name.name) {
            return Ok(None);
        }
        let change = match *request.method() {
            Method::GET | Method::HEAD => None,
            Method::DELETE => Some(Change::Replace(Box::default())),
            _ => {
                let body = body::buffer(request.body_mut(), MAX_LEASE).await?;
                let kind = request.headers().get(CONTENT_TYPE).and_then(|v| v.to_str().ok());
                Some(Change::decode(kind.unwrap_or_default(), &body)?)
            }
        };
        let named = match &change {
            Some(Change::Replace(lease)) => lease.metadata.name.as_ref(),
            _ => None,
        };
        if creates && named != Some(&self.name.name) {
            return Ok(None);
        }

        // The real Lease is written with the sidecar's credentials, which strangers may not use.
        if identity == Identity::Caller {
            let authorization = request.headers().get(AUTHORIZATION);
            self.authorize(client, authorization).await?;
        }
        client.trusted.store(true, Relaxed);
        client.proxy.observer.saw_expected_lease();

        let dry_run = request::parameter(request.uri(), "dryRun").is_some();
        let (answer, answered) = oneshot::channel();
        let call = LeaseCall { change, dry_run, connection: ConnectionId(client.id) };
        let _ = self.events.send(LeaseMessage::Call { call, answer }).await;
        let lease = (answered.await)
            .unwrap_or_else(|_| Err(Failure::unavailable("the sidecar is shutting down")))
            .map_err(|failure| if creates { failure.on_create() } else { failure })?;
        let status = if creates { StatusCode::CREATED } else { StatusCode::OK };
        let json = serde_json::to_vec(&lease).map_err(Failure::bad_request)?;
        Ok(Some(server::respond(status, "application/json", json)))
    }

    /// If this is lost, the controller's silence ends the term a little later.
    pub(super) fn hang_up(&self, connection: u64) {
        let _ = self.events.try_send(LeaseMessage::Disconnected(ConnectionId(connection)));
    }

    async fn authorize(
        &self,
        client: &Client,
        credential: Option<&HeaderValue>,
    ) -> Result<(), Failure> {
        let Some(credential) = credential else {
            return Err(Failure::unauthorized("calls on the controller's Lease need a token"));
        };
        let is_it = |known: &HeaderValue| tls::same_secret(known.as_bytes(), credential.as_bytes());
        // A token may rotate in mid-outage, so a connection keeps the trust that it has earned.
        if client.trusted.load(Relaxed) || lock(&self.accepted_tokens).iter().any(is_it) {
            return Ok(());
        }
        if !client.proxy.upstream.is_own(credential.as_bytes()) {
            let review = self.review(&client.proxy, credential).await.map_err(|error| {
                let error = ErrorChain(&*error);
                Failure::unavailable(format_args!("cannot check the caller's token: {error}"))
            })?;
            review?;
        }
        let mut accepted_tokens = lock(&self.accepted_tokens);
        accepted_tokens.push_front(credential.clone());
        accepted_tokens.truncate(REMEMBERED_TOKENS);
        Ok(())
    }

    /// Asks the apiserver whether the caller could update the real Lease.
    async fn review(
        &self,
        proxy: &Proxy,
        credential: &HeaderValue,
    ) -> Result<Result<(), Failure>, BoxError> {
        let review = json!({"spec": {"resourceAttributes": {
            "verb": "update", "group": "coordination.k8s.io", "resource": "leases",
            "namespace": self.name.namespace, "name": self.name.name,
        }}});
        let request = Request::post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
            .header(AUTHORIZATION, credential)
            .header(CONTENT_TYPE, "application/json")
            .body(review.to_string().into())?;
        let (response, _stream) = proxy.fetch(request, Identity::Caller, false).await?;
        let allowed = match response.status() {
            StatusCode::UNAUTHORIZED => {
                return Ok(Err(Failure::unauthorized("the token is not valid")));
            }
            StatusCode::FORBIDDEN => false,
            status if status.is_success() => {
                let body = Limited::new(response.into_body(), MAX_LEASE).collect().await?;
                serde_json::from_slice::<Value>(&body.to_bytes())?["status"]["allowed"] == true
            }
            status => return Err(format!("the apiserver answers {status}").into()),
        };
        let forbidden =
            || Failure::forbidden(format_args!("you may not update Lease {}", self.name));
        Ok(allowed.then_some(()).ok_or_else(forbidden))
    }
}
