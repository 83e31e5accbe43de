//! Applies manifests, so that a test can run their containers as processes with the same RBAC.

use lab::{Cluster, User};
use serde_json::{Value, json};

/// Creates `namespace` and applies manifests with one Deployment, whose pods must meet the
/// restricted security standard. Returns its service account and its pod spec.
pub(crate) async fn deploy(cluster: &Cluster, namespace: &str, manifests: &str) -> (User, Value) {
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    let body = json!({"metadata": {"name": namespace, "labels": labels}});
    cluster.api().post("/api/v1/namespaces", &body).await.ok();
    let objects: Vec<Value> = serde_saphyr::from_multiple(manifests).unwrap();
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    let pod = deployment["spec"]["template"]["spec"].clone();
    let user =
        cluster.service_account(namespace, pod["serviceAccountName"].as_str().unwrap()).await;

    let file = cluster.sandbox.write("manifests.yaml", manifests);
    let admin = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let args = ["apply", "--server-side", "--warnings-as-errors", "-f", file.to_str().unwrap()];
    let applied = cluster.kubectl(&admin, &args).await;
    assert!(applied.status.success(), "{}", String::from_utf8_lossy(&applied.stderr));
    (user, pod)
}

/// A container's flags, without those that name the pod's own ports and paths.
pub(crate) fn portable_args(container: &Value) -> Vec<&str> {
    let local = ["--admin-listen", "--app-health-url", "--gate-url", "--kubeconfig", "--state-dir"];
    let args = container["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap());
    args.filter(|arg| arg.starts_with("--") && !local.iter().any(|flag| arg.starts_with(flag)))
        .collect()
}
