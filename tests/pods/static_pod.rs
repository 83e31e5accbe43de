//! kube-controller-manager as a static pod.

use lab::{binaries, until};

use crate::{
    images,
    node::{self, Node, restarts},
};

#[tokio::test]
#[ignore = "needs root and containerd"]
async fn kube_controller_manager_runs_gated_and_publishes_the_clusters_ca() {
    let node = Node::start().await;
    let machine = &node.machine;
    let sandbox = &machine.sandbox;
    node.controller_manager.kill();
    let programs = [binaries::find("kube-controller-manager")];
    machine
        .import(&images::toolbox(sandbox, "localhost/kube-controller-manager:1", &programs))
        .await;
    machine.kubeconfig("controller-manager.conf", "system:kube-controller-manager", "none");

    let manifest = include_str!("fixtures/kube-controller-manager.yaml")
        .replace("SANDBOX/", sandbox.path("").to_str().unwrap());
    let refusal = node.inject(&manifest.replace("--root-ca-file", "--client-ca-file")).await;
    assert!(refusal.unwrap_err().contains("--root-ca-file"));
    sandbox.write("manifests/controller-manager.yaml", node.inject(&manifest).await.unwrap());
    // The kubelet looks at the folder every 20 s, and when it starts.
    node.kubelet.restart();

    let name = format!("kube-controller-manager-{}", node::NAME);
    let pod = node.ready_pod("kube-system", &name).await;
    // A sidecar leads only if its controller campaigns through it, so this proves the wiring.
    node.await_gate(&pod, "leading").await;
    node.kubectl(&["create", "namespace", "new"]).await;
    node.await_namespace("new").await;
    let published = node.get(&["-n=new", "configmap/kube-root-ca.crt"]).await;
    assert_eq!(published["data"]["ca.crt"], machine.ca.pem.cert);

    node.apiserver.kill();
    node.await_gate(&pod, "recovering").await;
    node.apiserver.restart();
    until("the apiserver is back", async || {
        machine.succeeds("kubectl", &["get", "--raw=/readyz"]).await
    })
    .await;
    node.kubectl(&["create", "namespace", "newer"]).await;
    node.await_namespace("newer").await;
    assert_eq!(restarts(&node.ready_pod("kube-system", &name).await), 0);
}
