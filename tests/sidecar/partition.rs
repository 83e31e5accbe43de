//! Packets that are really dropped. What the kernel has queued must not arrive when they flow again.

use std::time::Duration;

use lab::{
    Cluster, Fixture, holds_for,
    http::Api,
    netns::{in_namespace, nft},
    until,
};
use serde_json::json;
use tokio::task::JoinSet;

#[tokio::test]
#[ignore = "needs root and nftables"]
async fn writes_queued_in_a_partition_never_commit() {
    if !in_namespace("partition::writes_queued_in_a_partition_never_commit") {
        return;
    }
    let cluster = Cluster::start().await;
    // A long Lease makes the kernel patient, so that only the reset can save the first two. The
    // frozen one can do nothing at all, and must be saved by the kernel's impatience.
    let long_lease = "--leader-elect-lease-duration=1h";
    for (case, lease) in [
        ("closes", long_lease),
        ("killed", long_lease),
        ("frozen", "--leader-elect-lease-duration=5s"),
    ] {
        let fixture = Fixture::on(&cluster).await;
        let leader = fixture.leader(&[lease]).await;
        // The same writes from a client with no sidecar show that this partition does strand them.
        let direct =
            Api::new(leader.link.address(), &cluster.ca.pem.cert, Some(&cluster.admin_token));
        fixture.create(&direct, "warm").await.ok();
        fixture.can_write(&leader).await;
        let before = leader.metric("writegate_requests_total").await;

        let port = leader.link.address().port();
        nft(&format!(
            "add table ip cut; add chain ip cut in {{ type filter hook input priority 0; }}; \
             add rule ip cut in tcp dport {port} drop; add rule ip cut in tcp sport {port} drop"
        ));
        let mut writes = JoinSet::new();
        for (api, prefix) in [(leader.api(), "proxied"), (direct, "direct")] {
            for i in 0..40 {
                let (api, path) = (api.clone(), fixture.config_maps());
                let body = json!({"metadata": {"name": format!("{prefix}-{i}")}});
                writes.spawn(async move { api.try_call("POST", &path, &body).await });
            }
        }
        until("they are sent", async || {
            leader.metric("writegate_requests_total").await >= before + 40.0
        })
        .await;
        match case {
            "closes" => leader.reaches("recovering").await,
            "killed" => leader.process.kill(),
            _ => {
                leader.process.freeze();
                let _successor = fixture.leader(&[]).await;
            }
        }
        nft("delete table ip cut");

        until("the direct writes commit", async || fixture.exists("direct-39").await).await;
        holds_for(Duration::from_secs(4), &format!("none commits when it {case}"), async || {
            !fixture.api.get(&fixture.config_maps()).await.text().contains("proxied")
        })
        .await;
    }
}
