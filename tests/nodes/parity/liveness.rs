//! When a node becomes Unknown, and when its pods are marked NotReady.

use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::{Value, json};

use super::Fixture;
use crate::{
    controller::{GRACE, STARTUP_GRACE},
    fault_proxy::RequestFault,
    simulation::{
        self, Heartbeat, NOT_READY, Node, PODS, PRESSURES, UNREACHABLE, kubelet_condition,
    },
};

pub(super) async fn any_heartbeat_keeps_a_node_ready(fixture: &Fixture) {
    let kinds = [
        ("lease-only", Heartbeat::Lease, json!({})),
        ("status-only", Heartbeat::Status, json!({})),
        ("slow-clock", Heartbeat::SkewedLease(-1), json!({})),
        ("fast-clock", Heartbeat::SkewedLease(1), json!({})),
        ("lease-without-status", Heartbeat::Lease, json!({"status": null})),
    ];
    let nodes =
        join_all(kinds.map(|(name, heartbeat, body)| fixture.node_with(name, heartbeat, body)))
            .await;
    lab::holds_for(STARTUP_GRACE * 2, "no live node is Unknown", async || {
        nodes.iter().all(|node| node.condition("Ready")["status"] != "Unknown")
    })
    .await;
    for node in &nodes {
        node.assert_never_treated_as_dead();
        node.wait_for_taints(&[]).await;
        fixture.simulation.wait_for_events("Node", &node.name, "RegisteredNode", 1).await;
    }
    assert_eq!(nodes[4].condition("Ready"), Value::Null);
    let message = "Node lease-only event: Registered Node lease-only in Controller";
    assert_node_event(fixture, &nodes[0], "RegisteredNode", message);
}

pub(super) async fn a_silent_node_fails_recovers_and_fails_again(fixture: &Fixture) {
    let Fixture { simulation, controller, .. } = fixture;
    let node = fixture.node("silent").await;
    let before = node.object();
    let pod_before = simulation.pod_object("silent");
    let last_heard = Instant::now();
    node.set_heartbeat(Heartbeat::Silent).await;
    node.wait_for_ready_status("Unknown").await;
    assert!(last_heard.elapsed() >= GRACE, "Unknown after {:?}", last_heard.elapsed());
    node.wait_until_handled_as_dead(1).await;

    for kind in ["Ready"].into_iter().chain(PRESSURES) {
        let changes = json!({
            "status": "Unknown",
            "reason": "NodeStatusUnknown",
            "message": "Kubelet stopped posting node status.",
        });
        assert_changed(simulation::condition(&before, kind), node.condition(kind), &changes);
    }
    let network = "NetworkUnavailable";
    assert_eq!(node.condition(network), simulation::condition(&before, network));
    let pod = simulation.pod_object("silent");
    let [ready_before, ready] = [&pod_before, &pod].map(|pod| simulation::condition(pod, "Ready"));
    assert_changed(ready_before, ready.clone(), &json!({"status": "False"}));
    let mut expected = pod_before["status"].clone();
    expected["conditions"][0] = ready;
    assert_eq!(pod["status"], expected);

    assert_node_event(fixture, &node, "NodeNotReady", "Node silent status is now: NodeNotReady");
    simulation.wait_for_events("Pod", "silent", "NodeNotReady", 1).await;
    let event = &simulation.events("Pod", "silent", "NodeNotReady")[0];
    assert_eq!([&event["type"], &event["message"]], ["Warning", "Node is not ready"]);
    assert_eq!(event["involvedObject"]["uid"], pod["metadata"]["uid"]);
    controller.wait_for_zone_metric("evictions_total", "silent", 1.0).await;

    node.set_heartbeat(Heartbeat::Lease).await;
    controller.wait_for_passes(3).await;
    assert_eq!(node.condition("Ready")["status"], "Unknown", "a Lease alone revived the node");
    node.post_condition("Ready", "True").await;
    node.wait_for_taints(&[]).await;
    controller.wait_for_passes(2).await;
    assert!(!node.pod_is_ready(), "only a kubelet makes a pod Ready");
    assert_eq!(node.not_ready_events(), 1);

    node.set_heartbeat(Heartbeat::Silent).await;
    simulation.wait_for_events("Node", "silent", "NodeNotReady", 2).await;
    assert_eq!(simulation.events("Node", "silent", "NodeNotReady").len(), 1);
    assert_eq!(simulation.event_count("Pod", "silent", "NodeNotReady"), 1);
}

pub(super) async fn a_lease_that_does_not_advance_is_no_heartbeat(fixture: &Fixture) {
    let only_ready = json!({"status": {"conditions": [kubelet_condition("Ready", "True")]}});
    let node = fixture.node_with("frozen-lease", Heartbeat::FrozenLease, only_ready).await;
    node.wait_until_handled_as_dead(1).await;
    assert_eq!(node.condition("Ready")["reason"], "NodeStatusUnknown");
    assert_never_updated(&node, 1);
}

pub(super) async fn a_node_that_never_reports_gets_the_startup_grace(fixture: &Fixture) {
    // The node's age is known only to the second.
    let created = Instant::now() - Duration::from_secs(1);
    let node =
        fixture.node_with("never-reported", Heartbeat::Silent, json!({"status": null})).await;
    node.wait_for_taints(&UNREACHABLE).await;
    assert!(created.elapsed() >= STARTUP_GRACE, "Unknown after {:?}", created.elapsed());
    let history = node.history();
    assert_eq!(simulation::taints(&history[0]), ["not-ready:NoSchedule".to_owned()].into());
    assert!(history.iter().any(|version| simulation::taints(version).is_empty()));
    assert_never_updated(&node, 0);
    fixture.controller.wait_for_passes(2).await;
    assert!(node.pod_is_ready() && node.not_ready_events() == 0);
}

pub(super) async fn not_ready_taints_and_leaves_pods_alone(fixture: &Fixture) {
    let node = fixture.node("not-ready").await;
    node.post_condition("Ready", "False").await;
    node.wait_for_taints(&NOT_READY).await;
    node.set_heartbeat(Heartbeat::Silent).await;
    node.wait_for_taints(&UNREACHABLE).await;
    node.set_heartbeat(Heartbeat::Lease).await;
    node.post_condition("Ready", "False").await;
    node.wait_for_taints(&NOT_READY).await;
    fixture.controller.wait_for_passes(2).await;

    let evicting =
        node.history().iter().map(|v| simulation::evicted_at(v).is_some()).collect::<Vec<_>>();
    // Sorted means that no `false` follows a `true`.
    assert!(evicting.is_sorted(), "a swap left the node without a NoExecute taint");
    fixture.controller.wait_for_zone_metric("evictions_total", "not-ready", 1.0).await;
    assert!(node.pod_is_ready() && node.not_ready_events() == 0);
}

pub(super) async fn unknown_from_outside_taints_and_leaves_pods_alone(fixture: &Fixture) {
    let node = fixture.node("detected").await;
    node.mark_unknown_as_detector().await;
    let status = node.object()["status"].clone();
    node.wait_for_taints(&UNREACHABLE).await;
    fixture.controller.wait_for_passes(3).await;
    assert_eq!(node.object()["status"], status);
    assert!(node.pod_is_ready() && node.not_ready_events() == 0);
}

pub(super) async fn a_pod_bound_to_a_down_node_is_marked(fixture: &Fixture) {
    let Fixture { simulation, controller, .. } = fixture;
    let node = fixture.node("bound").await;
    node.post_condition("Ready", "False").await;
    node.wait_for_taints(&NOT_READY).await;
    controller.wait_for_passes(2).await;

    let spec = json!({"nodeName": "bound", "containers": [{"name": "app", "image": "app"}]});
    let blank =
        simulation.api.post(PODS, &json!({"metadata": {"name": "blank"}, "spec": spec})).await.ok();
    simulation.pod("late", None, json!({})).await;
    let binding = json!({"metadata": {"name": "late"}, "target": {"name": "bound"}});
    simulation.api.post(&format!("{PODS}/late/binding"), &binding).await.ok();
    simulation.wait_until_pod_not_ready("late").await;
    simulation.wait_for_events("Pod", "late", "NodeNotReady", 1).await;
    controller.wait_for_passes(2).await;
    assert_eq!(simulation.api.get(&format!("{PODS}/blank")).await.ok(), blank);
    assert!(node.pod_is_ready());
}

pub(super) async fn marking_is_retried(fixture: &Fixture) {
    let node = fixture.node("retried").await;
    let pods = node.add_pods(2).await;
    let rejection = fixture.proxy.add(RequestFault::Reject, "/pods/retried/status");
    node.set_heartbeat(Heartbeat::Silent).await;
    rejection.wait_for_matches(3).await;
    for other in &pods[1..] {
        fixture.simulation.wait_until_pod_not_ready(other).await;
    }
    assert!(node.pod_is_ready());
    drop(rejection);
    node.wait_until_handled_as_dead(1).await;
    // One event for each attempt.
    let attempts = async || fixture.simulation.event_count("Pod", "retried", "NodeNotReady") >= 4;
    lab::until("failed attempts are recorded", attempts).await;
}

/// A condition has a new `lastTransitionTime`, and otherwise exactly these changes.
#[track_caller]
fn assert_changed(mut before: Value, after: Value, changes: &Value) {
    assert_ne!(before["lastTransitionTime"], after["lastTransitionTime"]);
    before["lastTransitionTime"] = after["lastTransitionTime"].clone();
    json_patch::merge(&mut before, changes);
    assert_eq!(after, before);
}

/// The kubelet's conditions from the index `first` on were appended as never updated, in order.
#[track_caller]
fn assert_never_updated(node: &Node, first: usize) {
    let object = node.object();
    for (index, kind) in ["Ready"].into_iter().chain(PRESSURES).enumerate().skip(first) {
        let expected = json!({
            "type": kind,
            "status": "Unknown",
            "reason": "NodeStatusNeverUpdated",
            "message": "Kubelet never posted node status.",
            "lastHeartbeatTime": object["metadata"]["creationTimestamp"],
        });
        assert_changed(json!({}), object["status"]["conditions"][index].clone(), &expected);
    }
}

#[track_caller]
fn assert_node_event(fixture: &Fixture, node: &Node, reason: &str, message: &str) {
    let event = &fixture.simulation.events("Node", &node.name, reason)[0];
    let uid = &node.object()["metadata"]["uid"];
    let about = json!({"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": uid});
    assert_eq!(event["involvedObject"], about);
    assert_eq!([&event["type"], &event["message"]], ["Normal", message]);
    assert_eq!(event["metadata"]["namespace"], "default");
    assert_eq!(
        [&event["source"]["component"], &event["reportingComponent"]],
        ["node-controller"; 2]
    );
}
