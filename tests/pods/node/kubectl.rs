//! What a user does with a [`Node`].

use lab::{until, until_some};
use serde_json::Value;

use super::Node;
use crate::images;

impl Node {
    pub(crate) async fn kubectl(&self, args: &[&str]) -> String {
        self.machine.run("kubectl", args).await
    }

    pub(crate) async fn try_get(&self, args: &[&str]) -> Option<Value> {
        let output = self.machine.try_run("kubectl", &[&["get", "-o=json"], args].concat()).await;
        serde_json::from_str(&output.ok()?).ok()
    }

    pub(crate) async fn get(&self, args: &[&str]) -> Value {
        self.try_get(args).await.unwrap_or_else(|| panic!("cannot get {args:?}"))
    }

    pub(crate) async fn apply(&self, manifest: &str) {
        let file = self.machine.sandbox.write(lab::unique("manifest"), manifest);
        self.kubectl(&["apply", "-f", file.to_str().unwrap()]).await;
    }

    /// What `writegate inject` makes of a manifest.
    pub(crate) async fn inject(&self, manifest: &str) -> Result<String, String> {
        let file = self.machine.sandbox.write(lab::unique("manifest"), manifest);
        let args = [
            "inject",
            "--image",
            images::WRITEGATE,
            "--image-pull-policy=Never",
            file.to_str().unwrap(),
        ];
        self.machine.try_run(lab::writegate().to_str().unwrap(), &args).await
    }

    /// Runs `helm install` or `helm upgrade` on the packaged chart, in the namespace `writegate`.
    pub(crate) async fn helm(&self, verb: &str, more: &[&str]) {
        let packaged = self
            .machine
            .run("helm", &["package", &format!("{}/charts/writegate", images::SOURCE)])
            .await;
        let chart = packaged.split_once(": ").unwrap().1.trim();
        let (repository, tag) = images::WRITEGATE.split_once(':').unwrap();
        let image =
            format!("--set=image.repository={repository},image.tag={tag},image.pullPolicy=Never");
        let args = [verb, "writegate", chart, "-n=writegate", "--wait", &image];
        self.machine.run("helm", &[&args, more].concat()).await;
    }

    /// Lets the default service account of `namespace` do anything.
    pub(crate) async fn grant_everything(&self, namespace: &str) {
        let account = format!("--serviceaccount={namespace}:default");
        let role = "--clusterrole=cluster-admin";
        self.kubectl(&["create", "clusterrolebinding", namespace, role, &account]).await;
    }

    /// Waits until pods can be created in a new namespace.
    pub(crate) async fn await_namespace(&self, name: &str) {
        let needed = ["-n", name, "serviceaccount/default", "configmap/kube-root-ca.crt"];
        until("the namespace is filled", async || self.try_get(&needed).await.is_some()).await;
    }

    pub(crate) async fn ready_pod(&self, namespace: &str, name: &str) -> Value {
        let pod = ["-n", namespace, "pod", name];
        until_some(&format!("{name} is ready"), async || self.try_get(&pod).await.filter(is_ready))
            .await
    }

    /// A page of a pod's sidecar, fetched over the pod network as Prometheus would.
    pub(crate) async fn sidecar_page(&self, pod: &Value, path: &str) -> String {
        self.try_sidecar_page(pod, path).await.unwrap()
    }

    /// The body of `/leader`, unless the sidecar is down.
    pub(crate) async fn try_leader(&self, pod: &Value) -> Option<Value> {
        serde_json::from_str(&self.try_sidecar_page(pod, "/leader").await.ok()?).ok()
    }

    async fn try_sidecar_page(&self, pod: &Value, path: &str) -> Result<String, String> {
        let sidecar = pod["spec"]["initContainers"].as_array().unwrap().last().unwrap();
        let probe = &sidecar["livenessProbe"]["httpGet"];
        let host = probe["host"].as_str().or(pod["status"]["podIP"].as_str()).unwrap();
        let url = format!("http://{host}:{}{path}", probe["port"]);
        self.machine.try_run("curl", &["--silent", "--show-error", &url]).await
    }

    /// The state of a pod's sidecar: `standby`, `leading`, `recovering` or `ended`.
    pub(crate) async fn gate(&self, pod: &Value) -> String {
        let leader: Value = serde_json::from_str(&self.sidecar_page(pod, "/leader").await).unwrap();
        leader["state"].as_str().unwrap().to_owned()
    }

    pub(crate) async fn await_gate(&self, pod: &Value, state: &str) {
        until(&format!("the gate is {state}"), async || self.gate(pod).await == state).await;
    }
}

/// Whether a pod or a node has the condition Ready.
pub(crate) fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// The sum of the restart counts of a pod's containers.
pub(crate) fn restarts(pod: &Value) -> u64 {
    let statuses = ["initContainerStatuses", "containerStatuses"]
        .map(|key| pod["status"][key].as_array().unwrap());
    statuses.into_iter().flatten().map(|status| status["restartCount"].as_u64().unwrap()).sum()
}
