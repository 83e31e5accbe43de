//! Turns a request of the election into HTTP. Every write, whatever its verb, becomes conditional
//! on the Lease as last seen, and sets the fields that the election has decided on.

use std::time::Duration;

use http::{Method, header};
use json_patch::{AddOperation, PatchOperation, jsonptr::PointerBuf};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, Preconditions};
use serde_json::{Value, json};

use crate::{
    BoxError,
    election::machine::{LeaseRecord, Outgoing, Request},
    k8s::{
        lease::{Change, LeaseName, Write, WriteOptions},
        media_type,
    },
    upstream::Payload,
};

const USER_AGENT: &str = concat!("writegate/", env!("CARGO_PKG_VERSION"), "/leader-election");
/// No object ever has this version. An update or an apply that carries it creates a missing Lease,
/// and conflicts with any that exists.
const IMPOSSIBLE_VERSION: &str = "1";

pub(super) fn build(
    lease: &LeaseName,
    outgoing: &Outgoing,
    timeout: Duration,
) -> Result<http::Request<Payload>, BoxError> {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.append_pair("timeout", &format!("{}ms", timeout.as_millis()));
    let request = http::Request::builder().header(header::ACCEPT, media_type::JSON);

    let Some(write) = conditional_write(lease, outgoing)? else {
        let request = request.uri(format!("{}?{}", lease.path(), query.finish()));
        let request = request.header(header::USER_AGENT, USER_AGENT);
        return Ok(request.body(Payload::Buffered(Default::default()))?);
    };
    let WriteOptions { user_agent, field_manager, field_validation, force } = write.options;
    query.extend_pairs(field_manager.map(|value| ("fieldManager", value)));
    query.extend_pairs(field_validation.map(|value| ("fieldValidation", value)));
    query.extend_pairs(force.then_some(("force", "true")));
    let method = write.change.method();
    let path = if method == Method::POST { lease.collection_path() } else { lease.path() };
    let request = request
        .method(method)
        .uri(format!("{path}?{}", query.finish()))
        .header(header::USER_AGENT, user_agent.as_deref().unwrap_or(USER_AGENT))
        .header(header::CONTENT_TYPE, write.change.content_type());
    Ok(request.body(Payload::Buffered(serde_json::to_vec(&write.change)?.into()))?)
}

/// `None` for a read.
fn conditional_write(lease: &LeaseName, outgoing: &Outgoing) -> Result<Option<Write>, BoxError> {
    let (record, current) = match &outgoing.request {
        Request::Read => return Ok(None),
        Request::Create(record) => (record, None),
        Request::Update(record) | Request::Delete(record) => (record, Some(&*record.document)),
    };
    let mut write =
        outgoing.form.clone().unwrap_or_else(|| plain_write(lease, &outgoing.request, record));
    let mut outcome = write.outcome(current)?;
    let mut corrections =
        json!({"spec": differing_fields(record, &LeaseRecord::decode(&outcome)?)});
    if corrections["spec"] == json!({}) {
        corrections = json!({});
    }
    let conditions = match current {
        // Without the uid, an update would create a Lease that has been deleted.
        Some(_) => json!({"uid": record.uid, "resourceVersion": record.version}),
        None => json!({"resourceVersion": IMPOSSIBLE_VERSION}),
    };

    match &mut write.change {
        Change::Create(body) => json_patch::merge(body, &corrections),
        Change::Update(body)
        | Change::MergePatch(body)
        | Change::StrategicMergePatch(body)
        | Change::Apply(body) => {
            corrections["metadata"] = conditions;
            json_patch::merge(body, &corrections);
        }
        Change::JsonPatch(patch) => {
            json_patch::merge(&mut outcome, &corrections);
            *patch = json_patch::diff(&record.document, &outcome);
            patch.0.push(set_metadata("uid", &record.uid));
            patch.0.push(set_metadata("resourceVersion", &record.version));
        }
        Change::Delete(options) => {
            let preconditions: Preconditions = serde_json::from_value(conditions)?;
            *options = DeleteOptions { preconditions: Some(preconditions), ..Default::default() };
        }
    }
    Ok(Some(write))
}

/// A write that keeps the fields that are not the election's. A Lease that is created again keeps no
/// owner, since the garbage collector may be what deleted it.
fn plain_write(lease: &LeaseName, request: &Request, record: &LeaseRecord) -> Write {
    let change = match request {
        Request::Delete(_) => Change::Delete(DeleteOptions::default()),
        Request::Update(_) => Change::Update(Value::clone(&record.document)),
        _ => Change::Create(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": lease.name,
                "labels": record.document["metadata"]["labels"],
                "annotations": record.document["metadata"]["annotations"],
            },
            "spec": record.spec(),
        })),
    };
    Write { change, options: WriteOptions::default() }
}

/// The fields of `decided` that have another value in `outcome`. Setting only these leaves the rest
/// of a write, and the ownership of its fields, as the controller had them.
fn differing_fields(decided: &LeaseRecord, outcome: &LeaseRecord) -> Value {
    let (mut fields, outcome) = (decided.spec(), outcome.spec());
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|name, value| outcome[name] != *value);
    }
    fields
}

/// Unlike a `test`, a version that is set makes the apiserver answer 409 if it is out of date.
fn set_metadata(field: &str, value: &str) -> PatchOperation {
    let path = PointerBuf::from_tokens(["metadata", field]);
    PatchOperation::Add(AddOperation { path, value: value.into() })
}
