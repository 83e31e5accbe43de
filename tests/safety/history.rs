//! Checks a run against etcd's order of events, which depends on no clock and no sidecar.
//!
//! An object's `resourceVersion` is the etcd revision that wrote it. Each candidate writes only
//! the ConfigMap that has its identity for a name.

use std::collections::{BTreeMap, BTreeSet};

use lab::Fixture;
use serde_json::{Value, json};

const END_MARKER: &str = "end-of-history";

pub(crate) struct History<'a> {
    fixture: &'a Fixture<'a>,
    /// The paths of watches that start before the first Lease and the first ConfigMap existed.
    lease_watch: String,
    config_map_watch: String,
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
    /// Makes etcd keep every revision, and the apiserver serve watches from etcd.
    pub(crate) const APISERVER_ARGS: [&'static str; 2] =
        ["--etcd-compaction-interval=0", "--watch-cache=false"];

    pub(crate) async fn begin(fixture: &'a Fixture<'a>) -> Self {
        let lease_watch = fixture.api.watch_path(&fixture.leases()).await;
        let config_map_watch = fixture.api.watch_path(&fixture.config_maps()).await;
        Self { fixture, lease_watch, config_map_watch }
    }

    pub(crate) async fn check(self) -> Report {
        let holders = self.replay(&self.lease_watch, holder).await;
        let writes = self.replay(&self.config_map_watch, writer).await;
        find_violations(&holders, &writes)
    }

    /// Replays a watch up to now, and returns `field` of each event that has it, by revision.
    async fn replay(
        &self,
        watch: &str,
        field: fn(&Value) -> Option<&str>,
    ) -> BTreeMap<u64, String> {
        let api = &self.fixture.api;
        let (collection, _query) = watch.split_once('?').unwrap();
        api.post(collection, &json!({"metadata": {"name": END_MARKER}})).await.ok();
        let mut events = api.stream(watch).await;
        let mut found = BTreeMap::new();
        loop {
            let event = events.event().await;
            assert_ne!(event["type"], "ERROR", "{event}");
            let metadata = &event["object"]["metadata"];
            if metadata["name"] == END_MARKER {
                return found;
            }
            let revision = metadata["resourceVersion"].as_str().unwrap().parse().unwrap();
            if let Some(value) = field(&event) {
                found.insert(revision, value.to_owned());
            }
        }
    }
}

fn holder(event: &Value) -> Option<&str> {
    event["object"]["spec"]["holderIdentity"].as_str()
}

/// The test itself creates the ConfigMaps, so only a modification is a candidate's write.
fn writer(event: &Value) -> Option<&str> {
    if event["type"] == "MODIFIED" { event["object"]["metadata"]["name"].as_str() } else { None }
}

fn find_violations(holders: &BTreeMap<u64, String>, writes: &BTreeMap<u64, String>) -> Report {
    let mut violations = Vec::new();
    for (revision, writer) in writes {
        let holder = holders.range(..revision).next_back().map_or("", |(_, holder)| holder);
        if holder != writer {
            violations.push(format!("{writer} wrote revision {revision} under {holder:?}"));
        }
    }
    let mut successive_holders: Vec<_> =
        holders.values().filter(|holder| !holder.is_empty()).collect();
    successive_holders.dedup();
    Report {
        takeovers: successive_holders.len().saturating_sub(1) as u64,
        writes: writes.len(),
        writers: writes.values().collect::<BTreeSet<_>>().len(),
        violations,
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
