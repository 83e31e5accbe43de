//! The controller as the chart deploys it: with its arguments, its sidecar and its RBAC.

use std::time::Duration;

use lab::{Cluster, Link, Port, Sandbox, Sidecar, User};
use serde_json::{Value, json};

use crate::{
    controller::{Controller, GRACE},
    manifests::{deploy, portable_args, render},
    simulation::{Heartbeat, NOT_READY, Node, Simulation, UNREACHABLE},
};

const PAUSED: &str = "writegate_node_lifecycle_paused";
/// So slow that a test has many seconds to interrupt the marking of pods.
const SLOW: [&str; 2] = ["--kube-api-qps=4", "--kube-api-burst=4"];
const EXTRA_PODS: u32 = 50;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow"]
async fn through_the_sidecar() {
    let simulation = Simulation::start().await;
    let release = Release::install(&simulation.cluster, "full", "livenessSource=external").await;
    let always_healthy = simulation.node("always-healthy").await;

    a_detected_failure_ends_in_eviction(&simulation, &release).await;
    let leader = release.replica(&SLOW).await;
    leader.controller.wait_for_metric(PAUSED, 0.0).await;
    an_outage_loses_no_work_and_marks_no_healthy_node(&simulation, &release, &leader).await;
    a_failover_loses_no_work(&simulation, &release, &leader).await;
    always_healthy.assert_never_treated_as_dead();
}

async fn a_detected_failure_ends_in_eviction(simulation: &Simulation, release: &Release<'_>) {
    let cluster = &simulation.cluster;
    let _stock = cluster.controller_manager(
        &cluster.kubeconfig(&cluster.admin(), cluster.address()),
        &["--controllers=*,-node-lifecycle-controller", "--leader-elect=false"],
    );
    let node = simulation.node("failed").await;
    let toleration = json!({
        "key": "node.kubernetes.io/unreachable", "operator": "Exists",
        "effect": "NoExecute", "tolerationSeconds": 2,
    });
    simulation.pod("short-toleration", Some("failed"), json!({"tolerations": [toleration]})).await;
    // With a period this long, the test can tell that a single pass does all the work.
    let Replica { controller, sidecar, .. } = &release.replica(&["--node-monitor-period=8s"]).await;
    node.wait_until_registered().await;
    node.mark_unknown_as_detector().await;
    let passes = controller.pass_count().await;
    node.wait_until_handled_as_dead(1).await;
    simulation.wait_until_pod_not_ready("short-toleration").await;
    assert!(controller.pass_count().await <= passes + 1.0, "it took more than one pass");

    let evicted = |pod| simulation.pod_object(pod)["metadata"]["deletionTimestamp"].is_string();
    lab::until("the pod is evicted", async || evicted("short-toleration")).await;
    assert!(!evicted("failed"), "it tolerates the taint for five minutes");
    sidecar.process.terminate();
    sidecar.process.exited().await;
}

async fn an_outage_loses_no_work_and_marks_no_healthy_node(
    simulation: &Simulation,
    release: &Release<'_>,
    Replica { controller, link, .. }: &Replica,
) {
    let label = json!({"metadata": {"labels": {"writegate.io/liveness-source": "kubelet"}}});
    let healthy = simulation.node_with("healthy", Heartbeat::Lease, label.clone()).await;
    let dead = simulation.node_with("dead", Heartbeat::Lease, label).await;
    let meanwhile = simulation.node("meanwhile").await;
    let marking = PodMarking::begin(simulation, "interrupted").await;
    let lists = simulation.cluster.lists(&release.user.name);

    // Stop the renewals early: one that the watch delivered after the outage would restart the
    // grace period, and hide whether the controller restarts it by itself.
    tokio::join!(healthy.set_heartbeat(Heartbeat::Silent), dead.set_heartbeat(Heartbeat::Silent));
    controller.wait_for_passes(1).await;
    link.partition();
    controller.wait_for_metric(PAUSED, 1.0).await;
    marking.assert_unfinished();
    meanwhile.mark_unknown_as_detector().await;
    let activity = async || {
        let requests = controller.metric("writegate_node_lifecycle_requests_total").await;
        (requests, controller.pass_count().await)
    };
    let paused = activity().await;
    lab::holds_for(GRACE, "a paused controller does nothing", async || {
        tokio::time::sleep(Duration::from_millis(500)).await;
        activity().await == paused
    })
    .await;

    // The kubelet is slower to reconnect than the controller.
    link.heal();
    controller.wait_for_metric(PAUSED, 0.0).await;
    controller.wait_for_passes(3).await;
    healthy.set_heartbeat(Heartbeat::Lease).await;
    marking.wait_until_finished().await;
    meanwhile.wait_until_handled_as_dead(1).await;
    dead.wait_until_handled_as_dead(1).await;
    healthy.assert_never_treated_as_dead();
    assert_eq!(simulation.cluster.lists(&release.user.name), lists, "a cache was rebuilt");
}

async fn a_failover_loses_no_work(
    simulation: &Simulation,
    release: &Release<'_>,
    leader: &Replica,
) {
    let standby = release.replica(&[]).await;
    let marking = PodMarking::begin(simulation, "handed-over").await;
    assert_eq!(standby.controller.pass_count().await, 0.0, "a standby is at work");
    leader.sidecar.process.kill();
    leader.controller.process.kill();
    marking.assert_unfinished();
    marking.wait_until_finished().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn pods_only_beside_the_stock_controller() {
    let simulation = Simulation::start().await;
    let cluster = &simulation.cluster;
    let release = Release::install(cluster, "partial", "podsOnly=true").await;
    let nodes = ["always-healthy", "detected", "unready"].map(|name| simulation.node(name));
    let nodes = futures::future::join_all(nodes).await;
    let [always_healthy, detected, unready] = &nodes[..] else { unreachable!() };
    unready.post_condition("Ready", "False").await;
    let Replica { controller, .. } = &release.replica(&[]).await;
    controller.wait_for_passes(1).await;
    let kubeconfig = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let _stock = Controller::stock(cluster, &kubeconfig).await;
    unready.wait_for_taints(&NOT_READY).await;

    detected.mark_unknown_as_detector().await;
    detected.wait_for_taints(&UNREACHABLE).await;
    simulation.wait_until_pod_not_ready("detected").await;
    // The stock controller alone would leave the pod Ready, as the node was not Ready before.
    unready.set_heartbeat(Heartbeat::Silent).await;
    simulation.wait_until_pod_not_ready("unready").await;
    always_healthy.assert_never_treated_as_dead();

    for request in cluster.audit(&release.user.name) {
        let is_read = ["get", "list", "watch"].contains(&&*request.verb);
        let writable = ["/pods/", "/events", "/partial/leases"];
        let allowed = is_read || writable.iter().any(|path| request.uri.contains(path));
        assert!(allowed && !request.uri.contains("kube-node-lease"), "{request:?}");
    }
}

#[test]
fn the_chart_leaves_it_out_by_default_and_refuses_a_contradiction() {
    let sandbox = Sandbox::new();
    let render = |settings| render(&sandbox, "default", settings);
    let default = render("").unwrap();
    assert!(!default.contains("node-lifecycle") && !default.contains("detector"));
    let both = "nodeLifecycle.enabled=true,nodeLifecycle.podsOnly=true,\
                nodeLifecycle.livenessSource=external";
    assert!(render(both).unwrap_err().contains("leave nodeLifecycle"));
    assert!(render("detector.enabled=true").unwrap_err().contains("set nodeLifecycle.enabled"));
}

#[test]
fn the_chart_stops_only_the_heartbeats_of_nodes_whose_source_is_external() {
    let sandbox = Sandbox::new();
    let render = |more| render(&sandbox, "default", &format!("detector.enabled=true,{more}"));
    let by_label = render("nodeLifecycle.enabled=true").unwrap();
    assert!(by_label.contains("--selector=writegate.io/liveness-source=external"));
    assert!(by_label.contains("--feature-gates=ExternalNodeLivenessDetection=true"));
    let too_soon = render("nodeLifecycle.enabled=true,detector.allNodes=true");
    assert!(too_soon.unwrap_err().contains("set that first"));
    let all = "nodeLifecycle.enabled=true,nodeLifecycle.livenessSource=external,\
               detector.allNodes=true,monitoring.alerts=true";
    let all = render(all).unwrap();
    assert!(all.contains("absent(writegate_detector_judging)"));
    assert!(all.contains("--selector=writegate.io/liveness-source!=kubelet"));
    let dry_run = render("detector.dryRun=true,detector.replicaCount=null").unwrap();
    assert!(dry_run.contains("replicas: 2"), "values that are reused from an older chart lack it");
    assert!(dry_run.contains("--dry-run") && !dry_run.contains("nodes/status"));
}

/// A node whose pods the controller is in the middle of marking.
struct PodMarking<'a> {
    simulation: &'a Simulation,
    node: Node<'a>,
    pods: Vec<String>,
}

impl<'a> PodMarking<'a> {
    async fn begin(simulation: &'a Simulation, name: &str) -> Self {
        let node = simulation.node(name).await;
        let pods = node.add_pods(EXTRA_PODS).await;
        node.wait_until_registered().await;
        node.mark_unknown_as_detector().await;
        simulation.wait_until_pod_not_ready(name).await;
        simulation.wait_for_events("Node", name, "NodeNotReady", 1).await;
        Self { simulation, node, pods }
    }

    fn assert_unfinished(&self) {
        assert!(
            self.pods.iter().any(|pod| self.simulation.pod_is_ready(pod)),
            "all pods were marked already"
        );
    }

    async fn wait_until_finished(&self) {
        for pod in &self.pods {
            self.simulation.wait_until_pod_not_ready(pod).await;
        }
        self.node.wait_until_handled_as_dead(1).await;
    }
}

struct Release<'a> {
    cluster: &'a Cluster,
    user: User,
    pod: Value,
}

struct Replica {
    controller: Controller,
    sidecar: Sidecar,
    link: Link,
}

impl<'a> Release<'a> {
    /// Applies the chart's objects in a namespace that admits only restricted pods.
    async fn install(cluster: &'a Cluster, namespace: &str, setting: &str) -> Self {
        let settings = format!("nodeLifecycle.enabled=true,nodeLifecycle.{setting}");
        let (user, pod) = deploy(cluster, namespace, &settings, "node-lifecycle").await;
        Self { cluster, user, pod }
    }

    /// Runs the pod's two containers as processes, on ports and paths of their own.
    async fn replica(&self, extra: &[&str]) -> Replica {
        let cluster = self.cluster;
        let link = cluster.link();
        let port = Port::reserve();
        let health = format!("--app-health-url=http://{}/readyz", port.address());
        // The sidecar's own guard for node status would hide a fault in the controller's.
        let mut args = vec![&*health, "--node-status-settle=0s"];
        args.extend(portable_args(&self.pod["initContainers"][0]));
        let kubeconfig = cluster.kubeconfig(&self.user, link.address());
        let sidecar = Sidecar::start(&cluster.sandbox, &kubeconfig, &args).await;

        let gate = format!("--gate-url=http://{}", sidecar.admin());
        let args = [&portable_args(&self.pod["containers"][0])[..], &[&gate], extra].concat();
        let controller = Controller::ours(cluster, &sidecar.kubeconfig(), port, &args).await;
        Replica { controller, sidecar, link }
    }
}
