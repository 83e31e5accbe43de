//! Performs the election's requests, on a connection that nothing else uses.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::lease_request;
use crate::{
    BoxError,
    election::machine::{LeaseRecord, Outgoing, Reply, Request, Timings},
    k8s::lease::{LeaseName, LeaseResponse},
    support::{sync::lock, telemetry::ErrorChain},
    upstream::{
        AuthenticateAs, CheckTimings, DialError, FailedBackend, HealthChecker, Pool, SocketPolicy,
        Stream, Upstream, Windows, is_useful_answer,
    },
};

const MAX_REPLY: usize = 3 << 20;

/// Why a request for the Lease failed. `message` is the apiserver's own.
#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("{}", ErrorChain(&**.0))]
    ConnectionBroke(BoxError),
    #[error("the apiserver did not answer within {0:?}")]
    Timeout(Duration),
    #[error("the server's answer is not a Lease; check --kubeconfig")]
    NotALease,
    #[error("{message:.300}; create it")]
    NoNamespace { message: String },
    #[error(
        "{message:.300}; the sidecar needs these rules in a Role in namespace {}: \
         {{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}}, \
         {{apiGroups: [coordination.k8s.io], resources: [leases], \
         resourceNames: [{}], verbs: [get, update]}}",
        lease.namespace,
        lease.name
    )]
    Forbidden { message: String, lease: LeaseName },
    #[error("the apiserver does not accept the sidecar's credentials; check --kubeconfig")]
    Unauthorized,
    #[error("the apiserver answers {status}: {message:.300}")]
    Status { status: StatusCode, message: String },
}

impl Problem {
    /// What the election needs to know: whether a server was reached.
    pub(super) fn reply(&self) -> Reply {
        match self {
            Self::Dial(error) if !error.answered => Reply::Unreachable,
            Self::ConnectionBroke(_) => Reply::Unreachable,
            _ => Reply::Failed,
        }
    }
}

/// How a request for the Lease went.
pub(super) struct Performed {
    pub(super) result: Result<Reply, Problem>,
    /// What the server sent, if that was a JSON object.
    pub(super) response: Option<LeaseResponse>,
}

/// One client serves all the Leases of a process.
pub(in crate::election) struct LeaseClient {
    timings: Timings,
    upstream: Arc<Upstream>,
    pool: Pool,
    policy: SocketPolicy,
    /// Where a write last failed, until one succeeds.
    failed_backend: Mutex<Option<FailedBackend>>,
}

impl LeaseClient {
    pub(in crate::election) fn new(timings: Timings, upstream: Arc<Upstream>) -> Self {
        let pool = Pool::new(upstream.clone(), AuthenticateAs::Sidecar, Windows::SMALL_STREAMS);
        let policy = SocketPolicy::Limited(timings.attempt_timeout());
        Self { timings, upstream, pool, policy, failed_backend: Mutex::default() }
    }

    /// Begins to dial, so that the first request need not wait for a connection.
    pub(in crate::election) fn connect_ahead(&self) {
        self.pool.connect_ahead(&self.policy);
    }

    /// Replaces the connection if it stalls or gets only errors, and a new one does better.
    pub(in crate::election) async fn check_connection(&self, lease: &LeaseName) -> Infallible {
        let timings =
            CheckTimings::for_election(self.timings.retry_period(), self.timings.renew_deadline());
        let mut checker = HealthChecker::new(&self.pool, lease.path(), timings, None);
        loop {
            checker.wait_for_next_round(&self.policy).await;
            checker.run_round(&self.policy).await;
        }
    }

    /// Waits until a connection that fails has been replaced by one that works.
    pub(super) async fn connection_replaced(&self) {
        self.pool.replaced().await;
    }

    /// Returns within `limit`.
    pub(super) async fn perform(
        self: Arc<Self>,
        lease: LeaseName,
        outgoing: Outgoing,
        limit: Duration,
    ) -> Performed {
        match self.exchange(&lease, &outgoing, limit).await {
            Err(problem) => Performed { result: Err(problem), response: None },
            Ok((status, body)) => {
                let body: Value = serde_json::from_slice(&body).unwrap_or_default();
                let result = interpret(&lease, &outgoing, status, &body);
                Performed {
                    result,
                    response: body.is_object().then_some(LeaseResponse { status, body }),
                }
            }
        }
    }

    async fn exchange(
        &self,
        lease: &LeaseName,
        outgoing: &Outgoing,
        limit: Duration,
    ) -> Result<(StatusCode, Bytes), Problem> {
        let deadline = Instant::now() + limit;
        let stream = timeout_at(deadline, self.pool.stream(&self.policy)).await;
        let stream = stream.map_err(|_| Problem::Timeout(limit))??;
        let sent = Instant::now();
        let answer = tokio::select! {
            biased;
            answer = timeout_at(deadline, self.send(&stream, lease, outgoing, limit)) => answer,
            () = stream.retired() => Ok(Err("the connection failed its health check".into())),
        };

        if outgoing.request != Request::Read {
            match &answer {
                Ok(Ok((status, _))) if status.is_success() => self.note_write_succeeded(),
                Ok(Ok((status, _))) if status.is_server_error() => {
                    self.note_write_failed(&stream, sent)
                }
                Err(_timeout) => self.note_write_failed(&stream, sent),
                Ok(_) => {}
            }
        }
        let answer = answer.map_err(|_| Problem::Timeout(limit))?;
        answer.map_err(Problem::ConnectionBroke)
    }

    /// Health checks only read, so they would not find an apiserver that fails only writes.
    fn note_write_failed(&self, stream: &Stream, sent: Instant) {
        if let Some(backend) = stream.retire_unless_suspect(sent) {
            *lock(&self.failed_backend) = Some(backend);
        }
    }

    fn note_write_succeeded(&self) {
        if let Some(backend) = lock(&self.failed_backend).take() {
            self.upstream.retire_unchecked_connections(&backend);
        }
    }

    async fn send(
        &self,
        stream: &Stream,
        lease: &LeaseName,
        outgoing: &Outgoing,
        limit: Duration,
    ) -> Result<(StatusCode, Bytes), BoxError> {
        let sent = Instant::now();
        let response = stream.send(lease_request::build(lease, outgoing, limit)?).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_REPLY).collect().await?;
        if is_useful_answer(status) {
            stream.note_useful_answer();
            self.upstream.round_trip.add_sample(sent.elapsed());
        }
        Ok((status, body.to_bytes()))
    }
}

fn interpret(
    lease: &LeaseName,
    outgoing: &Outgoing,
    status: StatusCode,
    body: &Value,
) -> Result<Reply, Problem> {
    let request = &outgoing.request;
    if status.is_success() {
        if matches!(request, Request::Delete(_)) && body["kind"] == "Status" {
            return Ok(Reply::Missing);
        }
        let record = LeaseRecord::decode(body).ok();
        let record = record.filter(|record| !record.uid.is_empty() && !record.version.is_empty());
        return record.map(Reply::Found).ok_or(Problem::NotALease);
    }
    let message = body["message"].as_str().unwrap_or_default().to_owned();
    // A 404 from a load balancer has no such reason, and does not mean that the Lease is gone.
    let not_found = status == StatusCode::NOT_FOUND && body["reason"] == "NotFound";
    let is_invalid = matches!(status.as_u16(), 400 | 413 | 415 | 422) && body["kind"] == "Status";
    match (status, request) {
        (_, Request::Read) if not_found => Ok(Reply::Missing),
        (_, Request::Create(_)) if not_found => Err(Problem::NoNamespace { message }),
        _ if not_found => Ok(Reply::Conflict),
        _ if is_invalid && outgoing.is_forwarded && outgoing.form.is_some() => Ok(Reply::Invalid),
        (StatusCode::CONFLICT, _) => Ok(Reply::Conflict),
        (StatusCode::FORBIDDEN, _) => Err(Problem::Forbidden { message, lease: lease.clone() }),
        (StatusCode::UNAUTHORIZED, _) => Err(Problem::Unauthorized),
        _ => Err(Problem::Status { status, message }),
    }
}
