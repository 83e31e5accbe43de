//! Why a pod cannot be injected.

use serde_json::Value;

use super::names::LABEL;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the label {LABEL} is {0}; write \"true\" or \"false\"")]
    Label(Value),
    #[error("the annotation {key:?} {problem}")]
    Annotation { key: String, problem: String },
    #[error(
        "the pod is labelled {LABEL}, but has no controller, or no credentials for it; set \
         automountServiceAccountToken: true, or name the controller in writegate.io/container"
    )]
    NoController,
    #[error(
        "this looks like a static pod, which can have no service account; give the controller \
         --kubeconfig, or set serviceAccountName if the pod is not static"
    )]
    StaticPod,
    #[error("the container {name:?} {problem}")]
    Container { name: String, problem: String },
    #[error("the pod already has a container or volume named {0:?}; rename or remove it")]
    NameTaken(String),
    #[error("the sidecar runs on Linux only; remove the label {LABEL} from this Windows pod")]
    Windows,
    #[error("{path} is not {expected}; check its indentation")]
    Shape { path: String, expected: &'static str },
}
