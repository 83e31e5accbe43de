//! The annotation in which an injection notes how to undo it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::error::Error;

pub(super) const KEY: &str = "writegate.io/injected";
const VERSION: u64 = 1;

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Record {
    version: u64,
    #[serde(rename = "gates")]
    pub(super) containers: Vec<ContainerChanges>,
}

/// What was done to one controller's container.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ContainerChanges {
    pub(super) container: String,
    /// The name of both the sidecar and its volume.
    pub(super) sidecar: String,
    pub(super) port: u16,
    /// The environment entries that were overwritten.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) env: Vec<Value>,
    /// The values of `--kubeconfig` that were overwritten.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) kubeconfigs: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) token: Option<TokenVolume>,
}

/// Where the service account's volume came from.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum TokenVolume {
    Added,
    MovedFrom(String),
}

impl ContainerChanges {
    pub(super) fn added_token(&self) -> bool {
        self.token == Some(TokenVolume::Added)
    }
}

impl Record {
    pub(super) fn new() -> Self {
        Self { version: VERSION, containers: Vec::new() }
    }

    pub(super) fn added_token(&self) -> bool {
        self.containers.iter().any(ContainerChanges::added_token)
    }

    pub(super) fn is_on(pod: &Value) -> bool {
        pod["metadata"]["annotations"].get(KEY).is_some()
    }

    /// Removes the record from a pod.
    pub(super) fn take(pod: &mut Value) -> Result<Option<Self>, Error> {
        let annotations = pod.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut);
        let Some(value) = annotations.and_then(|all| all.shift_remove(KEY)) else {
            return Ok(None);
        };
        let record = value.as_str().and_then(|text| serde_json::from_str::<Self>(text).ok());
        record.filter(|record| record.version == VERSION).map(Some).ok_or_else(|| {
            let problem = "was edited, or written by a newer writegate; start again from the \
                           manifest as it was before injection";
            Error::Annotation { key: KEY.to_owned(), problem: problem.to_owned() }
        })
    }

    /// Adds the record to a pod, which has annotations since it named a Lease.
    pub(super) fn write(&self, pod: &mut Value) {
        pod["metadata"]["annotations"][KEY] = json!(self).to_string().into();
    }
}
