//! Verdicts, and what follows from them for pods.

use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::{Value, json};

use super::Stage;
use crate::{
    controller::{GRACE, STARTUP_GRACE},
    fleet::{
        Beat, NOT_READY, Node, PODS, PRESSURES, UNREACHABLE, reported, {self},
    },
    tap::Effect,
};

pub(super) async fn any_heartbeat_keeps_a_node_ready(stage: &Stage) {
    let kinds = [
        ("lease-only", Beat::Lease, json!({})),
        ("status-only", Beat::Status, json!({})),
        ("slow-clock", Beat::SkewedLease(-1), json!({})),
        ("fast-clock", Beat::SkewedLease(1), json!({})),
        ("lease-without-status", Beat::Lease, json!({"status": null})),
    ];
    let nodes = join_all(kinds.map(|(name, beat, body)| stage.node_with(name, beat, body))).await;
    lab::holds_for(STARTUP_GRACE * 2, "no live node is Unknown", async || {
        nodes.iter().all(|node| node.condition("Ready")["status"] != "Unknown")
    })
    .await;
    for node in &nodes {
        node.assert_unharmed();
        node.carries(&[]).await;
        stage.fleet.records("Node", &node.name, "RegisteredNode", 1).await;
    }
    assert_eq!(nodes[4].condition("Ready"), Value::Null);
    let message = "Node lease-only event: Registered Node lease-only in Controller";
    assert_node_event(stage, &nodes[0], "RegisteredNode", message);
}

pub(super) async fn a_silent_node_fails_recovers_and_fails_again(stage: &Stage) {
    let Stage { fleet, controller, .. } = stage;
    let node = stage.node("silent").await;
    let (before, pod_before) = (node.object(), fleet.pod_object("silent"));
    let last_heard = Instant::now();
    node.beat(Beat::Silent).await;
    node.becomes("Unknown").await;
    assert!(last_heard.elapsed() >= GRACE, "condemned after {:?}", last_heard.elapsed());
    node.is_handled_as_dead(1).await;

    for kind in ["Ready"].into_iter().chain(PRESSURES) {
        let changes = json!({
            "status": "Unknown",
            "reason": "NodeStatusUnknown",
            "message": "Kubelet stopped posting node status.",
        });
        assert_changed(fleet::condition(&before, kind), node.condition(kind), &changes);
    }
    let network = "NetworkUnavailable";
    assert_eq!(node.condition(network), fleet::condition(&before, network));
    let pod = fleet.pod_object("silent");
    let [ready_before, ready] = [&pod_before, &pod].map(|pod| fleet::condition(pod, "Ready"));
    assert_changed(ready_before, ready.clone(), &json!({"status": "False"}));
    let mut expected = pod_before["status"].clone();
    expected["conditions"][0] = ready;
    assert_eq!(pod["status"], expected);

    assert_node_event(stage, &node, "NodeNotReady", "Node silent status is now: NodeNotReady");
    fleet.records("Pod", "silent", "NodeNotReady", 1).await;
    let event = &fleet.events("Pod", "silent", "NodeNotReady")[0];
    assert_eq!([&event["type"], &event["message"]], ["Warning", "Node is not ready"]);
    assert_eq!(event["involvedObject"]["uid"], pod["metadata"]["uid"]);
    controller.shows_zone("evictions_total", "silent", 1.0).await;

    node.beat(Beat::Lease).await;
    controller.passes(3).await;
    assert_eq!(node.condition("Ready")["status"], "Unknown", "a Lease alone revived the node");
    node.post("Ready", "True").await;
    node.carries(&[]).await;
    controller.passes(2).await;
    assert!(!node.pod_is_ready(), "only a kubelet makes a pod Ready");
    assert_eq!(node.failures(), 1);

    node.beat(Beat::Silent).await;
    fleet.records("Node", "silent", "NodeNotReady", 2).await;
    assert_eq!(fleet.events("Node", "silent", "NodeNotReady").len(), 1);
    assert_eq!(fleet.event_count("Pod", "silent", "NodeNotReady"), 1);
}

pub(super) async fn a_lease_that_does_not_advance_is_no_heartbeat(stage: &Stage) {
    let only_ready = json!({"status": {"conditions": [reported("Ready", "True")]}});
    let node = stage.node_with("frozen-lease", Beat::FrozenLease, only_ready).await;
    node.is_handled_as_dead(1).await;
    assert_eq!(node.condition("Ready")["reason"], "NodeStatusUnknown");
    assert_never_updated(&node, 1);
}

pub(super) async fn a_node_that_never_reports_gets_the_startup_grace(stage: &Stage) {
    // The node's age is known only to the second.
    let created = Instant::now() - Duration::from_secs(1);
    let node = stage.node_with("stillborn", Beat::Silent, json!({"status": null})).await;
    node.carries(&UNREACHABLE).await;
    assert!(created.elapsed() >= STARTUP_GRACE, "condemned after {:?}", created.elapsed());
    let history = node.history();
    assert_eq!(fleet::taints(&history[0]), ["not-ready:NoSchedule".to_owned()].into());
    assert!(history.iter().any(|version| fleet::taints(version).is_empty()));
    assert_never_updated(&node, 0);
    stage.controller.passes(2).await;
    assert!(node.pod_is_ready() && node.failures() == 0);
}

pub(super) async fn not_ready_taints_and_leaves_pods_alone(stage: &Stage) {
    let node = stage.node("not-ready").await;
    node.post("Ready", "False").await;
    node.carries(&NOT_READY).await;
    node.beat(Beat::Silent).await;
    node.carries(&UNREACHABLE).await;
    node.beat(Beat::Lease).await;
    node.post("Ready", "False").await;
    node.carries(&NOT_READY).await;
    stage.controller.passes(2).await;

    let evicting =
        node.history().iter().map(|v| fleet::evicted_at(v).is_some()).collect::<Vec<_>>();
    assert!(evicting.is_sorted(), "a swap left the node without a NoExecute taint");
    stage.controller.shows_zone("evictions_total", "not-ready", 1.0).await;
    assert!(node.pod_is_ready() && node.failures() == 0);
}

pub(super) async fn unknown_from_outside_taints_and_leaves_pods_alone(stage: &Stage) {
    let node = stage.node("detected").await;
    node.detect().await;
    let status = node.object()["status"].clone();
    node.carries(&UNREACHABLE).await;
    stage.controller.passes(3).await;
    assert_eq!(node.object()["status"], status);
    assert!(node.pod_is_ready() && node.failures() == 0);
}

pub(super) async fn a_pod_bound_to_a_down_node_is_marked(stage: &Stage) {
    let Stage { fleet, controller, .. } = stage;
    let node = stage.node("bound").await;
    node.post("Ready", "False").await;
    node.carries(&NOT_READY).await;
    controller.passes(2).await;

    let spec = json!({"nodeName": "bound", "containers": [{"name": "app", "image": "app"}]});
    let blank =
        fleet.api.post(PODS, &json!({"metadata": {"name": "blank"}, "spec": spec})).await.ok();
    fleet.pod("late", None, json!({})).await;
    let binding = json!({"metadata": {"name": "late"}, "target": {"name": "bound"}});
    fleet.api.post(&format!("{PODS}/late/binding"), &binding).await.ok();
    fleet.pod_is_marked("late").await;
    fleet.records("Pod", "late", "NodeNotReady", 1).await;
    controller.passes(2).await;
    assert_eq!(fleet.api.get(&format!("{PODS}/blank")).await.ok(), blank);
    assert!(node.pod_is_ready());
}

pub(super) async fn marking_is_retried(stage: &Stage) {
    let node = stage.node("retried").await;
    let pods = node.add_pods(2).await;
    let rejection = stage.tap.add(Effect::Reject, "/pods/retried/status");
    node.beat(Beat::Silent).await;
    rejection.catches(3).await;
    for other in &pods[1..] {
        stage.fleet.pod_is_marked(other).await;
    }
    assert!(node.pod_is_ready());
    drop(rejection);
    node.is_handled_as_dead(1).await;
    // One event for each attempt.
    let attempts = async || stage.fleet.event_count("Pod", "retried", "NodeNotReady") >= 4;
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

/// The kubelet's conditions from this one on were appended, in order.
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
fn assert_node_event(stage: &Stage, node: &Node, reason: &str, message: &str) {
    let event = &stage.fleet.events("Node", &node.name, reason)[0];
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
