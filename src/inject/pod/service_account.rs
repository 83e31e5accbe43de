//! Shows the controller the sidecar's CA at the service account's path, and a live token beside it.
//!
//! Mounting one file over `ca.crt` would not last: the kubelet replaces all of a volume's files
//! when it rotates the token, and the mount goes with them. So the sidecar's state folder takes
//! the volume's place, the volume moves aside, and links lead to its other files.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use super::names::STATE_DIR;

/// Where every client looks.
pub(super) const PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Where the controller has the real volume instead.
pub(super) const MOVED_PATH: &str = "/var/run/secrets/writegate.io/serviceaccount";
/// The name of [`volume`].
pub(super) const VOLUME: &str = "writegate-token";

/// The rest of a path that is at or below [`PATH`]. `/var/run` is usually a link to `/run`.
pub(super) fn relative(path: &str) -> Option<&Path> {
    let folders = [PATH, PATH.trim_start_matches("/var")];
    folders.into_iter().find_map(|folder| Path::new(path).strip_prefix(folder).ok())
}

/// The volume that the apiserver would have mounted, had it found the path free.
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

/// Makes the links. Runs in the sidecar, before the kubelet lets the controller start.
pub(crate) fn link() -> io::Result<()> {
    for entry in fs::read_dir(PATH)? {
        let name = entry?.file_name();
        // The kubelet's own bookkeeping begins with two dots.
        if name == "ca.crt" || name.as_encoded_bytes().starts_with(b"..") {
            continue;
        }
        let link = Path::new(STATE_DIR).join(&name);
        match symlink(Path::new(MOVED_PATH).join(&name), link) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
