//! Causes of a restart that the sidecar cannot cure. It must name each, and only that one.

use std::time::Duration;

use lab::{
    Fixture, LEASE_DURATION, Replica,
    controllers::{TIMINGS, go_build},
    holds_for, until, until_some,
};
use serde_json::{Value, json};

use crate::lifecycle::idle_manager;

const KINDS: [&str; 5] =
    ["ElectorThrottled", "ControllerStarved", "LeaseRefused", "SlowLeaseWrites", "ExitedInOutage"];

/// A sidecar in automatic mode that records Events.
async fn sidecar_in_pod(fixture: &Fixture<'_>) -> Replica {
    let namespace = format!("--pod-namespace={}", fixture.namespace);
    fixture.automatic_sidecar(&[&namespace, "--pod-name=a"]).await
}

/// Waits until the sidecar knows the elector's usual period, and checks that it has found no cause.
async fn renews_steadily(sidecar: &Replica) {
    until("it leads", async || sidecar.leader().await["identity"].is_string()).await;
    let has_none = async || causes(sidecar).await.is_empty();
    holds_for(Duration::from_secs(3), "a healthy leader gets no warning", has_none).await;
}

async fn causes(sidecar: &Replica) -> Vec<&'static str> {
    let mut found = Vec::new();
    for kind in KINDS {
        if sidecar.metric(&format!(r#"writegate_warnings{{kind="{kind}"}}"#)).await > 0.0 {
            found.push(kind);
        }
    }
    found
}

/// Checks the metric, the Event, and that `writegate status` shows `text`.
async fn is_named(fixture: &Fixture<'_>, sidecar: &Replica, kind: &str, text: &str) {
    until(kind, async || causes(sidecar).await.contains(&kind)).await;
    let mut status = fixture.cluster.sandbox.command(lab::writegate());
    let status = status.arg("status").arg(format!("--admin-listen={}", sidecar.admin()));
    let status = String::from_utf8(status.output().unwrap().stdout).unwrap();
    assert!(status.contains(text), "{status}");

    let path =
        format!("/api/v1/namespaces/{}/events?fieldSelector=reason={kind}", fixture.namespace);
    let event = until_some("its Event", async || {
        fixture.api.get(&path).await.ok()["items"].get(0).cloned()
    })
    .await;
    assert!(event["message"].as_str().unwrap().contains(text), "{event}");
}

#[tokio::test]
#[ignore = "needs Go"]
async fn an_elector_that_waits_in_its_clients_rate_limiter() {
    let program = go_build("tests/programs/leases");
    let fixture = Fixture::shared().await;
    let sidecar = sidecar_in_pod(&fixture).await;
    let mut command = fixture.cluster.sandbox.command(program);
    command.args(["operate", "--qps=5", "--name", fixture.name, "--namespace", &fixture.namespace]);
    command.args(TIMINGS).arg("--kubeconfig").arg(sidecar.kubeconfig());
    let controller = fixture.cluster.sandbox.spawn("controller", command);
    controller.exited().await;
    assert!(controller.log().contains("rate limiter"), "{}", controller.log());
    is_named(&fixture, &sidecar, "ElectorThrottled", "a client of its own").await;
    assert_eq!(causes(&sidecar).await, ["ElectorThrottled"]);
}

#[tokio::test]
#[ignore = "slow"]
async fn a_controller_that_does_not_get_to_run() {
    let fixture = Fixture::shared().await;
    let sidecar = sidecar_in_pod(&fixture).await;
    let manager = idle_manager(&fixture, &sidecar);
    renews_steadily(&sidecar).await;
    manager.freeze();
    tokio::time::sleep(Duration::from_secs(4)).await;
    manager.thaw();
    is_named(&fixture, &sidecar, "ControllerStarved", "raise its CPU").await;
    assert_eq!(causes(&sidecar).await, ["ControllerStarved"]);
}

#[tokio::test]
#[ignore = "slow"]
async fn a_controller_that_is_killed_in_an_outage_but_not_the_outage_itself() {
    let fixture = Fixture::shared().await;
    let sidecar = sidecar_in_pod(&fixture).await;
    let manager = idle_manager(&fixture, &sidecar);
    manager.logged("Started controller").await;
    for _ in 0..2 {
        sidecar.link.heal();
        sidecar.reaches("leading").await;
        renews_steadily(&sidecar).await;
        sidecar.link.partition();
        sidecar.reaches("recovering").await;
    }
    manager.kill();
    until("the exit is noticed", async || !sidecar.is("recovering").await).await;
    sidecar.link.heal();
    is_named(&fixture, &sidecar, "ExitedInOutage", "liveness probe").await;
    assert_eq!(causes(&sidecar).await, ["ExitedInOutage"]);
}

#[tokio::test]
#[ignore = "needs Go"]
async fn a_controller_that_is_terminated_in_an_outage_and_releases_its_lease() {
    let program = go_build("examples/operator");
    let fixture = Fixture::shared().await;
    let sidecar = sidecar_in_pod(&fixture).await;
    let operator = fixture.operator(&program, &sidecar.kubeconfig(), &[]);
    operator.logged("Starting workers").await;
    sidecar.link.partition();
    sidecar.reaches("recovering").await;
    operator.terminate();
    operator.exited().await;
    sidecar.link.heal();
    is_named(&fixture, &sidecar, "ExitedInOutage", "liveness probe").await;
    assert_eq!(sidecar.leader().await["lastTermEnded"], "the controller released its Lease");
}

#[tokio::test]
#[ignore = "slow"]
async fn a_webhook_that_denies_the_first_claim() {
    let fixture = Fixture::shared().await;
    let _webhook = fixture.validating_webhook(lease_rule("CREATE"), async |_| false).await;
    let dry_run = format!("{}?dryRun=All", fixture.leases());
    let lease = json!({"metadata": {"name": "a"}});
    until("it is in force", async || fixture.api.post(&dry_run, &lease).await.status == 400).await;
    let sidecar = sidecar_in_pod(&fixture).await;
    assert_eq!(sidecar.api().post(&fixture.leases(), &lease).await.status, 400);
    assert_eq!(causes(&sidecar).await, [""; 0], "that Lease is no election");
    let _manager = idle_manager(&fixture, &sidecar);
    is_named(&fixture, &sidecar, "LeaseRefused", "test.writegate.io").await;
    let is_alone = async || sidecar.leader().await["warnings"].as_array().unwrap().len() == 1;
    holds_for(2 * LEASE_DURATION, "it is not told to switch its election on", is_alone).await;
}

fn lease_rule(operation: &str) -> Value {
    json!({
        "operations": [operation], "apiGroups": ["coordination.k8s.io"], "apiVersions": ["v1"],
        "resources": ["leases"],
    })
}

#[tokio::test]
#[ignore = "slow"]
async fn a_webhook_that_delays_the_lease_and_then_denies_it() {
    let fixture = Fixture::shared().await;
    let sidecar = sidecar_in_pod(&fixture).await;
    let _manager = idle_manager(&fixture, &sidecar);
    renews_steadily(&sidecar).await;

    let denies = tokio::sync::watch::Sender::new(false);
    let verdict = denies.subscribe();
    let review = move |_| {
        let is_allowed = !*verdict.borrow();
        async move {
            if is_allowed {
                tokio::time::sleep(Duration::from_millis(3500)).await;
            }
            is_allowed
        }
    };
    let _webhook = fixture.validating_webhook(lease_rule("UPDATE"), review).await;
    is_named(&fixture, &sidecar, "SlowLeaseWrites", "admission webhooks").await;
    assert_eq!(causes(&sidecar).await, ["SlowLeaseWrites"]);
    denies.send_replace(true);
    is_named(&fixture, &sidecar, "LeaseRefused", "test.writegate.io").await;
}
