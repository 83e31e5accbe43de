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
    mock::{
        Mock, {self},
    },
};
use serde_json::json;
use tokio::sync::watch;

use crate::{
    chart::{deploy, portable_args},
    controller::{Controller, FEATURE_GATE},
    fleet::{Beat, Fleet, Node},
    tap::{Effect, Tap},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// Long enough for a verdict that should not come.
const WATCHFUL: Duration = Duration::from_secs(10);

/// A node whose kubelet port is a link that we can break.
struct Machine<'a> {
    node: Node<'a>,
    port: Link,
    /// Changes at each probe that gets through.
    answered: watch::Receiver<()>,
    _kubelet: Mock,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_example_detector_keeps_the_contract() {
    let fleet = Fleet::start().await;
    let cluster = &fleet.cluster;
    let manifests = include_str!("../../examples/detector/detector.yaml");
    let (user, pod) = deploy(cluster, "writegate", manifests).await;
    let kubeconfig = cluster.kubeconfig(&user, cluster.address());
    let mut args = portable_args(&pod["initContainers"][0]);
    // Nothing here waits for a takeover, and a gate that closed would hold the verdicts up.
    args.extend(["--leader-elect-lease-duration=60s", "--leader-elect-renew-deadline=40s"]);
    let health = lab::Port::reserve();
    let health_url = format!("--app-health-url=http://{}/", health.address());
    args.push(&health_url);
    let sidecar = Sidecar::start(&cluster.sandbox, &kubeconfig, &args).await;
    let tap = Tap::over(cluster, sidecar.api()).await;

    let admin = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let args = ["--node-liveness-source=external", FEATURE_GATE];
    let _controller = Controller::ungated(cluster, &admin, &args).await;
    let names = ["frozen", "cut-off", "racing", "spare-1", "spare-2", "spare-3", "spare-4"];
    let machines = join_all(names.map(|name| machine(&fleet, name))).await;

    let own = [
        format!("--kubeconfig={}", tap.kubeconfig.display()),
        format!("--gate-url=http://{}", sidecar.admin()),
        format!("--failure-interval={}", INTERVAL.as_secs()),
        format!("--health-listen={}", health.address()),
        "--probe-period=1".to_owned(),
    ];
    let args = ["detector"].into_iter().chain(portable_args(&pod["containers"][0]));
    let options = example::Options::parse_from(args.chain(own.iter().map(String::as_str)));
    let scenarios = async {
        it_stands_down_when_most_nodes_fail(&machines[2..]).await;
        tokio::join!(
            a_dead_kubelet_is_marked_each_time(&fleet, &machines[0]),
            a_kubelet_that_contradicts_the_verdict_is_believed(&machines[1]),
        );
        machines[2..].iter().for_each(|machine| machine.node.assert_unharmed());
        a_report_just_before_the_verdict_restarts_the_interval(&tap, &machines[2]).await;
    };
    tokio::select! {
        result = example::run(options) => panic!("the detector ended: {result:?}"),
        () = scenarios => {}
    }
}

async fn machine<'a>(fleet: &'a Fleet, name: &str) -> Machine<'a> {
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
    let node = fleet.node_with(name, Beat::Silent, json!({"status": status})).await;
    node.carries(&[]).await;
    Machine { node, port, answered, _kubelet: kubelet }
}

/// Waits for two answered probes, by when the round of the first has been judged.
async fn is_probed(machine: &Machine<'_>) {
    let mut answered = machine.answered.clone();
    answered.mark_unchanged();
    for _ in 0..2 {
        lab::within("the node is probed", answered.changed()).await.unwrap();
    }
}

async fn stay_ready(machines: &[Machine<'_>], what: &str) {
    let ready = |machine: &Machine| machine.node.condition("Ready")["status"] == "True";
    lab::holds_for(WATCHFUL, what, async || machines.iter().all(ready)).await;
}

async fn it_stands_down_when_most_nodes_fail(most: &[Machine<'_>]) {
    is_probed(&most[0]).await;
    most.iter().for_each(|machine| machine.port.set(Fault::Refuse));
    stay_ready(most, "no node is marked while most fail").await;
    // Those that come back last have not been failing for an interval that counts.
    most[1..].iter().for_each(|machine| machine.port.heal());
    is_probed(&most[1]).await;
    most[0].port.heal();
    is_probed(&most[0]).await;
}

async fn a_dead_kubelet_is_marked_each_time(fleet: &Fleet, machine: &Machine<'_>) {
    let Machine { node, port, .. } = machine;
    // It accepts connections and never answers; later it refuses them.
    for (round, fault) in [(1, Fault::Partition), (2, Fault::Refuse)] {
        let (before, failed) = (node.condition("Ready"), Instant::now());
        port.set(fault);
        node.becomes("Unknown").await;
        assert!(failed.elapsed() >= INTERVAL, "marked after {:?}", failed.elapsed());
        let verdict = node.condition("Ready");
        assert_eq!(verdict["reason"], "KubeletUnreachable");
        assert_eq!(verdict["lastHeartbeatTime"], before["lastHeartbeatTime"]);
        assert_ne!(verdict["lastTransitionTime"], before["lastTransitionTime"]);
        node.is_handled_as_dead(round).await;

        port.heal();
        is_probed(machine).await;
        node.post("Ready", "True").await;
        fleet.revive_pod(&node.name).await;
        node.carries(&[]).await;
    }
}

async fn a_kubelet_that_contradicts_the_verdict_is_believed(machine: &Machine<'_>) {
    machine.port.set(Fault::Refuse);
    machine.node.becomes("Unknown").await;
    machine.node.post("Ready", "True").await;
    stay_ready(std::slice::from_ref(machine), "a newer Ready is not overwritten").await;
    machine.port.heal();
}

async fn a_report_just_before_the_verdict_restarts_the_interval(tap: &Tap, machine: &Machine<'_>) {
    let hold = tap.add(Effect::Hold, "/nodes/racing/status");
    machine.port.set(Fault::Refuse);
    hold.catches(1).await;
    let reported = Instant::now();
    machine.node.post("Ready", "True").await;
    drop(hold);
    machine.node.becomes("Unknown").await;
    assert!(reported.elapsed() >= INTERVAL, "the late verdict was written");
}
