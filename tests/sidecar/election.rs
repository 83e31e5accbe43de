//! Who leads, and the ways in which a term ends.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering},
};

use lab::{
    ENDLESS, Fault, LEASE_DURATION, RETRY_PERIOD, Replica, Scene, holds_for, http,
    mock::{
        Mock, {self},
    },
    until,
};
use serde_json::json;

/// Terminates `leader` in mid-write. It admits no other write, answers that one, and exits.
pub(crate) async fn finishes_its_write_on_sigterm(scene: &Scene<'_>, leader: &Replica) {
    scene.can_write(leader).await;
    leader.link.set(Fault::LoseReplies);
    let api = leader.api();
    let (reply, ()) = tokio::join!(scene.create(&api, "in-flight"), async {
        until("the write commits", async || scene.exists("in-flight").await).await;
        leader.process.terminate();
        leader.reaches("ended").await;
        scene.cannot_write(leader).await;
        leader.link.heal();
    });
    assert_eq!(reply.status, 201);
    assert!(leader.process.exited().await.success());
}

async fn exits_because(replica: &Replica, why: &str) {
    assert_eq!(replica.process.exited().await.code(), Some(1));
    assert!(replica.process.log().contains(&format!("the term has ended: {why}")));
}

async fn recovering(scene: &Scene<'_>, args: &[&str]) -> Replica {
    let replica = scene.leader(args).await;
    replica.link.partition();
    replica.reaches("recovering").await;
    replica
}

#[tokio::test]
async fn two_sidecars_give_one_writer_until_it_crashes() {
    let scene = Scene::shared().await;
    let first = scene.leader(&["--identity=first"]).await;
    let second = scene.standby(&["--identity=second"]).await;
    holds_for(2 * LEASE_DURATION, "the second stands by", async || {
        scene.cannot_write(&second).await;
        second.is("standby").await
    })
    .await;
    scene.can_write(&first).await;

    first.process.kill();
    scene.can_write(&second).await;
    let spec = &scene.lease().await["spec"];
    assert_eq!((&spec["holderIdentity"], &spec["leaseTransitions"]), (&json!("second"), &json!(1)));
}

#[tokio::test]
async fn twins_that_share_an_identity_still_exclude_each_other() {
    let scene = Scene::shared().await;
    let _first = scene.leader(&["--identity=twin"]).await;
    let second = scene.standby(&["--identity=twin"]).await;
    holds_for(LEASE_DURATION, "the twin stands by", async || second.is("standby").await).await;
}

#[tokio::test]
async fn sigterm_lets_a_write_finish_and_then_releases() {
    let scene = Scene::shared().await;
    let first = scene.leader(&[ENDLESS, "--leader-elect-renew-deadline=20s"]).await;
    let second = scene.standby(&[]).await;
    finishes_its_write_on_sigterm(&scene, &first).await;
    scene.can_write(&second).await;
}

#[tokio::test]
async fn sigterm_keeps_the_lease_while_a_write_may_yet_commit() {
    let scene = Scene::shared().await;
    let leader = scene.leader(&[ENDLESS, "--identity=doubtful"]).await;
    scene.can_write(&leader).await;
    leader.link.partition();
    assert_eq!(scene.create(&leader.api(), "cut").await.status, 504);
    leader.link.heal();
    leader.reaches("leading").await;

    leader.process.terminate();
    assert!(leader.process.exited().await.success());
    assert_eq!(scene.holder().await, "doubtful");
    assert!(leader.process.log().contains("leaving the Lease to expire"));
}

#[tokio::test]
async fn sigterm_is_obeyed_while_the_apiserver_is_away() {
    let scene = Scene::shared().await;
    let leader = recovering(&scene, &[]).await;
    leader.process.terminate();
    assert!(leader.process.exited().await.success());
}

#[tokio::test]
async fn a_stock_elector_and_a_sidecar_exclude_each_other_both_ways() {
    let scene = Scene::shared().await;
    let cluster = scene.cluster;
    let first = scene.leader(&["--identity=sidecar"]).await;

    let kubeconfig = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let mut scheduler = cluster.program("kube-scheduler", &kubeconfig);
    scheduler
        .args(["--secure-port=0", "--leader-elect-resource-name", scene.name])
        .args(["--leader-elect-resource-namespace", &scene.namespace])
        .args(["--leader-elect-lease-duration=8s", "--leader-elect-renew-deadline=6s"])
        .arg("--leader-elect-retry-period=500ms");
    let scheduler = cluster.sandbox.spawn("kube-scheduler", scheduler);
    scheduler.logged("attempting to acquire leader lease").await;
    holds_for(2 * LEASE_DURATION, "the sidecar holds", async || scene.holder().await == "sidecar")
        .await;

    first.process.kill();
    scheduler.logged("successfully acquired lease").await;
    let second = scene.standby(&[]).await;
    holds_for(2 * LEASE_DURATION, "the sidecar stands by", async || second.is("standby").await)
        .await;
    scene.cannot_write(&second).await;
    scheduler.kill();
    scene.can_write(&second).await;
}

#[tokio::test]
async fn a_lease_deleted_during_recovery_ends_the_term() {
    let scene = Scene::shared().await;
    let leader = recovering(&scene, &[]).await;
    scene.api.delete(&scene.lease_path()).await.ok();
    leader.link.heal();
    exits_because(&leader, "the Lease was deleted").await;
    assert_eq!(scene.api.get(&scene.lease_path()).await.status, 404);
}

#[tokio::test]
async fn a_renewal_does_not_bring_a_deleted_lease_back() {
    let scene = Scene::shared().await;
    let leader = scene.leader(&[]).await;
    scene.api.delete(&scene.lease_path()).await.ok();
    exits_because(&leader, "the Lease was deleted").await;
    assert_eq!(scene.api.get(&scene.lease_path()).await.status, 404);
}

#[tokio::test]
async fn a_lease_recreated_during_recovery_ends_the_term_even_if_it_looks_the_same() {
    let scene = Scene::shared().await;
    let leader = recovering(&scene, &[]).await;
    let copy = json!({"metadata": {"name": scene.name}, "spec": scene.lease().await["spec"]});
    scene.api.delete(&scene.lease_path()).await.ok();
    scene.api.post(&scene.leases(), &copy).await.ok();
    leader.link.heal();
    exits_because(&leader, "the Lease was deleted and created again").await;
}

#[tokio::test]
async fn a_lease_taken_during_recovery_ends_the_term_even_if_it_is_free_again() {
    let scene = Scene::shared().await;
    let leader = recovering(&scene, &[]).await;
    let rival = scene.leader(&[]).await;
    rival.process.terminate();
    until("the Lease is free", async || scene.holder().await.is_empty()).await;
    leader.link.heal();
    exits_because(&leader, "the Lease changed hands").await;
    assert_eq!(scene.holder().await, "");
}

#[tokio::test]
async fn the_recovery_deadline_ends_the_term() {
    let scene = Scene::shared().await;
    let leader = recovering(&scene, &["--leader-elect-recovery-deadline=2s"]).await;
    exits_because(&leader, "the Lease was not renewed within the recovery deadline").await;
}

#[tokio::test]
async fn without_the_feature_gate_the_term_ends_when_the_gate_closes() {
    let scene = Scene::shared().await;
    let off = ["--feature-gates=LeaderElectionRecovery=false", "--leader-elect-renew-deadline=4s"];
    let leader = scene.leader(&off).await;
    leader.link.partition();
    exits_because(&leader, "the Lease was not renewed within the renew deadline").await;
    assert!(!leader.process.log().contains("state=recovering"));
}

#[tokio::test]
async fn on_loss_standby_campaigns_for_a_new_term() {
    let scene = Scene::shared().await;
    let replica = scene.leader(&["--on-loss=standby", "--identity=again"]).await;
    scene.edit_lease(json!({"holderIdentity": "rival", "leaseTransitions": 7})).await;
    replica.reaches("standby").await;
    assert_eq!(replica.leader().await["lastTermEnded"], "the Lease changed hands");
    scene.can_write(&replica).await;
    assert_eq!(scene.lease().await["spec"]["leaseTransitions"], 8);
    assert_eq!(replica.metric("writegate_terms_total").await, 2.0);
}

#[tokio::test]
async fn a_frozen_sidecar_wakes_with_its_gate_closed() {
    let scene = Scene::shared().await;
    let first = scene.leader(&["--on-loss=standby"]).await;
    let second = scene.standby(&[]).await;
    let api = first.api();
    until("a write passes", async || scene.create(&api, "before").await.status != 503).await;

    first.process.freeze();
    // It has the write in its socket when it wakes, and no way to learn of its successor.
    let (reply, ()) = tokio::join!(scene.create(&api, "zombie"), async {
        second.reaches("leading").await;
        first.link.set(Fault::LoseReplies);
        first.process.thaw();
    });
    assert!(reply.is_rejection(), "{reply:?}");
    assert!(!scene.exists("zombie").await);
}

#[tokio::test]
async fn a_renewal_that_commits_unanswered_keeps_the_term_but_not_the_gate() {
    let scene = Scene::shared().await;
    let leader = scene.leader(&[]).await;
    let term = scene.term().await;
    leader.link.set(Fault::LoseReplies);
    leader.reaches("recovering").await;
    scene.cannot_write(&leader).await;
    leader.link.heal();
    scene.can_write(&leader).await;
    assert_eq!(scene.term().await, term);
    assert!(leader.metric("leader_election_slowpath_total").await >= 1.0);
}

#[tokio::test]
async fn a_read_that_works_does_not_reopen_the_gate() {
    let mut scene = Scene::shared().await;
    scene.user = scene.cluster.user(&lab::unique("reader"));
    let rule = |verbs| json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs}]);
    scene.cluster.grant(&scene.user.name, rule(json!(["get", "create"]))).await;
    let leader = scene.leader(&[]).await;
    leader.reaches("recovering").await;
    holds_for(6 * RETRY_PERIOD, "it recovers", async || leader.is("recovering").await).await;
    assert!(
        leader.leader().await["lastContactAgeSeconds"].as_f64()
            < leader.leader().await["lastRenewalAgeSeconds"].as_f64()
    );

    // The rule to add is named, and the three verbs are all that is needed.
    leader.process.logged("resourceNames: [example-operator], verbs: [get, update]").await;
    assert!(leader.leader().await["reason"].as_str().unwrap().contains("verbs: [get, update]"));
    scene.cluster.grant(&scene.user.name, rule(json!(["update"]))).await;
    leader.reaches("leading").await;
}

#[tokio::test]
async fn a_dead_connection_is_replaced_before_the_gate_closes() {
    let scene = Scene::shared().await;
    let timings = ["--leader-elect-lease-duration=15s", "--leader-elect-renew-deadline=10s"];
    let leader = scene.leader(&timings).await;
    leader.link.sever();
    until("it has redialled", async || leader.metric("leader_election_slowpath_total").await > 0.0)
        .await;
    let renewed = scene.lease().await["spec"]["renewTime"].clone();
    until("it renews", async || scene.lease().await["spec"]["renewTime"] != renewed).await;
    assert!(!leader.process.log().contains("state=recovering"));
}

#[tokio::test]
async fn renewals_keep_the_fields_that_are_not_ours() {
    let scene = Scene::shared().await;
    let leader = scene.leader(&[]).await;
    let theirs = json!({"labels": {"a": "b"}, "annotations": {"c": "d"}, "finalizers": ["x.io/y"]});
    let edited = scene.api.patch(&scene.lease_path(), &json!({"metadata": theirs})).await.ok();
    until("it renews", async || scene.lease().await["spec"] != edited["spec"]).await;
    let lease = scene.lease().await;
    for (field, value) in theirs.as_object().unwrap() {
        assert_eq!(&lease["metadata"][field], value);
    }
    scene.can_write(&leader).await;
}

#[tokio::test]
async fn it_leads_only_while_the_application_is_healthy() {
    let scene = Scene::shared().await;
    let status = Arc::new(AtomicU16::new(500));
    let answer = status.clone();
    let cert = scene.cluster.ca.issue("app", None, &["elsewhere"]);
    let app = Mock::serve(Some((&cert, "http/1.1")), move |_| {
        std::future::ready(mock::reply(answer.load(Ordering::Relaxed), ""))
    })
    .await;
    let url = format!("--app-health-url=https://{}/healthz", app.address);
    let replica = scene.replica(&[&url, ENDLESS, "--on-loss=standby"]).await;
    replica.process.logged("health check fails").await;
    assert_eq!(scene.api.get(&scene.lease_path()).await.status, 404);

    status.store(204, Ordering::Relaxed);
    scene.can_write(&replica).await;
    status.store(500, Ordering::Relaxed);
    until("it releases", async || scene.holder().await.is_empty()).await;
    scene.cannot_write(&replica).await;
    assert_eq!(http::get(replica.admin(), "/readyz").await.unwrap().status, 200);
}
