//! Judges a run by etcd's own order of events, which no clock and no sidecar has a say in.
//!
//! An object's `resourceVersion` is the etcd revision that wrote it. Each candidate writes only
//! the ConfigMap that has its identity for a name.

use std::collections::{BTreeMap, BTreeSet};

use lab::Fixture;
use serde_json::{Value, json};

const END_MARKER: &str = "end-of-history";

pub(crate) struct History<'a> {
    fixture: &'a Fixture<'a>,
    /// Watches on the Leases and the ConfigMaps, from before there were any.
    watches: [String; 2],
}

#[derive(Debug)]
pub(crate) struct Report {
    pub(crate) takeovers: u64,
    pub(crate) writes: usize,
    pub(crate) writers: usize,
    /// The writes that committed while the Lease did not name their author.
    pub(crate) violations: Vec<String>,
}

impl<'a> History<'a> {
    /// Has etcd keep every revision, and watches read from there.
    pub(crate) const APISERVER_ARGS: [&'static str; 2] =
        ["--etcd-compaction-interval=0", "--watch-cache=false"];

    pub(crate) async fn begin(fixture: &'a Fixture<'a>) -> Self {
        let leases = fixture.api.watch_path(&fixture.leases()).await;
        Self { fixture, watches: [leases, fixture.api.watch_path(&fixture.config_maps()).await] }
    }

    pub(crate) async fn check(self) -> Report {
        let [leases, config_maps] = &self.watches;
        let holders = self.replay(leases, |event| &event["object"]["spec"]["holderIdentity"]).await;
        let writes = self.replay(config_maps, |event| match event["type"].as_str() {
            Some("MODIFIED") => &event["object"]["metadata"]["name"],
            _ => &Value::Null,
        });
        find_violations(&holders, &writes.await)
    }

    /// One field of every event so far, by revision.
    async fn replay(&self, watch: &str, field: fn(&Value) -> &Value) -> BTreeMap<u64, String> {
        let (api, (collection, _)) = (&self.fixture.api, watch.split_once('?').unwrap());
        api.post(collection, &json!({"metadata": {"name": END_MARKER}})).await.ok();
        let (mut events, mut found) = (api.stream(watch).await, BTreeMap::new());
        loop {
            let event = events.event().await;
            assert_ne!(event["type"], "ERROR", "{event}");
            let metadata = &event["object"]["metadata"];
            if metadata["name"] == END_MARKER {
                return found;
            }
            let revision = metadata["resourceVersion"].as_str().unwrap().parse().unwrap();
            found.extend(field(&event).as_str().map(|value| (revision, value.to_owned())));
        }
    }
}

fn find_violations(holders: &BTreeMap<u64, String>, writes: &BTreeMap<u64, String>) -> Report {
    let violation = |(revision, writer): (&u64, &String)| {
        let holder = holders.range(..revision).next_back().map_or("", |(_, holder)| holder);
        (holder != writer).then(|| format!("{writer} wrote revision {revision} under {holder:?}"))
    };
    let mut successive_holders: Vec<_> =
        holders.values().filter(|holder| !holder.is_empty()).collect();
    successive_holders.dedup();
    Report {
        takeovers: successive_holders.len().saturating_sub(1) as u64,
        writes: writes.len(),
        writers: writes.values().collect::<BTreeSet<_>>().len(),
        violations: writes.iter().filter_map(violation).collect(),
    }
}

#[test]
fn a_write_is_a_violation_before_the_claim_after_a_release_and_under_a_successor() {
    let by_revision = |events: &[(u64, &str)]| events.iter().map(|&(r, s)| (r, s.into())).collect();
    let holders = by_revision(&[(2, "a"), (4, "a"), (6, ""), (8, "b")]);
    let writes = by_revision(&[(1, "a"), (3, "a"), (5, "a"), (7, "a"), (9, "b"), (10, "a")]);
    let report = find_violations(&holders, &writes);
    assert_eq!((report.takeovers, report.violations.len()), (1, 3), "{report:?}");
}
