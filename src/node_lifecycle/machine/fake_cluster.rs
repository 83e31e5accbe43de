//! A small in-memory cluster on a virtual clock. The test decides when each watch event, request
//! and reply is delivered. The machine's real patches are applied, and checked by [`Invariants`].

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
    invariants::Invariants,
    report::{PassSummary, Report},
    request::{Call, Failure, Reply, Request},
    state::Machine,
};
use crate::{
    node_lifecycle::config::{Config, LivenessSource},
    nodes::objects::Time,
    support::clock::{Instant, Now},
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
        pod_marking_zone_threshold: None,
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
    /// The watches whose events are not delivered as time passes.
    pub(super) stalled: Vec<Resource>,
    /// Requests that have not reached the apiserver yet.
    unsent: VecDeque<Call>,
    events: Vec<EventKind>,
    pub(super) summary: Option<PassSummary>,
    pub(super) requests: usize,
    pub(super) node_writes: usize,
    /// The nodes that got a NoExecute taint when they had none.
    pub(super) evictions: Vec<String>,
    pub(super) objects: BTreeMap<(Resource, String), Value>,
    version: u64,
    /// The events that each watch has yet to deliver.
    watches: BTreeMap<Resource, VecDeque<Value>>,
    replies: VecDeque<(Call, Result<Reply, Failure>)>,
    invariants: Invariants,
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
            watches: BTreeMap::new(),
            replies: VecDeque::new(),
            invariants: Invariants::default(),
        };
        cluster.resume();
        cluster
    }

    /// Adds a Ready node that renews its Lease and has two Ready pods. Its zone is the first letter
    /// of its name. The fields named `future` stand for those that a newer Kubernetes may add.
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

    /// The kubelet posts the node's Ready status. With True, it also reports its pods as Ready.
    pub(super) fn post_status(&mut self, name: &str, status: &str) {
        self.invariants.note_heartbeat(name, self.seconds);
        // The nanoseconds tell apart two reports in one second.
        let heartbeat = Timestamp::new(self.seconds as i64, self.version as i32).unwrap();
        self.set_ready(
            name,
            json!({"status": status, "reason": "Kubelet", "lastHeartbeatTime": heartbeat}),
        );
        if status != "True" {
            return;
        }
        for pod in pods_of(name) {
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
        self.invariants.note_readiness(name, changes["status"].as_str().unwrap());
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
        self.watches.entry(resource).or_default().push_back(object.clone());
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
        self.events.iter().filter(|&recorded| recorded == kind).count()
    }

    /// Pauses the machine, and drops the requests in flight.
    pub(super) fn pause(&mut self) {
        self.unsent.clear();
        self.replies.clear();
        self.machine.pause();
    }

    pub(super) fn resume(&mut self) {
        self.invariants.note_resume(self.seconds);
        self.machine.resume(self.now().instant);
    }

    pub(super) fn restart(&mut self) {
        self.pause();
        self.machine = Machine::new(self.machine.config.clone());
        for resource in [Resource::Leases, Resource::Pods, Resource::Nodes] {
            self.relist(resource);
        }
        self.resume();
    }

    /// Skips the events that a watch has not delivered, and lists instead.
    pub(super) fn relist(&mut self, resource: Resource) {
        self.watches.remove(&resource);
        self.observe(resource, WatchEvent::Init);
        let listed = self.objects.iter().filter(|((from, _), _)| *from == resource);
        let listed: Vec<Value> = listed.map(|(_, object)| object.clone()).collect();
        for object in listed {
            self.observe(resource, WatchEvent::InitApply(object));
        }
        self.observe(resource, WatchEvent::InitDone);
    }

    /// Lets time pass, delivering every event, request and reply at once.
    pub(super) fn run(&mut self, seconds: u64) {
        self.run_until_idle();
        for _ in 0..seconds {
            self.advance(1);
            self.run_until_idle();
        }
    }

    /// Lets time pass in one jump. Kubelets renew their Leases, but nothing is delivered.
    pub(super) fn advance(&mut self, seconds: u64) {
        self.seconds += seconds;
        for name in self.renewing.clone() {
            let spec = json!({"renewTime": self.time()});
            self.invariants.note_heartbeat(&name, self.seconds);
            self.change(Resource::Leases, &name, |lease| lease["spec"] = spec);
        }
    }

    pub(super) fn run_until_idle(&mut self) {
        for _ in 0..10_000 {
            self.deliver_all();
            self.work();
            if !self.serve_and_reply() {
                return;
            }
        }
        panic!("the machine never stops sending requests");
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
            if !self.serve_and_reply() {
                self.advance(1);
            }
        }
        false
    }

    /// Returns whether there was a request or a reply to deliver.
    fn serve_and_reply(&mut self) -> bool {
        let served = self.serve(None);
        let replied = self.reply(None);
        served || replied
    }

    fn deliver_all(&mut self) {
        for resource in [Resource::Nodes, Resource::Pods, Resource::Leases] {
            if !self.stalled.contains(&resource) {
                while self.deliver(resource) {}
            }
        }
    }

    /// Delivers the oldest event of a watch. Returns whether there was one.
    pub(super) fn deliver(&mut self, resource: Resource) -> bool {
        let Some(object) = self.watches.entry(resource).or_default().pop_front() else {
            return false;
        };
        self.observe(resource, WatchEvent::Apply(object));
        true
    }

    fn observe(&mut self, resource: Resource, event: WatchEvent<Value>) {
        let now = self.now();
        match resource {
            Resource::Nodes => self.machine.observe_node(typed(event), now),
            Resource::Pods => self.machine.observe_pod(typed(event)),
            Resource::Leases => self.machine.observe_lease(typed(event), now.instant),
        }
    }

    pub(super) fn work(&mut self) {
        let now = self.now();
        self.machine.tick(now.instant);
        while let Some(call) = self.machine.start_job(now) {
            assert!(self.machine.is_running(), "a request while paused: {call:?}");
            self.unsent.push_back(call);
        }
        for report in self.machine.take_reports() {
            match report {
                Report::Event(event) => self.events.push(event.kind),
                Report::Pass(summary) => self.summary = Some(summary),
                Report::Eviction(_) | Report::NodeChecked(_) => {}
            }
        }
    }

    /// The oldest request reaches the apiserver, or fails without effect.
    pub(super) fn serve(&mut self, failure: Option<Failure>) -> bool {
        let Some(call) = self.unsent.pop_front() else { return false };
        self.requests += 1;
        let outcome = match failure {
            Some(failure) => Err(failure),
            None => self.execute(&call),
        };
        self.replies.push_back((call, outcome));
        true
    }

    /// The oldest reply reaches the machine, or a failure in its place.
    pub(super) fn reply(&mut self, failure: Option<Failure>) -> bool {
        let Some((call, outcome)) = self.replies.pop_front() else { return false };
        let outcome = match failure {
            Some(failure) => Err(failure),
            None => outcome,
        };
        if let Some(next) = self.machine.finish_request(call.node, outcome, self.now()) {
            self.unsent.push_back(next);
        }
        true
    }

    fn execute(&mut self, Call { node: name, request }: &Call) -> Result<Reply, Failure> {
        match request {
            Request::GetLease => {
                self.invariants.note_lease_read(name, self.seconds);
                let lease = serde_json::from_value(self.get(Resource::Leases, name).clone());
                return lease.map(Reply::Lease).map_err(|_| Failure::NotFound);
            }
            Request::PatchPodStatus(pod, patch) => {
                self.invariants.check_pod_patch(name);
                let mut object = self.get(Resource::Pods, &pod.name).clone();
                json_patch::merge(&mut object, patch);
                self.commit(Resource::Pods, &pod.name, object)?;
                return Ok(Reply::Pod);
            }
            Request::GetNode => {
                let readiness = self.readiness(name).to_owned();
                self.invariants.note_node_read(name, &readiness);
            }
            Request::PatchNode(patch) => self.patch_node(name, patch)?,
            Request::PatchNodeStatus(patch) => self.patch_node_status(name, patch)?,
        }
        Ok(Reply::Node(serde_json::from_value(self.get(Resource::Nodes, name).clone()).unwrap()))
    }

    fn patch_node(&mut self, name: &str, patch: &Value) -> Result<(), Failure> {
        let was_ready = self.readiness(name) == "True";
        let had_no_execute = !self.taints(name, "NoExecute").is_empty();
        let mut node = self.get(Resource::Nodes, name).clone();
        json_patch::merge(&mut node, patch);
        self.commit(Resource::Nodes, name, node)?;
        let has_no_execute = !self.taints(name, "NoExecute").is_empty();
        assert!(!(was_ready && has_no_execute), "{name} is Ready, and evicted");
        if has_no_execute && !had_no_execute {
            self.evictions.push(name.to_owned());
        }
        Ok(())
    }

    fn patch_node_status(&mut self, name: &str, patch: &Value) -> Result<(), Failure> {
        let had_ready_condition = !self.readiness(name).is_empty();
        let mut node = self.get(Resource::Nodes, name).clone();
        let operations: json_patch::Patch = serde_json::from_value(patch.clone()).unwrap();
        json_patch::patch(&mut node, &operations).map_err(|_| Failure::Refused)?;
        self.commit(Resource::Nodes, name, node)?;
        if had_ready_condition {
            let label =
                self.get(Resource::Nodes, name)["metadata"]["labels"][SOURCE_LABEL].as_str();
            let source = label.unwrap_or(self.machine.config.source.name());
            assert_eq!(source, "kubelet", "{name} is the detector's to mark Unknown");
            self.invariants.check_marked_unknown(name, self.seconds, GRACE);
        }
        Ok(())
    }

    /// Stores a patched object, unless the patch named an outdated `resourceVersion`.
    fn commit(&mut self, resource: Resource, name: &str, patched: Value) -> Result<(), Failure> {
        let version = |object: &Value| object["metadata"]["resourceVersion"].clone();
        if version(&patched) != version(self.get(resource, name)) {
            return Err(Failure::Conflict);
        }
        if resource == Resource::Nodes {
            self.node_writes += 1;
        }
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

fn typed<T: DeserializeOwned>(event: WatchEvent<Value>) -> WatchEvent<T> {
    let parse = |object| serde_json::from_value(object).unwrap();
    match event {
        WatchEvent::Apply(object) => WatchEvent::Apply(parse(object)),
        WatchEvent::Delete(object) => WatchEvent::Delete(parse(object)),
        WatchEvent::InitApply(object) => WatchEvent::InitApply(parse(object)),
        WatchEvent::Init => WatchEvent::Init,
        WatchEvent::InitDone => WatchEvent::InitDone,
    }
}
