//! Takes the calls on one Lease out of the traffic, and has them answered in this process.

use std::{
    collections::VecDeque,
    sync::{Mutex, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Body as _;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};

use super::{Client, Proxy, body, read::Read};
use crate::{
    BoxError,
    k8s::{
        lease::{Change, LeaseAnswer, LeaseCall, LeaseName, Write, WriteOptions},
        request::{self, Class, Target},
        status::Failure,
    },
    support::{server, sync::lock, telemetry::ErrorChain, tls},
    upstream::{AuthenticateAs, Payload},
};

/// Twice what the apiserver allows for annotations, which are all that can make a Lease large.
const MAX_LEASE: usize = 512 << 10;
const REMEMBERED_TOKENS: usize = 8;
/// The limit on open calls from callers that are known to be authorized, and again from all others.
const MAX_OPEN_CALLS: usize = 256;

pub(crate) struct LocalLease {
    name: LeaseName,
    calls: mpsc::Sender<LeaseCall>,
    /// Tokens that may call the Lease, so that a new connection need not wait for the apiserver.
    accepted_tokens: Mutex<VecDeque<HeaderValue>>,
    open_authorized_calls: Semaphore,
    /// Limited separately, so that they cannot crowd out the controller's renewals.
    open_other_calls: Semaphore,
}

/// What becomes of a call on a Lease.
pub(super) enum Routing {
    Answered(Response<Full<Bytes>>),
    /// It is a dry run on our Lease. That changes nothing, so it may pass a closed gate.
    DryRun,
    /// It is about another Lease.
    NotOurs,
}

/// The apiserver's answer to whether a token may write the real Lease.
enum Access {
    Allowed,
    Forbidden,
    InvalidToken,
}

impl LocalLease {
    /// Whoever receives from `calls` answers them.
    pub(crate) fn new(name: LeaseName, calls: mpsc::Sender<LeaseCall>) -> Self {
        Self {
            name,
            calls,
            accepted_tokens: Mutex::default(),
            open_authorized_calls: Semaphore::new(MAX_OPEN_CALLS),
            open_other_calls: Semaphore::new(MAX_OPEN_CALLS),
        }
    }

    pub(super) async fn answer(
        &self,
        client: &Client,
        authenticate_as: AuthenticateAs,
        target: Target<'_>,
        request: &mut Request<Payload>,
    ) -> Result<Routing, Failure> {
        // A create names its Lease in the body alone.
        let is_create = request.method() == Method::POST && target.name.is_empty();
        let may_be_ours = is_create || target.name == self.name.name;
        if target.namespace != self.name.namespace || !may_be_ours {
            return Ok(Routing::NotOurs);
        }
        let token = request.headers().get(AUTHORIZATION).cloned();
        let is_authorized =
            authenticate_as == AuthenticateAs::Sidecar || self.is_known(client, token.as_ref());
        // A create may be for another Lease, so it counts against the limit on writes. Every other
        // call counts against the limit on Lease calls.
        let _create_slot =
            is_create.then(|| client.proxy.open_request(Class::Write)).transpose()?;
        let _call_slot = if is_create { None } else { Some(self.open_call(is_authorized)?) };
        let write = read_write(request).await?;
        if let Some(Write { change, .. }) = &write {
            if is_create && change.created_name() != Some(&self.name.name) {
                return Ok(Routing::NotOurs);
            }
            if is_dry_run(request, change)? {
                return Ok(Routing::DryRun);
            }
        }

        // A call makes the sidecar write the real Lease with its own credentials, so the caller
        // must have the right to do that itself.
        if !is_authorized {
            self.authorize(&client.proxy, token.as_ref()).await?;
        }
        client.may_call_lease.store(true, Relaxed);
        client.proxy.observer.saw_expected_lease();
        client.proxy.pools.connect_ahead(authenticate_as);

        let answer = self.call(write).await;
        // The first call may have waited for the first measurement of the round trip.
        client.proxy.pools.connect_ahead(authenticate_as);
        let response = if is_create { answer.map_err(Failure::on_create)? } else { answer? };
        let body = response.body.to_string();
        Ok(Routing::Answered(server::respond(response.status, "application/json", body)))
    }

    async fn call(&self, write: Option<Write>) -> LeaseAnswer {
        let shutting_down = || Failure::unavailable("the sidecar is shutting down");
        let (answer, answered) = oneshot::channel();
        self.calls.send(LeaseCall { write, answer }).await.map_err(|_| shutting_down())?;
        answered.await.map_err(|_| shutting_down())?
    }

    fn open_call(&self, is_authorized: bool) -> Result<SemaphorePermit<'_>, Failure> {
        let limit =
            if is_authorized { &self.open_authorized_calls } else { &self.open_other_calls };
        limit
            .try_acquire()
            .map_err(|_| Failure::too_many_requests("too many calls on the Lease are open"))
    }

    /// Whether the caller is authorized without a review. A token may rotate during an outage,
    /// when no review is possible, so a connection that was authorized once stays authorized.
    fn is_known(&self, client: &Client, token: Option<&HeaderValue>) -> bool {
        token.is_some_and(|token| client.may_call_lease.load(Relaxed) || self.was_accepted(token))
    }

    async fn authorize(&self, proxy: &Proxy, token: Option<&HeaderValue>) -> Result<(), Failure> {
        let Some(token) = token else {
            return Err(Failure::unauthorized("calls on the controller's Lease need a token"));
        };
        if !proxy.upstream.is_own(token.as_bytes()) {
            let mut access = self.review(proxy, token, "update").await;
            if let Ok(Access::Forbidden) = access {
                access = self.review(proxy, token, "patch").await;
            }
            match access {
                Ok(Access::Allowed) => {}
                Ok(Access::Forbidden) => {
                    let message = format!("you may neither update nor patch Lease {}", self.name);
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

    /// Asks the apiserver whether `token` may use `verb` on the real Lease.
    async fn review(
        &self,
        proxy: &Proxy,
        token: &HeaderValue,
        verb: &str,
    ) -> Result<Access, BoxError> {
        let review = json!({"spec": {"resourceAttributes": {
            "verb": verb, "group": "coordination.k8s.io", "resource": "leases",
            "namespace": self.name.namespace, "name": self.name.name,
        }}});
        let request = Request::post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
            .header(AUTHORIZATION, token)
            .header(CONTENT_TYPE, "application/json")
            .body(review.to_string().into())?;
        let pool = proxy.pools.reads.pool(AuthenticateAs::UnauthenticatedCaller);
        let (response, _stream) = proxy.fetch(&Read { request, pool, upgrade: false }).await?;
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

/// `None` for a read.
async fn read_write(request: &mut Request<Payload>) -> Result<Option<Write>, Failure> {
    if [Method::GET, Method::HEAD].contains(request.method()) {
        return Ok(None);
    }
    let body = body::buffer(request.body_mut(), MAX_LEASE).await?;
    let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let parameter = |name| request::parameter(request.uri(), name).map(String::from);
    let change = Change::decode(request.method(), header(CONTENT_TYPE).unwrap_or_default(), &body)?;
    let options = WriteOptions {
        user_agent: header(USER_AGENT).map(str::to_owned),
        field_manager: parameter("fieldManager"),
        field_validation: parameter("fieldValidation"),
        force: parameter("force").is_some_and(|value| request::is_true(&value)),
    };
    Ok(Some(Write { change, options }))
}

/// A dry run goes to the apiserver as it is, so anything that it might not take for one is refused.
fn is_dry_run(request: &Request<Payload>, change: &Change) -> Result<bool, Failure> {
    let has_body = request.body().size_hint().exact() != Some(0);
    let stage = match change {
        // The apiserver ignores the query of a delete that has its options in its body.
        Change::Delete(options) if has_body => options.dry_run.iter().flatten().next().cloned(),
        _ => request::parameter(request.uri(), "dryRun").map(String::from),
    };
    match stage.as_deref() {
        None => Ok(false),
        Some("All") => Ok(true),
        Some(_) => Err(Failure::invalid("the only supported value of dryRun is \"All\"")),
    }
}
