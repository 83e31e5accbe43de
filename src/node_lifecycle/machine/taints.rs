//! Which of the controller's taints a node should carry.

use serde_json::{Map, json};

use crate::nodes::objects::{ConditionType, Node, Status, Taint, Time};

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const NO_SCHEDULE: &str = "NoSchedule";
const NO_EXECUTE: &str = "NoExecute";

/// What may be done to a node's NoExecute taint. Adding one evicts pods, so it is rate-limited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoExecuteAction {
    /// Add none, but swap or remove an existing taint to match the Ready condition.
    Keep,
    /// Add the taint that matches the Ready condition: the zone's rate limit has allowed it.
    Add,
    /// Remove the taint, whatever the Ready condition is.
    Remove,
}

/// A taint that the controller manages, and whether a node should have it.
struct ManagedTaint {
    key: &'static str,
    effect: &'static str,
    wanted: bool,
}

pub(super) fn has_no_execute(node: &Node) -> bool {
    has(node, NOT_READY, NO_EXECUTE) || has(node, UNREACHABLE, NO_EXECUTE)
}

/// Whether the node's Ready condition calls for a NoExecute taint, and it has none.
pub(super) fn lacks_no_execute(node: &Node) -> bool {
    matches!(node.readiness(), Some(Status::False | Status::Unknown)) && !has_no_execute(node)
}

pub(super) fn are_right(node: &Node, action: NoExecuteAction) -> bool {
    let managed = managed_taints(node, action);
    managed.iter().all(|taint| has(node, taint.key, taint.effect) == taint.wanted)
}

/// The node's `spec.taints` as it should be. Taints that others manage stay as they are.
pub(super) fn corrected(node: &Node, action: NoExecuteAction, now: Time) -> Vec<Taint> {
    let mut taints = node.spec.taints.to_vec();
    for ManagedTaint { key, effect, wanted } in managed_taints(node, action) {
        if !wanted {
            taints.retain(|taint| taint.key != key || taint.effect != effect);
        } else if !has(node, key, effect) {
            let rest = Map::from_iter([("timeAdded".to_owned(), json!(now))]);
            taints.push(Taint { key: key.to_owned(), effect: effect.to_owned(), rest });
        }
    }
    taints
}

fn managed_taints(node: &Node, action: NoExecuteAction) -> [ManagedTaint; 9] {
    let is_true = |kind| node.condition(kind).is_some_and(|found| found.status == Status::True);
    let no_schedule = |key, wanted| ManagedTaint { key, effect: NO_SCHEDULE, wanted };
    let no_execute = |key, cause| {
        let wanted = wants_no_execute(node, action, key, cause);
        ManagedTaint { key, effect: NO_EXECUTE, wanted }
    };
    [
        no_schedule(NOT_READY, node.readiness() == Some(Status::False)),
        no_schedule(UNREACHABLE, node.readiness() == Some(Status::Unknown)),
        no_schedule("node.kubernetes.io/memory-pressure", is_true(ConditionType::MemoryPressure)),
        no_schedule("node.kubernetes.io/disk-pressure", is_true(ConditionType::DiskPressure)),
        no_schedule("node.kubernetes.io/pid-pressure", is_true(ConditionType::PidPressure)),
        no_schedule(
            "node.kubernetes.io/network-unavailable",
            is_true(ConditionType::NetworkUnavailable),
        ),
        no_schedule("node.kubernetes.io/unschedulable", node.spec.unschedulable),
        no_execute(NOT_READY, Status::False),
        no_execute(UNREACHABLE, Status::Unknown),
    ]
}

/// Whether the node should have the NoExecute taint `key`, which stands for Ready being `cause`.
fn wants_no_execute(node: &Node, action: NoExecuteAction, key: &str, cause: Status) -> bool {
    match (action, node.readiness()) {
        (NoExecuteAction::Remove, _) => false,
        // A missing or invalid Ready condition is no reason to change anything.
        (_, None | Some(Status::Other)) => has(node, key, NO_EXECUTE),
        (NoExecuteAction::Add, Some(ready)) => ready == cause,
        (NoExecuteAction::Keep, Some(ready)) => ready == cause && has_no_execute(node),
    }
}

fn has(node: &Node, key: &str, effect: &str) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == key && taint.effect == effect)
}
