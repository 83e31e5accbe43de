//! KEP-6371's test plan, and other behaviour that the stock controller does not have.

use std::time::Instant;

use futures::{FutureExt, future::join_all};
use serde_json::{Value, json};

use crate::{
    controller::{Controller, FEATURE_GATE, GRACE, STARTUP_GRACE},
    fault_proxy::{FaultProxy, RequestFault},
    simulation::{self, Heartbeat, NOT_READY, Node, Simulation, UNREACHABLE, kubelet_condition},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow"]
async fn external_liveness() {
    let simulation = Simulation::start().await;
    let proxy = FaultProxy::to(&simulation.cluster).await;
    let args =
        ["--node-liveness-source=external", FEATURE_GATE, "--node-status-report-frequency=2s"];
    let controller = Controller::ungated(&simulation.cluster, &proxy.kubeconfig, &args).await;
    let fixture = Fixture { controller, proxy, simulation };
    let source = |name| format!("node_collector_liveness_source{{source=\"{name}\"}}");
    assert_eq!(fixture.controller.metric(&source("external")).await, Some(1.0));
    assert_eq!(fixture.controller.metric(&source("kubelet")).await, None);

    let always_healthy = fixture.node("always-healthy").await;
    join_all([
        fixture.silence_is_no_failure().boxed_local(),
        fixture.every_way_into_unknown_marks_pods().boxed_local(),
        fixture.not_ready_leaves_pods_alone().boxed_local(),
        fixture.a_node_that_never_reports_becomes_unknown_despite_its_lease().boxed_local(),
        fixture.a_kubelet_pool_without_leases_flaps_until_they_return().boxed_local(),
        fixture.odd_nodes_do_not_stop_the_pass().boxed_local(),
    ])
    .await;
    fixture.a_recovery_that_the_watch_has_not_shown_stops_the_marking().await;
    fixture.a_restart_while_marking_leaves_no_pod_unmarked().await;
    always_healthy.assert_never_treated_as_dead();

    fixture.simulation.clear().await;
    fixture.a_detector_that_marks_every_node_evicts_nothing().await;
}

struct Fixture {
    controller: Controller,
    proxy: FaultProxy,
    simulation: Simulation,
}

impl Fixture {
    /// A node that never had a Lease, which the controller has seen in a pass.
    async fn node(&self, name: &str) -> Node<'_> {
        self.node_with(name, json!({})).await
    }

    async fn node_with(&self, name: &str, changes: Value) -> Node<'_> {
        let node = self.simulation.node_with(name, Heartbeat::Silent, changes).await;
        node.wait_until_registered().await;
        node
    }

    async fn silence_is_no_failure(&self) {
        let node = self.node("quiet").await;
        let status = node.object()["status"].clone();
        let untouched = async || node.object()["status"] == status;
        lab::holds_for(GRACE * 2, "a silent node's status is left alone", untouched).await;
        node.wait_for_taints(&[]).await;
        node.assert_never_treated_as_dead();
    }

    async fn every_way_into_unknown_marks_pods(&self) {
        let case = async |(before, new_heartbeat): (&str, bool)| {
            let node = self.node(&format!("from-{}-{new_heartbeat}", before.to_lowercase())).await;
            node.post_condition("Ready", before).await;
            node.wait_for_taints(if before == "True" { &[] } else { &NOT_READY }).await;
            self.controller.wait_for_passes(2).await;
            if new_heartbeat {
                node.post_condition("Ready", "Unknown").await
            } else {
                node.mark_unknown_as_detector().await
            }
            let status = node.object()["status"].clone();
            node.wait_until_handled_as_dead(1).await;
            assert_eq!(node.object()["status"], status, "the detector's condition was rewritten");

            node.post_condition("Ready", "True").await;
            node.wait_for_taints(&[]).await;
            assert!(!node.pod_is_ready(), "only a kubelet makes a pod Ready");
            self.simulation.set_pod_ready(&node.name).await;
            self.controller.wait_for_passes(3).await;
            assert!(
                node.pod_is_ready() && node.not_ready_events() == 1,
                "{} did not recover",
                node.name
            );
        };
        join_all([("True", false), ("True", true), ("False", false), ("False", true)].map(case))
            .await;
    }

    async fn not_ready_leaves_pods_alone(&self) {
        let node = self.node("not-ready").await;
        node.post_condition("Ready", "False").await;
        node.wait_for_taints(&NOT_READY).await;
        self.controller.wait_for_passes(3).await;
        assert!(node.pod_is_ready() && node.not_ready_events() == 0);
    }

    async fn a_node_that_never_reports_becomes_unknown_despite_its_lease(&self) {
        let created = Instant::now();
        let node =
            self.simulation.node_with("blank", Heartbeat::Lease, json!({"status": null})).await;
        node.wait_until_handled_as_dead(0).await;
        // The node's age is known only to the second.
        assert!(created.elapsed().as_secs() + 1 >= STARTUP_GRACE.as_secs());
        assert_eq!(node.condition("Ready")["reason"], "NodeStatusNeverUpdated");
    }

    /// The rollout order that the KEP warns of: Leases are off while the node's source, chosen here
    /// by its label, is still `kubelet`.
    async fn a_kubelet_pool_without_leases_flaps_until_they_return(&self) {
        let label = json!({"metadata": {"labels": {"writegate.io/liveness-source": "kubelet"}}});
        let node = self.node_with("flapping", label).await;
        for round in 1..=2 {
            node.wait_until_handled_as_dead(round).await;
            if round == 2 {
                node.set_heartbeat(Heartbeat::Lease).await;
            }
            self.simulation.set_pod_ready("flapping").await;
            node.post_condition("Ready", "True").await;
            node.wait_for_taints(&[]).await;
        }
        let ready = async || node.condition("Ready")["status"] == "True";
        lab::holds_for(GRACE * 3 / 2, "the node stays Ready with its Lease back", ready).await;
    }

    async fn odd_nodes_do_not_stop_the_pass(&self) {
        let far = "9999-12-31T23:59:59Z";
        let odd = [
            ("bare", json!([{"type": "Ready"}, {}])),
            (
                "maybe",
                json!([{"type": "Ready", "status": "Maybe\n\"\0", "lastHeartbeatTime": null}]),
            ),
            (
                "twice",
                json!([{"type": "Own"}, kubelet_condition("Ready", "True"), kubelet_condition("Ready", "False")]),
            ),
            ("far-future", json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": far}])),
        ];
        let case = async |(name, conditions)| {
            let labels = json!({
                "writegate.io/liveness-source": "kubelet",
                "topology.kubernetes.io/region": null,
            });
            let changes =
                json!({"metadata": {"labels": labels}, "status": {"conditions": conditions}});
            self.node_with(name, changes).await.wait_for_taints(&UNREACHABLE).await;
        };
        join_all(odd.map(case)).await;

        let typo = json!({"metadata": {"labels": {"writegate.io/liveness-source": "Kubelet"}}});
        let node = self.node_with(&"long".repeat(15), typo).await;
        self.controller.process.logged("set it to kubelet or external").await;
        node.mark_unknown_as_detector().await;
        node.wait_until_handled_as_dead(1).await;
    }

    async fn a_recovery_that_the_watch_has_not_shown_stops_the_marking(&self) {
        let node = self.node("recovering").await;
        let pods = node.add_pods(4).await;
        self.controller.wait_for_passes(1).await;
        let hold = self.proxy.add(RequestFault::Hold, "/pods/recovering-pod-01/status");
        node.mark_unknown_as_detector().await;
        hold.wait_for_matches(1).await;

        // With one write on its way, the kubelet returns and reports on that pod.
        let _stall = self.proxy.add(RequestFault::Stall, "/nodes?");
        node.post_condition("Ready", "True").await;
        self.simulation
            .api
            .patch(
                &format!("{}/recovering-pod-01/status", simulation::PODS),
                &json!({"status": {"message": "back"}}),
            )
            .await
            .ok();
        drop(hold);
        node.wait_for_taints(&[]).await;
        self.controller.wait_for_passes(3).await;
        let ready: Vec<_> = pods.iter().map(|pod| self.simulation.pod_is_ready(pod)).collect();
        assert_eq!(ready, [false, false, true, true, true]);
    }

    async fn a_restart_while_marking_leaves_no_pod_unmarked(&self) {
        let (node, unready) = tokio::join!(self.node("marking"), self.node("unready"));
        let pods = node.add_pods(4).await;
        unready.post_condition("Ready", "False").await;
        self.controller.wait_for_passes(1).await;
        let hold = self.proxy.add(RequestFault::Hold, "/pods/marking-pod-01/status");
        node.mark_unknown_as_detector().await;
        hold.wait_for_matches(1).await;
        self.simulation.wait_for_events("Node", "marking", "NodeNotReady", 1).await;
        self.controller.process.kill();
        drop(hold);
        assert!(self.simulation.pod_is_ready("marking-pod-03") && unready.pod_is_ready());

        self.controller.restart().await;
        for pod in pods.iter().chain([&unready.name]) {
            self.simulation.wait_until_pod_not_ready(pod).await;
        }
        self.controller.wait_for_passes(2).await;
        assert_eq!((node.not_ready_events(), unready.not_ready_events()), (1, 0));
    }

    async fn a_detector_that_marks_every_node_evicts_nothing(&self) {
        let (east, west) = tokio::join!(
            self.simulation.zone("east", 0..2, json!({})),
            self.simulation.zone("west", 0..2, json!({})),
        );
        // Nobody writes Ready on any of them.
        self.controller
            .wait_for_metric(r#"writegate_node_lifecycle_stale_nodes{source="external"}"#, 4.0)
            .await;

        join_all(east.iter().map(Node::mark_unknown_as_detector)).await;
        join_all(east.iter().map(|node| node.wait_until_handled_as_dead(1))).await;
        self.controller
            .wait_for_metric(r#"writegate_node_lifecycle_stale_nodes{source="external"}"#, 2.0)
            .await;
        join_all(west.iter().map(Node::mark_unknown_as_detector)).await;
        self.controller.wait_for_zone_metric("zone_health", "west", 0.0).await;
        for node in east.iter().chain(&west) {
            node.wait_for_taints(&["unreachable:NoSchedule"]).await;
            self.simulation.wait_until_pod_not_ready(&node.name).await;
        }
        self.controller.wait_for_passes(4).await;
        assert!(east.iter().chain(&west).all(|node| node.evicted_at().is_none()));
    }
}
