//! The control plane itself goes away, for longer than the Lease lasts.

use lab::{Cluster, ClusterOptions, LEASE_DURATION, Scene, holds_for, http, until};
use serde_json::json;

#[tokio::test]
async fn the_leader_keeps_its_term_through_a_frozen_etcd_and_a_killed_apiserver() {
    let cluster = Cluster::start().await;
    let scene = Scene::on(&cluster).await;
    let (leader, standby) = (scene.leader(&[]).await, scene.standby(&[]).await);
    let term = scene.term().await;

    let outage = async || {
        leader.reaches("recovering").await;
        let api = leader.api();
        holds_for(LEASE_DURATION, "both are healthy, and neither writes", async || {
            for (replica, probe) in
                [&leader, &standby].into_iter().flat_map(|r| [(r, "/livez"), (r, "/readyz")])
            {
                assert_eq!(http::get(replica.admin(), probe).await.unwrap().status, 200);
            }
            scene.create(&api, "never").await.is_rejection() && standby.is("standby").await
        })
        .await;
    };
    let back = async || {
        cluster.ready().await;
        scene.can_write(&leader).await;
        assert_eq!(scene.term().await, term);
        assert!(standby.is("standby").await);
    };

    cluster.etcd.freeze();
    outage().await;
    cluster.etcd.thaw();
    back().await;

    cluster.apiserver.kill();
    outage().await;
    cluster.apiserver.restart();
    back().await;
    assert!(!scene.exists("never").await);
}

#[tokio::test]
async fn a_lease_under_coordinated_election_is_refused() {
    let apiserver_args = vec![
        "--feature-gates=CoordinatedLeaderElection=true".to_owned(),
        "--runtime-config=coordination.k8s.io/v1beta1=true".to_owned(),
    ];
    let cluster =
        Cluster::start_with(ClusterOptions { apiserver_args, ..Default::default() }).await;
    let scene = Scene::on(&cluster).await;
    let lease =
        json!({"metadata": {"name": scene.name}, "spec": {"strategy": "OldestEmulationVersion"}});
    scene.api.post(&scene.leases(), &lease).await.ok();

    let replica = scene.replica(&[]).await;
    replica.process.logged("coordinated leader election").await;
    let reason = replica.leader().await["reason"].clone();
    assert!(reason.as_str().unwrap().contains("not supported"), "{reason}");
    holds_for(LEASE_DURATION / 2, "the Lease is left alone", async || {
        scene.holder().await.is_empty()
    })
    .await;

    scene.edit_lease(json!({"strategy": null})).await;
    until("it leads", async || replica.is("leading").await).await;
}
