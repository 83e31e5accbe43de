//! Replaces the `ca.crt` in the controller's service account folder, while its token keeps rotating.
//!
//! Mounting one file over `ca.crt` would not last: the kubelet replaces all of a volume's files
//! when it rotates the token, which removes such a mount. So the real volume is mounted at another
//! path, and a folder of symbolic links at the standard one. They lead to the sidecar's `ca.crt`,
//! and to the real volume's other files.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use serde_json::{Value, json};

use super::names::STATE_DIR;
pub(super) use crate::k8s::kubeconfig::SERVICE_ACCOUNT as PATH;
use crate::support::state_dir::CA_FILE;

/// Where the real volume is mounted in an injected controller.
pub(super) const MOVED_PATH: &str = "/var/run/secrets/writegate.io/serviceaccount";
/// The name of [`volume`].
pub(super) const VOLUME: &str = "writegate-token";
/// The folder of links, inside the state folder.
///
/// The state folder itself is sticky and writable by all, like `/tmp`. With `fs.protected_symlinks`,
/// which most nodes have, only the sidecar's user may follow a link that is directly in it.
pub(super) const LINKS: &str = "serviceaccount";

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
    let state = Path::new(STATE_DIR);
    let links = state.join(LINKS);
    ignore_already_exists(create_public_folder(&links))?;
    for entry in fs::read_dir(PATH)? {
        let name = entry?.file_name();
        // Names that begin with two dots are the kubelet's, for swapping the files atomically.
        if name != CA_FILE && !name.as_encoded_bytes().starts_with(b"..") {
            let target = Path::new(MOVED_PATH).join(&name);
            ignore_already_exists(symlink(&target, links.join(&name)))?;
            // Stored manifests from 0.2.0 mount the state folder itself as the service account's.
            ignore_already_exists(symlink(&target, state.join(&name)))?;
        }
    }
    ignore_already_exists(symlink(state.join(CA_FILE), links.join(CA_FILE)))
}

/// Creates a folder that a controller of any user can enter, whatever the umask.
fn create_public_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

/// The folder and its links exist already if the sidecar has been restarted.
fn ignore_already_exists(created: io::Result<()>) -> io::Result<()> {
    match created {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}
