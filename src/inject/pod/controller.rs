//! Learns how a controller finds its cluster, and points each of those ways at the sidecar.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    annotations::SidecarRequest,
    command_line,
    error::Error,
    json::{edit_list, list, name, text},
    names::{HOST_VARIABLE, KUBECONFIG_VARIABLE, PORT_VARIABLE, STATE_DIR},
    record::{ContainerChanges, TokenVolume},
    service_account,
};

/// A container that is about to be gated.
pub(super) struct Controller<'a> {
    pub(super) spec: &'a Value,
    pub(super) container: &'a Value,
    pub(super) credentials: Credentials<'a>,
}

/// Where the cluster's address and credentials come from. The sidecar takes them over.
pub(super) enum Credentials<'a> {
    ServiceAccount {
        /// Of the volume at the standard path, whether it is there already or we add it.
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

impl<'a> Controller<'a> {
    pub(super) fn inspect(
        spec: &'a Value,
        request: &SidecarRequest,
        may_add_token: bool,
    ) -> Result<Self, Error> {
        let refuse = |problem| Error::Container { name: request.container.clone(), problem };
        let container = (list(spec, "containers").iter())
            .find(|container| name(container) == request.container)
            .ok_or_else(|| refuse("is not in the pod".to_owned()))?;
        let inspect = || {
            check_mounts(container)?;
            check_root_ca(container)?;
            check_other_kubeconfigs(container)?;
            match kubeconfig(spec, container)? {
                Some(upstream) => Ok(upstream),
                None => service_account(spec, container, may_add_token),
            }
        };
        Ok(Self { spec, container, credentials: inspect().map_err(refuse)? })
    }

    /// The container as it is behind the sidecar, and the way back.
    pub(super) fn redirect(self, sidecar: &str, port: u16) -> (Value, ContainerChanges) {
        let mut container = self.container.clone();
        let mut changes = ContainerChanges {
            container: name(&container).to_owned(),
            sidecar: sidecar.to_owned(),
            port,
            ..ContainerChanges::default()
        };
        edit_list(&mut container, "env", |env| {
            for ours in variables(port) {
                // Of two entries with one name, the last counts.
                match env.iter_mut().rfind(|theirs| name(theirs) == name(&ours)) {
                    Some(theirs) => changes.env.push(std::mem::replace(theirs, ours)),
                    None => env.push(ours),
                }
            }
        });
        command_line::rewrite(&mut container, |theirs| {
            changes.kubeconfigs.push(theirs.to_owned());
            Some(generated_kubeconfig())
        });
        let state = |path| json!({"name": sidecar, "mountPath": path, "readOnly": true});
        edit_list(&mut container, "volumeMounts", |mounts| {
            // A kubeconfig may lead to another cluster, which must not be sent this one's token.
            // So then the CA stays, and an in-cluster client fails to verify the sidecar.
            if let Credentials::ServiceAccount { mount, token } = self.credentials {
                let mut moved = mount.clone();
                moved["mountPath"] = service_account::MOVED_PATH.into();
                match mounts.iter_mut().find(|other| **other == mount) {
                    Some(theirs) => *theirs = moved,
                    None => mounts.push(moved),
                }
                mounts.push(state(service_account::PATH));
                changes.token = Some(token);
            }
            mounts.push(state(STATE_DIR));
        });
        (container, changes)
    }
}

/// Undoes [`Controller::redirect`], except where somebody has since replaced a value of ours.
pub(super) fn restore(container: &mut Value, changes: &ContainerChanges) {
    edit_list(container, "env", |env| {
        for ours in variables(changes.port) {
            let Some(index) = env.iter().rposition(|entry| *entry == ours) else { continue };
            let theirs = changes.env.iter().find(|theirs| name(theirs) == name(&ours));
            env.splice(index..=index, theirs.cloned());
        }
    });
    let mut kubeconfigs = changes.kubeconfigs.iter().cloned();
    command_line::rewrite(container, |path| {
        (path == generated_kubeconfig()).then(|| kubeconfigs.next())?
    });
    edit_list(container, "volumeMounts", |mounts| {
        mounts.retain(|mount| name(mount) != changes.sidecar);
        let moved = mounts.iter().position(|m| m["mountPath"] == service_account::MOVED_PATH);
        match (moved, &changes.token) {
            (Some(index), Some(TokenVolume::Added)) => drop(mounts.remove(index)),
            (Some(index), Some(TokenVolume::MovedFrom(path))) => {
                mounts[index]["mountPath"] = json!(path)
            }
            _ => {}
        }
    });
}

fn variables(port: u16) -> [Value; 3] {
    [
        json!({"name": HOST_VARIABLE, "value": "127.0.0.1"}),
        json!({"name": PORT_VARIABLE, "value": port.to_string()}),
        json!({"name": KUBECONFIG_VARIABLE, "value": generated_kubeconfig()}),
    ]
}

fn generated_kubeconfig() -> String {
    format!("{STATE_DIR}/kubeconfig")
}

fn mount_paths(container: &Value) -> impl Iterator<Item = (&Value, &str)> {
    list(container, "volumeMounts").iter().map(|mount| (mount, text(mount, "mountPath")))
}

fn check_mounts(container: &Value) -> Result<(), String> {
    let is_reserved = |path| {
        [STATE_DIR, service_account::MOVED_PATH]
            .iter()
            .any(|ours| Path::new(path).starts_with(ours))
    };
    match mount_paths(container).find(|&(_, path)| is_reserved(path)) {
        Some((_, path)) => {
            Err(format!("has a volume at {path:?}, which the sidecar needs; move it"))
        }
        None => Ok(()),
    }
}

fn runs(container: &Value, program: &str) -> bool {
    let mut words = command_line::words(container).flat_map(str::split_whitespace);
    let image = text(container, "image").rsplit('/').next().unwrap_or_default();
    words.any(|word| word.rsplit('/').next() == Some(program)) || image.starts_with(program)
}

/// Refuses the well-known ways to name a kubeconfig that are not redirected.
fn check_other_kubeconfigs(container: &Value) -> Result<(), String> {
    const FLAGS: [&str; 5] =
        ["kube-config", "kube-config-path", "kubeconfig-path", "kubeconfig-file", "kubeConfig"];
    let (generated, value) = (generated_kubeconfig(), |flag| command_line::flag(container, flag));
    // With --config, kube-scheduler ignores --kubeconfig and takes the path from that file.
    let in_file = runs(container, "kube-scheduler") && value("kubeconfig").is_some();
    let mut flags = FLAGS.into_iter().chain(in_file.then_some("config"));
    match flags.find(|flag| value(flag).is_some_and(|path| path != generated)) {
        Some(flag) => Err(format!(
            "finds its kubeconfig through --{flag}, and would go round the sidecar; name \
             {generated} there, and the real file in KUBECONFIG rather than --kubeconfig"
        )),
        None => Ok(()),
    }
}

/// kube-controller-manager publishes a CA to every namespace: by default, the one that it trusts.
fn check_root_ca(container: &Value) -> Result<(), String> {
    const PROGRAM: &str = "kube-controller-manager";
    if !runs(container, PROGRAM) {
        return Ok(());
    }
    match command_line::flag(container, "root-ca-file") {
        Some(file) if service_account::relative(file).is_none() => Ok(()),
        _ => Err(format!(
            "runs {PROGRAM}, which would publish the sidecar's CA to the whole cluster; give it \
             --root-ca-file, with the cluster's CA in a file outside the service account's folder"
        )),
    }
}

fn kubeconfig<'a>(spec: &Value, container: &'a Value) -> Result<Option<Credentials<'a>>, String> {
    if command_line::is_in_script(container) {
        return Err(
            "names a kubeconfig inside a script or a variable, where it would go round the \
             sidecar; take the path out of there, and set KUBECONFIG in its env"
                .to_owned(),
        );
    }
    let flag = command_line::flag(container, "kubeconfig");
    let variable = list(container, "env").iter().rfind(|entry| name(entry) == KUBECONFIG_VARIABLE);
    let paths: Vec<_> = match (flag, variable) {
        (Some(path), _) => vec![path],
        (None, Some(variable)) if variable["valueFrom"].is_object() => {
            return Err("takes KUBECONFIG from valueFrom; write the path as its value".to_owned());
        }
        (None, Some(variable)) => {
            text(variable, "value").split(':').filter(|path| !path.is_empty()).collect()
        }
        (None, None) => Vec::new(),
    };
    let mut root_only = false;
    for path in &paths {
        let mount = mount_paths(container)
            .filter(|(_, folder)| Path::new(path).starts_with(folder))
            .max_by_key(|(_, folder)| folder.len())
            .filter(|(mount, _)| mount["subPathExpr"].is_null());
        let Some((mount, _)) = mount else {
            return Err(format!(
                "uses the kubeconfig {path:?}, which the sidecar cannot read; give the absolute \
                 path of a file on a volume, mounted without subPathExpr"
            ));
        };
        root_only |= (list(spec, "volumes").iter())
            .any(|volume| name(volume) == name(mount) && is_root_only(spec, volume));
    }
    Ok((!paths.is_empty()).then_some(Credentials::Kubeconfig { flag, root_only }))
}

fn is_root_only(spec: &Value, volume: &Value) -> bool {
    let is_private = |source| volume[source]["defaultMode"].as_u64().is_some_and(|m| m & 0o4 == 0);
    let has_group = spec["securityContext"]["fsGroup"].is_number();
    volume["hostPath"].is_object()
        || (!has_group && ["secret", "configMap", "projected"].into_iter().any(is_private))
}

fn service_account(
    spec: &Value,
    container: &Value,
    may_add: bool,
) -> Result<Credentials<'static>, String> {
    let mut mounts = mount_paths(container)
        .filter_map(|(mount, path)| Some((mount, path, service_account::relative(path)?)));
    match (mounts.next(), mounts.next()) {
        (Some((mount, path, below)), None) if below.as_os_str().is_empty() => {
            let token = TokenVolume::MovedFrom(path.to_owned());
            Ok(Credentials::ServiceAccount { mount: mount.clone(), token })
        }
        (Some(_), _) => Err(format!(
            "mounts single files into {}; mount one volume there instead",
            service_account::PATH
        )),
        (None, _) if may_add && spec["automountServiceAccountToken"] != false => {
            let (name, path) = (service_account::VOLUME, service_account::PATH);
            let mount = json!({"name": name, "mountPath": path, "readOnly": true});
            Ok(Credentials::ServiceAccount { mount, token: TokenVolume::Added })
        }
        (None, _) => Err("has no credentials for the sidecar to use; set \
                          automountServiceAccountToken: true, or give it --kubeconfig or KUBECONFIG"
            .to_owned()),
    }
}
