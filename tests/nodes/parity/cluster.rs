//! Scenarios that need the cluster to themselves.

use serde_json::json;

use super::Stage;
use crate::{
    controller::GRACE,
    fleet::{self, Beat, NOT_READY, UNREACHABLE},
    lab,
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

pub(super) async fn a_stalled_lease_watch(stage: &Stage) {
    let node = stage.node("unheard").await;
    let _stall = stage.tap.add(Effect::Stall, "/leases?");
    if stage.controller.is_stock() {
        return node.becomes("Unknown").await;
    }
    let ready = async || node.condition("Ready")["status"] == "True";
    lab::holds_for(GRACE * 3 / 2, "a node that renews stays Ready", ready).await;
    let checks = r#"writegate_node_lifecycle_requests_total{outcome="ok",request="get_lease"}"#;
    lab::until("the Lease is read live", async || stage.controller.metric(checks).await.is_some())
        .await;
    node.assert_unharmed();
}
