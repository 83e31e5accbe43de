//! Performs the election's requests, on a connection that nothing else uses.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::{
    BoxError,
    election::machine::{Acquisition, LeaseRecord, Reply, Request, Timings, WallMicros},
    k8s::lease::LeaseName,
    support::{sync::lock, telemetry::ErrorChain},
    upstream::{
        AuthenticateAs, CheckTimings, DialError, FailedBackend, HealthChecker, Payload, Pool,
        SocketPolicy, Stream, Upstream, Windows, is_useful_answer,
    },
};

const USER_AGENT: &str = concat!("writegate/", env!("CARGO_PKG_VERSION"), "/leader-election");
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

pub(super) struct LeaseClient {
    lease: LeaseName,
    timings: Timings,
    upstream: Arc<Upstream>,
    pool: Pool,
    policy: SocketPolicy,
    /// Where a write last failed, until one succeeds.
    failed_backend: Mutex<Option<FailedBackend>>,
    /// The Lease as last received, so that an update keeps the fields that are not ours.
    document: Mutex<Value>,
}

impl LeaseClient {
    pub(super) fn new(lease: LeaseName, timings: Timings, upstream: Arc<Upstream>) -> Self {
        let pool = Pool::new(upstream.clone(), AuthenticateAs::Sidecar, Windows::SMALL_STREAMS);
        let policy = SocketPolicy::Limited(timings.attempt_timeout());
        Self {
            lease,
            timings,
            upstream,
            pool,
            policy,
            failed_backend: Mutex::default(),
            document: Mutex::default(),
        }
    }

    /// Replaces the connection if it stalls or gets only errors, and a new one does better.
    pub(super) async fn check_connection(&self) -> Infallible {
        let timings =
            CheckTimings::for_election(self.timings.retry_period(), self.timings.renew_deadline());
        let mut checker = HealthChecker::new(&self.pool, self.lease.path(), timings, None);
        loop {
            checker.wait_for_next_round(&self.policy).await;
            checker.run_round(&self.policy).await;
        }
    }

    /// Waits until a connection that fails has been replaced by one that works.
    pub(super) async fn connection_replaced(&self) {
        self.pool.replaced().await;
    }

    /// Returns within the attempt timeout.
    pub(super) async fn perform(
        self: Arc<Self>,
        request: Request,
        labels: BTreeMap<String, String>,
    ) -> Result<Reply, Problem> {
        let limit = self.timings.attempt_timeout();
        let deadline = Instant::now() + limit;
        let stream = timeout_at(deadline, self.pool.stream(&self.policy)).await;
        let stream = stream.map_err(|_| Problem::Timeout(limit))??;
        let sent = Instant::now();
        let answer = tokio::select! {
            biased;
            answer = timeout_at(deadline, self.send(&stream, &request, labels)) => answer,
            () = stream.retired() => Ok(Err("the connection failed its health check".into())),
        };

        if request != Request::Read {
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
        let (status, body) = answer.map_err(Problem::ConnectionBroke)?;
        self.interpret(&request, status, &body)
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
        request: &Request,
        labels: BTreeMap<String, String>,
    ) -> Result<(StatusCode, Bytes), BoxError> {
        let sent = Instant::now();
        let response = stream.send(self.http_request(request, labels)?).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_REPLY).collect().await?;
        if is_useful_answer(status) {
            stream.note_useful_answer();
            self.upstream.round_trip.add_sample(sent.elapsed());
        }
        Ok((status, body.to_bytes()))
    }

    fn http_request(
        &self,
        request: &Request,
        labels: BTreeMap<String, String>,
    ) -> Result<http::Request<Payload>, BoxError> {
        let (method, path, body) = match request {
            Request::Read => (Method::GET, self.lease.path(), String::new()),
            Request::Create(record) => {
                let blank = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"});
                (Method::POST, self.lease.collection_path(), self.encode(blank, record, labels)?)
            }
            Request::Update(record) => {
                let base = lock(&self.document).clone();
                (Method::PUT, self.lease.path(), self.encode(base, record, labels)?)
            }
        };
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{path}?timeout={}ms", self.timings.attempt_timeout().as_millis()))
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, "application/json");
        Ok(request.body(Payload::Buffered(body.into()))?)
    }

    fn encode(
        &self,
        mut document: Value,
        record: &LeaseRecord,
        labels: BTreeMap<String, String>,
    ) -> Result<String, BoxError> {
        let time = |micros| Timestamp::from_microsecond(micros).map(MicroTime);
        // A create has neither a uid nor a version, and a null leaves the field out.
        let non_empty = |value: &str| if value.is_empty() { Value::Null } else { value.into() };
        let ours = json!({
            "metadata": {
                "name": self.lease.name,
                "labels": labels,
                // Without the uid, an update would create a Lease that has been deleted.
                "uid": non_empty(&record.uid),
                "resourceVersion": non_empty(&record.version),
            },
            "spec": {
                "holderIdentity": record.acquisition.holder,
                "leaseDurationSeconds": record.duration.as_secs(),
                "leaseTransitions": record.acquisition.transitions,
                "acquireTime": time(record.acquisition.acquired)?,
                "renewTime": time(record.renewed)?,
            },
        });
        json_patch::merge(&mut document, &ours);
        Ok(document.to_string())
    }

    fn interpret(
        &self,
        request: &Request,
        status: StatusCode,
        body: &[u8],
    ) -> Result<Reply, Problem> {
        let document: Value = serde_json::from_slice(body).unwrap_or_default();
        if status.is_success() {
            let record = decode(&document).ok_or(Problem::NotALease)?;
            *lock(&self.document) = document;
            return Ok(Reply::Found(record));
        }
        let message = document["message"].as_str().unwrap_or_default().to_owned();
        // A 404 from a load balancer has no such reason, and does not mean that the Lease is gone.
        let not_found = status == StatusCode::NOT_FOUND && document["reason"] == "NotFound";
        match (status, request) {
            (_, Request::Read) if not_found => Ok(Reply::Missing),
            (_, Request::Create(_)) if not_found => Err(Problem::NoNamespace { message }),
            (StatusCode::CONFLICT, _) => Ok(Reply::Conflict),
            (StatusCode::FORBIDDEN, _) => {
                Err(Problem::Forbidden { message, lease: self.lease.clone() })
            }
            (StatusCode::UNAUTHORIZED, _) => Err(Problem::Unauthorized),
            _ => Err(Problem::Status { status, message }),
        }
    }
}

fn decode(document: &Value) -> Option<LeaseRecord> {
    let Lease { metadata, spec } = Lease::deserialize(document).ok()?;
    let spec = spec.unwrap_or_default();
    let micros =
        |time: Option<MicroTime>| -> WallMicros { time.map_or(0, |t| t.0.as_microsecond()) };
    let seconds = spec.lease_duration_seconds.unwrap_or_default();
    let is_set = |field: &Option<String>| field.as_ref().is_some_and(|value| !value.is_empty());
    Some(LeaseRecord {
        uid: metadata.uid.filter(|uid| !uid.is_empty())?,
        version: metadata.resource_version.filter(|version| !version.is_empty())?,
        coordinated: is_set(&spec.strategy) || is_set(&spec.preferred_holder),
        acquisition: Acquisition {
            holder: spec.holder_identity.unwrap_or_default(),
            transitions: spec.lease_transitions.unwrap_or_default(),
            acquired: micros(spec.acquire_time),
        },
        renewed: micros(spec.renew_time),
        duration: Duration::from_secs(seconds.try_into().unwrap_or_default()),
    })
}
