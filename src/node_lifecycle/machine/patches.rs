//! The bodies of the controller's writes.
//!
//! Each patch names the `resourceVersion` that the decision was based on, so it fails with a
//! conflict if the object has changed since. It touches only the fields that it means to change.

use serde_json::{Value, json};

use super::taints::{self, NoExecuteAction};
use crate::nodes::objects::{ConditionType, Node, PodMeta, Reason, Status, Time};

/// The conditions that become Unknown when a kubelet stops reporting.
const KUBELET_CONDITIONS: [ConditionType; 4] = [
    ConditionType::Ready,
    ConditionType::MemoryPressure,
    ConditionType::DiskPressure,
    ConditionType::PidPressure,
];

/// A JSON patch that makes the kubelet's conditions Unknown.
pub(super) fn mark_unknown(node: &Node, now: Time) -> Value {
    let set = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let conditions = &node.status.conditions;
    let mut operations = vec![set("/metadata/resourceVersion", json!(node.version()))];
    if conditions.is_empty() {
        operations.push(set("/status/conditions", json!([])));
    }
    for kind in KUBELET_CONDITIONS {
        match conditions.iter().position(|condition| condition.kind == kind) {
            Some(index) if conditions[index].status == Status::Unknown => {}
            Some(index) => {
                let path = |field| format!("/status/conditions/{index}/{field}");
                operations.extend([
                    set(&path("status"), json!("Unknown")),
                    set(&path("reason"), json!(Reason::NodeStatusUnknown)),
                    set(&path("message"), json!("Kubelet stopped posting node status.")),
                    set(&path("lastTransitionTime"), json!(now)),
                ]);
            }
            None => {
                let condition = json!({
                    "type": kind,
                    "status": "Unknown",
                    "reason": Reason::NodeStatusNeverUpdated,
                    "message": "Kubelet never posted node status.",
                    "lastHeartbeatTime": node.metadata.creation_timestamp,
                    "lastTransitionTime": now,
                });
                operations.push(set("/status/conditions/-", condition));
            }
        }
    }
    Value::Array(operations)
}

/// A merge patch that corrects the node's taints and beta labels.
pub(super) fn taints_and_labels(node: &Node, action: NoExecuteAction, now: Time) -> Value {
    let mut patch = json!({"metadata": {"resourceVersion": node.version()}});
    for (key, value) in node.metadata.labels.corrections() {
        patch["metadata"]["labels"][key] = json!(value);
    }
    if !taints::are_right(node, action) {
        patch["spec"]["taints"] = json!(taints::corrected(node, action, now));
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
