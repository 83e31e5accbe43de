//! What happens to a leader's requests in an outage and after it. Real controllers are in
//! `tests/convergence`.

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use lab::{
    Attempt, Elector, Fault, Fixture, LEASE_DURATION, Replica, holds_for,
    http::{Api, Lines, Reply},
    until, until_some, within,
};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

const TAINT_CONTROLLER: &str =
    "kube-controller-manager/v1.34.3 (linux/amd64) kubernetes/0/node-controller";
/// With these the gate does not close, and no wait for a watch runs out, during a test.
const HOUR_LONG: [&str; 2] =
    ["--leader-elect-lease-duration=2h", "--leader-elect-renew-deadline=1h"];

async fn leader(fixture: &Fixture<'_>, args: &[&str]) -> Replica {
    fixture.leader(&[&["--pause-writes", "--on-loss=standby"], args].concat()).await
}

async fn cut_off(leader: &Replica) {
    leader.link.partition();
    leader.reaches("recovering").await;
}

async fn reconnect(leader: &Replica) {
    leader.link.heal();
    leader.reaches("leading").await;
}

fn start(api: Api, method: &'static str, path: String, body: Value) -> JoinHandle<Reply> {
    tokio::spawn(async move { api.call(method, &path, &body).await })
}

/// Starts a write, and returns when it is held.
async fn hold(
    leader: &Replica,
    method: &'static str,
    path: &str,
    body: Value,
) -> JoinHandle<Reply> {
    let held = async || leader.metric("writegate_writes_held").await;
    let before = held().await;
    let write = start(leader.api(), method, path.to_owned(), body);
    until("it is held", async || held().await > before).await;
    write
}

async fn answer(request: JoinHandle<Reply>) -> Reply {
    within("it is answered", request).await.unwrap()
}

async fn stays_unanswered(request: &JoinHandle<Reply>, what: &str) {
    holds_for(Duration::from_secs(1), what, async || !request.is_finished()).await;
}

async fn read_to_end(mut watch: Lines) {
    while watch.next().await.unwrap().is_some() {}
}

fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

#[tokio::test]
async fn writes_stay_held_until_each_watch_from_before_the_outage_has_been_resumed() {
    let fixture = Fixture::shared().await;
    let leader = leader(&fixture, &[lab::HOUR_LONG_LEASE]).await;
    let api = leader.api();
    let path = fixture.api.watch_path(&fixture.config_maps()).await;
    let watches = [api.stream(&path).await, api.stream(&path).await];
    drop(api.stream(&format!("{path}&labelSelector=left")).await);

    cut_off(&leader).await;
    let write = hold(&leader, "POST", &fixture.config_maps(), named("held")).await;
    reconnect(&leader).await;
    stays_unanswered(&write, "the write waits for the watches").await;
    for watch in watches {
        read_to_end(watch).await;
    }
    let _first = api.stream(&path).await;
    let _other = api.stream(&format!("{path}&labelSelector=other")).await;
    stays_unanswered(&write, "the write waits for the second watch").await;
    let _second = api.stream(&path).await;
    answer(write).await.ok();
}

#[tokio::test]
async fn a_watch_that_brings_an_error_is_still_owed_and_a_missing_collection_is_not() {
    let fixture = Fixture::shared().await;
    let definition = fixture.define_things().await;
    let things = format!("/apis/{}.example.com/v1/things", fixture.namespace);
    let leader = leader(&fixture, &[lab::HOUR_LONG_LEASE]).await;
    let api = leader.api();
    let watch = api.stream(&fixture.api.watch_path(&things).await).await;

    cut_off(&leader).await;
    let write = hold(&leader, "POST", &fixture.config_maps(), named("held")).await;
    reconnect(&leader).await;
    read_to_end(watch).await;
    let mut expired = api.stream(&format!("{things}?watch=true&resourceVersion=1")).await;
    assert_eq!(expired.event().await["type"], "ERROR");
    drop(expired);
    stays_unanswered(&write, "the write waits for a list and a watch").await;

    fixture.api.delete(&definition).await.ok();
    until("the list is refused", async || api.get(&things).await.status == 404).await;
    answer(write).await.ok();
}

#[tokio::test]
async fn a_watch_that_is_never_resumed_ends_the_term() {
    let fixture = Fixture::shared().await;
    let leader = leader(&fixture, &[]).await;
    let _watch = leader.api().stream(&fixture.api.watch_path(&fixture.config_maps()).await).await;
    cut_off(&leader).await;
    let write = hold(&leader, "POST", &fixture.config_maps(), named("held")).await;
    leader.link.heal();

    assert_eq!(answer(write).await.status, 423, "a write passed on a stale cache");
    until("the reason is counted", async || {
        leader.metric(r#"writegate_terms_ended_total{reason="stale_caches"}"#).await == 1.0
    })
    .await;
    fixture.can_write(&leader).await;
    assert!(!fixture.exists("held").await);
}

#[tokio::test]
async fn within_a_term_a_read_waits_for_the_apiserver_and_outside_one_it_fails() {
    let fixture = Fixture::shared().await;
    let leader = leader(&fixture, &[]).await;
    let standby = fixture.standby(&[]).await;
    standby.link.set(Fault::Refuse);
    assert_eq!(standby.api().get(&fixture.config_maps()).await.status, 503);

    leader.link.set(Fault::Refuse);
    let read = start(leader.api(), "GET", fixture.config_maps(), Value::Null);
    holds_for(LEASE_DURATION, "the read waits", async || !read.is_finished()).await;
    leader.link.heal();
    answer(read).await.ok();
}

/// An apiserver that is starting refuses everybody for a moment, as it does this user.
#[tokio::test]
async fn after_the_apiserver_was_away_nothing_is_sent_until_a_renewal_succeeds() {
    let (fixture, renewal_rules) = Fixture::revocable(lab::Cluster::shared().await).await;
    let binding = fixture.cluster.grant(&fixture.user.name, renewal_rules.clone()).await;
    let leader = leader(&fixture, &HOUR_LONG).await;
    leader.link.set(Fault::Refuse);
    fixture.api.delete(&binding).await.ok();
    let read = start(leader.api(), "GET", fixture.config_maps(), Value::Null);
    let write = hold(&leader, "POST", &fixture.config_maps(), named("held")).await;

    leader.link.heal();
    leader.process.logged("the sidecar needs these rules").await;
    stays_unanswered(&read, "the read waits for a renewal").await;
    assert!(!write.is_finished());
    fixture.cluster.grant(&fixture.user.name, renewal_rules).await;
    answer(read).await.ok();
    answer(write).await.ok();
}

#[tokio::test]
async fn the_record_of_a_cut_write_fails_too_and_later_writes_are_held_again() {
    let fixture = Fixture::shared().await;
    let leader = leader(&fixture, &[]).await;
    let api = leader.api();
    fixture.can_write(&leader).await;
    leader.link.partition();
    assert_eq!(fixture.create(&api, "cut").await.status, 504);
    let record = tokio::time::timeout(LEASE_DURATION, fixture.create(&api, "record")).await;
    assert_eq!(record.expect("the record of a failure was held").status, 423);
    assert_eq!(api.get(&fixture.config_maps()).await.status, 423);

    let later = until_some("a write is held", async || {
        let write = start(api.clone(), "POST", fixture.config_maps(), named("later"));
        let is_held = async || leader.metric("writegate_writes_held").await == 1.0;
        until("it is refused or held", async || write.is_finished() || is_held().await).await;
        (!write.is_finished()).then_some(write)
    })
    .await;
    leader.link.heal();
    answer(later).await.ok();
    assert!(!fixture.exists("record").await);
}

#[tokio::test]
async fn a_held_delete_is_refused_with_the_other_held_writes_but_not_with_events() {
    let fixture = Fixture::shared().await;
    fixture.create(&fixture.api, "kept").await.ok();
    let kept = format!("{}/kept", fixture.config_maps());
    let events = format!("/api/v1/namespaces/{}/events", fixture.namespace);
    let event =
        json!({"metadata": {"name": "e"}, "involvedObject": {"namespace": fixture.namespace}});
    let leader = leader(&fixture, &[]).await;
    cut_off(&leader).await;
    let other = hold(&leader, "POST", &fixture.config_maps(), named("other")).await;
    let delete = hold(&leader, "DELETE", &kept, Value::Null).await;
    let event = hold(&leader, "POST", &events, event).await;

    leader.link.heal();
    assert_eq!(answer(delete).await.status, 423, "a delete that was decided in the outage passed");
    assert_eq!(answer(other).await.status, 423);
    answer(event).await.ok();
    assert!(fixture.exists("kept").await);
    until("a new delete passes", async || leader.api().delete(&kept).await.status == 200).await;
    assert_eq!(leader.metric("writegate_terms_total").await, 1.0);
}

#[tokio::test]
async fn held_writes_to_one_object_are_sent_in_order_unless_their_timeout_has_passed() {
    let fixture = Fixture::shared().await;
    fixture.create(&fixture.api, "counter").await.ok();
    let path = format!("{}/counter", fixture.config_maps());
    let leader = leader(&fixture, &[]).await;
    cut_off(&leader).await;
    let mut writes = Vec::new();
    for count in 0..20 {
        writes.push(hold(&leader, "PATCH", &path, json!({"data": {"n": count.to_string()}})).await);
    }
    let late =
        leader.api().patch(&format!("{path}?timeout=100ms"), &json!({"data": {"n": "x"}})).await;
    assert!(late.status == 423 && late.text().contains("timeout"), "{late:?}");

    leader.link.heal();
    let mut versions = Vec::new();
    for write in writes {
        let stored = answer(write).await.ok();
        versions
            .push(stored["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap());
    }
    assert!(versions.is_sorted(), "held writes overtook each other: {versions:?}");
    assert_eq!(fixture.api.get(&path).await.ok()["data"]["n"], "19");
}

#[tokio::test]
async fn an_eviction_for_a_taint_ends_the_term_during_a_recovery_and_just_after_it() {
    for is_after in [false, true] {
        let fixture = Fixture::shared().await;
        let leader = leader(&fixture, &[]).await;
        let evict = async || {
            let pod = format!("/api/v1/namespaces/{}/pods/absent", fixture.namespace);
            let request = Request::delete(pod).header("user-agent", TAINT_CONTROLLER);
            let api = leader.api();
            let response = within("it is answered", api.send(request.body(Bytes::new()).unwrap()));
            response.await.unwrap().status()
        };
        assert_eq!(evict().await, 404);
        cut_off(&leader).await;
        if is_after {
            leader.link.heal();
            fixture.can_write(&leader).await;
        }
        assert_eq!(evict().await, 423);
        until("the term ends", async || {
            leader.metric(r#"writegate_terms_ended_total{reason="taint_eviction"}"#).await == 1.0
        })
        .await;
    }
}

/// Here every call on a pod, and every renewal, is forbidden for a while.
#[tokio::test]
async fn an_eviction_that_gets_an_error_before_the_gate_closes_ends_the_term_when_it_does() {
    let mut fixture = Fixture::shared().await;
    fixture.user = fixture.cluster.user(&lab::unique("user"));
    let all = json!(["*"]);
    let rules = json!([{"apiGroups": all, "resources": all, "verbs": all}]);
    let binding = fixture.cluster.grant(&fixture.user.name, rules).await;
    let leader = leader(&fixture, &[]).await;
    let (api, pod) = (leader.api(), format!("/api/v1/namespaces/{}/pods/a", fixture.namespace));
    fixture.api.delete(&binding).await.ok();
    leader.process.logged("the sidecar needs these rules").await;

    let request = Request::get(pod).header("user-agent", TAINT_CONTROLLER);
    let response = within("it is answered", api.send(request.body(Bytes::new()).unwrap())).await;
    assert_eq!(response.unwrap().status(), 423);
    leader.process.logged("tried to evict a pod").await;
}

#[tokio::test]
async fn a_write_that_is_held_at_an_open_gate_does_not_outlast_an_adopted_lease() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&["--pause-writes"]).await;
    let api = sidecar.api();
    let mut elector = Elector::new(api.clone(), fixture.lease_path(), "leader", LEASE_DURATION);
    elector.acquire().await;
    let _never_resumed = api.stream(&fixture.api.watch_path(&fixture.config_maps()).await).await;
    let mut renew_until = async |state| {
        until(state, async || elector.attempt().await == Attempt::Leads && sidecar.is(state).await)
            .await;
    };
    sidecar.link.partition();
    renew_until("recovering").await;
    let write = hold(&sidecar, "POST", &fixture.config_maps(), named("held")).await;
    sidecar.link.heal();
    renew_until("leading").await;

    elector.release().await;
    assert_eq!(answer(write).await.status, 423, "a held write passed after the release");
    fixture.create(&api, "as-a-standby").await.ok();
}

#[tokio::test]
async fn without_a_lease_a_write_is_neither_held_nor_invited_to_retry() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&["--pause-writes"]).await;
    sidecar.link.set(Fault::Refuse);
    let reply = fixture.create(&sidecar.api(), "unsent").await;
    assert_eq!((reply.status, reply.header("retry-after")), (423, None), "{reply:?}");
}

#[tokio::test]
async fn a_write_outlasts_a_silent_connection_for_as_long_as_client_go_would_wait() {
    let fixture = Fixture::shared().await;
    let leader = leader(&fixture, &HOUR_LONG).await;
    fixture.can_write(&leader).await;
    leader.link.partition();
    let write = start(leader.api(), "POST", fixture.config_maps(), named("slow"));
    holds_for(Duration::from_secs(22), "the write waits", async || !write.is_finished()).await;
    leader.link.heal();
    answer(write).await.ok();
}
