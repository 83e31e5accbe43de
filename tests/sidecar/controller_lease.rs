//! `--controller-lease`, call by call. Real controllers are in `tests/controllers`.

use std::time::Duration;

use lab::{
    Fixture, LEASE_DURATION, RETRY_PERIOD, Replica, holds_for,
    http::{Api, Reply},
    unique, until,
};
use serde_json::{Value, json};

/// A Lease as a controller writes it.
fn lease_body(fixture: &Fixture<'_>, identity: &str, seconds: u32) -> Value {
    json!({
        "metadata": {"name": fixture.name, "labels": {"app": "mine"}},
        "spec": {"holderIdentity": identity, "leaseDurationSeconds": seconds},
    })
}

async fn renew(fixture: &Fixture<'_>, api: &Api, identity: &str) -> Reply {
    api.put(&fixture.lease_path(), &lease_body(fixture, identity, 600)).await
}

async fn until_free(fixture: &Fixture<'_>, api: &Api) {
    until("the Lease looks free", async || {
        api.get(&fixture.lease_path()).await.ok()["spec"]["holderIdentity"] == ""
    })
    .await;
}

async fn acquire(fixture: &Fixture<'_>, api: &Api, identity: &str, seconds: u32) {
    let lease = lease_body(fixture, identity, seconds);
    until("the claim succeeds", async || {
        api.put(&fixture.lease_path(), &lease).await.status == 200
    })
    .await;
}

async fn leading(fixture: &Fixture<'_>, args: &[&str]) -> (Replica, Api) {
    let sidecar = fixture.controller_sidecar(args).await;
    let api = sidecar.api();
    acquire(fixture, &api, "controller", 600).await;
    (sidecar, api)
}

#[tokio::test]
async fn the_sidecar_campaigns_only_when_the_controller_does_and_in_its_name() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    let api = sidecar.api();
    until_free(&fixture, &api).await;
    let dry_run = format!("{}?dryRun=All", fixture.lease_path());
    api.put(&dry_run, &lease_body(&fixture, "controller", 600)).await.ok();
    holds_for(3 * RETRY_PERIOD, "there is no Lease", async || {
        fixture.api.get(&fixture.lease_path()).await.status == 404
    })
    .await;

    // A create carries its name in the body. The sidecar answers for the election's Lease only;
    // creating any other Lease is an ordinary write, which the closed gate rejects.
    let other = json!({"metadata": {"name": "other"}});
    assert!(api.post(&fixture.leases(), &other).await.is_rejection());
    let lease = lease_body(&fixture, "controller", 600);
    until("it is created", async || api.post(&fixture.leases(), &lease).await.status == 201).await;
    let real = fixture.lease().await;
    assert_eq!(real["spec"]["holderIdentity"], "controller");
    assert_eq!(real["spec"]["leaseDurationSeconds"], LEASE_DURATION.as_secs());
    assert_eq!(real["metadata"]["labels"], json!({"app": "mine"}));
    until("the other is created", async || api.post(&fixture.leases(), &other).await.status == 201)
        .await;
    assert_eq!(api.get(&fixture.leases()).await.ok()["items"].as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn a_standby_sees_the_lease_held_and_cannot_claim_or_release_it() {
    let fixture = Fixture::shared().await;
    let _leader = fixture.leader(&["--identity=rival"]).await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    let api = sidecar.api();
    let served_spec = async || api.get(&fixture.lease_path()).await.ok()["spec"].clone();
    until("it sees the rival", async || served_spec().await["holderIdentity"] == "rival").await;

    // Cut off from the apiserver, the sidecar still advances `renewTime`, so that the controller
    // does not take the Lease for expired.
    sidecar.link.partition();
    let before = served_spec().await;
    assert_ne!(served_spec().await["renewTime"], before["renewTime"]);
    for identity in ["controller", "rival", ""] {
        assert_eq!(renew(&fixture, &api, identity).await.status, 409);
    }
    let created = api.post(&fixture.leases(), &lease_body(&fixture, "controller", 600)).await;
    assert_eq!(created.json()["reason"], "AlreadyExists");
    assert_eq!(fixture.holder().await, "rival");
}

#[tokio::test]
async fn every_kind_of_patch_renews_and_bad_bodies_are_explained() {
    let fixture = Fixture::shared().await;
    let (_sidecar, api) = leading(&fixture, &[]).await;
    let send = async |kind: &str, body: String| {
        let request = http::Request::patch(fixture.lease_path()).header("content-type", kind);
        let response = api.send(request.body(body.into()).unwrap()).await.unwrap();
        Reply::read(response).await.unwrap()
    };
    let time = |second| format!("2030-01-01T00:00:0{second}.000000Z");
    let merge = |second| json!({"spec": {"renewTime": time(second)}}).to_string();
    let add = json!([{"op": "add", "path": "/spec/renewTime", "value": time(2)}]).to_string();
    let apply = format!(
        "spec:\n  holderIdentity: controller\n  leaseDurationSeconds: 600\n  renewTime: '{}'",
        time(3)
    );
    let patches = [
        (0, "application/merge-patch+json", merge(0)),
        (1, "application/strategic-merge-patch+json; charset=utf-8", merge(1)),
        (2, "application/json-patch+json", add),
        (3, "application/apply-patch+yaml", apply),
    ];
    for (second, kind, body) in patches {
        assert_eq!(send(kind, body).await.ok()["spec"]["renewTime"], time(second), "{kind}");
    }
    assert_eq!(send("application/cbor", "x".into()).await.status, 415);
    assert_eq!(
        send("application/vnd.kubernetes.protobuf", "k8s\0\x12\x7f".into()).await.status,
        400
    );
    assert_eq!(send("application/json", "{".into()).await.status, 400);
    assert_eq!(send("application/json", " ".repeat(1 << 20)).await.status, 413);
    let coordinated = json!({"spec": {"strategy": "OldestEmulationVersion"}}).to_string();
    assert!(send("application/merge-patch+json", coordinated).await.text().contains("coordinated"));
    assert_eq!(fixture.holder().await, "controller");
}

#[tokio::test]
async fn renewals_pass_while_thousands_of_writes_are_held() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &["--pause-writes"]).await;
    sidecar.link.partition();
    sidecar.reaches("recovering").await;
    // The writes share one HTTP/2 connection with the renewals, and add up to far more than a
    // usual flow-control window.
    let body = json!("x".repeat(4_000));
    let mut held =
        crate::pause::start_held_writes(&sidecar, &api, &fixture.config_maps(), 5_000, |_| {
            body.clone()
        })
        .await;
    renew(&fixture, &api, "controller").await.ok();
    held.shutdown().await;
    until("they are dropped", async || sidecar.metric("writegate_writes_held").await == 0.0).await;
    renew(&fixture, &api, "controller").await.ok();
}

#[tokio::test]
async fn a_release_or_silence_ends_the_term_and_frees_the_real_lease() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &["--leader-elect-lease-duration=1h"]).await;
    renew(&fixture, &api, "").await.ok();
    fixture.cannot_write(&sidecar).await;
    until("it is released", async || fixture.holder().await.is_empty()).await;

    // This controller stays connected and keeps reading the Lease, but never renews it.
    acquire(&fixture, &api, "idle", 4).await;
    until("it is released again", async || {
        api.get(&fixture.lease_path()).await.ok();
        fixture.holder().await.is_empty()
    })
    .await;
    assert_eq!(
        sidecar.leader().await["lastTermEnded"],
        "the controller stopped renewing its Lease"
    );
    sidecar.reaches("standby").await;
    holds_for(3 * RETRY_PERIOD, "nobody campaigns", async || fixture.holder().await.is_empty())
        .await;
}

#[tokio::test]
async fn a_deposed_identity_is_refused_for_its_duration_from_its_next_call() {
    const DECLARED: Duration = Duration::from_secs(4);
    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    let api = sidecar.api();
    acquire(&fixture, &api, "deposed", DECLARED.as_secs() as u32).await;
    fixture.edit_lease(json!({"holderIdentity": "", "leaseTransitions": 3})).await;
    until_free(&fixture, &api).await;

    // The controller makes no call for its whole declared duration, as if it were frozen, and the
    // sidecar restarts meanwhile. The refusal must still last that long from the next call.
    sidecar.process.restart();
    sidecar.ready().await;
    holds_for(DECLARED, "the Lease is free", async || fixture.holder().await.is_empty()).await;
    let first_call = std::time::Instant::now();
    acquire(&fixture, &sidecar.api(), "deposed", 600).await;
    assert!(first_call.elapsed() >= DECLARED);
}

#[tokio::test]
async fn a_restarted_sidecar_starts_closed_and_resumes_only_an_unchanged_term() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &[]).await;
    let term = fixture.term().await;
    sidecar.process.terminate();
    assert!(sidecar.process.exited().await.success());
    sidecar.process.restart();
    sidecar.ready().await;
    fixture.cannot_write(&sidecar).await;
    renew(&fixture, &api, "controller").await.ok();
    fixture.can_write(&sidecar).await;
    assert_eq!(fixture.term().await, term);

    sidecar.process.kill();
    fixture.edit_lease(json!({"holderIdentity": "", "leaseTransitions": 3})).await;
    sidecar.process.restart();
    sidecar.ready().await;
    until("renewals fail", async || renew(&fixture, &api, "controller").await.status == 409).await;
    assert_eq!(fixture.holder().await, "");
    let log = sidecar.process.log();
    let since_restart = log.rsplit("serving").next().unwrap();
    assert!(!since_restart.contains("state=leading"));
}

#[tokio::test]
async fn a_restarted_sidecar_gives_the_writes_that_it_has_forgotten_time_before_it_releases() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &[lab::HOUR_LONG_LEASE]).await;
    let restarted = std::time::Instant::now();
    sidecar.process.restart();
    sidecar.ready().await;
    renew(&fixture, &api.http1(), "controller").await.ok();
    sidecar.reaches("leading").await;
    renew(&fixture, &api.http1(), "").await.ok();
    until("it is released", async || fixture.holder().await.is_empty()).await;
    assert!(restarted.elapsed() >= Duration::from_secs(5));
}

#[tokio::test]
async fn the_recovery_deadline_keeps_running_while_the_sidecar_restarts() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &["--leader-elect-recovery-deadline=6s"]).await;
    sidecar.link.set(lab::Fault::Refuse);
    until("a renewal is refused", async || {
        sidecar.process.restart();
        sidecar.ready().await;
        renew(&fixture, &api.http1(), "controller").await.status == 409
    })
    .await;
}

#[tokio::test]
async fn a_free_lease_has_an_empty_holder_until_it_is_cleared_as_on_an_apiserver() {
    let fixture = Fixture::shared().await;
    fixture.api.post(&fixture.leases(), &lease_body(&fixture, "", 1)).await.ok();
    let sidecar = fixture.controller_sidecar(&[]).await;
    let path = fixture.lease_path();
    let clear = json!({"spec": {"holderIdentity": null, "acquireTime": null, "renewTime": null}});
    for api in [sidecar.api(), fixture.api.clone()] {
        until_free(&fixture, &api).await;
        assert_eq!(api.patch(&path, &clear).await.ok()["spec"].get("holderIdentity"), None);
        assert_eq!(api.get(&path).await.ok()["spec"].get("holderIdentity"), None);
    }
}

#[tokio::test]
async fn a_dry_run_of_a_delete_ends_no_term() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &[]).await;
    let args = ["delete", "lease", fixture.name, "-n", &fixture.namespace, "--dry-run=server"];
    let output = fixture.cluster.kubectl(&sidecar.kubeconfig(), &args).await;
    assert!(output.status.success(), "{output:?}");

    // `DeleteOptions` with `dryRun: [All]`. The apiserver takes it for a dry run too.
    let options = b"k8s\0\x0a\x13\x0a\x02v1\x12\x0dDeleteOptions\x12\x05\x2a\x03All";
    for api in [&api, &fixture.api] {
        let request = http::Request::delete(fixture.lease_path())
            .header("content-type", "application/vnd.kubernetes.protobuf");
        let response = api.send(request.body(options[..].into()).unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
    }
    renew(&fixture, &api, "controller").await.ok();
    assert_eq!(fixture.holder().await, "controller");

    api.delete(&fixture.lease_path()).await.ok();
    fixture.cannot_write(&sidecar).await;
}

#[tokio::test]
async fn a_sidecar_that_stops_before_its_controller_lets_writes_finish_and_keeps_the_lease() {
    let fixture = Fixture::shared().await;
    let long_timings = ["--leader-elect-lease-duration=60s", "--leader-elect-renew-deadline=40s"];
    let sidecar = fixture.controller_sidecar(&long_timings).await;
    // This client closes its connection after every call, which must not count as an exit.
    acquire(&fixture, &sidecar.api().http1(), "controller", 600).await;
    crate::election::assert_write_finishes_on_sigterm(&fixture, &sidecar).await;
    assert_eq!(fixture.holder().await, "controller");
}

#[tokio::test]
async fn unauthorized_callers_cannot_campaign_with_the_sidecars_credentials() {
    let fixture = Fixture::shared().await;
    let cluster = fixture.cluster;
    let sidecar = fixture.controller_sidecar(&[]).await;
    until_free(&fixture, &sidecar.api()).await;
    let account = cluster.service_account(&fixture.namespace, "controller").await;
    let token = account.auth["token"].as_str();
    let caller = |token| sidecar.api().http1().with_token(token);
    for (token, status) in [(None, 401), (Some("guess"), 401), (token, 403)] {
        assert_eq!(renew(&fixture, &caller(token), "unauthorized").await.status, status);
    }
    assert_eq!(fixture.api.get(&fixture.lease_path()).await.status, 404);

    let rule = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["update"]}]);
    cluster.grant(&account.name, rule).await;
    acquire(&fixture, &caller(token), "controller", 600).await;
    sidecar.link.partition();
    renew(&fixture, &caller(token), "controller").await.ok();
}

#[tokio::test]
async fn it_warns_of_no_traffic_and_of_an_election_on_another_lease() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&["--leader-elect-lease-duration=4s"]).await;
    let warnings = async || sidecar.leader().await["warnings"].to_string();
    sidecar.process.logged("no traffic has arrived from the controller").await;
    assert!(warnings().await.contains("no traffic"));

    let other = unique("other");
    for _ in 0..3 {
        sidecar.api().get(&format!("{}/{other}", fixture.leases())).await;
    }
    let named = format!("--controller-lease {}/{other}", fixture.namespace);
    sidecar.process.logged(&named).await;
    assert!(warnings().await.contains(&named));
    assert!(!warnings().await.contains("no traffic"));
}
