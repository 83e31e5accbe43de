//! Performs the election's requests, on a connection that nothing else uses.

use std::{
    collections::BTreeMap,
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

use crate::{
    BoxError,
    election::machine::{Acquisition, LeaseRecord, Reply, Request, Timings, WallMicros},
    k8s::lease::LeaseName,
    support::{sync::lock, telemetry::ErrorChain},
    upstream::{DialError, Identity, Payload, Pool, SocketPolicy, Upstream},
};

const USER_AGENT: &str = concat!("writegate/", env!("CARGO_PKG_VERSION"), "/leader-election");
const MAX_REPLY: usize = 3 << 20;

pub(super) struct LeaseClient {
    lease: LeaseName,
    timings: Timings,
    pool: Pool,
    /// The Lease as it last came, so that an update keeps the fields that are not ours.
    document: Mutex<Value>,
}

impl LeaseClient {
    pub(super) fn new(lease: LeaseName, timings: Timings, upstream: Arc<Upstream>) -> Self {
        let pool = Pool::new(upstream, Identity::Sidecar);
        Self { lease, timings, pool, document: Mutex::default() }
    }

    /// Returns within the attempt timeout, with an explanation if the attempt failed.
    pub(super) async fn perform(
        self: Arc<Self>,
        request: Request,
        labels: BTreeMap<String, String>,
    ) -> (Reply, Option<String>) {
        let limit = self.timings.attempt_timeout();
        let (reply, problem) = match tokio::time::timeout(limit, self.send(&request, labels)).await
        {
            Ok(Ok((status, body))) => return self.interpret(&request, status, &body),
            Ok(Err(error)) => {
                let answered = error.downcast_ref::<DialError>().is_some_and(|e| e.answered);
                let reply = if answered { Reply::Failed } else { Reply::Unreachable };
                (reply, ErrorChain(&*error).to_string())
            }
            Err(_) => (Reply::Failed, format!("the apiserver did not answer within {limit:?}")),
        };
        // It may be dead, and finding that out would take the next attempt's time too.
        self.pool.clear();
        (reply, Some(problem))
    }

    async fn send(
        &self,
        request: &Request,
        labels: BTreeMap<String, String>,
    ) -> Result<(StatusCode, Bytes), BoxError> {
        let (collection, name) = (self.lease.collection_path(), &self.lease.name);
        let (method, path, body) = match request {
            Request::Read => (Method::GET, format!("{collection}/{name}"), String::new()),
            Request::Create(record) => {
                let blank = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"});
                (Method::POST, collection, self.encode(blank, record, labels)?)
            }
            Request::Update(record) => {
                let base = lock(&self.document).clone();
                (Method::PUT, format!("{collection}/{name}"), self.encode(base, record, labels)?)
            }
        };
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{path}?timeout={}ms", self.timings.attempt_timeout().as_millis()))
            .header(header::USER_AGENT, USER_AGENT)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, "application/json")
            .body(Payload::Buffered(body.into()))?;
        let policy =
            SocketPolicy { retransmit_limit: Some(self.timings.attempt_timeout()), period: None };
        let stream = self.pool.stream(&policy).await?;
        let (head, body) = self.pool.send(&stream, request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_REPLY).collect().await?.to_bytes()))
    }

    fn encode(
        &self,
        mut document: Value,
        record: &LeaseRecord,
        labels: BTreeMap<String, String>,
    ) -> Result<String, BoxError> {
        let time = |stamp| Timestamp::from_microsecond(stamp).map(MicroTime);
        let condition = |value: &str| (!value.is_empty()).then(|| value.to_owned());
        let ours = json!({
            "metadata": {
                "name": self.lease.name,
                "labels": labels,
                // Without the uid, an update would create a Lease that has been deleted.
                "uid": condition(&record.uid),
                "resourceVersion": condition(&record.version),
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
    ) -> (Reply, Option<String>) {
        let document: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = document["message"].as_str().unwrap_or_default();
        // A load balancer's 404 must not pass for a deleted Lease.
        let not_found = status == StatusCode::NOT_FOUND && document["reason"] == "NotFound";
        let LeaseName { namespace, name } = &self.lease;
        let problem = match (status, request) {
            _ if status.is_success() => match decode(&document) {
                Some(record) => {
                    *lock(&self.document) = document;
                    return (Reply::Found(record), None);
                }
                None => "the server's answer is not a Lease; check --kubeconfig".to_owned(),
            },
            (_, Request::Read) if not_found => return (Reply::Missing, None),
            (StatusCode::CONFLICT, _) => return (Reply::Conflict, None),
            (_, Request::Create(_)) if not_found => format!("{message:.300}; create it"),
            (StatusCode::FORBIDDEN, _) => format!(
                "{message:.300}; the sidecar needs these rules in a Role in namespace {namespace}: \
                 {{apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}}, \
                 {{apiGroups: [coordination.k8s.io], resources: [leases], \
                 resourceNames: [{name}], verbs: [get, update]}}"
            ),
            (StatusCode::UNAUTHORIZED, _) => {
                "the apiserver does not accept the sidecar's credentials; check --kubeconfig".into()
            }
            _ => format!("the apiserver answers {status}: {message:.300}"),
        };
        (Reply::Failed, Some(problem))
    }
}

fn decode(document: &Value) -> Option<LeaseRecord> {
    let Lease { metadata, spec } = Lease::deserialize(document).ok()?;
    let spec = spec.unwrap_or_default();
    let stamp =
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
            acquired: stamp(spec.acquire_time),
        },
        renewed: stamp(spec.renew_time),
        duration: Duration::from_secs(seconds.try_into().unwrap_or_default()),
    })
}
