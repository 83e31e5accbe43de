//! A Lease's name, and the calls on a Lease that are answered without the apiserver.

use std::{fmt, str::FromStr};

use json_patch::PatchOperation;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::DeleteOptions};
use serde_json::Value;
use tokio::sync::oneshot;

use super::{protobuf, status::Failure};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LeaseName {
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl LeaseName {
    pub(crate) fn collection_path(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.namespace)
    }

    pub(crate) fn path(&self) -> String {
        format!("{}/{}", self.collection_path(), self.name)
    }
}

impl FromStr for LeaseName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((namespace, name)) = text.split_once('/') else {
            return Err("write it as NAMESPACE/NAME".to_owned());
        };
        let is_label = |label: &str| {
            let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
            !label.is_empty() && label.trim_matches('-') == label && label.bytes().all(allowed)
        };
        if !is_label(namespace) || namespace.len() > 63 {
            return Err(format!("{namespace:?} is not a namespace; use a-z, 0-9 and '-'"));
        }
        if !name.split('.').all(is_label) || name.len() > 253 {
            return Err(format!("{name:?} is not a Lease's name; use a-z, 0-9, '-' and '.'"));
        }
        Ok(Self { namespace: namespace.to_owned(), name: name.to_owned() })
    }
}

impl fmt::Display for LeaseName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Tells a client's connections to the proxy apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConnectionId(pub(crate) u64);

/// What the proxy sends to the task that answers the calls on a Lease.
#[derive(Debug)]
pub(crate) enum LeaseMessage {
    Call {
        call: LeaseCall,
        answer: oneshot::Sender<LeaseAnswer>,
    },
    /// A connection that carried calls has closed.
    Disconnected(ConnectionId),
}

/// One request for a Lease.
#[derive(Debug)]
pub(crate) struct LeaseCall {
    /// `None` for a read.
    pub(crate) change: Option<Change>,
    pub(crate) dry_run: bool,
    pub(crate) connection: ConnectionId,
}

pub(crate) type LeaseAnswer = Result<Lease, Failure>;

/// A write to a Lease, in any of the forms that clients use.
#[derive(Debug)]
pub(crate) enum Change {
    Replace(Box<Lease>),
    /// A Lease's spec has no lists, so a strategic merge is a plain one.
    Merge(Value),
    Patch(json_patch::Patch),
}

impl Change {
    pub(crate) fn decode(content_type: &str, body: &[u8]) -> Result<Self, Failure> {
        match media_type(content_type).as_str() {
            "" | "application/json" => {
                serde_json::from_slice(body).map(Self::Replace).map_err(invalid_body)
            }
            "application/yaml" | "application/apply-patch+yaml" => {
                serde_saphyr::from_slice(body).map(Self::Replace).map_err(invalid_body)
            }
            "application/vnd.kubernetes.protobuf" => {
                protobuf::decode_lease(body).map(Box::new).map(Self::Replace).map_err(invalid_body)
            }
            "application/merge-patch+json" | "application/strategic-merge-patch+json" => {
                serde_json::from_slice(body).map(Self::Merge).map_err(invalid_body)
            }
            "application/json-patch+json" => {
                serde_json::from_slice(body).map(Self::Patch).map_err(invalid_body)
            }
            kind => Err(Failure::unsupported_media_type(kind)),
        }
    }

    /// The name in the body, if the body is a whole Lease.
    pub(crate) fn name(&self) -> Option<&str> {
        let Self::Replace(lease) = self else { return None };
        lease.metadata.name.as_deref()
    }

    /// The Lease that the client wants, given the `current` one.
    pub(crate) fn apply(self, current: &Lease) -> Result<Lease, Failure> {
        /// A `copy` can double the document, so a short patch could otherwise fill the memory.
        const MAX_COPIES: usize = 4;
        let mut document;
        match self {
            Self::Replace(lease) => return Ok(*lease),
            Self::Merge(patch) => {
                document = serde_json::to_value(current).map_err(invalid_body)?;
                json_patch::merge(&mut document, &patch);
            }
            Self::Patch(patch) => {
                let copies = patch.iter().filter(|op| matches!(op, PatchOperation::Copy(_)));
                if copies.count() > MAX_COPIES {
                    return Err(invalid_body(format_args!(
                        "it has more than {MAX_COPIES} copy operations"
                    )));
                }
                document = serde_json::to_value(current).map_err(invalid_body)?;
                json_patch::patch(&mut document, &patch).map_err(Failure::conflict)?;
            }
        }
        serde_json::from_value(document).map_err(invalid_body)
    }
}

/// Whether the `DeleteOptions` in `body` ask for a dry run.
pub(crate) fn is_dry_run_delete(content_type: &str, body: &[u8]) -> Result<bool, Failure> {
    let invalid = |error: &dyn fmt::Display| {
        Failure::bad_request(format_args!("the body is not valid DeleteOptions: {error}"))
    };
    let options: DeleteOptions = match media_type(content_type).as_str() {
        "" | "application/json" => serde_json::from_slice(body).map_err(|error| invalid(&error))?,
        "application/yaml" => serde_saphyr::from_slice(body).map_err(|error| invalid(&error))?,
        "application/vnd.kubernetes.protobuf" => {
            protobuf::decode_delete_options(body).map_err(|error| invalid(&error))?
        }
        kind => return Err(Failure::unsupported_media_type(kind)),
    };
    Ok(options.dry_run.is_some_and(|stages| !stages.is_empty()))
}

fn media_type(content_type: &str) -> String {
    content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

fn invalid_body(error: impl fmt::Display) -> Failure {
    Failure::bad_request(format_args!("the body is not a valid Lease or patch: {error}"))
}
