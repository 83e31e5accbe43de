//! A stock kubelet behind `writegate kubelet-proxy`, with our controller and the example detector.

use std::{collections::BTreeSet, time::Duration};

use lab::{Process, holds_for, until};
use serde_json::{Value, json};

use crate::{
    images,
    node::{ADDRESS, NAME, Node, is_ready},
};

const GRACE: Duration = Duration::from_secs(6);
const FEATURE_GATE: &str = "--feature-gates=ExternalNodeLivenessDetection=true";
const CERTIFICATE: &str = "pki/kubelet-client-current.pem";

#[tokio::test]
#[ignore = "needs root and containerd"]
async fn a_stock_kubelet_runs_without_lease_heartbeats() {
    let detector = images::detector();
    let mut node = Node::start().await;
    node.machine.import(&images::toolbox(&node.machine.sandbox, "localhost/toolbox:1", &[])).await;
    // Without a second node, the loss of the first would be a total outage, which evicts nothing.
    let other = json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    });
    node.apply(&other.to_string()).await;
    let role = "--clusterrole=system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
    node.kubectl(&["create", "clusterrolebinding", "rotation", role, "--group=system:nodes"]).await;

    // Turn heartbeats off in the documented order: first in the controller, then at the kubelet.
    sign_certificates_for(&mut node, "60s");
    let controller = behind_sidecar(
        &node,
        env!("CARGO_BIN_EXE_writegate-node-lifecycle"),
        1,
        &controller_args("external"),
    )
    .await;
    let selector = format!("--selector=kubernetes.io/hostname={NAME}");
    let detector_args = [&*selector, "--probe-period=1", "--failure-interval=8"];
    let detector = behind_sidecar(&node, detector.to_str().unwrap(), 2, &detector_args).await;
    let has_lease = ["get", "--namespace=kube-node-lease", "lease", NAME];
    until("the node has a real Lease", async || node.machine.succeeds("kubectl", &has_lease).await)
        .await;
    node.kubelet.kill();
    give_expiring_certificate(&node);
    let proxy = kubelet_proxy(&node, false).await;
    node.kubelet = kubelet(&node);

    the_certificate_keeps_rotating(&mut node).await;
    no_heartbeat_arrives_and_all_works(&node).await;
    the_detector_stands_in_for_the_heartbeats(&node).await;

    drop((controller, detector));
    node.kubectl(&["delete", "node", "other"]).await;
    let controller = env!("CARGO_BIN_EXE_writegate-node-lifecycle");
    let _controller = behind_sidecar(&node, controller, 3, &controller_args("kubelet")).await;
    a_controller_that_expects_leases_flaps_until_they_are_back(&node, proxy).await;
}

async fn the_certificate_keeps_rotating(node: &mut Node) {
    let mut seen = BTreeSet::new();
    let mut next = async |node: &Node| {
        until("the proxy presents a new certificate", async || {
            let args = ["--kubeconfig=kubelet-proxy/kubeconfig", "auth", "whoami", "-o=json"];
            let me: Value = serde_json::from_str(&node.kubectl(&args).await).unwrap();
            assert_eq!(me["status"]["userInfo"]["username"], format!("system:node:{NAME}"));
            seen.insert(me["status"]["userInfo"]["extra"].to_string())
        })
        .await;
    };
    // Three certificates show a whole cycle: the kubelet gets the second through the proxy, and
    // the proxy then presents the second to request the third.
    for _ in 0..3 {
        next(node).await;
    }
    sign_certificates_for(node, "24h");
    until("the kubelet has a certificate that lasts", async || {
        let pem = std::fs::read(node.machine.sandbox.path(CERTIFICATE)).unwrap_or_default();
        let Ok((_, pem)) = x509_parser::pem::parse_x509_pem(&pem) else { return false };
        let left = pem.parse_x509().unwrap().validity().time_to_expiration();
        left.is_some_and(|left| left.whole_hours() > 1)
    })
    .await;
}

async fn no_heartbeat_arrives_and_all_works(node: &Node) {
    let version = async || lease(node).await["metadata"]["resourceVersion"].take();
    let before = version().await;
    let absorbed_before = absorbed(node).await;
    let overrides = format!("--overrides={}", json!({"spec": {"nodeName": NAME}}));
    let run = ["run", "p", "--image=localhost/toolbox:1", "--image-pull-policy=Never", &overrides];
    node.kubectl(&[&run[..], &["--", "sh", "-c", "echo logged; sleep 7200"]].concat()).await;
    node.ready_pod("default", "p").await;
    holds_for(3 * GRACE, "the node is Ready", async || {
        tokio::time::sleep(GRACE / 6).await;
        is_ready(&node.get(&["node", NAME]).await)
    })
    .await;
    assert_eq!(node.kubectl(&["logs", "p"]).await, "logged\n");
    assert_eq!(node.kubectl(&["exec", "p", "--", "echo", "ran"]).await, "ran\n");
    assert_eq!(version().await, before);
    assert!(absorbed(node).await > absorbed_before + 3.0);
}

async fn the_detector_stands_in_for_the_heartbeats(node: &Node) {
    let events_before = not_ready_events(node).await;
    let taints = async || node.get(&["node", NAME]).await["spec"]["taints"].to_string();
    node.kubelet.kill();
    until("both taints appear", async || taints().await.matches("unreachable").count() == 2).await;
    until("the pod is not ready", async || !is_ready(&node.get(&["pod", "p"]).await)).await;
    assert!(node.get(&["node", NAME]).await["status"].to_string().contains("KubeletUnreachable"));

    node.kubelet.restart();
    until("the taints go", async || taints().await == "null").await;
    node.ready_pod("default", "p").await;
    assert_eq!(not_ready_events(node).await, events_before + 1);
}

async fn a_controller_that_expects_leases_flaps_until_they_are_back(node: &Node, proxy: Process) {
    let before = not_ready_events(node).await;
    // Each event is a change from Ready, so two of them mean that the node was Ready in between.
    until("the node flaps", async || not_ready_events(node).await >= before + 2).await;

    let stale = lease(node).await;
    drop(proxy);
    let _proxy = kubelet_proxy(node, true).await;
    until("heartbeats arrive", async || lease(node).await != stale).await;
    tokio::time::sleep(GRACE / 2).await;
    until("the node is Ready", async || is_ready(&node.get(&["node", NAME]).await)).await;
    let settled = not_ready_events(node).await;
    holds_for(3 * GRACE, "it no longer flaps", async || {
        tokio::time::sleep(GRACE / 6).await;
        not_ready_events(node).await == settled
    })
    .await;
}

/// Replaces kube-controller-manager by one that signs certificates and leaves the nodes to us.
fn sign_certificates_for(node: &mut Node, duration: &str) {
    node.controller_manager.kill();
    node.machine.sandbox.write("ca.key", &node.machine.ca.pem.key);
    node.controller_manager = node.machine.controller_manager(&[
        "--controllers=certificatesigningrequest-approving-controller,certificatesigningrequest-signing-controller",
        "--cluster-signing-cert-file=ca.crt",
        "--cluster-signing-key-file=ca.key",
        &format!("--cluster-signing-duration={duration}"),
    ]);
}

fn controller_args(source: &str) -> [String; 5] {
    let source = format!("--node-liveness-source={source}");
    let grace = format!("--node-monitor-grace-period={GRACE:?}");
    [&*source, &grace, FEATURE_GATE, "--node-monitor-period=1s", "--admin-listen=127.0.0.1:0"]
        .map(str::to_owned)
}

/// Starts a program and its sidecar. `number` selects the sidecar's port, folder and Lease.
async fn behind_sidecar(
    node: &Node,
    program: &str,
    number: u8,
    args: &[impl AsRef<str>],
) -> [Process; 2] {
    let folder = format!("sidecar-{number}");
    let admin = format!("127.0.0.1:1700{number}");
    let sidecar = node.machine.spawn(
        lab::writegate().to_str().unwrap(),
        &[
            "proxy",
            "--kubeconfig=admin.conf",
            "--listen=127.0.0.1:0",
            "--admin-listen",
            &admin,
            "--state-dir",
            &folder,
            "--lease",
            &format!("default/{folder}"),
        ],
    );
    sidecar.logged("the gate is open").await;
    let sidecar_args =
        [format!("--kubeconfig={folder}/kubeconfig"), format!("--gate-url=http://{admin}")];
    let args: Vec<&str> =
        sidecar_args.iter().map(String::as_str).chain(args.iter().map(AsRef::as_ref)).collect();
    [node.machine.spawn(program, &args), sidecar]
}

/// Writes the kubelet's certificate and kubeconfig as kubeadm leaves them.
fn give_expiring_certificate(node: &Node) {
    let sandbox = &node.machine.sandbox;
    let pem = node.machine.ca.issue_expiring(&format!("system:node:{NAME}"), "system:nodes");
    let first = sandbox.write("pki/first.pem", pem.cert + &pem.key);
    std::os::unix::fs::symlink(first, sandbox.path(CERTIFICATE)).unwrap();
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(sandbox.path("kubelet.conf")).unwrap()).unwrap();
    kubeconfig["users"][0]["user"] =
        json!({"client-certificate": CERTIFICATE, "client-key": CERTIFICATE});
    sandbox.write("kubelet.conf", kubeconfig.to_string());
}

async fn kubelet_proxy(node: &Node, leases: bool) -> Process {
    let leases = format!("--enable-node-lease={leases}");
    let args = [
        "kubelet-proxy",
        "--node-name",
        NAME,
        "--kubeconfig=kubelet.conf",
        "--state-dir=kubelet-proxy",
        FEATURE_GATE,
        &leases,
    ];
    let proxy = node.machine.spawn(lab::writegate().to_str().unwrap(), &args);
    proxy.logged("serving").await;
    proxy
}

/// Starts a kubelet with frequent heartbeats and status checks, but the default 5 minutes between
/// status reports.
fn kubelet(node: &Node) -> Process {
    let quick = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "nodeLeaseDurationSeconds": 4, "rotateCertificates": true,
        "nodeStatusUpdateFrequency": "2s", "nodeStatusReportFrequency": "5m",
    });
    node.machine.sandbox.write("kubelet.d/quick.conf", quick.to_string());
    let certificates = format!("--cert-dir={}", node.machine.sandbox.path("pki").display());
    let files = [
        "--config=kubelet.json",
        "--config-dir=kubelet.d",
        "--kubeconfig=kubelet-proxy/kubeconfig",
    ];
    node.machine.spawn("kubelet", &[&files[..], &[&certificates, "--node-ip", ADDRESS]].concat())
}

async fn lease(node: &Node) -> Value {
    node.get(&["--namespace=kube-node-lease", "lease", NAME]).await
}

async fn absorbed(node: &Node) -> f64 {
    let page = node.machine.run("curl", &["--silent", "http://127.0.0.1:16444/metrics"]).await;
    lab::metric(&page, "writegate_node_heartbeats_absorbed_total")
}

/// How often the controller, as opposed to the kubelet, has reported the node as not ready.
async fn not_ready_events(node: &Node) -> u64 {
    let selector = format!(
        "--field-selector=reason=NodeNotReady,source=node-controller,involvedObject.name={NAME}"
    );
    let events = node.get(&["events", &selector]).await;
    events["items"].as_array().unwrap().iter().map(|event| event["count"].as_u64().unwrap()).sum()
}
