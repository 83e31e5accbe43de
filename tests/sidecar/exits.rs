//! When a controller's term is over, and when it only looks so.

use std::time::Duration;

use lab::{Attempt, Elector, Fixture, LEASE_DURATION, Replica, holds_for, http::lease_time, until};
use serde_json::json;

const LONG: Duration = Duration::from_secs(600);

/// A sidecar in automatic mode, or with the Lease named. Each follows its controller's timings.
async fn sidecar(fixture: &Fixture<'_>, is_named: bool) -> Replica {
    if is_named {
        fixture.following_sidecar(&[]).await
    } else {
        fixture.automatic_sidecar(&[]).await
    }
}

async fn keeps_lease(fixture: &Fixture<'_>, holder: &str) {
    holds_for(Duration::from_secs(3), "a running leader keeps its Lease", async || {
        fixture.holder().await == holder
    })
    .await;
}

#[tokio::test]
async fn a_script_keeps_its_lease_when_a_kubectl_that_was_watching_exits() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let kubectl = async |args: &[&str]| {
        let args = [args, &["--namespace", &fixture.namespace]].concat();
        fixture.cluster.kubectl(&sidecar.kubeconfig(), &args).await
    };
    let free = json!({"metadata": {"name": fixture.name}, "spec": {"acquireTime": lease_time()}});
    fixture.api.post(&fixture.leases(), &free).await.ok();
    for _claim_and_renewal in 0..2 {
        let spec = json!({"holderIdentity": "script", "leaseDurationSeconds": 600, "renewTime": lease_time()});
        let patch = json!({"spec": spec}).to_string();
        let output = kubectl(&["patch", "lease", fixture.name, "--type=merge", "-p", &patch]).await;
        assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(sidecar.leader().await["identity"], "script");

    fixture.create(&fixture.api, "awaited").await.ok();
    kubectl(&["wait", "configmap/awaited", "--for=jsonpath={.data.a}=b", "--timeout=1s"]).await;
    assert!(sidecar.metric(r#"writegate_requests_total{class="watch"}"#).await > 0.0);
    keeps_lease(&fixture, "script").await;
}

#[tokio::test]
async fn a_leader_keeps_its_lease_when_it_stops_its_watch_and_closes_its_connections() {
    for is_http1 in [true, false] {
        let fixture = Fixture::shared().await;
        let sidecar = fixture.automatic_sidecar(&[]).await;
        let api = if is_http1 { sidecar.api().http1() } else { sidecar.api() };
        let mut elector = Elector::new(api.clone(), fixture.lease_path(), "leader", LONG);
        elector.acquire().await;
        assert_eq!(elector.attempt().await, Attempt::Leads);
        let watch = api.stream(&fixture.api.watch_path(&fixture.config_maps()).await).await;
        drop((watch, elector, api));
        keeps_lease(&fixture, "leader").await;
    }
}

#[tokio::test]
async fn a_lock_that_is_taken_by_a_create_and_freed_by_a_delete_can_be_taken_again() {
    for is_named in [false, true] {
        let fixture = Fixture::shared().await;
        let sidecar = sidecar(&fixture, is_named).await;
        let api = sidecar.api();
        for holder in ["first", "first", "second"] {
            let time = lease_time();
            let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 600, "acquireTime": time, "renewTime": time});
            let lock = json!({"metadata": {"name": fixture.name}, "spec": spec});
            api.post(&fixture.leases(), &lock).await.ok();
            assert_eq!(sidecar.leader().await["identity"], holder);
            fixture.create(&api, &lab::unique("cm")).await.ok();
            api.delete(&fixture.lease_path()).await.ok();
            assert_eq!(
                fixture.api.get(&fixture.lease_path()).await.status,
                404,
                "the lock remains"
            );
        }
    }
}

#[tokio::test]
async fn a_cut_off_leader_does_not_come_back_beside_a_replacement_with_its_identity() {
    for is_named in [false, true] {
        let fixture = Fixture::shared().await;
        let old = sidecar(&fixture, is_named).await;
        let mut elector = Elector::new(old.api(), fixture.lease_path(), "pod-0", LEASE_DURATION);
        elector.acquire().await;
        old.link.partition();
        until("its gate closes", async || {
            elector.attempt().await;
            old.is("recovering").await
        })
        .await;

        let new = fixture.automatic_sidecar(&[]).await;
        let mut replacement = Elector::new(new.api(), fixture.lease_path(), "pod-0", LONG);
        until("the replacement leads", async || {
            elector.attempt().await;
            replacement.attempt().await == Attempt::Leads
        })
        .await;
        old.link.heal();
        until("the old process is refused", async || {
            assert!(!old.is("leading").await, "two gates are open under one identity");
            elector.attempt().await == Attempt::Refused
        })
        .await;
        assert!(old.leader().await["lastTermEnded"].to_string().contains("same identity"));
        assert_eq!(fixture.cannot_write(&old).await.status, 423, "a client would retry this");
        assert_eq!(replacement.attempt().await, Attempt::Leads);
        fixture.can_write(&new).await;
    }
}

/// The new process counts one lease duration from its first read, as it would without a sidecar.
#[tokio::test]
async fn a_process_that_started_while_the_sidecar_was_away_is_not_taken_for_the_deposed_one() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let elector = |name| Elector::new(sidecar.api(), fixture.lease_path(), name, LEASE_DURATION);
    elector("old").acquire().await;
    sidecar.process.restart();
    sidecar.ready().await;

    let mut new = elector("new");
    new.acquire().await;
    assert!(!sidecar.process.log().contains("the adoption is over"), "it had to wait for that");
    fixture.create(&sidecar.api(), "work").await.ok();
}
