//! A small cluster on a virtual clock, in which each watch event and request moves when told to.
//!
//! It applies the machine's real patches, and checks the safety rules at every request.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::Event as WatchEvent;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    event::EventKind,
    report::{PassSummary, Report},
    request::{Call, Failure, Reply, Request},
    state::Machine,
};
use crate::{
    node_lifecycle::{
        config::{Config, LivenessSource},
        now::Now,
        objects::Time,
    },
    support::clock::Instant,
};

pub(super) const PERIOD: u64 = 5;
pub(super) const GRACE: u64 = 50;
pub(super) const STARTUP_GRACE: u64 = 60;
pub(super) const SOURCE_LABEL: &str = "writegate.io/liveness-source";

pub(super) fn config(source: LivenessSource) -> Config {
    Config {
        monitor_period: Duration::from_secs(PERIOD),
        grace_period: Duration::from_secs(GRACE),
        startup_grace_period: Duration::from_secs(STARTUP_GRACE),
        status_report_frequency: Duration::from_secs(300),
        eviction_rate: 0.125,
        secondary_eviction_rate: 0.01,
        large_zone_threshold: 5,
        unhealthy_zone_threshold: 0.55,
        source,
        external_allowed: true,
        pods_only: false,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Resource {
    Nodes,
    Pods,
    Leases,
}

pub(super) struct FakeCluster {
    pub(super) machine: Machine,
    pub(super) seconds: u64,
    /// The nodes whose kubelets renew their Leases as time passes.
    pub(super) renewing: Vec<String>,
    /// Watches that [`Self::run_until_idle`] leaves alone.
    pub(super) stalled: Vec<Resource>,
    pub(super) unsent: VecDeque<Call>,
    pub(super) events: Vec<(EventKind, Box<str>)>,
    pub(super) summary: Option<PassSummary>,
    pub(super) requests: usize,
    pub(super) node_writes: usize,
    /// The nodes that got a NoExecute taint when they had none.
    pub(super) evictions: Vec<String>,
    pub(super) objects: BTreeMap<(Resource, String), Value>,
    version: u64,
    watches: [VecDeque<Value>; 3],
    replies: VecDeque<(Call, Result<Reply, Failure>)>,
    truth: GroundTruth,
}

/// The truth that the machine's requests are checked against.
#[derive(Default)]
struct GroundTruth {
    resumed: u64,
    last_alive: BTreeMap<String, u64>,
    /// How long a node had been silent at the latest live read of its Lease.
    silence: BTreeMap<String, u64>,
    /// A node's Ready status at a live read that no pod write has used yet.
    readiness: BTreeMap<String, String>,
}

impl FakeCluster {
    pub(super) fn new(config: Config) -> Self {
        let mut cluster = Self {
            machine: Machine::new(config),
            seconds: 0,
            renewing: Vec::new(),
            stalled: Vec::new(),
            unsent: VecDeque::new(),
            events: Vec::new(),
            summary: None,
            requests: 0,
            node_writes: 0,
            evictions: Vec::new(),
            objects: BTreeMap::new(),
            version: 0,
            watches: Default::default(),
            replies: VecDeque::new(),
            truth: GroundTruth::default(),
        };
        cluster.resume();
        cluster
    }

    /// A Ready node with a renewing kubelet and two Ready pods, in the zone of its first letter.
    pub(super) fn add(&mut self, name: &str) {
        let labels = json!({"topology.kubernetes.io/zone": name[..1]});
        let node = json!({
            "metadata": {"creationTimestamp": self.time(), "labels": labels},
            "spec": {"taints": [{"key": "foreign", "effect": "NoSchedule", "future": 1}]},
            "status": {"conditions": [{"type": "Foreign"}, {"type": "Ready", "future": 1}]},
        });
        self.change(Resource::Nodes, name, |object| *object = node);
        self.post_status(name, "True");
        self.renewing.push(name.to_owned());
    }

    /// The kubelet posts its status, and with True that of its pods.
    pub(super) fn post_status(&mut self, name: &str, status: &str) {
        self.truth.last_alive.insert(name.to_owned(), self.seconds);
        let heartbeat = Timestamp::from_second(self.version as i64).unwrap();
        self.set_ready(
            name,
            json!({"status": status, "reason": "Kubelet", "lastHeartbeatTime": heartbeat}),
        );
        for pod in pods_of(name).into_iter().filter(|_| status == "True") {
            let conditions = json!([{"type": "Ready", "status": "True"}]);
            let body = json!({"spec": {"nodeName": name}, "status": {"conditions": conditions}});
            self.change(Resource::Pods, &pod, |object| json_patch::merge(object, &body));
        }
    }

    pub(super) fn detector_marks_unknown(&mut self, name: &str) {
        self.set_ready(name, json!({"status": "Unknown", "reason": "Detected"}));
    }

    fn set_ready(&mut self, name: &str, mut changes: Value) {
        if self.readiness(name) != changes["status"] {
            changes["lastTransitionTime"] = self.time();
        }
        let ready =
            |node: &mut Value| json_patch::merge(&mut node["status"]["conditions"][1], &changes);
        self.change(Resource::Nodes, name, ready);
    }

    pub(super) fn label(&mut self, name: &str, key: &str, value: &str) {
        self.change(Resource::Nodes, name, |node| node["metadata"]["labels"][key] = json!(value));
    }

    pub(super) fn change(
        &mut self,
        resource: Resource,
        name: &str,
        change: impl FnOnce(&mut Value),
    ) {
        let object = self.objects.entry((resource, name.to_owned())).or_insert_with(|| json!({}));
        change(object);
        self.version += 1;
        let version = self.version.to_string();
        let meta = json!({"namespace": "n", "name": name, "uid": name, "resourceVersion": version});
        json_patch::merge(&mut object["metadata"], &meta);
        self.watches[resource as usize].push_back(object.clone());
    }

    pub(super) fn get(&self, resource: Resource, name: &str) -> &Value {
        self.objects.get(&(resource, name.to_owned())).unwrap_or(&Value::Null)
    }

    pub(super) fn readiness(&self, name: &str) -> &str {
        let conditions = self.get(Resource::Nodes, name)["status"]["conditions"].as_array();
        let ready = conditions.into_iter().flatten().find(|found| found["type"] == "Ready");
        ready.and_then(|ready| ready["status"].as_str()).unwrap_or_default()
    }

    /// The keys of our taints with that effect, without their prefix.
    pub(super) fn taints(&self, name: &str, effect: &str) -> Vec<&str> {
        let taints =
            self.get(Resource::Nodes, name)["spec"]["taints"].as_array().into_iter().flatten();
        let keys = taints.filter(|taint| taint["effect"] == effect).map(|taint| &taint["key"]);
        keys.filter_map(|key| key.as_str()?.strip_prefix("node.kubernetes.io/")).collect()
    }

    pub(super) fn marked_pods(&self, name: &str) -> usize {
        let status =
            |pod: &String| &self.get(Resource::Pods, pod)["status"]["conditions"][0]["status"];
        pods_of(name).iter().filter(|pod| status(pod) == "False").count()
    }

    pub(super) fn event_count(&self, kind: &EventKind) -> usize {
        self.events.iter().filter(|(recorded, _)| recorded == kind).count()
    }

    /// Requests in flight are abandoned.
    pub(super) fn pause(&mut self) {
        self.unsent.clear();
        self.replies.clear();
        self.machine.pause();
    }

    pub(super) fn resume(&mut self) {
        self.truth.resumed = self.seconds;
        self.machine.resume(self.now().instant);
    }

    pub(super) fn restart(&mut self) {
        self.pause();
        self.machine = Machine::new(self.machine.config.clone());
        [Resource::Leases, Resource::Pods, Resource::Nodes]
            .into_iter()
            .for_each(|resource| self.relist(resource));
        self.resume();
    }

    /// Skips the events that a watch has not delivered, and lists instead.
    pub(super) fn relist(&mut self, resource: Resource) {
        self.watches[resource as usize].clear();
        self.observe(resource, WatchEvent::Init);
        let listed = self.objects.iter().filter(|((from, _), _)| *from == resource);
        for object in listed.map(|(_, object)| object.clone()).collect::<Vec<_>>() {
            self.observe(resource, WatchEvent::InitApply(object));
        }
        self.observe(resource, WatchEvent::InitDone);
    }

    /// Lets time pass, with everything happening promptly.
    pub(super) fn run(&mut self, seconds: u64) {
        self.run_until_idle();
        for _ in 0..seconds {
            self.advance(1);
            self.run_until_idle();
        }
    }

    /// Lets time pass, with nothing but renewals happening.
    pub(super) fn advance(&mut self, seconds: u64) {
        self.seconds += seconds;
        for name in self.renewing.clone() {
            let spec = json!({"renewTime": self.time()});
            self.truth.last_alive.insert(name.clone(), self.seconds);
            self.change(Resource::Leases, &name, |lease| lease["spec"] = spec);
        }
    }

    pub(super) fn run_until_idle(&mut self) {
        for _ in 0..10_000 {
            self.deliver_all();
            self.work();
            if !(self.serve(None) | self.reply(None)) {
                return;
            }
        }
        panic!("the machine never comes to rest");
    }

    /// Runs until a request of this name is about to be sent.
    pub(super) fn run_until(&mut self, name: &str) {
        assert!(self.run_up_to(1000, |request| request.name() == name), "no {name} was sent");
    }

    /// Runs until such a request is about to be sent, and says if that was within `seconds`.
    pub(super) fn run_up_to(&mut self, seconds: u64, wanted: impl Fn(&Request) -> bool) -> bool {
        let end = self.seconds + seconds;
        while self.seconds < end {
            self.deliver_all();
            self.work();
            if self.unsent.front().is_some_and(|call| wanted(&call.request)) {
                return true;
            }
            if !(self.serve(None) | self.reply(None)) {
                self.advance(1);
            }
        }
        false
    }

    fn deliver_all(&mut self) {
        for resource in [Resource::Nodes, Resource::Pods, Resource::Leases] {
            while !self.stalled.contains(&resource) && self.deliver(resource) {}
        }
    }

    pub(super) fn deliver(&mut self, resource: Resource) -> bool {
        let object = self.watches[resource as usize].pop_front();
        object.map(|object| self.observe(resource, WatchEvent::Apply(object))).is_some()
    }

    fn observe(&mut self, resource: Resource, change: WatchEvent<Value>) {
        let now = self.now();
        match resource {
            Resource::Nodes => self.machine.observe_node(typed(change), now),
            Resource::Pods => self.machine.observe_pod(typed(change)),
            Resource::Leases => self.machine.observe_lease(typed(change), now.instant),
        }
    }

    pub(super) fn work(&mut self) {
        let now = self.now();
        self.machine.tick(now.instant);
        while let Some(call) = self.machine.start(now) {
            assert!(self.machine.is_running(), "a request while paused: {call:?}");
            self.unsent.push_back(call);
        }
        for report in self.machine.reports() {
            match report {
                Report::Event(event) => self.events.push((event.kind, event.name)),
                Report::Pass(summary) => self.summary = Some(summary),
                Report::Eviction(_) | Report::NodeChecked(_) => {}
            }
        }
    }

    /// The oldest request reaches the apiserver, or fails without effect.
    pub(super) fn serve(&mut self, failure: Option<Failure>) -> bool {
        let Some(call) = self.unsent.pop_front() else { return false };
        self.requests += 1;
        let outcome = failure.map_or_else(|| self.execute(&call), Err);
        self.replies.push_back((call, outcome));
        true
    }

    /// The oldest reply reaches the machine, or a failure in its place.
    pub(super) fn reply(&mut self, failure: Option<Failure>) -> bool {
        let Some((call, outcome)) = self.replies.pop_front() else { return false };
        let now = self.now();
        self.unsent.extend(self.machine.finish(call.node, failure.map_or(outcome, Err), now));
        true
    }

    fn execute(&mut self, Call { node: name, request }: &Call) -> Result<Reply, Failure> {
        let mut node = self.get(Resource::Nodes, name).clone();
        let readiness = self.readiness(name).to_owned();
        match request {
            Request::GetLease => {
                let alive = self.truth.last_alive.get(&**name).copied().unwrap_or_default();
                self.truth.silence.insert(name.to_string(), self.seconds - alive);
                let lease = serde_json::from_value(self.get(Resource::Leases, name).clone());
                return lease.map(Reply::Lease).map_err(|_| Failure::NotFound);
            }
            Request::GetNode => drop(self.truth.readiness.insert(name.to_string(), readiness)),
            Request::PatchPodStatus(pod, patch) => {
                let read = self.truth.readiness.remove(&**name);
                assert!(read.is_some_and(|status| status != "True"), "{name} was not read as down");
                let mut object = self.get(Resource::Pods, &pod.name).clone();
                json_patch::merge(&mut object, patch);
                return self.commit(Resource::Pods, &pod.name, object).map(|()| Reply::Pod);
            }
            Request::PatchNode(patch) => {
                json_patch::merge(&mut node, patch);
                let evicting = |cluster: &Self| !cluster.taints(name, "NoExecute").is_empty();
                let before = evicting(self);
                self.commit(Resource::Nodes, name, node)?;
                assert!(readiness != "True" || !evicting(self), "{name} is Ready, and evicted");
                if evicting(self) && !before {
                    self.evictions.push(name.to_string());
                }
            }
            Request::PatchNodeStatus(patch) => {
                let steps: json_patch::Patch = serde_json::from_value(patch.clone()).unwrap();
                json_patch::patch(&mut node, &steps).map_err(|_| Failure::Refused)?;
                let default = json!(self.machine.config.source.name());
                let source =
                    node["metadata"]["labels"].get(SOURCE_LABEL).unwrap_or(&default).clone();
                self.commit(Resource::Nodes, name, node)?;
                if !readiness.is_empty() {
                    assert_eq!(source, "kubelet", "a verdict on {name}");
                    let silence = self.truth.silence.remove(&**name).unwrap_or_default();
                    assert!(silence > GRACE, "{name} was condemned after {silence} s of silence");
                    assert!(self.seconds - self.truth.resumed > GRACE, "no fresh grace period");
                }
            }
        }
        Ok(Reply::Node(serde_json::from_value(self.get(Resource::Nodes, name).clone()).unwrap()))
    }

    fn commit(&mut self, resource: Resource, name: &str, patched: Value) -> Result<(), Failure> {
        let version = |object: &Value| object["metadata"]["resourceVersion"].clone();
        if version(&patched) != version(self.get(resource, name)) {
            return Err(Failure::Conflict);
        }
        self.node_writes += usize::from(resource == Resource::Nodes);
        self.change(resource, name, |object| *object = patched);
        Ok(())
    }

    fn now(&self) -> Now {
        let since = Duration::from_secs(self.seconds);
        Now { instant: Instant::ZERO + since, wall: Timestamp::UNIX_EPOCH + since }
    }

    pub(super) fn time(&self) -> Value {
        json!(Time(self.now().wall))
    }
}

fn pods_of(node: &str) -> [String; 2] {
    [1, 2].map(|number| format!("{node}-{number}"))
}

fn typed<T: DeserializeOwned>(change: WatchEvent<Value>) -> WatchEvent<T> {
    let parse = |object| serde_json::from_value(object).unwrap();
    match change {
        WatchEvent::Apply(object) => WatchEvent::Apply(parse(object)),
        WatchEvent::Delete(object) => WatchEvent::Delete(parse(object)),
        WatchEvent::InitApply(object) => WatchEvent::InitApply(parse(object)),
        WatchEvent::Init => WatchEvent::Init,
        WatchEvent::InitDone => WatchEvent::InitDone,
    }
}
