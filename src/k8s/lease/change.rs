//! A write to a Lease in any of the forms that clients use, and what an apiserver would make of it.

use std::fmt;

use http::Method;
use json_patch::PatchOperation;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::DeleteOptions};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::k8s::{
    media_type::{
        APPLY_PATCH, JSON, JSON_PATCH, MERGE_PATCH, PROTOBUF, STRATEGIC_MERGE_PATCH, YAML,
    },
    protobuf,
    status::Failure,
};

/// A `copy` can double the document, so a short patch could otherwise fill the memory.
const MAX_COPIES: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Write {
    pub(crate) change: Change,
    pub(crate) options: WriteOptions,
}

/// What decides which field manager owns the fields of a write, and how they are checked.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct WriteOptions {
    pub(crate) user_agent: Option<String>,
    pub(crate) field_manager: Option<String>,
    pub(crate) field_validation: Option<String>,
    pub(crate) force: bool,
}

/// Each `Value` is an object. A change is serialized as the body of its request.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum Change {
    Create(Value),
    Update(Value),
    MergePatch(Value),
    StrategicMergePatch(Value),
    JsonPatch(json_patch::Patch),
    Apply(Value),
    Delete(DeleteOptions),
}

impl Change {
    pub(crate) fn decode(
        method: &Method,
        content_type: &str,
        body: &[u8],
    ) -> Result<Self, Failure> {
        let kind = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let lease = || {
            let lease = decode_object(&kind, body, protobuf::decode_lease)?;
            Lease::deserialize(&lease).map_err(invalid_body)?;
            Ok::<_, Failure>(lease)
        };
        let patch = || parse_json(body).map(Value::Object);
        match (method, kind.as_str()) {
            (&Method::POST, _) => lease().map(Self::Create),
            (&Method::PUT, _) => lease().map(Self::Update),
            (&Method::DELETE, _) if body.is_empty() => Ok(Self::Delete(DeleteOptions::default())),
            (&Method::DELETE, _) => {
                let options = decode_object(&kind, body, protobuf::decode_delete_options)?;
                serde_json::from_value(options).map(Self::Delete).map_err(invalid_body)
            }
            (&Method::PATCH, MERGE_PATCH) => patch().map(Self::MergePatch),
            (&Method::PATCH, STRATEGIC_MERGE_PATCH) => patch().map(Self::StrategicMergePatch),
            (&Method::PATCH, JSON_PATCH) => parse_json(body).map(Self::JsonPatch),
            (&Method::PATCH, APPLY_PATCH) => parse_yaml(body).map(Self::Apply),
            (&Method::PATCH, _) => Err(Failure::unsupported_media_type(&kind)),
            _ => Err(Failure::bad_request(format_args!("{method} is not a call on a Lease"))),
        }
    }

    pub(crate) fn method(&self) -> Method {
        match self {
            Self::Create(_) => Method::POST,
            Self::Update(_) => Method::PUT,
            Self::Delete(_) => Method::DELETE,
            _ => Method::PATCH,
        }
    }

    pub(crate) fn content_type(&self) -> &'static str {
        match self {
            Self::Create(_) | Self::Update(_) | Self::Delete(_) => JSON,
            Self::MergePatch(_) => MERGE_PATCH,
            Self::StrategicMergePatch(_) => STRATEGIC_MERGE_PATCH,
            Self::JsonPatch(_) => JSON_PATCH,
            Self::Apply(_) => APPLY_PATCH,
        }
    }

    /// False for a delete, and for a whole Lease with no `acquireTime`, such as a heartbeat.
    pub(crate) fn may_be_from_elector(&self) -> bool {
        match self {
            Self::Create(lease) | Self::Update(lease) => !lease["spec"]["acquireTime"].is_null(),
            Self::Delete(_) => false,
            _ => true,
        }
    }

    /// The name in the body of a create.
    pub(crate) fn created_name(&self) -> Option<&str> {
        let Self::Create(lease) = self else { return None };
        lease["metadata"]["name"].as_str()
    }
}

impl Write {
    /// The Lease that the client wants, given the `current` one. It has the `uid` and the
    /// `resourceVersion` that the client requires, if any, but these are not checked here.
    ///
    /// The spec is what an apiserver would store. Lists in the metadata may be merged differently.
    /// A delete gives a Lease with no spec.
    pub(crate) fn outcome(&self, current: Option<&Value>) -> Result<Value, Failure> {
        let mut lease = match (&self.change, current) {
            (Change::Create(lease) | Change::Update(lease), _) => return Ok(lease.clone()),
            (Change::Apply(_), None) => json!({}),
            (_, None) => return Err(Failure::not_found("the Lease does not exist")),
            (_, Some(current)) => current.clone(),
        };
        match &self.change {
            Change::Create(_) | Change::Update(_) => {}
            Change::MergePatch(patch) => json_patch::merge(&mut lease, patch),
            Change::StrategicMergePatch(patch) => {
                if has_directive(patch) || has_directive(&patch["spec"]) {
                    return Err(invalid_body("directives such as $patch are not supported here"));
                }
                json_patch::merge(&mut lease, patch);
            }
            Change::JsonPatch(patch) => {
                let copies = patch.iter().filter(|op| matches!(op, PatchOperation::Copy(_)));
                if copies.count() > MAX_COPIES {
                    return Err(invalid_body(format_args!("it has over {MAX_COPIES} copies")));
                }
                json_patch::patch(&mut lease, patch).map_err(Failure::invalid)?;
            }
            Change::Apply(patch) => {
                self.remove_applied_fields(&mut lease);
                json_patch::merge(&mut lease, patch);
            }
            Change::Delete(options) => {
                let preconditions = options.preconditions.clone().unwrap_or_default();
                json_patch::merge(&mut lease, &json!({"metadata": preconditions, "spec": null}));
            }
        }
        if !lease.is_object() {
            return Err(Failure::invalid("the patched Lease is not an object"));
        }
        Ok(lease)
    }

    /// Removes the fields of the spec that this write's manager has applied and no other manager
    /// owns. An apply keeps those only if it names them again.
    fn remove_applied_fields(&self, lease: &mut Value) {
        let managers = lease["metadata"]["managedFields"].as_array().cloned().unwrap_or_default();
        let is_ours = |entry: &Value| {
            entry["operation"] == "Apply"
                && entry["manager"].as_str() == self.options.field_manager.as_deref()
        };
        let Some(spec) = lease.get_mut("spec").and_then(Value::as_object_mut) else { return };
        spec.retain(|field, _| {
            let key = format!("f:{field}");
            let owns = |entry: &&Value| entry["fieldsV1"]["f:spec"].get(&key).is_some();
            let owners: Vec<_> = managers.iter().filter(owns).collect();
            !matches!(owners[..], [owner] if is_ours(owner))
        });
    }
}

/// Whether `patch` has a key such as `$patch` or `$retainKeys`.
fn has_directive(patch: &Value) -> bool {
    patch.as_object().is_some_and(|fields| fields.keys().any(|key| key.starts_with('$')))
}

fn decode_object<T: Serialize>(
    media_type: &str,
    body: &[u8],
    from_protobuf: fn(&[u8]) -> Result<T, protobuf::Error>,
) -> Result<Value, Failure> {
    match media_type {
        "" | JSON => parse_json(body).map(Value::Object),
        YAML => parse_yaml(body),
        PROTOBUF => {
            serde_json::to_value(from_protobuf(body).map_err(invalid_body)?).map_err(invalid_body)
        }
        _ => Err(Failure::unsupported_media_type(media_type)),
    }
}

fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(body).map_err(invalid_body)
}

fn parse_yaml(body: &[u8]) -> Result<Value, Failure> {
    serde_saphyr::from_slice(body).map(Value::Object).map_err(invalid_body)
}

fn invalid_body(error: impl fmt::Display) -> Failure {
    Failure::bad_request(format_args!("the body is not valid for this call on a Lease: {error}"))
}
