//! Scenarios that need the cluster to themselves.

use serde_json::json;

use super::Fixture;
use crate::{
    controller::GRACE,
    fault_proxy::RequestFault,
    simulation::{self, Heartbeat, NOT_READY, UNREACHABLE},
};

pub(super) async fn a_restart_and_a_total_outage(fixture: &Fixture) {
    let Fixture { simulation, controller, .. } = fixture;
    let label = json!({"metadata": {"labels": {
        "node.kubernetes.io/exclude-disruption": "",
        "topology.kubernetes.io/zone": "last",
    }}});
    let (first, last, excluded) = tokio::join!(
        fixture.node("first"),
        fixture.node("last"),
        fixture.node_with("excluded", Heartbeat::Lease, label),
    );
    first.set_heartbeat(Heartbeat::Silent).await;
    first.wait_until_handled_as_dead(1).await;

    let before = first.history().len();
    controller.restart().await;
    simulation.wait_for_events("Node", "first", "RegisteredNode", 2).await;
    controller.wait_for_passes(2).await;
    if controller.is_stock() {
        let removed =
            || first.history()[before..].iter().any(|v| simulation::evicted_at(v).is_none());
        lab::until("the stock controller removes the taint", async || removed()).await;
    } else {
        assert_eq!(first.history().len(), before, "a restart changed a dead node");
    }
    first.wait_until_handled_as_dead(1).await;

    // The only node that stays Ready is excluded from the counts, so this is a total outage.
    controller.wait_for_zone_metric("zone_size", "last", 1.0).await;
    last.set_heartbeat(Heartbeat::Silent).await;
    first.wait_for_taints(&["unreachable:NoSchedule"]).await;
    simulation.wait_until_pod_not_ready("last").await;
    controller.wait_for_passes(4).await;
    assert_eq!(first.evicted_at(), None);
    // The stock controller may taint this node, because it queues nodes before it updates zones.
    if !controller.is_stock() {
        assert!(last.history().iter().all(|version| simulation::evicted_at(version).is_none()));
    }
    excluded.assert_never_treated_as_dead();

    last.set_heartbeat(Heartbeat::Lease).await;
    last.post_condition("Ready", "True").await;
    last.wait_for_taints(&[]).await;
    first.wait_for_taints(&UNREACHABLE).await;
    excluded.post_condition("Ready", "False").await;
    excluded.wait_for_taints(&NOT_READY).await;
}

pub(super) async fn stalled_watches(fixture: &Fixture) {
    let (node, reporting) = tokio::join!(
        fixture.node("unheard"),
        fixture.node_with("reporting", Heartbeat::Status, json!({}))
    );
    let _leases = fixture.proxy.add(RequestFault::Stall, "/leases?");
    if fixture.controller.is_stock() {
        return node.wait_for_ready_status("Unknown").await;
    }
    let _nodes = fixture.proxy.add(RequestFault::Stall, "/nodes?");
    let ready =
        async || [&node, &reporting].iter().all(|n| n.condition("Ready")["status"] == "True");
    lab::holds_for(GRACE * 3 / 2, "nodes that are alive stay Ready", ready).await;
    // One node stays Ready because its Lease is read from the apiserver, and the other because the
    // status patch names an outdated resourceVersion.
    for labels in
        [r#"outcome="ok",request="get_lease""#, r#"outcome="conflict",request="patch_node_status""#]
    {
        let series = format!("writegate_node_lifecycle_requests_total{{{labels}}}");
        lab::until(&series, async || fixture.controller.metric(&series).await.is_some()).await;
    }
    node.assert_never_treated_as_dead();
    reporting.assert_never_treated_as_dead();
}
