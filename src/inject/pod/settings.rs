//! What the caller decides about an injection, as opposed to what the pod asks for.

use serde_json::Value;

/// What all sidecars have in common.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) image: String,
    pub(crate) image_pull_policy: String,
    /// A container's `resources`.
    pub(crate) resources: Value,
    pub(crate) check_proxy_args: CheckProxyArgs,
}

/// Returns the reason why `writegate proxy` would not start with these arguments, if there is one.
pub(crate) type CheckProxyArgs = fn(&[String]) -> Result<(), String>;

/// How far a pod has come on its way to a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// As it was written.
    Manifest,
    /// In the apiserver, which has mounted the service account if the pod is to have one.
    Admission,
}
