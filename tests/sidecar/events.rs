//! The Events that a sidecar records on its pod.

use lab::{Fixture, Replica, holds_for, until, until_some};
use serde_json::{Value, json};

/// A sidecar with `--lease` that leads, and whose variables say that it runs in the pod `a`.
async fn leader_in_pod(fixture: &Fixture<'_>, args: &[&str]) -> Replica {
    let namespace = format!("--pod-namespace={}", fixture.namespace);
    fixture.leader(&[&[&namespace, "--pod-name=a", "--pod-uid=1234"], args].concat()).await
}

async fn events(fixture: &Fixture<'_>, reason: &str) -> Vec<Value> {
    let selector = format!("involvedObject.name=a,involvedObject.uid=1234,reason={reason}");
    let path = format!("/api/v1/namespaces/{}/events?fieldSelector={selector}", fixture.namespace);
    fixture.api.get(&path).await.ok()["items"].as_array().unwrap().clone()
}

async fn first_event(fixture: &Fixture<'_>, reason: &str) -> Value {
    until_some(reason, async || events(fixture, reason).await.pop()).await
}

/// A fixture whose sidecars may use Leases, and Events only in `groups`.
async fn with_events_in(groups: &[&str]) -> Fixture<'static> {
    let mut fixture = Fixture::shared().await;
    fixture.user = fixture.cluster.user(&lab::unique("user"));
    let rules = json!([
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]},
        {"apiGroups": groups, "resources": ["events"], "verbs": ["create"]},
    ]);
    fixture.cluster.grant(&fixture.user.name, rules).await;
    fixture
}

#[tokio::test]
async fn a_recovery_an_ended_term_and_a_warning_are_each_recorded_once() {
    let fixture = with_events_in(&[""]).await;
    let leader = leader_in_pod(&fixture, &["--on-loss=standby", "--audit"]).await;
    leader.link.partition();
    leader.reaches("recovering").await;
    leader.link.heal();
    assert_eq!(first_event(&fixture, "LeaseRecovered").await["type"], "Normal");
    assert_eq!(leader.metric("writegate_recovery_duration_seconds_count").await, 1.0);

    fixture.edit_lease(json!({"holderIdentity": "rival", "leaseDurationSeconds": 3600})).await;
    let ended = first_event(&fixture, "TermEnded").await;
    assert_eq!(ended["type"], "Warning");
    assert!(ended["message"].as_str().unwrap().ends_with("the Lease changed hands"), "{ended}");
    assert_eq!(leader.metric(r#"writegate_terms_ended_total{reason="taken"}"#).await, 1.0);
    assert_eq!(leader.metric("writegate_terms_ended_total").await, 1.0);

    assert_eq!(first_event(&fixture, "AuditMode").await["type"], "Warning");
    holds_for(lab::LEASE_DURATION, "none is repeated", async || {
        for reason in ["LeaseRecovered", "TermEnded", "AuditMode"] {
            if events(&fixture, reason).await.len() != 1 {
                return false;
            }
        }
        true
    })
    .await;
}

#[tokio::test]
async fn a_term_that_ends_in_an_outage_is_recorded_afterwards_in_the_newer_api_group() {
    let fixture = with_events_in(&["events.k8s.io"]).await;
    let args = ["--on-loss=standby", "--leader-elect-recovery-deadline=1s"];
    let leader = leader_in_pod(&fixture, &args).await;
    leader.link.set(lab::Fault::Refuse);
    until("the term ends", async || leader.leader().await["lastTermEnded"].is_string()).await;
    leader.link.heal();
    let ended = first_event(&fixture, "TermEnded").await;
    assert!(ended["message"].as_str().unwrap().contains("recovery deadline"), "{ended}");
    assert_eq!(leader.metric("writegate_recovery_duration_seconds_count").await, 0.0);
}

#[tokio::test]
async fn without_the_right_it_says_so_and_gives_no_warning() {
    let fixture = with_events_in(&["example.com"]).await;
    let leader = leader_in_pod(&fixture, &["--on-loss=standby"]).await;
    leader.api().get(&fixture.leases()).await.ok();
    fixture.edit_lease(json!({"holderIdentity": "rival", "leaseDurationSeconds": 3600})).await;
    leader.process.logged("allow `create` on events").await;
    assert_eq!(leader.metric("writegate_warnings").await, 0.0);
}

#[tokio::test]
async fn a_sidecar_that_exits_with_its_term_records_that_first() {
    let fixture = Fixture::shared().await;
    let leader = leader_in_pod(&fixture, &[]).await;
    fixture.edit_lease(json!({"holderIdentity": "rival"})).await;
    leader.process.exited().await;
    assert_eq!(first_event(&fixture, "TermEnded").await["type"], "Warning");
}
