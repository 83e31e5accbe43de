//! Replaces the `ca.crt` in the controller's service account folder, while its token keeps rotating.
//!
//! Mounting one file over `ca.crt` would not last: the kubelet replaces all of a volume's files
//! when it rotates the token, which removes such a mount. So the real volume is mounted at another
//! path, and the sidecar's state folder at the standard one. The state folder holds the sidecar's
//! `ca.crt`, and symbolic links to the real volume's other files.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use super::names::STATE_DIR;
pub(super) use crate::k8s::kubeconfig::SERVICE_ACCOUNT as PATH;

/// Where the real volume is mounted in an injected controller.
pub(super) const MOVED_PATH: &str = "/var/run/secrets/writegate.io/serviceaccount";
/// The name of [`volume`].
pub(super) const VOLUME: &str = "writegate-token";

/// [`PATH`] by its other name: `/var/run` is usually a link to `/run`.
const RESOLVED_PATH: &str = "/run/secrets/kubernetes.io/serviceaccount";

/// Whether `path` is the service account's folder.
pub(super) fn is_folder(path: &str) -> bool {
    [PATH, RESOLVED_PATH].into_iter().any(|folder| Path::new(path) == Path::new(folder))
}

/// Whether `path` is the service account's folder, or inside it.
pub(super) fn contains(path: &str) -> bool {
    [PATH, RESOLVED_PATH].into_iter().any(|folder| Path::new(path).starts_with(folder))
}

/// The token volume that the apiserver adds to a pod. It leaves out a container that already has a
/// mount at [`PATH`], as an injected one does, so the injection adds the volume itself.
pub(super) fn volume() -> Value {
    let file = |name| json!([{"key": name, "path": name}]);
    let namespace = json!({"apiVersion": "v1", "fieldPath": "metadata.namespace"});
    json!({"name": VOLUME, "projected": {"defaultMode": 0o644, "sources": [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": file("ca.crt")}},
        {"configMap": {"name": "openshift-service-ca.crt", "items": file("service-ca.crt"), "optional": true}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": namespace}]}},
    ]}})
}

/// Makes the symbolic links. This is the sidecar's postStart hook, which the kubelet runs before it
/// starts the controller.
pub(crate) fn link() -> io::Result<()> {
    for entry in fs::read_dir(PATH)? {
        let name = entry?.file_name();
        // Names that begin with two dots are the kubelet's, for swapping the files atomically.
        if name == "ca.crt" || name.as_encoded_bytes().starts_with(b"..") {
            continue;
        }
        let link = Path::new(STATE_DIR).join(&name);
        // The link exists already if the sidecar has been restarted.
        if let Err(error) = symlink(Path::new(MOVED_PATH).join(&name), link)
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error);
        }
    }
    Ok(())
}
