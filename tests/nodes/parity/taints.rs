//! NoSchedule taints and labels.

use serde_json::json;

use super::Fixture;
use crate::simulation::Heartbeat;

pub(super) async fn no_schedule_follows_its_cause(fixture: &Fixture) {
    let node = fixture.node("under-pressure").await;
    for (kind, taint) in [
        ("MemoryPressure", "memory-pressure:NoSchedule"),
        ("DiskPressure", "disk-pressure:NoSchedule"),
        ("PIDPressure", "pid-pressure:NoSchedule"),
        ("NetworkUnavailable", "network-unavailable:NoSchedule"),
    ] {
        node.post_condition(kind, "True").await;
        node.wait_for_taints(&[taint]).await;
        assert!(node.object()["spec"]["taints"][0]["timeAdded"].is_string());
        node.post_condition(kind, "False").await;
        node.wait_for_taints(&[]).await;
    }
    node.patch(json!({"spec": {"unschedulable": true}})).await;
    node.wait_for_taints(&["unschedulable:NoSchedule"]).await;
    node.patch(json!({"spec": {"unschedulable": false}})).await;
    node.wait_for_taints(&[]).await;
    node.assert_never_treated_as_dead();
}

pub(super) async fn taints_without_a_cause_are_removed(fixture: &Fixture) {
    let node = fixture.node("hand-tainted").await;
    let foreign = [
        json!({"key": "example.com/gpu", "value": "yes", "effect": "NoSchedule"}),
        json!({"key": "node.kubernetes.io/disk-pressure", "effect": "PreferNoSchedule"}),
    ];
    node.patch(json!({"spec": {"taints": [
        {"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"},
        foreign[0],
        {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"},
        foreign[1],
    ]}}))
    .await;
    node.wait_for_taints(&["example.com/gpu:NoSchedule", "disk-pressure:PreferNoSchedule"]).await;
    assert_eq!(node.object()["spec"]["taints"], json!(foreign));
}

pub(super) async fn beta_labels_follow_the_stable_ones(fixture: &Fixture) {
    let labels = json!({"metadata": {"labels": {
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "arm64",
        "beta.kubernetes.io/arch": "amd64",
    }}});
    let node = fixture.node_with("labelled", Heartbeat::Lease, labels).await;
    let is_right = async || {
        let labels = &node.object()["metadata"]["labels"];
        labels["beta.kubernetes.io/os"] == "linux" && labels["beta.kubernetes.io/arch"] == "arm64"
    };
    lab::until("the beta labels are right", is_right).await;
    let stable = json!({"kubernetes.io/os": null, "kubernetes.io/arch": null});
    node.patch(json!({"metadata": {"labels": stable}})).await;
    fixture.controller.wait_for_passes(2).await;
    assert!(is_right().await, "a beta label was removed with the stable one");
}
