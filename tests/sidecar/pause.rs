//! `--pause-writes`.

use lab::{Fixture, Replica, http::Reply, until, within};
use serde_json::{Value, json};
use tokio::task::JoinSet;

/// Starts `count` writes, and returns when all of them are held.
pub(crate) async fn start_held_writes(
    replica: &Replica,
    api: &lab::http::Api,
    path: &str,
    count: usize,
    body: impl Fn(usize) -> Value,
) -> JoinSet<Reply> {
    let held = || replica.metric("writegate_writes_held");
    let before = held().await;
    let mut writes = JoinSet::new();
    for i in 0..count {
        let api = api.clone();
        let path = path.to_owned();
        let body = body(i);
        writes.spawn(async move { api.post(&path, &body).await });
    }
    until("they are held", async || held().await == before + count as f64).await;
    writes
}

fn config_map(i: usize) -> Value {
    json!({"metadata": {"name": format!("held-{i}")}})
}

async fn recovering(fixture: &Fixture<'_>) -> Replica {
    let leader = fixture.leader(&["--pause-writes", "--on-loss=standby"]).await;
    leader.link.partition();
    leader.reaches("recovering").await;
    leader
}

#[tokio::test]
async fn held_writes_go_through_when_the_term_goes_on() {
    let fixture = Fixture::shared().await;
    let leader = recovering(&fixture).await;
    let writes =
        start_held_writes(&leader, &leader.api(), &fixture.config_maps(), 20, config_map).await;
    leader.link.heal();
    for reply in within("they are answered", writes.join_all()).await {
        assert_eq!(reply.status, 201, "{reply:?}");
    }
    assert_eq!(leader.metric("leader_election_write_gate_rejections_total").await, 0.0);
}

#[tokio::test]
async fn held_writes_never_cross_into_the_next_term() {
    let fixture = Fixture::shared().await;
    let leader = recovering(&fixture).await;
    let writes =
        start_held_writes(&leader, &leader.api(), &fixture.config_maps(), 5, config_map).await;
    fixture.edit_lease(json!({"holderIdentity": "", "leaseTransitions": 5})).await;
    leader.link.heal();
    for reply in within("they are answered", writes.join_all()).await {
        assert!(reply.is_rejection() && reply.header("retry-after").is_none(), "{reply:?}");
    }
    fixture.can_write(&leader).await;
    assert!(!fixture.exists("held-0").await);
}

#[tokio::test]
async fn a_held_write_is_dropped_when_its_client_gives_up_and_the_next_fails_with_it() {
    for is_http1 in [false, true] {
        let fixture = Fixture::shared().await;
        let leader = recovering(&fixture).await;
        let api = if is_http1 { leader.api().http1() } else { leader.api() };
        let mut writes =
            start_held_writes(&leader, &api, &fixture.config_maps(), 1, config_map).await;
        writes.shutdown().await;
        until("it is dropped", async || leader.metric("writegate_writes_held").await == 0.0).await;
        assert_eq!(fixture.create(&api, "record-of-the-failure").await.status, 423);
        leader.link.heal();
        fixture.can_write(&leader).await;
        assert!(!fixture.exists("held-0").await);
    }
}

#[tokio::test]
async fn past_the_memory_for_held_writes_they_are_rejected() {
    let fixture = Fixture::shared().await;
    let leader = recovering(&fixture).await;
    let path = fixture.config_maps();
    let large = json!("x".repeat(3_000_000));
    // 22 of these fit in the 64 MiB for held writes, and one more does not.
    let mut held = Vec::new();
    for _ in 0..22 {
        held.push(start_held_writes(&leader, &leader.api(), &path, 1, |_| large.clone()).await);
    }
    let reply = leader.api().post(&path, &large).await;
    assert!(reply.is_rejection() && reply.status == 423, "{reply:?}");
}
