//! Which of the controller's taints a node should carry.

use serde_json::{Map, json};

use crate::node_lifecycle::objects::{ConditionType, Node, Status, Taint, Time};

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const NO_SCHEDULE: &str = "NoSchedule";
const NO_EXECUTE: &str = "NoExecute";

/// EventKind a node's zone has to say about its NoExecute taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoExecuteAction {
    /// A taint that is there follows Ready, and none is added.
    Keep,
    /// It is this node's transition to get one.
    Add,
    /// It is to go, whatever Ready says.
    Remove,
}

pub(super) fn has_no_execute(node: &Node) -> bool {
    has(node, NOT_READY, NO_EXECUTE) || has(node, UNREACHABLE, NO_EXECUTE)
}

/// Whether the node lacks a NoExecute taint only for want of its transition.
pub(super) fn lacks_no_execute(node: &Node) -> bool {
    matches!(node.readiness(), Some(Status::False | Status::Unknown)) && !has_no_execute(node)
}

pub(super) fn are_right(node: &Node, no_execute_action: NoExecuteAction) -> bool {
    plan(node, no_execute_action)
        .into_iter()
        .all(|(key, effect, wanted)| has(node, key, effect) == wanted)
}

/// The node's whole list as it should be. Taints that are not ours stay as they are.
pub(super) fn corrected(node: &Node, no_execute_action: NoExecuteAction, now: Time) -> Vec<Taint> {
    let mut taints = node.spec.taints.to_vec();
    for (key, effect, wanted) in plan(node, no_execute_action) {
        if !wanted {
            taints.retain(|taint| taint.key != key || taint.effect != effect);
        } else if !has(node, key, effect) {
            let rest = Map::from_iter([("timeAdded".to_owned(), json!(now))]);
            taints.push(Taint { key: key.to_owned(), effect: effect.to_owned(), rest });
        }
    }
    taints
}

/// Every taint that is ours, and whether it belongs on the node.
fn plan(
    node: &Node,
    no_execute_action: NoExecuteAction,
) -> [(&'static str, &'static str, bool); 9] {
    let is = |kind, status| node.condition(kind).is_some_and(|(_, found)| found.status == status);
    let holds = |kind| is(kind, Status::True);
    let no_execute = |key, cause| match (no_execute_action, node.readiness()) {
        (NoExecuteAction::Remove, _) => false,
        (_, None | Some(Status::Other)) => has(node, key, NO_EXECUTE),
        (_, Some(ready)) => {
            ready == cause && (no_execute_action == NoExecuteAction::Add || has_no_execute(node))
        }
    };
    [
        (NOT_READY, NO_SCHEDULE, is(ConditionType::Ready, Status::False)),
        (UNREACHABLE, NO_SCHEDULE, is(ConditionType::Ready, Status::Unknown)),
        ("node.kubernetes.io/memory-pressure", NO_SCHEDULE, holds(ConditionType::MemoryPressure)),
        ("node.kubernetes.io/disk-pressure", NO_SCHEDULE, holds(ConditionType::DiskPressure)),
        ("node.kubernetes.io/pid-pressure", NO_SCHEDULE, holds(ConditionType::PidPressure)),
        (
            "node.kubernetes.io/network-unavailable",
            NO_SCHEDULE,
            holds(ConditionType::NetworkUnavailable),
        ),
        ("node.kubernetes.io/unschedulable", NO_SCHEDULE, node.spec.unschedulable),
        (NOT_READY, NO_EXECUTE, no_execute(NOT_READY, Status::False)),
        (UNREACHABLE, NO_EXECUTE, no_execute(UNREACHABLE, Status::Unknown)),
    ]
}

fn has(node: &Node, key: &str, effect: &str) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == key && taint.effect == effect)
}
