//! A Lease's name, and the calls on a Lease that the proxy hands to another task.

mod change;

use std::{fmt, str::FromStr};

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;

pub(crate) use self::change::{Change, Write, WriteOptions};
use super::status::Failure;

/// Where kubelets keep the Leases that they renew as heartbeats.
pub(crate) const NODE_LEASE_NAMESPACE: &str = "kube-node-lease";
/// The parts of `metadata` that a client sets, apart from the name.
const CLIENT_METADATA: [&str; 4] = ["labels", "annotations", "ownerReferences", "finalizers"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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

/// One request for a Lease, and where its answer goes.
#[derive(Debug)]
pub(crate) struct LeaseCall {
    /// `None` for a read.
    pub(crate) write: Option<Write>,
    pub(crate) answer: oneshot::Sender<LeaseAnswer>,
}

/// A [`Failure`] is a refusal of our own. The apiserver's refusals are responses.
pub(crate) type LeaseAnswer = Result<LeaseResponse, Failure>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LeaseResponse {
    pub(crate) status: StatusCode,
    /// A Lease or a `Status`.
    pub(crate) body: Value,
}

impl LeaseResponse {
    pub(crate) fn ok(body: Value) -> Self {
        Self { status: StatusCode::OK, body }
    }
}

/// Whether two Leases have the same labels, annotations, owners and finalizers.
pub(crate) fn has_same_metadata(one: &Value, other: &Value) -> bool {
    CLIENT_METADATA.iter().all(|key| one["metadata"][key] == other["metadata"][key])
}

/// The merge patch that takes the labels, annotations, owners and finalizers of one Lease to those of
/// another.
pub(crate) fn metadata_patch(before: &Value, after: &Value) -> Value {
    let mut metadata = Map::new();
    for key in CLIENT_METADATA {
        let (old, new) = (&before["metadata"][key], &after["metadata"][key]);
        if old == new {
            continue;
        }
        let mut patch = new.clone();
        if let (Some(old), Some(patch)) = (old.as_object(), patch.as_object_mut()) {
            patch.retain(|name, value| old.get(name) != Some(value));
            let removed = old.keys().filter(|name| new.get(name).is_none());
            patch.extend(removed.map(|name| (name.clone(), Value::Null)));
        }
        metadata.insert(key.to_owned(), patch);
    }
    json!({"metadata": metadata})
}
