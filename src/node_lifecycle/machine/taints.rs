//! Which of the controller's taints a node should carry.

use serde_json::{Map, json};

use crate::node_lifecycle::objects::{Kind, Node, Status, Taint, Time};

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const NO_SCHEDULE: &str = "NoSchedule";
const NO_EXECUTE: &str = "NoExecute";

/// What a node's zone has to say about its NoExecute taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Eviction {
    /// A taint that is there follows Ready, and none is added.
    Unchanged,
    /// It is this node's turn to get one.
    Granted,
    /// It is to go, whatever Ready says.
    Lifted,
}

pub(super) fn evicting(node: &Node) -> bool {
    has(node, NOT_READY, NO_EXECUTE) || has(node, UNREACHABLE, NO_EXECUTE)
}

/// Whether the node lacks a NoExecute taint only for want of its turn.
pub(super) fn awaits_eviction(node: &Node) -> bool {
    matches!(node.readiness(), Some(Status::False | Status::Unknown)) && !evicting(node)
}

pub(super) fn are_right(node: &Node, eviction: Eviction) -> bool {
    plan(node, eviction).into_iter().all(|(key, effect, wanted)| has(node, key, effect) == wanted)
}

/// The node's whole list as it should be. Taints that are not ours stay as they are.
pub(super) fn corrected(node: &Node, eviction: Eviction, now: Time) -> Vec<Taint> {
    let mut taints = node.spec.taints.to_vec();
    for (key, effect, wanted) in plan(node, eviction) {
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
fn plan(node: &Node, eviction: Eviction) -> [(&'static str, &'static str, bool); 9] {
    let is = |kind, status| node.condition(kind).is_some_and(|(_, found)| found.status == status);
    let holds = |kind| is(kind, Status::True);
    let no_execute = |key, cause| match (eviction, node.readiness()) {
        (Eviction::Lifted, _) => false,
        (_, None | Some(Status::Other)) => has(node, key, NO_EXECUTE),
        (_, Some(ready)) => ready == cause && (eviction == Eviction::Granted || evicting(node)),
    };
    [
        (NOT_READY, NO_SCHEDULE, is(Kind::Ready, Status::False)),
        (UNREACHABLE, NO_SCHEDULE, is(Kind::Ready, Status::Unknown)),
        ("node.kubernetes.io/memory-pressure", NO_SCHEDULE, holds(Kind::MemoryPressure)),
        ("node.kubernetes.io/disk-pressure", NO_SCHEDULE, holds(Kind::DiskPressure)),
        ("node.kubernetes.io/pid-pressure", NO_SCHEDULE, holds(Kind::PidPressure)),
        ("node.kubernetes.io/network-unavailable", NO_SCHEDULE, holds(Kind::NetworkUnavailable)),
        ("node.kubernetes.io/unschedulable", NO_SCHEDULE, node.spec.unschedulable),
        (NOT_READY, NO_EXECUTE, no_execute(NOT_READY, Status::False)),
        (UNREACHABLE, NO_EXECUTE, no_execute(UNREACHABLE, Status::Unknown)),
    ]
}

fn has(node: &Node, key: &str, effect: &str) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == key && taint.effect == effect)
}
