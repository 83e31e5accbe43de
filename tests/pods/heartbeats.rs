//! A stock kubelet behind `writegate kubelet-proxy`, with our controller and detector.

use std::{collections::BTreeSet, time::Duration};

use lab::{Process, holds_for, until};
use serde_json::{Value, json};

use crate::{
    images,
    node::{ADDRESS, NAME, Node, is_ready},
};

const GRACE: Duration = Duration::from_secs(12);
const SOURCE_LABEL: &str = "writegate.io/liveness-source";
const FEATURE_GATE: &str = "--feature-gates=ExternalNodeLivenessDetection=true";
const CERTIFICATE: &str = "pki/kubelet-client-current.pem";

#[tokio::test]
#[ignore = "needs root and containerd"]
async fn heartbeats_are_turned_off_and_on_again_for_a_stock_kubelet() {
    let mut node = Node::start().await;
    node.machine.import(&images::toolbox(&node.machine.sandbox, "localhost/toolbox:1", &[])).await;
    // Without a second node, the loss of the first would be a total outage, which evicts nothing.
    let other = json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": "other", "labels": {SOURCE_LABEL: "external"}},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    });
    node.apply(&other.to_string()).await;
    let role = "--clusterrole=system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
    node.kubectl(&["create", "clusterrolebinding", "rotation", role, "--group=system:nodes"]).await;

    sign_certificates_for(&mut node, "60s");

    // The rollout, in the documented order.
    let grace = format!("--node-monitor-grace-period={GRACE:?}");
    let controller = [env!("CARGO_BIN_EXE_writegate-node-lifecycle")];
    let controller_args = [&grace, FEATURE_GATE, "--node-monitor-period=1s"];
    let _controller = behind_sidecar(&node, 1, &controller, &controller_args).await;
    let selector = format!("--selector={SOURCE_LABEL}=external");
    let grace = format!("--grace-period={GRACE:?}");
    let detector = [env!("CARGO_BIN_EXE_writegate"), "detector"];
    let detector =
        behind_sidecar(&node, 2, &detector, &[&selector, &grace, "--probe-period=2s"]).await;
    let has_lease = ["get", "--namespace=kube-node-lease", "lease", NAME];
    until("the node has a real Lease", async || node.machine.succeeds("kubectl", &has_lease).await)
        .await;
    node.kubelet.kill();
    give_expiring_certificate(&node);
    let proxy = kubelet_proxy(&node).await;
    node.kubelet = kubelet(&node, "kubelet-proxy/kubeconfig");
    heartbeats_arrive(&node).await;
    node.kubectl(&["label", "node", NAME, &format!("{SOURCE_LABEL}=external")]).await;

    the_certificate_keeps_rotating(&mut node).await;
    no_heartbeat_arrives_and_all_works(&node).await;
    detector[0].kill();
    heartbeats_arrive(&node).await;
    detector[0].restart();
    until("heartbeats are absorbed", async || metric(&node, "absorbing").await == 1.0).await;
    assert_eq!(not_ready_events(&node).await, 0);
    the_detector_stands_in_for_the_heartbeats(&node).await;

    // The rollback.
    until("heartbeats are absorbed", async || metric(&node, "absorbing").await == 1.0).await;
    node.kubectl(&["label", "node", NAME, &format!("{SOURCE_LABEL}-")]).await;
    heartbeats_arrive(&node).await;
    drop(detector);
    node.kubelet.kill();
    drop(proxy);
    node.kubelet = kubelet(&node, "kubelet.conf");
    heartbeats_arrive(&node).await;
    stays_ready(&node).await;
    assert_eq!(not_ready_events(&node).await, 1);
}

async fn heartbeats_arrive(node: &Node) {
    for _ in 0..3 {
        let before = lease(node).await;
        until("a heartbeat arrives", async || lease(node).await != before).await;
    }
}

async fn stays_ready(node: &Node) {
    holds_for(GRACE * 5 / 4, "the node is Ready", async || {
        tokio::time::sleep(GRACE / 12).await;
        is_ready(&node.get(&["node", NAME]).await)
    })
    .await;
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
    until("heartbeats are absorbed", async || metric(node, "absorbing").await == 1.0).await;
    let before = version().await;
    let absorbed_before = metric(node, "absorbed_total").await;
    let overrides = format!("--overrides={}", json!({"spec": {"nodeName": NAME}}));
    let run = ["run", "p", "--image=localhost/toolbox:1", "--image-pull-policy=Never", &overrides];
    node.kubectl(&[&run[..], &["--", "sh", "-c", "echo logged; sleep 7200"]].concat()).await;
    node.ready_pod("default", "p").await;
    stays_ready(node).await;
    assert_eq!(node.kubectl(&["logs", "p"]).await, "logged\n");
    assert_eq!(node.kubectl(&["exec", "p", "--", "echo", "ran"]).await, "ran\n");
    assert_eq!(version().await, before);
    assert!(metric(node, "absorbed_total").await > absorbed_before + 3.0);
}

async fn the_detector_stands_in_for_the_heartbeats(node: &Node) {
    let events_before = not_ready_events(node).await;
    let taints = async || node.get(&["node", NAME]).await["spec"]["taints"].to_string();
    node.kubelet.kill();
    until("both taints appear", async || taints().await.matches("unreachable").count() == 2).await;
    until("the pod is not ready", async || !is_ready(&node.get(&["pod", "p"]).await)).await;
    assert!(node.get(&["node", NAME]).await["status"].to_string().contains("GracePeriodExpired"));

    node.kubelet.restart();
    until("the taints go", async || taints().await == "null").await;
    node.ready_pod("default", "p").await;
    assert_eq!(not_ready_events(node).await, events_before + 1);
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

/// Starts a command and its sidecar. `number` selects the sidecar's port, folder and Lease.
async fn behind_sidecar(node: &Node, number: u8, command: &[&str], args: &[&str]) -> [Process; 2] {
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
    let kubeconfig = format!("--kubeconfig={folder}/kubeconfig");
    let gate_url = format!("--gate-url=http://{admin}");
    let args =
        [&command[1..], &[&kubeconfig, &gate_url, "--admin-listen=127.0.0.1:0"], args].concat();
    [node.machine.spawn(command[0], &args), sidecar]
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

async fn kubelet_proxy(node: &Node) -> Process {
    let args = [
        "kubelet-proxy",
        "--node-name",
        NAME,
        "--kubeconfig=kubelet.conf",
        "--state-dir=kubelet-proxy",
        FEATURE_GATE,
        "--enable-node-lease=false",
        "--probe-listen=[::]:16440",
    ];
    let proxy = node.machine.spawn(lab::writegate().to_str().unwrap(), &args);
    proxy.logged("serving").await;
    proxy
}

/// Starts a kubelet with frequent heartbeats and status checks, but the default 5 minutes between
/// status reports.
fn kubelet(node: &Node, kubeconfig: &str) -> Process {
    let quick = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "nodeLeaseDurationSeconds": 4, "rotateCertificates": true,
        "nodeStatusUpdateFrequency": "2s", "nodeStatusReportFrequency": "5m",
    });
    node.machine.sandbox.write("kubelet.d/quick.conf", quick.to_string());
    let certificates = format!("--cert-dir={}", node.machine.sandbox.path("pki").display());
    let files = ["--config=kubelet.json", "--config-dir=kubelet.d", "--kubeconfig", kubeconfig];
    node.machine.spawn("kubelet", &[&files[..], &[&certificates, "--node-ip", ADDRESS]].concat())
}

async fn lease(node: &Node) -> Value {
    node.get(&["--namespace=kube-node-lease", "lease", NAME]).await
}

async fn metric(node: &Node, name: &str) -> f64 {
    let page = node.machine.run("curl", &["--silent", "http://127.0.0.1:16444/metrics"]).await;
    lab::metric(&page, &format!("writegate_node_heartbeats_{name}"))
}

/// How often the controller, as opposed to the kubelet, has reported the node as not ready.
async fn not_ready_events(node: &Node) -> u64 {
    let selector = format!(
        "--field-selector=reason=NodeNotReady,source=node-controller,involvedObject.name={NAME}"
    );
    let events = node.get(&["events", &selector]).await;
    events["items"].as_array().unwrap().iter().map(|event| event["count"].as_u64().unwrap()).sum()
}
