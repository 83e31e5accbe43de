//! The control plane itself goes away, for longer than the Lease lasts.

use lab::{Cluster, ClusterOptions, Fixture, LEASE_DURATION, holds_for, http, until};
use serde_json::json;

#[tokio::test]
async fn the_leader_keeps_its_term_through_a_frozen_etcd_and_a_killed_apiserver() {
    let cluster = Cluster::start().await;
    let fixture = Fixture::on(&cluster).await;
    let leader = fixture.leader(&[]).await;
    let standby = fixture.standby(&[]).await;
    let term = fixture.term().await;

    let check_outage = async || {
        leader.reaches("recovering").await;
        let api = leader.api();
        holds_for(LEASE_DURATION, "both are healthy, and neither writes", async || {
            for replica in [&leader, &standby] {
                for probe in ["/livez", "/readyz"] {
                    assert_eq!(http::get(replica.admin(), probe).await.unwrap().status, 200);
                }
            }
            fixture.create(&api, "never").await.is_rejection() && standby.is("standby").await
        })
        .await;
    };
    let check_recovery = async || {
        cluster.ready().await;
        fixture.can_write(&leader).await;
        assert_eq!(fixture.term().await, term);
        assert!(standby.is("standby").await);
    };

    cluster.etcd.freeze();
    check_outage().await;
    cluster.etcd.thaw();
    check_recovery().await;

    cluster.apiserver.kill();
    check_outage().await;
    cluster.apiserver.restart();
    check_recovery().await;
    assert!(!fixture.exists("never").await);
}

#[tokio::test]
async fn a_lease_under_coordinated_election_is_refused() {
    let apiserver_args = vec![
        "--feature-gates=CoordinatedLeaderElection=true".to_owned(),
        "--runtime-config=coordination.k8s.io/v1beta1=true".to_owned(),
    ];
    let cluster =
        Cluster::start_with(ClusterOptions { apiserver_args, ..Default::default() }).await;
    let fixture = Fixture::on(&cluster).await;
    let lease =
        json!({"metadata": {"name": fixture.name}, "spec": {"strategy": "OldestEmulationVersion"}});
    fixture.api.post(&fixture.leases(), &lease).await.ok();

    let replica = fixture.replica(&[]).await;
    replica.process.logged("coordinated leader election").await;
    let reason = replica.leader().await["reason"].clone();
    assert!(reason.as_str().unwrap().contains("not supported"), "{reason}");
    holds_for(LEASE_DURATION / 2, "the Lease is left alone", async || {
        fixture.holder().await.is_empty()
    })
    .await;

    fixture.edit_lease(json!({"strategy": null})).await;
    until("it leads", async || replica.is("leading").await).await;
}
