//! The `writegate.io/injected` annotation, which records how to undo an injection.
//!
//! Users keep injected manifests, so the JSON form of these types must not change.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::error::Error;

pub(super) const KEY: &str = "writegate.io/injected";
const VERSION: u64 = 1;
/// For a pod with freezing, which a release that knows only version 1 could not undo.
const VERSION_WITH_FREEZING: u64 = 2;

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Record {
    version: u64,
    #[serde(rename = "gates")]
    pub(super) containers: Vec<ContainerChanges>,
    /// If the injection set `shareProcessNamespace`: that field as it was, in a mapping of its own.
    #[serde(
        rename = "beforeShareProcessNamespace",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    pub(super) before_sharing_processes: Option<Value>,
}

/// What was done to one controller's container.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ContainerChanges {
    pub(super) container: String,
    /// The name of both the sidecar and its volume.
    pub(super) sidecar: String,
    /// The port of the sidecar's proxy.
    pub(super) port: u16,
    /// The environment entries that were overwritten.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) env: Vec<Value>,
    /// The values of `--kubeconfig` that were overwritten.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) kubeconfigs: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) token: Option<TokenVolume>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) freeze: Option<FreezeChanges>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub(super) struct FreezeChanges {
    /// For each kind of probe that was replaced, its action and its timeout.
    pub(super) probes: Map<String, Value>,
}

/// Where the controller's service account volume came from.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum TokenVolume {
    /// The injection added the volume.
    Added,
    /// The container already had it, mounted at this path.
    MovedFrom(String),
}

impl ContainerChanges {
    pub(super) fn added_token(&self) -> bool {
        self.token == Some(TokenVolume::Added)
    }
}

impl Record {
    pub(super) fn new() -> Self {
        Self { version: VERSION, containers: Vec::new(), before_sharing_processes: None }
    }

    pub(super) fn add(&mut self, changes: ContainerChanges) {
        if changes.freeze.is_some() {
            self.version = VERSION_WITH_FREEZING;
        }
        self.containers.push(changes);
    }

    pub(super) fn added_token(&self) -> bool {
        self.containers.iter().any(ContainerChanges::added_token)
    }

    pub(super) fn is_on(pod: &Value) -> bool {
        pod["metadata"]["annotations"].get(KEY).is_some()
    }

    /// The record of a pod that has just been injected.
    pub(super) fn read(pod: &Value) -> Option<Self> {
        serde_json::from_str(pod["metadata"]["annotations"][KEY].as_str()?).ok()
    }

    /// Removes the record from a pod, and returns it.
    pub(super) fn take(pod: &mut Value) -> Result<Option<Self>, Error> {
        let Some(Value::Object(annotations)) = pod.pointer_mut("/metadata/annotations") else {
            return Ok(None);
        };
        let Some(value) = annotations.shift_remove(KEY) else { return Ok(None) };
        if annotations.is_empty()
            && let Some(metadata) = pod["metadata"].as_object_mut()
        {
            metadata.shift_remove("annotations");
        }
        match serde_json::from_str::<Self>(value.as_str().unwrap_or_default()) {
            Ok(record) if [VERSION, VERSION_WITH_FREEZING].contains(&record.version) => {
                Ok(Some(record))
            }
            _ => {
                let problem = "was edited, or written by a newer writegate; start again from the \
                               manifest as it was before injection";
                Err(Error::Annotation { key: KEY.to_owned(), problem: problem.to_owned() })
            }
        }
    }

    /// Adds the record to a pod whose `metadata.annotations` is a mapping, or is absent.
    pub(super) fn write(&self, pod: &mut Value) {
        pod["metadata"]["annotations"][KEY] = json!(self).to_string().into();
    }
}
