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
        "the pod is labelled {LABEL} but names no Lease; add the annotation \
         writegate.io/controller-lease, or writegate.io/lease if it has no election of its own"
    )]
    NoLease,
    #[error("the container {name:?} {problem}")]
    Container { name: String, problem: String },
    #[error("the pod already has a container or volume named {0:?}; rename or remove it")]
    NameTaken(String),
    #[error("the sidecar runs on Linux only; remove the label {LABEL} from this Windows pod")]
    Windows,
    #[error("{path} is not {expected}; check its indentation")]
    Shape { path: String, expected: &'static str },
}
