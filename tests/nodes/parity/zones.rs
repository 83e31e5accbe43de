//! Eviction rates and disruption.
//!
//! Nodes that fail together may still do so in two passes, and one may be tainted in between. To
//! disrupt a zone without that race, its nodes start with no Ready condition, which counts as not
//! ready but causes no taint.

use futures::future::join_all;
use serde_json::json;

use super::Fixture;
use crate::simulation::{Heartbeat, NOT_READY, Node, UNREACHABLE};

pub(super) async fn evictions_keep_to_the_rate(fixture: &Fixture) {
    let nodes = fixture.simulation.zone("paced", 0..8, json!({})).await;
    fixture.controller.wait_for_zone_metric("zone_size", "paced", 8.0).await;
    silence_and_wait_for_taints(&nodes[..3]).await;
    assert_spaced(&nodes[..3], 2);
    fixture.controller.wait_for_zone_metric("evictions_total", "paced", 3.0).await;
    nodes[3..].iter().for_each(Node::assert_never_treated_as_dead);
}

pub(super) async fn two_nodes_are_no_disruption(fixture: &Fixture) {
    let nodes = fixture.simulation.zone("pair", 0..3, json!({})).await;
    fixture.controller.wait_for_zone_metric("zone_size", "pair", 3.0).await;
    silence_and_wait_for_taints(&nodes[..2]).await;
}

pub(super) async fn a_small_disrupted_zone_stops_evicting(fixture: &Fixture) {
    let (_healthy, failing) = disrupt(fixture, "small", 3, 4).await;
    for node in &failing {
        node.wait_for_taints(&["not-ready:NoSchedule"]).await;
    }
    fixture.controller.wait_for_passes(5).await;
    assert!(failing.iter().all(|node| node.evicted_at().is_none()));
    failing[0].post_condition("Ready", "True").await;
    for node in &failing[1..] {
        node.wait_for_taints(&NOT_READY).await;
    }
}

pub(super) async fn a_large_disrupted_zone_slows_down(fixture: &Fixture) {
    let (_healthy, failing) = disrupt(fixture, "large", 5, 8).await;
    fixture.controller.wait_for_zone_metric("zone_health", "large", 37.5).await;
    let three = async || failing.iter().filter_map(Node::evicted_at).count() >= 3;
    lab::until("three nodes of the large zone are tainted", three).await;
    assert_spaced(&failing, 10);
}

pub(super) async fn a_dead_zone_is_evicted_at_the_full_rate(fixture: &Fixture) {
    let mut nodes = fixture.simulation.zone("dead", 0..2, json!({})).await;
    let beta = json!({"metadata": {"labels": {
        "failure-domain.beta.kubernetes.io/region": "lab",
        "failure-domain.beta.kubernetes.io/zone": "dead",
        "topology.kubernetes.io/region": "elsewhere",
    }}});
    nodes.push(fixture.simulation.node_with("beta-labelled", Heartbeat::Lease, beta).await);
    fixture.controller.wait_for_zone_metric("zone_size", "dead", 3.0).await;
    silence_and_wait_for_taints(&nodes).await;
    assert_spaced(&nodes, 2);
    fixture.controller.wait_for_zone_metric("zone_health", "dead", 0.0).await;
}

pub(super) async fn a_deleted_node_leaves_its_zone(fixture: &Fixture) {
    let Fixture { simulation, controller, .. } = fixture;
    let nodes = simulation.zone("shrinking", 0..2, json!({})).await;
    controller.wait_for_zone_metric("zone_size", "shrinking", 2.0).await;
    for (node, left) in nodes.iter().zip([1.0, 0.0]) {
        let name = &node.name;
        simulation.api.delete(&format!("/api/v1/nodes/{name}")).await.ok();
        simulation.wait_for_events("Node", name, "RemovingNode", 1).await;
        let message = format!("Node {name} event: Removing Node {name} from Controller");
        assert_eq!(simulation.events("Node", name, "RemovingNode")[0]["message"], message);
        controller.wait_for_zone_metric("zone_size", "shrinking", left).await;
        assert!(node.pod_is_ready());
    }
    controller.wait_for_zone_metric("zone_health", "shrinking", 100.0).await;
}

/// A zone of `size` nodes, `failing` of which post Ready=False once it is rated as disrupted.
async fn disrupt<'a>(
    fixture: &'a Fixture,
    zone: &str,
    failing: u32,
    size: u32,
) -> (Vec<Node<'a>>, Vec<Node<'a>>) {
    let Fixture { simulation, controller, .. } = fixture;
    let healthy = simulation.zone(zone, failing..size, json!({})).await;
    let nodes = simulation.zone(zone, 0..failing, json!({"status": null})).await;
    controller.wait_for_zone_metric("unhealthy_nodes_in_zone", zone, failing.into()).await;
    controller.wait_for_passes(2).await;
    join_all(nodes.iter().map(|node| node.post_condition("Ready", "False"))).await;
    (healthy, nodes)
}

async fn silence_and_wait_for_taints(nodes: &[Node<'_>]) {
    join_all(nodes.iter().map(|node| node.set_heartbeat(Heartbeat::Silent))).await;
    join_all(nodes.iter().map(|node| node.wait_for_taints(&UNREACHABLE))).await;
}

/// The first three NoExecute taints span two intervals, less a second for rounded timestamps.
#[track_caller]
fn assert_spaced(nodes: &[Node], seconds: i64) {
    let mut times: Vec<_> = nodes.iter().filter_map(Node::evicted_at).collect();
    times.sort_unstable();
    assert!(times[2] - times[0] >= 2 * seconds - 1, "{}: tainted at {times:?}", nodes[0].name);
}
