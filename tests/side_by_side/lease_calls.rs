//! Cases that are about single calls. Each script runs against an apiserver and against a sidecar
//! with no timing flag, and makes the same assertions on both.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::config::{KubeConfigOptions, Kubeconfig};
use lab::{
    Fixture, Replica, holds_for,
    http::{Api, lease_time},
    unique, until,
};
use serde_json::json;
use tokio::time::sleep;

struct Side {
    fixture: Fixture<'static>,
    api: Api,
    sidecar: Option<Replica>,
}

impl Side {
    async fn write_lease(&self, identity: &str, seconds: u32) -> u16 {
        self.fixture.write_lease(&self.api, identity, seconds).await.status
    }

    async fn assert_can_write(&self) {
        self.fixture.create(&self.api, &unique("cm")).await.ok();
    }

    fn terms(&self) -> usize {
        let log = self.sidecar.as_ref().map(|sidecar| sidecar.process.log());
        log.map_or(1, |log| log.matches("acquired the Lease").count())
    }
}

/// `verbs` are those that the client may use on Leases.
async fn on_both_sides(verbs: &[&str], script: impl AsyncFn(&Side)) {
    let run = async |has_sidecar: bool| {
        let mut fixture = Fixture::shared().await;
        let cluster = fixture.cluster;
        fixture.user = cluster.service_account(&fixture.namespace, "controller").await;
        let rules = json!([
            {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["*"]},
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs},
        ]);
        cluster.grant(&fixture.user.name, rules).await;
        let sidecar = if has_sidecar { Some(fixture.following_sidecar(&[]).await) } else { None };
        let api = sidecar.as_ref().map_or_else(|| cluster.api(), |sidecar| sidecar.api());
        let api = api.with_token(fixture.user.auth["token"].as_str());
        script(&Side { fixture, api, sidecar }).await;
    };
    tokio::join!(Box::pin(run(false)), Box::pin(run(true)));
}

#[tokio::test]
async fn the_real_lease_has_the_declared_duration_the_annotations_and_the_owners() {
    on_both_sides(&["*"], async |Side { fixture, api, .. }| {
        let owner =
            json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u", "controller": true});
        let metadata =
            json!({"name": fixture.name, "annotations": {"a": "b"}, "ownerReferences": [owner]});
        let spec = json!({"holderIdentity": "me", "leaseDurationSeconds": 60});
        api.post(&fixture.leases(), &json!({"metadata": metadata, "spec": spec})).await.ok();
        let real = fixture.lease().await;
        assert_eq!(real["spec"]["leaseDurationSeconds"], 60);
        assert_eq!(real["metadata"]["annotations"], metadata["annotations"]);
        assert_eq!(real["metadata"]["ownerReferences"], metadata["ownerReferences"]);
    })
    .await;
}

#[tokio::test]
async fn an_identity_that_has_released_leads_again_with_its_first_claim() {
    on_both_sides(&["*"], async |side| {
        assert_eq!(side.write_lease("me", 60).await, 201);
        assert_eq!(side.write_lease("", 1).await, 200);
        assert_eq!(side.write_lease("me", 60).await, 200);
        side.assert_can_write().await;

        assert_eq!(side.write_lease("", 1).await, 200);
        if let Some(sidecar) = &side.sidecar {
            sidecar.process.terminate();
            sidecar.process.exited().await;
            sidecar.process.restart();
            sidecar.ready().await;
        }
        assert_eq!(side.write_lease("me", 60).await, 200);
        side.assert_can_write().await;
    })
    .await;
}

#[tokio::test]
async fn a_release_goes_through_after_a_cancelled_write_and_after_a_500() {
    on_both_sides(&["*"], async |side| {
        let Side { fixture, api, .. } = side;
        fixture.acquire(api, "me", 3600).await;
        let refused_by_storage = json!({"metadata": {"name": "a", "resourceVersion": "5"}});
        assert_eq!(api.post(&fixture.config_maps(), &refused_by_storage).await.status, 500);
        let _ =
            tokio::time::timeout(Duration::from_millis(2), fixture.create(api, "cancelled")).await;
        assert_eq!(side.write_lease("", 1).await, 200);
        until("it is released", async || fixture.holder().await.is_empty()).await;
    })
    .await;
}

#[tokio::test]
async fn a_dry_run_of_a_delete_changes_nothing() {
    on_both_sides(&["*"], async |side| {
        let Side { fixture, api, .. } = side;
        fixture.acquire(api, "me", 60).await;
        api.call("DELETE", &fixture.lease_path(), &json!({"dryRun": ["All"]})).await.ok();
        api.delete(&format!("{}?dryRun=All", fixture.lease_path())).await.ok();
        side.assert_can_write().await;
        assert_eq!(fixture.holder().await, "me");
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_closes_between_renewals_ends_no_term() {
    on_both_sides(&["*"], async |side| {
        // A connection of its own carries two renewals and then closes.
        let Side { fixture, sidecar, .. } = side;
        let api = sidecar.as_ref().map_or_else(|| fixture.cluster.api(), |sidecar| sidecar.api());
        for _ in 0..2 {
            fixture.write_lease(&api, "me", 15).await.ok();
        }
        drop(api);
        holds_for(Duration::from_secs(6), "it leads", async || fixture.holder().await == "me")
            .await;
        assert_eq!((side.write_lease("me", 15).await, side.terms()), (200, 1));
    })
    .await;
}

#[tokio::test]
async fn a_released_lease_has_an_empty_holder_until_a_patch_removes_it() {
    on_both_sides(&["*"], async |Side { fixture, api, .. }| {
        let path = fixture.lease_path();
        fixture.write_lease(&fixture.api, "", 1).await.ok();
        assert_eq!(api.get(&path).await.ok()["spec"]["holderIdentity"], "");
        let clear =
            json!({"spec": {"holderIdentity": null, "acquireTime": null, "renewTime": null}});
        assert_eq!(api.patch(&path, &clear).await.ok()["spec"].get("holderIdentity"), None);
        assert_eq!(api.get(&path).await.ok()["spec"].get("holderIdentity"), None);
    })
    .await;
}

#[tokio::test]
async fn a_role_without_update_is_enough() {
    on_both_sides(&["get", "create", "patch"], async |side| {
        let Side { fixture, api, sidecar } = side;
        let spec = json!({"holderIdentity": "me", "leaseDurationSeconds": 9});
        api.post(&fixture.leases(), &json!({"metadata": {"name": fixture.name}, "spec": spec}))
            .await
            .ok();
        // The sidecar must renew by itself before the controller has shown it a patch.
        if sidecar.is_some() {
            until("it renews", async || fixture.lease().await["spec"]["renewTime"].is_string())
                .await;
        }
        api.patch(&fixture.lease_path(), &json!({"spec": {"renewTime": lease_time()}})).await.ok();
        side.assert_can_write().await;
        api.patch(&fixture.lease_path(), &json!({"spec": {"holderIdentity": null}})).await.ok();
        until("it is released", async || fixture.holder().await.is_empty()).await;
    })
    .await;
}

#[tokio::test]
async fn a_leader_that_a_rival_replaced_while_its_sidecar_was_down_is_refused() {
    on_both_sides(&["*"], async |side| {
        let Side { fixture, api, sidecar } = side;
        let mut lease = fixture.write_lease(api, "me", 60).await.ok();
        sidecar.iter().for_each(|sidecar| sidecar.process.kill());
        fixture.write_lease(&fixture.api, "rival", 60).await.ok();
        if let Some(sidecar) = sidecar {
            sidecar.process.restart();
            until("it sees the rival", async || {
                sidecar.ready().await;
                sidecar.leader().await["holder"] == "rival"
            })
            .await;
        }
        lease["spec"]["renewTime"] = lease_time();
        assert_eq!(api.http1().put(&fixture.lease_path(), &lease).await.status, 409);
    })
    .await;
}

/// Stock has no such standby: without an election, its write would simply land at once.
#[tokio::test]
async fn a_client_that_retries_by_itself_does_not_carry_a_standbys_write_into_a_term() {
    let fixture = Fixture::shared().await;
    let leader = fixture.leader(&[]).await;
    let standby = fixture.standby(&[]).await;
    let kubeconfig = Kubeconfig::read_from(standby.kubeconfig()).unwrap();
    let config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default())
        .await
        .unwrap();
    assert!(config.default_retry);
    let maps = kube::Api::<ConfigMap>::namespaced(config.try_into().unwrap(), &fixture.namespace);
    let stale = serde_json::from_value(json!({"metadata": {"name": "stale"}})).unwrap();

    let fail_over = async {
        until("it is rejected", async || standby.metric(lab::REJECTIONS).await > 0.0).await;
        sleep(Duration::from_secs(1)).await;
        leader.process.terminate();
        standby.reaches("leading").await;
    };
    let options = Default::default();
    let (created, ()) = tokio::join!(maps.create(&options, &stale), fail_over);
    assert!(matches!(created, Err(kube::Error::Api(status)) if status.code == 423));
    assert!(!fixture.exists("stale").await);
    maps.create(&options, &stale).await.unwrap();
}
