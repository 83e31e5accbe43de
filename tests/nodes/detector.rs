//! The example detector, behind a sidecar and with the RBAC of its manifest.

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/detector/main.rs"]
mod example;

use std::{
    future::ready,
    time::{Duration, Instant},
};

use clap::Parser;
use futures::future::join_all;
use lab::{
    Fault, Link, Sidecar,
    mock::{self, Mock},
};
use serde_json::json;
use tokio::sync::watch;

use crate::{
    controller::{Controller, FEATURE_GATE},
    fault_proxy::{FaultProxy, RequestFault},
    manifests::{deploy, portable_args},
    simulation::{Heartbeat, Node, Simulation},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// How long a test watches to see that a node is not marked Unknown.
const OBSERVATION_TIME: Duration = Duration::from_secs(10);

/// A node whose kubelet port is a link that we can break.
struct ProbedNode<'a> {
    node: Node<'a>,
    port: Link,
    /// Changes at each probe that gets through.
    answered: watch::Receiver<()>,
    _kubelet: Mock,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow"]
async fn the_example_detector_keeps_the_contract() {
    let simulation = Simulation::start().await;
    let cluster = &simulation.cluster;
    let manifests = include_str!("../../examples/detector/detector.yaml");
    let (user, pod) = deploy(cluster, "writegate", manifests).await;
    let kubeconfig = cluster.kubeconfig(&user, cluster.address());
    let mut args = portable_args(&pod["initContainers"][0]);
    // Use a long Lease: nothing here waits for a takeover, and a closed gate would delay patches.
    args.extend(["--leader-elect-lease-duration=60s", "--leader-elect-renew-deadline=40s"]);
    let health = lab::Port::reserve();
    let health_url = format!("--app-health-url=http://{}/", health.address());
    args.push(&health_url);
    let sidecar = Sidecar::start(&cluster.sandbox, &kubeconfig, &args).await;
    let proxy = FaultProxy::over(cluster, sidecar.api()).await;

    let admin = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let args = ["--node-liveness-source=external", FEATURE_GATE];
    let _controller = Controller::ungated(cluster, &admin, &args).await;
    let names = ["frozen", "cut-off", "racing", "spare-1", "spare-2", "spare-3", "spare-4"];
    let targets = join_all(names.map(|name| probed_node(&simulation, name))).await;

    let own = [
        format!("--kubeconfig={}", proxy.kubeconfig.display()),
        format!("--gate-url=http://{}", sidecar.admin()),
        format!("--failure-interval={}", INTERVAL.as_secs()),
        format!("--health-listen={}", health.address()),
        "--probe-period=1".to_owned(),
    ];
    let args = ["detector"].into_iter().chain(portable_args(&pod["containers"][0]));
    let options = example::Options::parse_from(args.chain(own.iter().map(String::as_str)));
    let scenarios = async {
        it_marks_nothing_when_most_nodes_fail(&targets[2..]).await;
        tokio::join!(
            a_dead_kubelet_is_marked_each_time(&simulation, &targets[0]),
            a_kubelet_that_reports_ready_again_is_not_overwritten(&targets[1]),
        );
        targets[2..].iter().for_each(|target| target.node.assert_never_treated_as_dead());
        a_report_just_before_the_patch_restarts_the_interval(&proxy, &targets[2]).await;
    };
    tokio::select! {
        result = example::run(options) => panic!("the detector ended: {result:?}"),
        () = scenarios => {}
    }
}

async fn probed_node<'a>(simulation: &'a Simulation, name: &str) -> ProbedNode<'a> {
    let (answer, answered) = watch::channel(());
    let certificate = lab::Ca::generate().issue(name, None, &[name]);
    let kubelet = Mock::serve(Some((&certificate, "http/1.1")), move |_| {
        answer.send_replace(());
        ready(mock::reply(401, "Unauthorized"))
    })
    .await;
    let port = Link::to(kubelet.address);
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": port.address().ip()}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port.address().port()}},
    });
    let node = simulation.node_with(name, Heartbeat::Silent, json!({"status": status})).await;
    node.wait_for_taints(&[]).await;
    ProbedNode { node, port, answered, _kubelet: kubelet }
}

/// Waits for two answered probes, so that the detector has finished the round of the first.
async fn wait_until_probed(target: &ProbedNode<'_>) {
    let mut answered = target.answered.clone();
    answered.mark_unchanged();
    for _ in 0..2 {
        lab::within("the node is probed", answered.changed()).await.unwrap();
    }
}

async fn assert_stay_ready(targets: &[ProbedNode<'_>], what: &str) {
    let ready = |target: &ProbedNode| target.node.condition("Ready")["status"] == "True";
    lab::holds_for(OBSERVATION_TIME, what, async || targets.iter().all(ready)).await;
}

async fn it_marks_nothing_when_most_nodes_fail(most: &[ProbedNode<'_>]) {
    wait_until_probed(&most[0]).await;
    most.iter().for_each(|target| target.port.set(Fault::Refuse));
    assert_stay_ready(most, "no node is marked while most fail").await;
    // The last node to recover is not marked: its interval restarted while most nodes failed.
    most[1..].iter().for_each(|target| target.port.heal());
    wait_until_probed(&most[1]).await;
    most[0].port.heal();
    wait_until_probed(&most[0]).await;
}

async fn a_dead_kubelet_is_marked_each_time(simulation: &Simulation, target: &ProbedNode<'_>) {
    let ProbedNode { node, port, .. } = target;
    // In the first round the port accepts connections and never answers; in the second it refuses.
    for (round, fault) in [(1, Fault::Partition), (2, Fault::Refuse)] {
        let before = node.condition("Ready");
        let failed = Instant::now();
        port.set(fault);
        node.wait_for_ready_status("Unknown").await;
        assert!(failed.elapsed() >= INTERVAL, "marked after {:?}", failed.elapsed());
        let after = node.condition("Ready");
        assert_eq!(after["reason"], "KubeletUnreachable");
        assert_eq!(after["lastHeartbeatTime"], before["lastHeartbeatTime"]);
        assert_ne!(after["lastTransitionTime"], before["lastTransitionTime"]);
        node.wait_until_handled_as_dead(round).await;

        port.heal();
        wait_until_probed(target).await;
        node.post_condition("Ready", "True").await;
        simulation.set_pod_ready(&node.name).await;
        node.wait_for_taints(&[]).await;
    }
}

async fn a_kubelet_that_reports_ready_again_is_not_overwritten(target: &ProbedNode<'_>) {
    target.port.set(Fault::Refuse);
    target.node.wait_for_ready_status("Unknown").await;
    target.node.post_condition("Ready", "True").await;
    assert_stay_ready(std::slice::from_ref(target), "a newer Ready is not overwritten").await;
    target.port.heal();
}

async fn a_report_just_before_the_patch_restarts_the_interval(
    proxy: &FaultProxy,
    target: &ProbedNode<'_>,
) {
    let hold = proxy.add(RequestFault::Hold, "/nodes/racing/status");
    target.port.set(Fault::Refuse);
    hold.wait_for_matches(1).await;
    let reported = Instant::now();
    target.node.post_condition("Ready", "True").await;
    drop(hold);
    target.node.wait_for_ready_status("Unknown").await;
    assert!(reported.elapsed() >= INTERVAL, "the outdated patch was applied");
}
