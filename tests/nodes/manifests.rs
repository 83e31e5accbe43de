//! Applies the chart, so that a test can run its containers as processes with the same RBAC.

use lab::{Cluster, Sandbox, User};
use serde_json::{Value, json};

/// The chart without its injector. `settings` are as for `helm --set`.
pub(crate) fn render(sandbox: &Sandbox, namespace: &str, settings: &str) -> Result<String, String> {
    let mut helm = sandbox.command(lab::binaries::find("helm"));
    helm.args(["template", "writegate", "--namespace", namespace]);
    helm.arg(lab::controllers::source("charts/writegate"));
    helm.args(["--set=image.repository=writegate,injector.enabled=false", "--set", settings]);
    let output = helm.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// Creates `namespace` and applies the chart, whose pods must meet the restricted security standard.
/// Returns the service account and the pod spec of `component`.
pub(crate) async fn deploy(
    cluster: &Cluster,
    namespace: &str,
    settings: &str,
    component: &str,
) -> (User, Value) {
    let manifests = render(&cluster.sandbox, namespace, settings).unwrap();
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    let body = json!({"metadata": {"name": namespace, "labels": labels}});
    cluster.api().post("/api/v1/namespaces", &body).await.ok();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&manifests).unwrap();
    let name = format!("writegate-{component}");
    let mut deployments = objects.iter().filter(|object| object["kind"] == "Deployment");
    let deployment = deployments.find(|object| object["metadata"]["name"] == name).unwrap();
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
