//! Random sequences of calls on one Lease get the same statuses, objects and watch events from a
//! sidecar as from an apiserver.
//!
//! `DIFFERENTIAL_SEQUENCES` says how many, and `DIFFERENTIAL_SEED` replays one.

mod calls;
mod protobuf;

use std::collections::{BTreeMap, BTreeSet};

use lab::{
    Fixture,
    http::{Api, Lines, Reply},
};
use serde_json::{Value, json};

use self::calls::{Calls, Step, Verb};

const CALLS: usize = 60;
const END_MARKER: &str = "end";

struct Side {
    fixture: Fixture<'static>,
    api: Api,
    watch: Lines,
    /// The versions that the Lease has had, in order.
    versions: Vec<String>,
    /// The Leases in the answers that are not those of a dry run.
    answered: Vec<Value>,
}

impl Side {
    async fn new(fixture: Fixture<'static>, api: Api) -> Self {
        let watch = api.stream(&fixture.api.watch_path(&fixture.leases()).await).await;
        Self { fixture, api, watch, versions: vec!["2".to_owned()], answered: Vec::new() }
    }

    async fn stored(&mut self) -> Option<Value> {
        let reply = self.fixture.api.get(&self.fixture.lease_path()).await;
        let lease = (reply.status != 404).then(|| reply.ok())?;
        self.versions.push(lease["metadata"]["resourceVersion"].as_str().unwrap().to_owned());
        self.versions.dedup();
        Some(lease)
    }

    async fn perform(&mut self, step: &Step, stored: Option<&Value>) -> Reply {
        let path = self.fixture.lease_path();
        let write = match step {
            Step::Get => return self.api.get(&path).await,
            Step::OutsideEdit(patch) => return self.fixture.api.patch(&path, patch).await,
            Step::Write(write) => write,
        };
        let stale_version = &self.versions[self.versions.len().saturating_sub(2)];
        let call = write.to_http(self.fixture.name, stored, stale_version);
        let path = if let Verb::Create { .. } = write.verb { self.fixture.leases() } else { path };
        let uri = format!("{path}?{}", call.query);
        let reply =
            self.api.try_call_as(call.method, &uri, call.content_type, call.body).await.unwrap();
        if reply.json()["kind"] == "Lease" && !uri.contains("dryRun") {
            self.answered.push(reply.json());
        }
        reply
    }

    /// The watch's events so far. Each answer to a write must be one of them.
    async fn events(&mut self) -> Vec<Value> {
        let marker = json!({"metadata": {"name": END_MARKER}});
        self.fixture.api.post(&self.fixture.leases(), &marker).await.ok();
        let mut events = Vec::new();
        loop {
            let event = self.watch.event().await;
            if event["object"]["metadata"]["name"] == END_MARKER {
                return events;
            }
            self.answered.retain(|lease| *lease != event["object"]);
            events.push(json!([event["type"], comparable(event["object"].clone())]));
        }
    }
}

/// Leaves out what differs between any two clusters, and the wording of a `Status`.
fn comparable(mut object: Value) -> Value {
    if object["kind"] == "Status" {
        return json!([object["status"], object["reason"]]);
    }
    let metadata = object["metadata"].as_object_mut().unwrap();
    for key in ["namespace", "uid", "resourceVersion", "creationTimestamp"] {
        metadata.remove(key);
    }
    if let Some(managers) = metadata.get_mut("managedFields").and_then(Value::as_array_mut) {
        managers.iter_mut().for_each(|manager| manager["time"] = Value::Null);
        managers.sort_by_key(Value::to_string);
    }
    object
}

/// Counts the statuses in `statuses`.
async fn compare_sequence(seed: u64, statuses: &mut BTreeMap<u16, usize>) {
    let direct = Fixture::shared().await;
    let mut stock = Side::new(direct.clone(), direct.api).await;
    let fixture = Fixture::shared().await;
    let sidecar = fixture.following_sidecar(&[]).await;
    let mut ours = Side::new(fixture, sidecar.api()).await;

    let mut calls = Calls::new(seed);
    for number in 0..CALLS {
        let (stored, stored_by_us) = tokio::join!(stock.stored(), ours.stored());
        let context = format!("DIFFERENTIAL_SEED={seed}, call {number}");
        assert_eq!(
            stored_by_us.clone().map(comparable),
            stored.clone().map(comparable),
            "before {context}"
        );

        let step = calls.next(stored.as_ref());
        let (expected, reply) = tokio::join!(
            stock.perform(&step, stored.as_ref()),
            ours.perform(&step, stored_by_us.as_ref()),
        );
        assert_eq!(
            (reply.status, comparable(reply.json())),
            (expected.status, comparable(expected.json())),
            "{context}: {step:?}\n{}\n{}",
            reply.text(),
            expected.text(),
        );
        *statuses.entry(reply.status).or_default() += 1;
    }
    assert_eq!(ours.events().await, stock.events().await, "DIFFERENTIAL_SEED={seed}");
    assert_eq!(
        ours.answered,
        Vec::<Value>::new(),
        "the watch of DIFFERENTIAL_SEED={seed} missed these"
    );
}

#[tokio::test]
async fn random_calls_get_the_same_answers_as_from_an_apiserver() {
    let number = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let mut statuses = BTreeMap::new();
    if let Some(seed) = number("DIFFERENTIAL_SEED") {
        return compare_sequence(seed, &mut statuses).await;
    }
    for seed in 0..number("DIFFERENTIAL_SEQUENCES").unwrap_or(12) {
        compare_sequence(seed, &mut statuses).await;
    }
    println!("calls by status: {statuses:?}");
    let seen: BTreeSet<_> = statuses.into_keys().collect();
    assert!(seen.is_superset(&[200, 201, 404, 409, 422].into()), "only {seen:?} occurred");
}
