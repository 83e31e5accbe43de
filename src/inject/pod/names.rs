//! The label, path and environment variables that several parts of the injection refer to.

/// The label by which a pod opts in.
pub(crate) const LABEL: &str = "writegate.io/inject";

/// Where the sidecar's state folder is mounted, in both the sidecar and the controller.
pub(crate) const STATE_DIR: &str = "/var/run/secrets/writegate.io/state";
/// The kubeconfig in [`STATE_DIR`] that leads to the sidecar.
pub(super) const GENERATED_KUBECONFIG: &str = "/var/run/secrets/writegate.io/state/kubeconfig";

pub(super) const HOST_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
pub(super) const PORT_VARIABLE: &str = "KUBERNETES_SERVICE_PORT";
pub(super) const KUBECONFIG_VARIABLE: &str = "KUBECONFIG";
