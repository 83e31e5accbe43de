//! One set of scenarios, which both kube-controller-manager and our controller must pass.
//! Where the two are meant to differ, the scenario says so with `is_stock`.

mod cluster;
mod liveness;
mod taints;
mod zones;

use futures::{FutureExt, future::join_all};
use serde_json::Value;

use crate::{
    controller::Controller,
    fault_proxy::FaultProxy,
    simulation::{Heartbeat, Node, Simulation},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow"]
async fn the_stock_controller_passes_the_scenarios() {
    let simulation = Simulation::start().await;
    let proxy = FaultProxy::to(&simulation.cluster).await;
    let controller = Controller::stock(&simulation.cluster, &proxy.kubeconfig).await;
    Fixture { controller, proxy, simulation }.run_scenarios().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow"]
async fn our_controller_passes_the_scenarios() {
    let simulation = Simulation::start().await;
    let proxy = FaultProxy::to(&simulation.cluster).await;
    let controller = Controller::ungated(&simulation.cluster, &proxy.kubeconfig, &[]).await;
    Fixture { controller, proxy, simulation }.run_scenarios().await;
}

struct Fixture {
    controller: Controller,
    proxy: FaultProxy,
    simulation: Simulation,
}

impl Fixture {
    async fn run_scenarios(&self) {
        // One healthy node keeps the cluster out of total outage.
        let always_healthy = self.node("always-healthy").await;
        join_all([
            liveness::any_heartbeat_keeps_a_node_ready(self).boxed_local(),
            liveness::a_silent_node_fails_recovers_and_fails_again(self).boxed_local(),
            liveness::a_lease_that_does_not_advance_is_no_heartbeat(self).boxed_local(),
            liveness::a_node_that_never_reports_gets_the_startup_grace(self).boxed_local(),
            liveness::not_ready_taints_and_leaves_pods_alone(self).boxed_local(),
            liveness::unknown_from_outside_taints_and_leaves_pods_alone(self).boxed_local(),
            liveness::a_pod_bound_to_a_down_node_is_marked(self).boxed_local(),
            liveness::marking_is_retried(self).boxed_local(),
            taints::no_schedule_follows_its_cause(self).boxed_local(),
            taints::taints_without_a_cause_are_removed(self).boxed_local(),
            taints::beta_labels_follow_the_stable_ones(self).boxed_local(),
            zones::evictions_keep_to_the_rate(self).boxed_local(),
            zones::two_nodes_are_no_disruption(self).boxed_local(),
            zones::a_small_disrupted_zone_stops_evicting(self).boxed_local(),
            zones::a_large_disrupted_zone_slows_down(self).boxed_local(),
            zones::a_dead_zone_is_evicted_at_the_full_rate(self).boxed_local(),
            zones::a_deleted_node_leaves_its_zone(self).boxed_local(),
        ])
        .await;
        always_healthy.assert_never_treated_as_dead();
        drop(always_healthy);

        self.simulation.clear().await;
        cluster::a_restart_and_a_total_outage(self).await;
        self.simulation.clear().await;
        cluster::stalled_watches(self).await;
    }

    async fn node(&self, name: &str) -> Node<'_> {
        self.node_with(name, Heartbeat::Lease, serde_json::json!({})).await
    }

    /// Returns once the controller has seen the node in a whole pass.
    async fn node_with(&self, name: &str, heartbeat: Heartbeat, changes: Value) -> Node<'_> {
        let node = self.simulation.node_with(name, heartbeat, changes).await;
        node.wait_until_registered().await;
        self.controller.wait_for_passes(1).await;
        node
    }
}
