//! What the caller decides about an injection, as opposed to what the pod asks for.

use serde_json::Value;

/// The settings that apply to every sidecar.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) image: String,
    pub(crate) image_pull_policy: String,
    /// A container's `resources`.
    pub(crate) resources: Value,
    /// Flags of `writegate proxy`, each in one word. A pod's own flag of the same name wins.
    pub(crate) args: Vec<String>,
    /// Entries for a container's `env`.
    pub(crate) env: Vec<Value>,
    pub(crate) check_proxy_args: CheckProxyArgs,
}

/// Returns the reason why `writegate proxy` would not start with these arguments, if there is one.
pub(crate) type CheckProxyArgs = fn(&[String]) -> Result<(), String>;

/// When the injection happens, which decides whether the pod has its token volume yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// In a manifest, before the apiserver has seen the pod.
    Manifest,
    /// In the webhook, after the apiserver has mounted a token into each container that gets one.
    Admission,
}
