//! `writegate detector` as the chart deploys it, with real proxies. `cargo bench --bench detector`
//! runs the same scenarios at the default timings, beside the stock controller.

mod suite;

use std::time::Duration;

use lab::{Cluster, Fixture, Port};
use serde_json::json;

use self::suite::{Judge, Side, Timings, scenarios};

const SHORT: Timings = Timings {
    heartbeat: Duration::from_secs(1),
    probe: Duration::from_secs(2),
    grace: Duration::from_secs(12),
};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn every_failed_node_is_marked() {
    suite::install_programs();
    if !lab::netns::in_namespace("detector::every_failed_node_is_marked") {
        return;
    }
    let side = Side::start(Judge::Detector, SHORT).await;
    for failure in scenarios::FAILURES {
        for row in failure.run(&side).await {
            assert_eq!(row.reasons, [row.expected_reason], "{}", row.name);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs root"]
async fn no_single_fault_condemns_a_healthy_node() {
    suite::install_programs();
    if !lab::netns::in_namespace("detector::no_single_fault_condemns_a_healthy_node") {
        return;
    }
    let side = Side::start(Judge::Detector, SHORT).await;
    for fault in scenarios::FAULTS {
        assert_eq!(fault.count_condemned(&side).await, 0, "{}", fault.name());
    }
}

#[tokio::test]
async fn a_dry_run_reports_a_dead_node_and_writes_nothing() {
    let cluster = Cluster::start().await;
    let api = cluster.api();
    let user = cluster.user("detector");
    let rule = |verbs: &[&str]| json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}]);
    cluster.grant(&user.name, rule(&["get", "list"])).await;
    let admin = Port::reserve();
    let mut command = cluster.sandbox.command(lab::writegate());
    command.args(["detector", "--dry-run", "--probe-period=500ms", "--grace-period=3s"]);
    command.arg(format!("--admin-listen={}", admin.address()));
    command.arg("--kubeconfig").arg(cluster.kubeconfig(&user, cluster.address()));
    let detector = cluster.sandbox.spawn("detector", command);
    let metric = async |series| match lab::http::get(admin.address(), "/metrics").await {
        Ok(page) if page.text().contains(series) => lab::metric(&page.text(), series),
        _ => 0.0,
    };
    detector.logged("a watch failed").await;
    let is_idle = async || metric("writegate_detector_judging").await == 0.0;
    lab::until("it does not judge", is_idle).await;
    lab::holds_for(Duration::from_secs(4), "it does not judge without watches", is_idle).await;
    cluster.grant(&user.name, rule(&["watch"])).await;
    lab::until("it judges", async || metric("writegate_detector_judging").await == 1.0).await;

    let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    api.post("/api/v1/nodes", &json!({"metadata": {"name": "no-lease"}, "status": ready}))
        .await
        .ok();
    let kubelets = lab::Kubelets::start(&api, 1).await;
    let judged = r#"writegate_detector_nodes{state="not_answering"}"#;
    lab::until("the node with heartbeats is judged", async || metric(judged).await == 1.0).await;
    kubelets.disconnect();
    detector.logged("would have marked a node").await;
    detector.logged(r#"no regular sign of life count=1 first=["no-lease"]"#).await;
    assert!(metric(r#"writegate_detector_verdicts_total{outcome="dry_run""#).await >= 1.0);
    for request in cluster.audit(&user.name) {
        assert!(["get", "list", "watch"].contains(&&*request.verb), "{request:?}");
    }
}

#[tokio::test]
async fn a_node_whose_heartbeats_are_expected_is_not_probed() {
    let cluster = Cluster::start().await;
    let fixture = Fixture::on(&cluster).await;
    let sandbox = &fixture.cluster.sandbox;
    for (name, source) in [("a", None), ("b", Some("kubelet")), ("c", Some("external"))] {
        let mut labels = json!({"pool": "batch"});
        if let Some(source) = source {
            labels["writegate.io/liveness-source"] = source.into();
        }
        let node = json!({"metadata": {"name": name, "labels": labels}});
        fixture.api.post("/api/v1/nodes", &node).await.ok();
    }
    let sidecar = fixture.automatic_sidecar(&[]).await;
    for (selector, nodes) in [(None, r#"["c"]"#), (Some("--selector=pool=batch"), r#"["a", "c"]"#)]
    {
        let admin = Port::reserve();
        let mut command = sandbox.command(lab::writegate());
        command.args(["detector", "--probe-period=500ms"]).args(selector);
        command.arg(format!("--admin-listen={}", admin.address()));
        command.arg(format!("--gate-url=http://{}", sidecar.admin()));
        command.arg("--kubeconfig").arg(sidecar.kubeconfig());
        let detector = sandbox.spawn("detector", command);
        detector.logged("no regular sign of life").await;
        let log = detector.log();
        assert!(log.contains(&format!("first={nodes}")), "it selects other nodes: {log}");

        // This sidecar has no Lease flag, so every replica would be behind an open gate.
        assert!(log.contains("give the sidecar --lease"), "{log}");
        let page = lab::http::get(admin.address(), "/metrics").await.unwrap().text();
        assert_eq!(lab::metric(&page, "writegate_detector_judging"), 0.0);
    }
}

#[test]
fn unsafe_settings_are_refused() {
    let sandbox = lab::Sandbox::new();
    for (args, remedy) in [
        (&[][..], "pass --gate-url"),
        (&["--dry-run", "--grace-period=29s"], "at least 6 times --probe-period"),
        (&["--dry-run", "--selector="], "liveness-source!=kubelet"),
        (&["--dry-run", "--probe-period=16s"], "from 500ms to 15s"),
    ] {
        let output = sandbox.command(lab::writegate()).arg("detector").args(args).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && stderr.contains(remedy), "{stderr}");
    }
}
