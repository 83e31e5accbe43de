//! Finds out how a controller reaches its cluster: by its service account, or by a kubeconfig.
//!
//! An error here is text that continues the sentence "the container NAME …".

use std::path::Path;

use serde_json::{Value, json};

use super::{
    command_line,
    json::{list, name, text},
    names::{GENERATED_KUBECONFIG, KUBECONFIG_VARIABLE, STATE_DIR},
    record::TokenVolume,
    service_account,
};

/// Where a controller gets the cluster's address and its credentials. The sidecar uses the same.
pub(super) enum Credentials<'a> {
    ServiceAccount {
        /// The mount at the standard path, whether the container has it already or we add it.
        mount: Value,
        token: TokenVolume,
    },
    Kubeconfig {
        /// The value of `--kubeconfig`; without one, `KUBECONFIG` applies.
        flag: Option<&'a str>,
        /// Whether the file may be one that only root can read.
        root_only: bool,
    },
}

impl<'a> Credentials<'a> {
    /// Fails if the container cannot safely be pointed at a sidecar.
    pub(super) fn find(
        spec: &Value,
        container: &'a Value,
        may_add_token: bool,
    ) -> Result<Self, String> {
        check_reserved_paths(container)?;
        check_root_ca(container)?;
        check_unsupported_kubeconfigs(container)?;

        let flag = command_line::flag(container, "kubeconfig");
        let paths = match flag {
            Some(path) => vec![path],
            None => kubeconfig_variable_paths(container)?,
        };
        if paths.is_empty() {
            return from_service_account(spec, container, may_add_token);
        }
        let mut root_only = false;
        for path in paths {
            let mount = kubeconfig_mount(container, path)?;
            let mut volumes = list(spec, "volumes").iter();
            root_only |= volumes.any(|v| name(v) == name(mount) && may_be_root_only(spec, v));
        }
        Ok(Self::Kubeconfig { flag, root_only })
    }
}

/// Whether `container` has credentials for some cluster. One that has none is no controller.
pub(super) fn can_reach_a_cluster(spec: &Value, container: &Value, may_add_token: bool) -> bool {
    let mut mounts = list(container, "volumeMounts").iter();
    (may_add_token && spec["automountServiceAccountToken"] != false)
        || mounts.any(|mount| service_account::contains(mount_path(mount)))
        || command_line::flag(container, "kubeconfig").is_some()
        || command_line::names_kubeconfig_indirectly(container)
        || kubeconfig_variable_paths(container) != Ok(Vec::new())
}

/// Refuses a container that has a volume where the injection mounts one.
fn check_reserved_paths(container: &Value) -> Result<(), String> {
    const RESERVED: [&str; 2] = [STATE_DIR, service_account::MOVED_PATH];
    for path in list(container, "volumeMounts").iter().map(mount_path) {
        if RESERVED.iter().any(|reserved| Path::new(path).starts_with(reserved)) {
            return Err(format!("has a volume at {path:?}, which the sidecar needs; move it"));
        }
    }
    Ok(())
}

/// kube-controller-manager publishes a CA to every namespace. Without `--root-ca-file` that is the
/// CA which it trusts, and behind a sidecar it trusts the sidecar's.
fn check_root_ca(container: &Value) -> Result<(), String> {
    const PROGRAM: &str = "kube-controller-manager";
    if !runs(container, PROGRAM) {
        return Ok(());
    }
    match command_line::flag(container, "root-ca-file") {
        Some(file) if !service_account::contains(file) => Ok(()),
        _ => Err(format!(
            "runs {PROGRAM}, which would publish the sidecar's CA to the whole cluster; give it \
             --root-ca-file, with the cluster's CA in a file outside the service account's folder"
        )),
    }
}

/// Refuses the well-known ways to name a kubeconfig that the injection does not redirect.
fn check_unsupported_kubeconfigs(container: &Value) -> Result<(), String> {
    let mut flags =
        vec!["kube-config", "kube-config-path", "kubeconfig-path", "kubeconfig-file", "kubeConfig"];
    // With --config, kube-scheduler ignores --kubeconfig and takes the path from that file.
    if runs(container, "kube-scheduler") && command_line::flag(container, "kubeconfig").is_some() {
        flags.push("config");
    }
    for flag in flags {
        if command_line::flag(container, flag).is_some_and(|path| path != GENERATED_KUBECONFIG) {
            return Err(format!(
                "finds its kubeconfig through --{flag}, and would go round the sidecar; name \
                 {GENERATED_KUBECONFIG} there, and the real file in KUBECONFIG rather than \
                 --kubeconfig"
            ));
        }
    }
    if command_line::names_kubeconfig_indirectly(container) {
        let problem = "names a kubeconfig inside a script or a variable, where it would go round \
                       the sidecar; take the path out of there, and set KUBECONFIG in its env";
        return Err(problem.to_owned());
    }
    Ok(())
}

/// Whether the container's command line or image names `program`.
pub(super) fn runs(container: &Value, program: &str) -> bool {
    let mut words = command_line::words(container).flat_map(str::split_whitespace);
    words.any(|word| base_name(word) == program)
        || base_name(text(container, "image")).starts_with(program)
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn mount_path(mount: &Value) -> &str {
    text(mount, "mountPath")
}

/// The files that the container's `KUBECONFIG` lists.
fn kubeconfig_variable_paths(container: &Value) -> Result<Vec<&str>, String> {
    let variable = list(container, "env").iter().rfind(|entry| name(entry) == KUBECONFIG_VARIABLE);
    let Some(variable) = variable else { return Ok(Vec::new()) };
    if variable["valueFrom"].is_object() {
        return Err("takes KUBECONFIG from valueFrom; write the path as its value".to_owned());
    }
    Ok(text(variable, "value").split(':').filter(|path| !path.is_empty()).collect())
}

/// The innermost mount that holds the kubeconfig at `path`, if the sidecar can mount it too.
fn kubeconfig_mount<'a>(container: &'a Value, path: &str) -> Result<&'a Value, String> {
    let innermost = list(container, "volumeMounts")
        .iter()
        .filter(|mount| Path::new(path).starts_with(mount_path(mount)))
        .max_by_key(|mount| mount_path(mount).len());
    match innermost {
        Some(mount) if mount["subPathExpr"].is_null() => Ok(mount),
        _ => Err(format!(
            "uses the kubeconfig {path:?}, which the sidecar cannot read; give the absolute path \
             of a file on a volume, mounted without subPathExpr"
        )),
    }
}

/// Whether it may take root to read the files on `volume`.
fn may_be_root_only(spec: &Value, volume: &Value) -> bool {
    const READABLE_BY_OTHERS: u64 = 0o004;
    if volume["hostPath"].is_object() {
        return true;
    }
    // The kubelet makes the files readable by the fsGroup, to which every container belongs.
    if spec["securityContext"]["fsGroup"].is_number() {
        return false;
    }
    let sources = ["secret", "configMap", "projected"].into_iter();
    let mut modes = sources.filter_map(|source| volume[source]["defaultMode"].as_u64());
    modes.any(|mode| mode & READABLE_BY_OTHERS == 0)
}

fn from_service_account(
    spec: &Value,
    container: &Value,
    may_add_token: bool,
) -> Result<Credentials<'static>, String> {
    let mounts: Vec<&Value> = list(container, "volumeMounts")
        .iter()
        .filter(|mount| service_account::contains(mount_path(mount)))
        .collect();
    match mounts[..] {
        [mount] if service_account::is_folder(mount_path(mount)) => {
            let token = TokenVolume::MovedFrom(mount_path(mount).to_owned());
            Ok(Credentials::ServiceAccount { mount: mount.clone(), token })
        }
        [] if may_add_token && spec["automountServiceAccountToken"] != false => {
            let mount = json!({
                "name": service_account::VOLUME,
                "mountPath": service_account::PATH,
                "readOnly": true,
            });
            Ok(Credentials::ServiceAccount { mount, token: TokenVolume::Added })
        }
        [] => {
            let problem = "has no credentials for the sidecar to use; set \
                           automountServiceAccountToken: true, or give it --kubeconfig or KUBECONFIG";
            Err(problem.to_owned())
        }
        _ => Err(format!(
            "mounts single files into {}; mount one volume there instead",
            service_account::PATH
        )),
    }
}
