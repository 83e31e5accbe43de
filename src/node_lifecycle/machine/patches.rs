//! The bodies of our writes.
//!
//! Each names the `resourceVersion` that it was decided on, so that it fails if the object has
//! changed since, and touches only the fields that it means to change.

use serde_json::{Value, json};

use super::taints::{self, NoExecuteAction};
use crate::node_lifecycle::objects::{ConditionType, Node, PodMeta, Reason, Status, Time};

/// A JSON patch that makes the kubelet's conditions Unknown.
pub(super) fn mark_unknown(node: &Node, now: Time) -> Value {
    let set = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let mut steps = vec![set("/metadata/resourceVersion", json!(node.version()))];
    if node.status.conditions.is_empty() {
        steps.push(set("/status/conditions", json!([])));
    }
    for kind in [
        ConditionType::Ready,
        ConditionType::MemoryPressure,
        ConditionType::DiskPressure,
        ConditionType::PidPressure,
    ] {
        match node.condition(kind) {
            Some((_, condition)) if condition.status == Status::Unknown => {}
            Some((index, _)) => steps.extend(
                [
                    ("status", json!("Unknown")),
                    ("reason", json!(Reason::NodeStatusUnknown)),
                    ("message", json!("Kubelet stopped posting node status.")),
                    ("lastTransitionTime", json!(now)),
                ]
                .map(|(field, value)| set(&format!("/status/conditions/{index}/{field}"), value)),
            ),
            None => steps.push(set(
                "/status/conditions/-",
                json!({
                    "type": kind,
                    "status": "Unknown",
                    "reason": Reason::NodeStatusNeverUpdated,
                    "message": "Kubelet never posted node status.",
                    "lastHeartbeatTime": node.metadata.creation_timestamp,
                    "lastTransitionTime": now,
                }),
            )),
        }
    }
    Value::Array(steps)
}

/// A merge patch that puts the node's taints and beta labels right.
pub(super) fn taints_and_labels(
    node: &Node,
    no_execute_action: NoExecuteAction,
    now: Time,
) -> Value {
    let mut patch = json!({"metadata": {"resourceVersion": node.version()}});
    for (key, value) in node.metadata.labels.corrections() {
        patch["metadata"]["labels"][key] = json!(value);
    }
    if !taints::are_right(node, no_execute_action) {
        patch["spec"]["taints"] = json!(taints::corrected(node, no_execute_action, now));
    }
    patch
}

/// A strategic merge patch that makes a pod's Ready condition False.
pub(super) fn pod_not_ready(pod: &PodMeta, now: Time) -> Value {
    json!({
        "metadata": {"resourceVersion": pod.resource_version},
        "status": {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": now}]},
    })
}
