//! `writegate kubelet-proxy`, call by call. The real kubelet is in `tests/pods/heartbeats.rs`.

use std::time::Duration;

use base64::prelude::*;
use lab::{Fixture, Link, Port, Sidecar, User};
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

async fn send_heartbeat(proxy: &Sidecar, node: &str) {
    let path = format!("{LEASES}/{node}");
    let mut lease = proxy.api().get(&path).await.ok();
    lease["spec"]["renewTime"] = lab::http::lease_time();
    proxy.api().put(&path, &lease).await.ok();
}

#[tokio::test]
async fn heartbeats_are_absorbed_only_while_the_answers_to_probes_are_heard() {
    let fixture = Fixture::shared().await;
    let node = &fixture.namespace;
    let port = Port::reserve();
    let probe_listen = format!("--probe-listen={}", port.address());
    let command = command(&fixture, &[NO_NODE_LEASE, FEATURE_GATE, &probe_listen]);
    let proxy = Sidecar::launch(&fixture.cluster.sandbox, command).await;
    let get = async |path: &str| lab::http::get(port.address(), path).await.unwrap();
    let probe =
        async |token: u64| get(&format!("/liveness?token={token}&periodMillis=1000")).await.ok();
    let real_lease = async || fixture.api.get(&format!("{LEASES}/{node}")).await.json();
    for path in ["/metrics", "/leader", "/api/v1/nodes"] {
        assert_eq!(get(path).await.status, 404);
    }

    lab::until("the Lease says that it is renewed while unprobed", async || {
        send_heartbeat(&proxy, node).await;
        real_lease().await["metadata"]["annotations"]["writegate.io/renewed-by-proxy"].is_string()
    })
    .await;
    let answer = get("/liveness").await.ok();
    assert_eq!((&answer["node"], &answer["absorbing"]), (&json!(node), &json!(false)));
    let mut token = answer["token"].as_u64().unwrap();
    assert_eq!(probe(token.wrapping_add(60_000)).await["absorbing"], false, "it was never issued");

    lab::until("a heartbeat is absorbed", async || {
        token = probe(token).await["token"].as_u64().unwrap();
        send_heartbeat(&proxy, node).await;
        proxy.metric("writegate_node_heartbeats_absorbed_total").await > 0.0
    })
    .await;
    // The probes go on, but their answers are not heard. The kubelet sends nothing meanwhile.
    let before = real_lease().await;
    lab::until("the Lease is renewed", async || {
        probe(token).await["absorbing"] == false && real_lease().await != before
    })
    .await;
}

/// The detector gives a node one probe period for this heartbeat, and then declares it dead.
#[tokio::test]
async fn when_probes_stop_the_heartbeat_needs_neither_a_new_connection_nor_the_old_one() {
    let drop_new = |link: &Link| link.blackhole_all_from(link.connections());
    let faults: [(_, fn(&Link)); 2] = [("new", drop_new), ("old", Link::blackhole_existing)];
    for (connections, fault) in faults {
        let fixture = Fixture::shared().await;
        let (node, cluster) = (&fixture.namespace, fixture.cluster);
        let (port, link) = (Port::reserve(), cluster.link());
        let mut command = cluster.sandbox.command(lab::writegate());
        command.args(["kubelet-proxy", "--node-name", node, NO_NODE_LEASE, FEATURE_GATE]);
        command.arg(format!("--probe-listen={}", port.address()));
        command.arg("--kubeconfig").arg(cluster.kubeconfig(&fixture.user, link.address()));
        let proxy = Sidecar::launch(&cluster.sandbox, command).await;
        let api = proxy.api();
        let _watch = api.stream(&api.watch_path("/api/v1/nodes").await).await;
        let mut token = 0;
        lab::until("a heartbeat is absorbed", async || {
            let probe = format!("/liveness?token={token}&periodMillis=1000");
            let answer = lab::http::get(port.address(), &probe).await.unwrap().ok();
            token = answer["token"].as_u64().unwrap();
            send_heartbeat(&proxy, node).await;
            proxy.metric("writegate_node_heartbeats_absorbed_total").await > 0.0
        })
        .await;

        let real_lease = async || fixture.api.get(&format!("{LEASES}/{node}")).await.ok();
        let before = real_lease().await;
        fault(&link);
        let renewed = lab::until("the Lease is renewed", async || real_lease().await != before);
        // The write is due after 3 s. One that hangs is given up only 10 s later.
        let renewed = tokio::time::timeout(Duration::from_secs(10), renewed).await;
        assert!(renewed.is_ok(), "no heartbeat while {connections} connections are dropped");
    }
}

#[tokio::test]
async fn a_wrong_node_name_is_reported() {
    let fixture = Fixture::shared().await;
    let proxy = Sidecar::launch(&fixture.cluster.sandbox, command(&fixture, &[])).await;
    let other = lab::unique("other");
    for (node, mismatch) in [(&fixture.namespace, 0.0), (&other, 1.0)] {
        fixture.api.post(LEASES, &json!({"metadata": {"name": node}})).await.ok();
        send_heartbeat(&proxy, node).await;
        assert_eq!(proxy.metric("writegate_node_name_mismatch").await, mismatch);
    }
    proxy.process.logged(&format!("pass --node-name={other}")).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_kubelet_leaves_an_apiserver_that_has_lost_etcd() {
    let cluster = lab::Cluster::start().await;
    let second = cluster.add_apiserver(&[]).await;
    let balancer = lab::Balancer::to(second.address());
    let mut command = cluster.sandbox.command(lab::writegate());
    command.args(["kubelet-proxy", "--node-name=node", "--kubeconfig"]);
    command.arg(cluster.kubeconfig(&cluster.admin(), balancer.address()));
    let proxy = Sidecar::launch(&cluster.sandbox, command).await;
    let api = proxy.api();
    api.post(LEASES, &json!({"metadata": {"name": "node"}})).await.ok();
    let mut watch = api.stream(&api.watch_path("/api/v1/nodes").await).await;

    second.etcd_link.partition();
    balancer.route_to(cluster.address());
    let path = format!("{LEASES}/node");
    lab::until("a heartbeat arrives", async || {
        let renewal = json!({"spec": {"renewTime": lab::http::lease_time()}});
        let reply = tokio::time::timeout(Duration::from_secs(6), api.patch(&path, &renewal)).await;
        reply.is_ok_and(|reply| reply.status == 200)
    })
    .await;
    assert_eq!(watch.next().await.unwrap(), None, "the stalled watch ends");
}
