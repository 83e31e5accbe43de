//! Eviction rates and disruption.
//!
//! Nodes that fail together may still do so in two passes, and one may be tainted in between. To
//! disrupt a zone without that race, its nodes start with no Ready condition, which counts as not
//! ready but earns no taint.

use futures::future::join_all;
use serde_json::json;

use super::Stage;
use crate::fleet::{Beat, NOT_READY, Node, UNREACHABLE};

pub(super) async fn evictions_keep_to_the_rate(stage: &Stage) {
    let nodes = stage.fleet.zone("paced", 0..8, json!({})).await;
    stage.controller.shows_zone("zone_size", "paced", 8.0).await;
    all_die(&nodes[..3]).await;
    assert_spaced(&nodes[..3], 2);
    stage.controller.shows_zone("evictions_total", "paced", 3.0).await;
    nodes[3..].iter().for_each(Node::assert_unharmed);
}

pub(super) async fn two_nodes_are_no_disruption(stage: &Stage) {
    let nodes = stage.fleet.zone("pair", 0..3, json!({})).await;
    stage.controller.shows_zone("zone_size", "pair", 3.0).await;
    all_die(&nodes[..2]).await;
}

pub(super) async fn a_small_disrupted_zone_stops_evicting(stage: &Stage) {
    let (_healthy, failing) = disrupt(stage, "small", 3, 4).await;
    for node in &failing {
        node.carries(&["not-ready:NoSchedule"]).await;
    }
    stage.controller.passes(5).await;
    assert!(failing.iter().all(|node| node.evicted_at().is_none()));
    failing[0].post("Ready", "True").await;
    for node in &failing[1..] {
        node.carries(&NOT_READY).await;
    }
}

pub(super) async fn a_large_disrupted_zone_slows_down(stage: &Stage) {
    let (_healthy, failing) = disrupt(stage, "large", 5, 8).await;
    stage.controller.shows_zone("zone_health", "large", 37.5).await;
    let three = async || failing.iter().filter_map(Node::evicted_at).count() >= 3;
    lab::until("three nodes of the large zone are tainted", three).await;
    assert_spaced(&failing, 10);
}

pub(super) async fn a_dead_zone_is_evicted_at_the_full_rate(stage: &Stage) {
    let mut nodes = stage.fleet.zone("dead", 0..2, json!({})).await;
    let beta = json!({"metadata": {"labels": {
        "failure-domain.beta.kubernetes.io/region": "lab",
        "failure-domain.beta.kubernetes.io/zone": "dead",
        "topology.kubernetes.io/region": "elsewhere",
    }}});
    nodes.push(stage.fleet.node_with("beta-labelled", Beat::Lease, beta).await);
    stage.controller.shows_zone("zone_size", "dead", 3.0).await;
    all_die(&nodes).await;
    assert_spaced(&nodes, 2);
    stage.controller.shows_zone("zone_health", "dead", 0.0).await;
}

pub(super) async fn a_deleted_node_leaves_its_zone(stage: &Stage) {
    let Stage { fleet, controller, .. } = stage;
    let nodes = fleet.zone("shrinking", 0..2, json!({})).await;
    controller.shows_zone("zone_size", "shrinking", 2.0).await;
    for (node, left) in nodes.iter().zip([1.0, 0.0]) {
        let name = &node.name;
        fleet.api.delete(&format!("/api/v1/nodes/{name}")).await.ok();
        fleet.records("Node", name, "RemovingNode", 1).await;
        let message = format!("Node {name} event: Removing Node {name} from Controller");
        assert_eq!(fleet.events("Node", name, "RemovingNode")[0]["message"], message);
        controller.shows_zone("zone_size", "shrinking", left).await;
        assert!(node.pod_is_ready());
    }
    controller.shows_zone("zone_health", "shrinking", 100.0).await;
}

/// A zone of `size` nodes, `failing` of which post Ready=False once it is rated as disrupted.
async fn disrupt<'a>(
    stage: &'a Stage,
    zone: &str,
    failing: u32,
    size: u32,
) -> (Vec<Node<'a>>, Vec<Node<'a>>) {
    let Stage { fleet, controller, .. } = stage;
    let healthy = fleet.zone(zone, failing..size, json!({})).await;
    let nodes = fleet.zone(zone, 0..failing, json!({"status": null})).await;
    controller.shows_zone("unhealthy_nodes_in_zone", zone, failing.into()).await;
    controller.passes(2).await;
    join_all(nodes.iter().map(|node| node.post("Ready", "False"))).await;
    (healthy, nodes)
}

async fn all_die(nodes: &[Node<'_>]) {
    join_all(nodes.iter().map(|node| node.beat(Beat::Silent))).await;
    join_all(nodes.iter().map(|node| node.carries(&UNREACHABLE))).await;
}

/// Three NoExecute taints took two intervals, less what whole seconds hide.
#[track_caller]
fn assert_spaced(nodes: &[Node], seconds: i64) {
    let mut times: Vec<_> = nodes.iter().filter_map(Node::evicted_at).collect();
    times.sort_unstable();
    assert!(times[2] - times[0] >= 2 * seconds - 1, "{}: tainted at {times:?}", nodes[0].name);
}
