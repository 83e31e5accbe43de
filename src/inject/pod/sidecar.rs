//! The sidecar's container.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{
    annotations::SidecarRequest,
    controller::{Controller, Credentials},
    error::Error,
    json::{self, edit_list, list, text},
    names::{HOST_VARIABLE, KUBECONFIG_VARIABLE, PORT_VARIABLE, STATE_DIR},
    ports::Ports,
    service_account,
    settings::Settings,
};

const NAMESPACE_VARIABLE: &str = "WRITEGATE_POD_NAMESPACE";
/// The image's own user.
const USER: u64 = 65532;

/// The name of a pod's sidecar number `index`, and of its volume and metrics port.
pub(super) fn name(index: usize) -> String {
    match index {
        0 => "writegate".to_owned(),
        _ => format!("writegate-{}", index + 1),
    }
}

pub(super) fn container(
    name: &str,
    settings: &Settings,
    request: &SidecarRequest,
    controller: &Controller,
    ports: Ports,
) -> Result<Value, Error> {
    let probe = |path, period, failures| {
        let mut get = json!({"path": path, "port": ports.admin, "scheme": "HTTP"});
        if ports.host_network {
            get["host"] = "127.0.0.1".into();
        }
        json!({"httpGet": get, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures})
    };
    let mut sidecar = json!({
        "name": name,
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        // This is what makes an init container a sidecar: started first, and stopped last.
        "restartPolicy": "Always",
        "args": args(request, controller, ports)?,
        "env": env(controller, ports),
        "ports": if ports.host_network {
            // Declared so that the scheduler keeps two pods with the same ports apart.
            json!([{"containerPort": ports.proxy}, {"containerPort": ports.admin}])
        } else {
            json!([{"name": name, "containerPort": ports.admin}])
        },
        "volumeMounts": mounts(name, controller),
        "startupProbe": probe("/readyz", 1, 120),
        "livenessProbe": probe("/livez", 10, 3),
        "resources": settings.resources,
        "securityContext": security_context(controller),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    });
    // These may hold the apiserver's address, and we cannot look inside.
    edit_list(&mut sidecar, "envFrom", |sources| {
        sources.extend_from_slice(list(controller.container, "envFrom"));
    });
    if let Credentials::ServiceAccount { .. } = controller.credentials {
        let command = ["/writegate", "link-service-account"];
        sidecar["lifecycle"] = json!({"postStart": {"exec": {"command": command}}});
    }
    Ok(sidecar)
}

/// The apiserver and other webhooks fill in defaults, rewrite images and add credentials. None of
/// that is undone while the sidecar that a pod already has does the same job as a `fresh` one.
pub(super) fn keep_outside_changes(fresh: &mut Value, existing: &[Value]) {
    let does_the_job = |old: &&Value| {
        let has_all = |key| list(fresh, key).iter().all(|item| list(old, key).contains(item));
        ["name", "args", "restartPolicy"].iter().all(|key| old[key] == fresh[key])
            && ["env", "envFrom", "volumeMounts"].into_iter().all(has_all)
    };
    if let Some(old) = existing.iter().find(does_the_job) {
        *fresh = old.clone();
    }
}

fn args(
    request: &SidecarRequest,
    controller: &Controller,
    ports: Ports,
) -> Result<Vec<String>, Error> {
    let mut args = vec![
        "proxy".to_owned(),
        request.lease.argument(&format!("$({NAMESPACE_VARIABLE})")),
        format!("--listen=127.0.0.1:{}", ports.proxy),
        format!("--state-dir={STATE_DIR}"),
        "--shared-state".to_owned(),
    ];
    match (&controller.credentials, request.trust_cluster_ca.as_ref().filter(|trust| trust.value)) {
        (Credentials::ServiceAccount { .. }, None) => {}
        (Credentials::ServiceAccount { .. }, Some(_)) => {
            args.push(format!("--extra-ca-file={}/ca.crt", service_account::PATH));
        }
        (Credentials::Kubeconfig { flag, .. }, None) => {
            args.extend(flag.map(|path| format!("--kubeconfig={path}")));
        }
        (Credentials::Kubeconfig { .. }, Some(trust)) => {
            return Err(trust.refuse("does nothing for a controller with a kubeconfig; remove it"));
        }
    }
    // The kubelet would expand `$(NAME)`.
    args.extend(request.args.iter().map(|arg| arg.replace('$', "$$")));
    Ok(args)
}

/// The controller's variables that say how to reach the cluster, and those that they refer to.
fn env(controller: &Controller, ports: Ports) -> Vec<Value> {
    let mut wanted = HashSet::from([HOST_VARIABLE, PORT_VARIABLE, KUBECONFIG_VARIABLE]);
    wanted.extend(["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"]);
    let namespace = json!({"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}});
    if let Credentials::Kubeconfig { flag: Some(path), .. } = controller.credentials {
        wanted.extend(references(path));
    }
    // On the host's network, any other address would be open to all who can reach the node.
    let admin =
        format!("{}:{}", if ports.host_network { "127.0.0.1" } else { "0.0.0.0" }, ports.admin);
    // Not a flag, so that `writegate status` in this container finds it too.
    let mut env = vec![json!({"name": "WRITEGATE_ADMIN_LISTEN", "value": admin})];
    // A variable can refer only to earlier ones.
    for variable in list(controller.container, "env").iter().rev() {
        if wanted.contains(json::name(variable)) {
            wanted.extend(references(text(variable, "value")));
            env.push(variable.clone());
        }
    }
    env.push(json!({"name": NAMESPACE_VARIABLE, "valueFrom": namespace}));
    env.reverse();
    env
}

/// The variables that the kubelet would expand in `text`.
fn references(text: &str) -> impl Iterator<Item = &str> {
    text.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0))
}

fn mounts(name: &str, controller: &Controller) -> Vec<Value> {
    let mut mounts = vec![json!({"name": name, "mountPath": STATE_DIR})];
    let read_only = |theirs: &Value, path: &str| {
        let mut mount = json!({"name": theirs["name"], "mountPath": path, "readOnly": true});
        if let Some(sub_path) = theirs.get("subPath") {
            mount["subPath"] = sub_path.clone();
        }
        mount
    };
    match &controller.credentials {
        Credentials::ServiceAccount { mount, .. } => {
            mounts.push(read_only(mount, service_account::PATH))
        }
        // A kubeconfig may refer to keys and certificates on any of the controller's volumes.
        Credentials::Kubeconfig { .. } => mounts.extend(
            (list(controller.container, "volumeMounts").iter())
                .filter(|mount| mount["subPathExpr"].is_null())
                .map(|mount| read_only(mount, text(mount, "mountPath"))),
        ),
    }
    mounts
}

/// The sidecar runs as the controller's user, to read the same credentials. If that is root, it
/// follows only for a kubeconfig that nobody else may read.
fn security_context(controller: &Controller) -> Value {
    let theirs = |key| {
        [controller.container, controller.spec]
            .into_iter()
            .find_map(|at| at["securityContext"].get(key))
    };
    let needs_root =
        matches!(controller.credentials, Credentials::Kubeconfig { root_only: true, .. })
            && theirs("runAsNonRoot").is_none_or(|required| required != true);
    let user = match theirs("runAsUser").and_then(Value::as_u64) {
        None | Some(0) if needs_root => Some(0),
        Some(0) => Some(USER),
        user => user,
    };
    let mut context = json!({
        "runAsNonRoot": user != Some(0),
        "readOnlyRootFilesystem": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    if let Some(user) = user {
        context["runAsUser"] = user.into();
    }
    if let Some(group) = controller.container["securityContext"].get("runAsGroup") {
        context["runAsGroup"] = group.clone();
    }
    context
}
