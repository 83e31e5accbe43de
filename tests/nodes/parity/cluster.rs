//! Scenarios that need the cluster to themselves.

use serde_json::json;

use super::Stage;
use crate::{
    controller::GRACE,
    fleet::{
        Beat, NOT_READY, UNREACHABLE, {self},
    },
    tap::Effect,
};

pub(super) async fn a_restart_and_a_total_outage(stage: &Stage) {
    let Stage { fleet, controller, .. } = stage;
    let label = json!({"metadata": {"labels": {
        "node.kubernetes.io/exclude-disruption": "",
        "topology.kubernetes.io/zone": "last",
    }}});
    let (first, last, excluded) = tokio::join!(
        stage.node("first"),
        stage.node("last"),
        stage.node_with("excluded", Beat::Lease, label),
    );
    first.beat(Beat::Silent).await;
    first.is_handled_as_dead(1).await;

    let before = first.history().len();
    controller.restart().await;
    fleet.records("Node", "first", "RegisteredNode", 2).await;
    controller.passes(2).await;
    if controller.is_stock() {
        let lifted = || first.history()[before..].iter().any(|v| fleet::evicted_at(v).is_none());
        lab::until("the stock controller lifts the taint", async || lifted()).await;
    } else {
        assert_eq!(first.history().len(), before, "a restart changed a dead node");
    }
    first.is_handled_as_dead(1).await;

    // The one node that stays Ready does not count.
    controller.shows_zone("zone_size", "last", 1.0).await;
    last.beat(Beat::Silent).await;
    first.carries(&["unreachable:NoSchedule"]).await;
    fleet.pod_is_marked("last").await;
    controller.passes(4).await;
    assert_eq!(first.evicted_at(), None);
    // The stock controller queues a node before it rates the zones, and may let this one slip.
    if !controller.is_stock() {
        assert!(last.history().iter().all(|version| fleet::evicted_at(version).is_none()));
    }
    excluded.assert_unharmed();

    last.beat(Beat::Lease).await;
    last.post("Ready", "True").await;
    last.carries(&[]).await;
    first.carries(&UNREACHABLE).await;
    excluded.post("Ready", "False").await;
    excluded.carries(&NOT_READY).await;
}

pub(super) async fn stalled_watches(stage: &Stage) {
    let (node, reporting) =
        tokio::join!(stage.node("unheard"), stage.node_with("reporting", Beat::Status, json!({})));
    let _leases = stage.tap.add(Effect::Stall, "/leases?");
    if stage.controller.is_stock() {
        return node.becomes("Unknown").await;
    }
    let _nodes = stage.tap.add(Effect::Stall, "/nodes?");
    let ready =
        async || [&node, &reporting].iter().all(|n| n.condition("Ready")["status"] == "True");
    lab::holds_for(GRACE * 3 / 2, "nodes that are alive stay Ready", ready).await;
    // One was saved by the live read of its Lease, the other by the condition on the verdict.
    for labels in
        [r#"outcome="ok",request="get_lease""#, r#"outcome="conflict",request="patch_node_status""#]
    {
        let series = format!("writegate_node_lifecycle_requests_total{{{labels}}}");
        lab::until(&series, async || stage.controller.metric(&series).await.is_some()).await;
    }
    node.assert_unharmed();
    reporting.assert_unharmed();
}
