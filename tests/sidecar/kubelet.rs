//! `writegate kubelet-proxy`, call by call. The real kubelet is in `tests/pods/heartbeats.rs`.

use base64::prelude::*;
use lab::{Fixture, Sidecar, User};
use serde_json::json;

const NO_NODE_LEASE: &str = "--enable-node-lease=false";
const FEATURE_GATE: &str = "--feature-gates=ExternalNodeLivenessDetection=true";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

fn command(fixture: &Fixture<'_>, args: &[&str]) -> std::process::Command {
    let cluster = fixture.cluster;
    let mut command = cluster.sandbox.command(lab::writegate());
    command.args(["kubelet-proxy", "--node-name", &fixture.namespace]).args(args);
    command.arg("--kubeconfig").arg(cluster.kubeconfig(&fixture.user, cluster.address()));
    command
}

#[tokio::test]
async fn only_this_nodes_lease_is_absorbed_and_only_when_asked() {
    let fixture = Fixture::shared().await;
    let refused = command(&fixture, &[NO_NODE_LEASE]).output().unwrap();
    assert!(!refused.status.success());
    assert!(String::from_utf8_lossy(&refused.stderr).contains(FEATURE_GATE));

    let node = &fixture.namespace;
    let other = &lab::unique("other");
    let both_flags = [NO_NODE_LEASE, FEATURE_GATE].as_slice();
    let gate_only = [FEATURE_GATE].as_slice();
    for (args, name, absorbed) in
        [(both_flags, node, true), (both_flags, other, false), (gate_only, node, false)]
    {
        let proxy = Sidecar::launch(&fixture.cluster.sandbox, command(&fixture, args)).await;
        let lease = json!({"metadata": {"name": name}, "spec": {"holderIdentity": name}});
        proxy.api().post(LEASES, &lease).await.ok();
        let path = format!("{LEASES}/{name}");
        let stored = proxy.api().get(&path).await.ok();
        assert_eq!(proxy.api().put(&path, &stored).await.ok()["spec"], lease["spec"]);
        assert_eq!(fixture.api.get(&path).await.status, if absorbed { 404 } else { 200 });
        let count = proxy.metric("writegate_node_heartbeats_absorbed_total").await;
        assert_eq!(count, if absorbed { 2.0 } else { 0.0 });
    }
}

#[tokio::test]
async fn a_client_certificate_counts_only_if_it_is_the_proxys_own() {
    let fixture = Fixture::shared().await;
    let cluster = fixture.cluster;
    let proxy = Sidecar::launch(&cluster.sandbox, command(&fixture, &[])).await;
    let whoami = async |user: &User| {
        let mut kubeconfig = cluster.kubeconfig_json(user, proxy.address());
        let ca = BASE64_STANDARD.encode(std::fs::read(proxy.state_dir.join("ca.crt")).unwrap());
        kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"] = ca.into();
        let kubeconfig = cluster.sandbox.write(lab::unique("config"), kubeconfig.to_string());
        cluster.kubectl(&kubeconfig, &["auth", "whoami"]).await
    };
    let own = whoami(&fixture.user).await;
    assert!(own.status.success(), "{own:?}");
    assert!(String::from_utf8(own.stdout).unwrap().contains(&fixture.user.name));

    let another_certificate = cluster.user(&fixture.user.name);
    assert!(!whoami(&another_certificate).await.status.success());
}
