//! KEP-6371's test plan, and what stock Kubernetes has no counterpart for.

use std::time::Instant;

use futures::{FutureExt, future::join_all};
use serde_json::{Value, json};

use crate::{
    controller::{Controller, FEATURE_GATE, GRACE, STARTUP_GRACE},
    fleet::{
        Beat, Fleet, NOT_READY, Node, UNREACHABLE, reported, {self},
    },
    tap::{Effect, Tap},
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn external_liveness() {
    let fleet = Fleet::start().await;
    let tap = Tap::to(&fleet.cluster).await;
    let args =
        ["--node-liveness-source=external", FEATURE_GATE, "--node-status-report-frequency=2s"];
    let controller = Controller::ungated(&fleet.cluster, &tap.kubeconfig, &args).await;
    let stage = Stage { controller, tap, fleet };
    let source = |name| format!("node_collector_liveness_source{{source=\"{name}\"}}");
    assert_eq!(stage.controller.metric(&source("external")).await, Some(1.0));
    assert_eq!(stage.controller.metric(&source("kubelet")).await, None);

    let bystander = stage.node("bystander").await;
    join_all([
        stage.silence_is_no_failure().boxed_local(),
        stage.every_way_into_unknown_marks_pods().boxed_local(),
        stage.not_ready_leaves_pods_alone().boxed_local(),
        stage.a_node_that_never_reports_is_condemned_despite_its_lease().boxed_local(),
        stage.a_kubelet_pool_without_leases_flaps_until_they_return().boxed_local(),
        stage.odd_nodes_do_not_stop_the_pass().boxed_local(),
    ])
    .await;
    stage.a_recovery_that_the_watch_has_not_shown_stops_the_marking().await;
    stage.a_restart_in_mid_batch_leaves_no_pod_unmarked().await;
    bystander.assert_unharmed();

    stage.fleet.clear().await;
    stage.a_detector_that_condemns_everything_evicts_nothing().await;
}

struct Stage {
    controller: Controller,
    tap: Tap,
    fleet: Fleet,
}

impl Stage {
    /// A node that never had a Lease, which the controller has seen in a pass.
    async fn node(&self, name: &str) -> Node<'_> {
        self.node_with(name, json!({})).await
    }

    async fn node_with(&self, name: &str, changes: Value) -> Node<'_> {
        let node = self.fleet.node_with(name, Beat::Silent, changes).await;
        node.is_registered().await;
        node
    }

    async fn silence_is_no_failure(&self) {
        let node = self.node("quiet").await;
        let status = node.object()["status"].clone();
        let untouched = async || node.object()["status"] == status;
        lab::holds_for(GRACE * 2, "a silent node's status is left alone", untouched).await;
        node.carries(&[]).await;
        node.assert_unharmed();
    }

    async fn every_way_into_unknown_marks_pods(&self) {
        let case = async |(before, new_heartbeat): (&str, bool)| {
            let node = self.node(&format!("from-{}-{new_heartbeat}", before.to_lowercase())).await;
            node.post("Ready", before).await;
            node.carries(if before == "True" { &[] } else { &NOT_READY }).await;
            self.controller.passes(2).await;
            if new_heartbeat {
                node.post("Ready", "Unknown").await
            } else {
                node.detect().await
            }
            let status = node.object()["status"].clone();
            node.is_handled_as_dead(1).await;
            assert_eq!(node.object()["status"], status, "the detector's verdict was rewritten");

            node.post("Ready", "True").await;
            node.carries(&[]).await;
            assert!(!node.pod_is_ready(), "only a kubelet makes a pod Ready");
            self.fleet.revive_pod(&node.name).await;
            self.controller.passes(3).await;
            assert!(node.pod_is_ready() && node.failures() == 1, "{} did not recover", node.name);
        };
        join_all([("True", false), ("True", true), ("False", false), ("False", true)].map(case))
            .await;
    }

    async fn not_ready_leaves_pods_alone(&self) {
        let node = self.node("not-ready").await;
        node.post("Ready", "False").await;
        node.carries(&NOT_READY).await;
        self.controller.passes(3).await;
        assert!(node.pod_is_ready() && node.failures() == 0);
    }

    async fn a_node_that_never_reports_is_condemned_despite_its_lease(&self) {
        let created = Instant::now();
        let node = self.fleet.node_with("blank", Beat::Lease, json!({"status": null})).await;
        node.is_handled_as_dead(0).await;
        // The node's age is known only to the second.
        assert!(created.elapsed().as_secs() + 1 >= STARTUP_GRACE.as_secs());
        assert_eq!(node.condition("Ready")["reason"], "NodeStatusNeverUpdated");
    }

    /// The KEP's wrong rollout order, here in a pool that chooses heartbeats by label.
    async fn a_kubelet_pool_without_leases_flaps_until_they_return(&self) {
        let label = json!({"metadata": {"labels": {"writegate.io/liveness-source": "kubelet"}}});
        let node = self.node_with("flapping", label).await;
        for round in 1..=2 {
            node.is_handled_as_dead(round).await;
            if round == 2 {
                node.beat(Beat::Lease).await;
            }
            self.fleet.revive_pod("flapping").await;
            node.post("Ready", "True").await;
            node.carries(&[]).await;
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
                json!([{"type": "Own"}, reported("Ready", "True"), reported("Ready", "False")]),
            ),
            ("far-future", json!([{"type": "Ready", "status": "True", "lastHeartbeatTime": far}])),
        ];
        let case = async |(name, conditions)| {
            let labels = json!({"writegate.io/liveness-source": "kubelet", "topology.kubernetes.io/region": null});
            let changes =
                json!({"metadata": {"labels": labels}, "status": {"conditions": conditions}});
            self.node_with(name, changes).await.carries(&UNREACHABLE).await;
        };
        join_all(odd.map(case)).await;

        let typo = json!({"metadata": {"labels": {"writegate.io/liveness-source": "Kubelet"}}});
        let node = self.node_with(&"long".repeat(15), typo).await;
        self.controller.process.logged("set it to kubelet or external").await;
        node.detect().await;
        node.is_handled_as_dead(1).await;
    }

    async fn a_recovery_that_the_watch_has_not_shown_stops_the_marking(&self) {
        let node = self.node("blip").await;
        let pods = node.add_pods(4).await;
        self.controller.passes(1).await;
        let hold = self.tap.add(Effect::Hold, "/pods/blip-pod-01/status");
        node.detect().await;
        hold.catches(1).await;

        // With one write on its way, the kubelet returns and reports on that pod.
        let _stall = self.tap.add(Effect::Stall, "/nodes?");
        node.post("Ready", "True").await;
        self.fleet
            .api
            .patch(
                &format!("{}/blip-pod-01/status", fleet::PODS),
                &json!({"status": {"message": "back"}}),
            )
            .await
            .ok();
        drop(hold);
        node.carries(&[]).await;
        self.controller.passes(3).await;
        let ready: Vec<_> = pods.iter().map(|pod| self.fleet.pod_is_ready(pod)).collect();
        assert_eq!(ready, [false, false, true, true, true]);
    }

    async fn a_restart_in_mid_batch_leaves_no_pod_unmarked(&self) {
        let (node, unready) = tokio::join!(self.node("batch"), self.node("unready"));
        let pods = node.add_pods(4).await;
        unready.post("Ready", "False").await;
        self.controller.passes(1).await;
        let hold = self.tap.add(Effect::Hold, "/pods/batch-pod-01/status");
        node.detect().await;
        hold.catches(1).await;
        self.fleet.records("Node", "batch", "NodeNotReady", 1).await;
        self.controller.process.kill();
        drop(hold);
        assert!(self.fleet.pod_is_ready("batch-pod-03") && unready.pod_is_ready());

        self.controller.restart().await;
        for pod in pods.iter().chain([&unready.name]) {
            self.fleet.pod_is_marked(pod).await;
        }
        self.controller.passes(2).await;
        assert_eq!((node.failures(), unready.failures()), (1, 0));
    }

    async fn a_detector_that_condemns_everything_evicts_nothing(&self) {
        let (east, west) = tokio::join!(
            self.fleet.zone("east", 0..2, json!({})),
            self.fleet.zone("west", 0..2, json!({})),
        );
        // Nobody writes Ready on any of them.
        self.controller
            .shows(r#"writegate_node_lifecycle_stale_nodes{source="external"}"#, 4.0)
            .await;

        join_all(east.iter().map(Node::detect)).await;
        join_all(east.iter().map(|node| node.is_handled_as_dead(1))).await;
        self.controller
            .shows(r#"writegate_node_lifecycle_stale_nodes{source="external"}"#, 2.0)
            .await;
        join_all(west.iter().map(Node::detect)).await;
        self.controller.shows_zone("zone_health", "west", 0.0).await;
        for node in east.iter().chain(&west) {
            node.carries(&["unreachable:NoSchedule"]).await;
            self.fleet.pod_is_marked(&node.name).await;
        }
        self.controller.passes(4).await;
        assert!(east.iter().chain(&west).all(|node| node.evicted_at().is_none()));
    }
}
