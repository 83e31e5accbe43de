//! `--controller-lease`, call by call. Real controllers are in `tests/controllers`.

use std::time::Duration;

use lab::{
    Fixture, LEASE_DURATION, RETRY_PERIOD, Replica, holds_for,
    http::{Api, Reply, lease_time},
    unique, until,
};
use serde_json::{Value, json};

async fn renew(fixture: &Fixture<'_>, api: &Api, identity: &str) -> Reply {
    fixture.write_lease(api, identity, 600).await
}

async fn leading(fixture: &Fixture<'_>, args: &[&str]) -> (Replica, Api) {
    let sidecar = fixture.controller_sidecar(args).await;
    let api = sidecar.api();
    fixture.acquire(&api, "controller", 600).await;
    (sidecar, api)
}

#[tokio::test]
async fn the_sidecar_campaigns_only_when_the_controller_does_and_in_its_name() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    let api = sidecar.api();
    let lease = json!({
        "metadata": {"name": fixture.name, "labels": {"app": "mine"}},
        "spec": {"holderIdentity": "controller", "leaseDurationSeconds": 600},
    });
    api.post(&format!("{}?dryRun=All", fixture.leases()), &lease).await.ok();
    let not_a_dry_run = format!("{}?dryRun=All;", fixture.leases());
    assert_eq!(api.post(&not_a_dry_run, &lease).await.status, 422);
    holds_for(3 * RETRY_PERIOD, "there is no Lease", async || {
        api.get(&fixture.lease_path()).await.status == 404
    })
    .await;

    // A create carries its name in the body. The sidecar answers for the election's Lease only;
    // creating any other Lease is an ordinary write, which the closed gate rejects.
    let other = json!({"metadata": {"name": "other"}});
    assert!(api.post(&fixture.leases(), &other).await.is_rejection());
    until("it is created", async || api.post(&fixture.leases(), &lease).await.status == 201).await;
    let real = fixture.lease().await;
    assert_eq!(real["spec"]["holderIdentity"], "controller");
    assert_eq!(real["spec"]["leaseDurationSeconds"], LEASE_DURATION.as_secs());
    assert_eq!(real["metadata"]["labels"], json!({"app": "mine"}));
    assert_eq!(api.get(&fixture.lease_path()).await.ok()["spec"]["leaseDurationSeconds"], 600);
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
    let path = fixture.lease_path();
    until("it sees the rival", async || {
        api.get(&path).await.json()["spec"]["holderIdentity"] == "rival"
    })
    .await;

    for _connected_and_cut_off in 0..2 {
        // An elector that shares the holder's identity must not conclude from a read that it leads.
        assert_eq!(renew(&fixture, &api, "rival").await.status, 409);
        assert_eq!(api.get(&path).await.ok()["spec"]["holderIdentity"], "writegate");
        for identity in ["controller", ""] {
            assert_eq!(renew(&fixture, &api, identity).await.status, 409);
        }
        assert_eq!(api.delete(&path).await.status, 409);
        let created =
            api.post(&fixture.leases(), &json!({"metadata": {"name": fixture.name}})).await;
        assert_eq!(created.json()["reason"], "AlreadyExists");
        assert_eq!(api.get(&path).await.ok()["spec"]["holderIdentity"], "rival");
        assert_eq!(fixture.holder().await, "rival");
        sidecar.link.partition();
    }
}

#[tokio::test]
async fn in_an_outage_every_kind_of_write_renews_and_its_metadata_arrives_afterwards() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &[]).await;
    let path = fixture.lease_path();
    for kind in [
        "json",
        "merge-patch+json",
        "strategic-merge-patch+json; charset=utf-8",
        "json-patch+json",
        "apply-patch+yaml",
    ] {
        sidecar.link.set(lab::Fault::Refuse);
        let (time, note) = (lease_time(), json!({"note": kind}));
        let mut lease = api.get(&path).await.ok();
        lease["spec"]["renewTime"] = time.clone();
        lease["metadata"]["annotations"] = note.clone();
        lease["metadata"].as_object_mut().unwrap().remove("managedFields");
        let (method, query, body) = match kind {
            "json" => ("PUT", "", lease),
            "json-patch+json" => (
                "PATCH",
                "",
                json!([
                    {"op": "add", "path": "/spec/renewTime", "value": time},
                    {"op": "add", "path": "/metadata/annotations", "value": note},
                ]),
            ),
            "apply-patch+yaml" => ("PATCH", "?fieldManager=test&force=true", lease),
            _ => ("PATCH", "", lease),
        };
        let (uri, content_type) = (format!("{path}{query}"), format!("application/{kind}"));
        let answer = api.try_call_as(method, &uri, &content_type, body.to_string().into()).await;
        assert_eq!(answer.unwrap().ok()["spec"]["renewTime"], time, "{kind}");
        assert_eq!(api.get(&path).await.ok()["metadata"]["annotations"], note, "{kind}");

        sidecar.link.heal();
        until("it arrives", async || fixture.lease().await["metadata"]["annotations"] == note)
            .await;
    }
    assert_eq!(sidecar.metric("writegate_terms_total").await, 1.0);
}

#[tokio::test]
async fn the_sidecars_own_renewals_cause_no_conflict() {
    let fixture = Fixture::shared().await;
    let (_sidecar, api) = leading(&fixture, &[]).await;
    let path = fixture.lease_path();
    let mut lease = api.get(&path).await.ok();
    let version = |lease: &Value| lease["metadata"]["resourceVersion"].clone();
    until("the sidecar renews", async || version(&fixture.lease().await) != version(&lease)).await;

    // Without `force`, this would conflict with another field manager.
    lease["spec"]["renewTime"] = lease_time();
    lease["metadata"].as_object_mut().unwrap().remove("managedFields");
    let uri = format!("{path}?fieldManager=test");
    let apply =
        api.try_call_as("PATCH", &uri, "application/apply-patch+yaml", lease.to_string().into());
    apply.await.unwrap().ok();
}

#[tokio::test]
async fn no_verb_overwrites_a_rival_that_the_sidecar_has_not_seen_yet() {
    let time = json!({"spec": {"holderIdentity": "controller", "renewTime": "2100-01-01T00:00:00.000000Z"}});
    let operations = json!([{"op": "add", "path": "/spec/holderIdentity", "value": "controller"}]);
    for (kind, body) in [
        ("merge-patch+json", Some(&time)),
        ("strategic-merge-patch+json", Some(&time)),
        ("json-patch+json", Some(&operations)),
        ("apply-patch+yaml", None),
    ] {
        let fixture = Fixture::shared().await;
        let sidecar = fixture.following_sidecar(&[]).await;
        let api = sidecar.api();
        fixture.acquire(&api, "controller", 600).await;
        fixture.write_lease(&fixture.api, "rival", 600).await.ok();
        let reply = match body {
            Some(body) => {
                let (path, content_type) = (fixture.lease_path(), format!("application/{kind}"));
                api.try_call_as("PATCH", &path, &content_type, body.to_string().into())
                    .await
                    .unwrap()
            }
            None => renew(&fixture, &api, "controller").await,
        };
        assert_eq!((reply.status, fixture.holder().await.as_str()), (409, "rival"), "{kind}");
    }

    // An apply creates a missing Lease, and must not take over one that has appeared meanwhile.
    let fixture = Fixture::shared().await;
    let sidecar = fixture.following_sidecar(&[]).await;
    assert_eq!(sidecar.api().get(&fixture.lease_path()).await.status, 404);
    fixture.write_lease(&fixture.api, "rival", 600).await.ok();
    assert_eq!(renew(&fixture, &sidecar.api(), "controller").await.status, 409);
    assert_eq!(fixture.holder().await, "rival");
}

#[tokio::test]
async fn bad_bodies_are_explained_and_end_no_term() {
    let fixture = Fixture::shared().await;
    let (_sidecar, api) = leading(&fixture, &[]).await;
    let path = fixture.lease_path();
    let coordinated = json!({"spec": {"strategy": "OldestEmulationVersion"}}).to_string();
    for (method, kind, body, status, text) in [
        ("PUT", "cbor", "x", 415, "send JSON"),
        ("PUT", "vnd.kubernetes.protobuf", "k8s\0\x12\x7f", 400, "not valid"),
        ("PUT", "json", "{", 400, "not valid"),
        ("PUT", "json", "[]", 400, "not valid"),
        ("PUT", "json", &" ".repeat(1 << 20), 413, "limit"),
        ("PATCH", "merge-patch+json", &coordinated, 400, "coordinated"),
        ("PATCH", "merge-patch+json", r#"{"spec": 1}"#, 422, "LeaseSpec"),
        (
            "PATCH",
            "strategic-merge-patch+json",
            r#"{"spec": {"$patch": "replace"}}"#,
            400,
            "$patch",
        ),
        ("PATCH", "json-patch+json", r#"[{"op": "add", "path": "", "value": 1}]"#, 422, "object"),
    ] {
        let content_type = format!("application/{kind}");
        let reply = api.try_call_as(method, &path, &content_type, body.into()).await.unwrap();
        assert!(reply.status == status && reply.text().contains(text), "{kind}: {reply:?}");
    }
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
    fixture.acquire(&api, "idle", 4).await;
    until("it is released again", async || {
        api.get(&fixture.lease_path()).await.ok();
        fixture.holder().await.is_empty()
    })
    .await;
    assert_eq!(
        sidecar.leader().await["lastTermEnded"],
        "the controller stopped renewing its Lease; if it was still running, it may need more CPU"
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
    fixture.acquire(&api, "deposed", DECLARED.as_secs() as u32).await;
    fixture.edit_lease(json!({"holderIdentity": "", "leaseTransitions": 3})).await;
    until("the term ends", async || sidecar.leader().await["lastTermEnded"].is_string()).await;

    // The controller makes no call for its whole declared duration, as if it were frozen, and the
    // sidecar restarts meanwhile. The refusal must still last that long from the next call.
    sidecar.process.restart();
    sidecar.ready().await;
    holds_for(DECLARED, "the Lease is free", async || fixture.holder().await.is_empty()).await;
    let first_call = std::time::Instant::now();
    fixture.acquire(&sidecar.api(), "deposed", 600).await;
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
    fixture.acquire(&sidecar.api().http1(), "controller", 600).await;
    crate::election::assert_write_finishes_on_sigterm(&fixture, &sidecar).await;
    assert_eq!(fixture.holder().await, "controller");
}

#[tokio::test]
async fn unauthorized_callers_cannot_campaign_with_the_sidecars_credentials() {
    let fixture = Fixture::shared().await;
    let cluster = fixture.cluster;
    let sidecar = fixture.controller_sidecar(&[]).await;
    let account = cluster.service_account(&fixture.namespace, "controller").await;
    let token = account.auth["token"].as_str();
    let caller = |token| sidecar.api().http1().with_token(token);
    for (token, status) in [(None, 401), (Some("guess"), 401), (token, 403)] {
        assert_eq!(renew(&fixture, &caller(token), "unauthorized").await.status, status);
    }
    assert_eq!(fixture.api.get(&fixture.lease_path()).await.status, 404);

    let rule = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["patch"]}]);
    cluster.grant(&account.name, rule).await;
    fixture.acquire(&caller(token), "controller", 600).await;
    sidecar.link.partition();
    renew(&fixture, &caller(token), "controller").await.ok();

    // A connection keeps its right if its token rotates while no review is possible.
    let connection = sidecar.api().with_token(token);
    renew(&fixture, &connection, "controller").await.ok();
    renew(&fixture, &connection.with_token(Some("rotated")), "controller").await.ok();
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

#[tokio::test]
async fn only_a_config_map_that_is_the_lock_passes_a_closed_gate() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    let api = sidecar.api();
    let lock = json!({"control-plane.alpha.kubernetes.io/leader": "{}"});
    let map = |name: &str, annotations: &Value| json!({"metadata": {"name": name, "annotations": annotations}});
    let path = format!("{}/{}", fixture.config_maps(), fixture.name);
    assert!(api.post(&fixture.config_maps(), &map("other", &lock)).await.is_rejection());
    assert!(api.post(&fixture.config_maps(), &map(fixture.name, &json!({}))).await.is_rejection());
    api.post(&fixture.config_maps(), &map(fixture.name, &lock)).await.ok();
    api.put(&path, &map(fixture.name, &lock)).await.ok();
    assert!(api.put(&path, &map(fixture.name, &Value::Null)).await.is_rejection());
    assert!(api.delete(&path).await.is_rejection());
}

#[tokio::test]
async fn a_patch_of_the_time_alone_does_not_claim_a_rivals_expired_lease() {
    let fixture = Fixture::shared().await;
    fixture.write_lease(&fixture.api, "rival", 1).await.ok();
    let sidecar = fixture.controller_sidecar(&[]).await;
    until("it sees the rival", async || sidecar.leader().await["holder"] == "rival").await;
    holds_for(Duration::from_secs(2), "it is refused", async || {
        let renewal = json!({"spec": {"renewTime": lease_time()}});
        sidecar.api().patch(&fixture.lease_path(), &renewal).await.status == 409
    })
    .await;
    fixture.acquire(&sidecar.api(), "controller", 600).await;
}

#[tokio::test]
async fn a_label_that_admission_forbids_is_refused_and_ends_no_term() {
    const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmission";
    let fixture = Fixture::shared().await;
    let metadata = json!({"name": fixture.namespace});
    let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"], "resources": ["leases"]});
    let check = json!({"expression": "!has(object.metadata.labels)", "reason": "Forbidden"});
    let namespace = json!({"matchLabels": {"kubernetes.io/metadata.name": fixture.namespace}});
    let constraints = json!({"resourceRules": [rule], "namespaceSelector": namespace});
    for (resource, spec) in [
        ("policies", json!({"matchConstraints": constraints, "validations": [check]})),
        ("policybindings", json!({"policyName": fixture.namespace, "validationActions": ["Deny"]})),
    ] {
        let object = json!({"metadata": metadata, "spec": spec});
        fixture.api.post(&format!("{ADMISSION}{resource}"), &object).await.ok();
    }
    let (sidecar, api) = leading(&fixture, &[]).await;
    let (path, label) = (fixture.lease_path(), json!({"metadata": {"labels": {"a": "b"}}}));
    let dry_run = format!("{path}?dryRun=All");
    until("the policy applies", async || api.patch(&dry_run, &label).await.status == 403).await;

    // A busy machine can make the sidecar vouch for the write instead.
    until("it is refused", async || api.patch(&path, &label).await.status == 403).await;
    sidecar.link.set(lab::Fault::Refuse);
    api.patch(&path, &label).await.ok();
    sidecar.link.heal();
    let before = fixture.lease().await["spec"].take();
    until("it is renewed", async || fixture.lease().await["spec"] != before).await;
    fixture.can_write(&sidecar).await;
}

#[tokio::test]
async fn a_patch_during_a_restart_and_an_outage_keeps_the_other_metadata() {
    let fixture = Fixture::shared().await;
    let (sidecar, api) = leading(&fixture, &[]).await;
    let path = fixture.lease_path();
    let first = json!({"metadata": {"labels": {"a": "b"}, "annotations": {"c": "d"}}});
    fixture.api.patch(&path, &first).await.ok();
    sidecar.link.set(lab::Fault::Refuse);
    sidecar.process.restart();
    sidecar.ready().await;
    api.http1().patch(&path, &json!({"metadata": {"annotations": {"e": "f"}}})).await.ok();
    sidecar.link.heal();
    let annotations = json!({"c": "d", "e": "f"});
    until("it arrives", async || fixture.lease().await["metadata"]["annotations"] == annotations)
        .await;
    assert_eq!(fixture.lease().await["metadata"]["labels"], json!({"a": "b"}));
}
