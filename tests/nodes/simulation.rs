//! Nodes with simulated kubelets, and a record of everything that happens to them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, future::join_all};
use k8s_openapi::{
    api::core::v1 as core,
    jiff::{SignedDuration, Timestamp},
};
use kube::{
    api::{ApiResource, DynamicObject},
    runtime::{WatchStreamExt, watcher},
};
use lab::{Cluster, http::Api};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub(crate) const UNREACHABLE: [&str; 2] = ["unreachable:NoExecute", "unreachable:NoSchedule"];
pub(crate) const NOT_READY: [&str; 2] = ["not-ready:NoExecute", "not-ready:NoSchedule"];
pub(crate) const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];
pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const HEARTBEAT_PERIOD: Duration = Duration::from_millis(1500);

pub(crate) struct Simulation {
    pub(crate) cluster: Cluster,
    pub(crate) api: Api,
    nodes: History,
    pods: History,
    events: History,
}

/// Every version of every object of one kind, by name.
struct History {
    versions: Arc<Mutex<HashMap<String, Vec<Value>>>>,
    _task: AbortOnDropHandle<()>,
}

impl History {
    async fn of<K: kube::Resource<DynamicType = ()>>(cluster: &Cluster) -> Self {
        let api =
            kube::Api::<DynamicObject>::all_with(cluster.client(), &ApiResource::erase::<K>(&()));
        let mut changes = watcher(api, watcher::Config::default()).default_backoff().boxed();
        while !matches!(
            lab::within("a list", changes.next()).await,
            Some(Ok(watcher::Event::InitDone))
        ) {}
        let versions = Arc::<Mutex<HashMap<_, Vec<_>>>>::default();
        let shared = versions.clone();
        let task = tokio::spawn(changes.touched_objects().for_each(move |object| {
            if let Ok(mut object) = object {
                object.metadata.managed_fields = None;
                let name = object.metadata.name.clone().unwrap();
                shared.lock().unwrap().entry(name).or_default().push(json!(object));
            }
            async {}
        }));
        Self { versions, _task: AbortOnDropHandle::new(task) }
    }

    fn latest(&self, name: &str) -> Value {
        let versions = self.versions.lock().unwrap();
        versions.get(name).and_then(|versions| versions.last()).cloned().unwrap_or_default()
    }

    /// Waits until the record holds the version that a write returned.
    async fn catch_up(&self, written: &Value) {
        let version =
            |object: &Value| object["metadata"]["resourceVersion"].as_str()?.parse::<u64>().ok();
        let name = written["metadata"]["name"].as_str().unwrap();
        lab::until("the watch catches up", async || {
            version(&self.latest(name)) >= version(written)
        })
        .await;
    }
}

/// What a kubelet does every [`HEARTBEAT_PERIOD`].
#[derive(Clone, Copy)]
pub(crate) enum Heartbeat {
    Silent,
    Lease,
    /// Renews by a clock that is this many hours off.
    SkewedLease(i64),
    /// Writes the Lease without renewing it.
    FrozenLease,
    Status,
}

impl Simulation {
    pub(crate) async fn start() -> Self {
        let cluster = Cluster::start().await;
        let api = cluster.api();
        let exists = async || api.get("/api/v1/namespaces/kube-node-lease").await.status == 200;
        lab::until("the namespace for Leases exists", exists).await;
        Self {
            nodes: History::of::<core::Node>(&cluster).await,
            pods: History::of::<core::Pod>(&cluster).await,
            events: History::of::<core::Event>(&cluster).await,
            api,
            cluster,
        }
    }

    /// A Ready node that renews its Lease, in a zone of its own name, with one Ready pod.
    pub(crate) async fn node(&self, name: &str) -> Node<'_> {
        self.node_with(name, Heartbeat::Lease, json!({})).await
    }

    /// Likewise, with `changes` merged into the Node.
    pub(crate) async fn node_with(
        &self,
        name: &str,
        heartbeat: Heartbeat,
        changes: Value,
    ) -> Node<'_> {
        let mut conditions = vec![
            kubelet_condition("Ready", "True"),
            kubelet_condition("NetworkUnavailable", "False"),
        ];
        conditions.extend(PRESSURES.map(|kind| kubelet_condition(kind, "False")));
        let labels =
            json!({"topology.kubernetes.io/region": "lab", "topology.kubernetes.io/zone": name});
        let mut object = json!({"metadata": {"name": name, "labels": labels}, "status": {"conditions": conditions}});
        json_patch::merge(&mut object, &changes);
        self.pod(name, Some(name), json!({})).await;

        let heartbeat = Arc::new(tokio::sync::Mutex::new(heartbeat));
        let (api, shared, owned) = (self.api.clone(), heartbeat.clone(), name.to_owned());
        self.nodes.catch_up(&api.post("/api/v1/nodes", &object).await.ok()).await;
        let kubelet = tokio::spawn(async move {
            loop {
                let heartbeat = shared.lock().await;
                send_heartbeat(&api, &owned, *heartbeat).await;
                drop(heartbeat);
                tokio::time::sleep(HEARTBEAT_PERIOD).await;
            }
        });
        Node {
            simulation: self,
            name: name.to_owned(),
            heartbeat,
            _kubelet: AbortOnDropHandle::new(kubelet),
        }
    }

    /// Nodes `ZONE-first` and on, with `changes` merged into each.
    pub(crate) async fn zone(
        &self,
        zone: &str,
        numbers: std::ops::Range<u32>,
        mut changes: Value,
    ) -> Vec<Node<'_>> {
        changes["metadata"]["labels"]["topology.kubernetes.io/zone"] = json!(zone);
        let node = async |n| {
            self.node_with(&format!("{zone}-{n}"), Heartbeat::Lease, changes.clone()).await
        };
        join_all(numbers.map(node)).await
    }

    /// Creates a Ready pod, with `changes` merged into its spec.
    pub(crate) async fn pod(&self, name: &str, node: Option<&str>, changes: Value) {
        let mut spec = json!({"nodeName": node, "containers": [{"name": "app", "image": "app"}]});
        json_patch::merge(&mut spec, &changes);
        self.api.post(PODS, &json!({"metadata": {"name": name}, "spec": spec})).await.ok();
        self.set_pod_ready(name).await;
    }

    /// Makes a pod Ready, as only a kubelet does.
    pub(crate) async fn set_pod_ready(&self, name: &str) {
        let condition = |kind| json!({"type": kind, "status": "True", "reason": "Kept", "lastTransitionTime": "2020-01-01T00:00:00Z"});
        let conditions = ["Ready", "ContainersReady"].map(condition);
        let status = json!({"status": {"phase": "Running", "conditions": conditions}});
        let written = self.api.patch(&format!("{PODS}/{name}/status"), &status).await.ok();
        self.pods.catch_up(&written).await;
    }

    pub(crate) fn pod_object(&self, name: &str) -> Value {
        self.pods.latest(name)
    }

    pub(crate) fn pod_is_ready(&self, name: &str) -> bool {
        condition(&self.pod_object(name), "Ready")["status"] == "True"
    }

    pub(crate) async fn wait_until_pod_not_ready(&self, name: &str) {
        let marked = async || condition(&self.pod_object(name), "Ready")["status"] == "False";
        lab::until(&format!("the pod {name} is NotReady"), marked).await;
    }

    /// The controller's Events about a `Node` or a `Pod`.
    pub(crate) fn events(&self, kind: &str, name: &str, reason: &str) -> Vec<Value> {
        let all = self.events.versions.lock().unwrap();
        let wanted = |event: &&Value| {
            let about = &event["involvedObject"];
            about["name"] == name && about["kind"] == kind && event["reason"] == reason
        };
        all.values().filter_map(|versions| versions.last()).filter(wanted).cloned().collect()
    }

    pub(crate) fn event_count(&self, kind: &str, name: &str, reason: &str) -> u64 {
        self.events(kind, name, reason).iter().map(|event| event["count"].as_u64().unwrap()).sum()
    }

    /// Waits for `count` occurrences, and fails on more.
    pub(crate) async fn wait_for_events(&self, kind: &str, name: &str, reason: &str, count: u64) {
        let what = format!("the {kind} {name} has {count} {reason} events");
        lab::until(&what, async || self.event_count(kind, name, reason) >= count).await;
        assert_eq!(self.event_count(kind, name, reason), count, "{what}");
    }

    /// Deletes every node, so that the next scenario has the cluster to itself.
    pub(crate) async fn clear(&self) {
        self.api.delete("/api/v1/nodes").await.ok();
    }
}

/// Its kubelet stops when it is dropped. Its first pod has the same name.
pub(crate) struct Node<'a> {
    simulation: &'a Simulation,
    pub(crate) name: String,
    heartbeat: Arc<tokio::sync::Mutex<Heartbeat>>,
    _kubelet: AbortOnDropHandle<()>,
}

impl Node<'_> {
    /// Beats once in the new way, or for `Silent`, renews one last time.
    pub(crate) async fn set_heartbeat(&self, heartbeat: Heartbeat) {
        let mut current = self.heartbeat.lock().await;
        *current = heartbeat;
        let once =
            if matches!(heartbeat, Heartbeat::Silent) { Heartbeat::Lease } else { heartbeat };
        send_heartbeat(&self.simulation.api, &self.name, once).await;
    }

    /// Sets a condition as the kubelet does.
    pub(crate) async fn post_condition(&self, kind: &str, status: &str) {
        self.write(kubelet_condition(kind, status)).await;
    }

    /// Makes Ready Unknown as an external detector does.
    pub(crate) async fn mark_unknown_as_detector(&self) {
        let time = next_timestamp();
        let ready = json!({"type": "Ready", "status": "Unknown", "reason": "Detected", "lastTransitionTime": time});
        self.write(ready).await;
    }

    async fn write(&self, condition: Value) {
        let written = write_condition(&self.simulation.api, &self.name, condition).await;
        self.simulation.nodes.catch_up(&written.ok()).await;
    }

    pub(crate) async fn patch(&self, changes: Value) {
        let written =
            self.simulation.api.patch(&format!("/api/v1/nodes/{}", self.name), &changes).await;
        self.simulation.nodes.catch_up(&written.ok()).await;
    }

    /// Adds Ready pods, and returns the names of them all.
    pub(crate) async fn add_pods(&self, count: u32) -> Vec<String> {
        let names: Vec<_> = (0..count).map(|n| format!("{}-pod-{n:02}", self.name)).collect();
        for name in &names {
            self.simulation.pod(name, Some(&self.name), json!({})).await;
        }
        [vec![self.name.clone()], names].concat()
    }

    pub(crate) fn object(&self) -> Value {
        self.simulation.nodes.latest(&self.name)
    }

    pub(crate) fn history(&self) -> Vec<Value> {
        self.simulation.nodes.versions.lock().unwrap()[&self.name].clone()
    }

    pub(crate) fn condition(&self, kind: &str) -> Value {
        condition(&self.object(), kind)
    }

    pub(crate) async fn wait_until_registered(&self) {
        let registered =
            async || self.simulation.event_count("Node", &self.name, "RegisteredNode") > 0;
        lab::until(&format!("{} is registered", self.name), registered).await;
    }

    pub(crate) async fn wait_for_ready_status(&self, status: &str) {
        let what = format!("{} is Ready={status}", self.name);
        lab::until(&what, async || self.condition("Ready")["status"] == status).await;
    }

    /// Waits for exactly these taints.
    pub(crate) async fn wait_for_taints(&self, wanted: &[&str]) {
        let wanted: BTreeSet<_> = wanted.iter().map(|&taint| taint.to_owned()).collect();
        let what = format!("{} has the taints {wanted:?}", self.name);
        lab::until(&what, async || taints(&self.object()) == wanted).await;
    }

    /// When it got its NoExecute taint, in seconds.
    pub(crate) fn evicted_at(&self) -> Option<i64> {
        evicted_at(&self.object())
    }

    pub(crate) fn pod_is_ready(&self) -> bool {
        self.simulation.pod_is_ready(&self.name)
    }

    pub(crate) fn not_ready_events(&self) -> u64 {
        self.simulation.event_count("Node", &self.name, "NodeNotReady")
    }

    /// Waits for both taints, the marking of its pod, and the `count`th `NodeNotReady` event.
    pub(crate) async fn wait_until_handled_as_dead(&self, count: u64) {
        self.wait_for_taints(&UNREACHABLE).await;
        self.simulation.wait_until_pod_not_ready(&self.name).await;
        self.simulation.wait_for_events("Node", &self.name, "NodeNotReady", count).await;
    }

    /// Fails if it has ever been Unknown or had a NoExecute taint, or if its pod is marked.
    #[track_caller]
    pub(crate) fn assert_never_treated_as_dead(&self) {
        for version in self.history() {
            assert_ne!(condition(&version, "Ready")["status"], "Unknown", "{}", self.name);
            assert_eq!(evicted_at(&version), None, "{}", self.name);
        }
        assert!(self.pod_is_ready(), "the pod of {} was marked", self.name);
    }
}

pub(crate) fn condition(object: &Value, kind: &str) -> Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).cloned().unwrap_or_default()
}

/// As `KEY:EFFECT`, without the usual prefix.
pub(crate) fn taints(node: &Value) -> BTreeSet<String> {
    let spell = |taint: &Value| {
        let key = taint["key"].as_str().unwrap().trim_start_matches("node.kubernetes.io/");
        format!("{key}:{}", taint["effect"].as_str().unwrap())
    };
    node["spec"]["taints"].as_array().into_iter().flatten().map(spell).collect()
}

pub(crate) fn evicted_at(node: &Value) -> Option<i64> {
    let taint = node["spec"]["taints"].as_array()?.iter().find(|t| t["effect"] == "NoExecute")?;
    Some(
        taint["timeAdded"]
            .as_str()
            .map_or(0, |time| time.parse::<Timestamp>().unwrap().as_second()),
    )
}

/// A condition as the kubelet words it.
pub(crate) fn kubelet_condition(kind: &str, status: &str) -> Value {
    let time = next_timestamp();
    json!({
        "type": kind, "status": status, "reason": "Reported", "message": "by the kubelet",
        "lastHeartbeatTime": time, "lastTransitionTime": time,
    })
}

/// A time that is later than the last one, even in whole seconds.
fn next_timestamp() -> String {
    static SECONDS: AtomicI64 = AtomicI64::new(1_700_000_000);
    Timestamp::from_second(SECONDS.fetch_add(1, Ordering::Relaxed)).unwrap().to_string()
}

async fn write_condition(api: &Api, node: &str, condition: Value) -> lab::http::Reply {
    let request = http::Request::patch(format!("/api/v1/nodes/{node}/status"))
        .header("content-type", "application/strategic-merge-patch+json")
        .body(json!({"status": {"conditions": [condition]}}).to_string().into());
    let response = lab::within("a status is written", api.send(request.unwrap())).await;
    lab::http::Reply::read(response.unwrap()).await.unwrap()
}

async fn send_heartbeat(api: &Api, node: &str, heartbeat: Heartbeat) {
    let renewed = match heartbeat {
        Heartbeat::Silent => return,
        Heartbeat::Status => {
            return drop(write_condition(api, node, kubelet_condition("Ready", "True")).await);
        }
        Heartbeat::Lease => Timestamp::now(),
        Heartbeat::SkewedLease(hours) => Timestamp::now() + SignedDuration::from_hours(hours),
        Heartbeat::FrozenLease => Timestamp::UNIX_EPOCH,
    };
    let lease = json!({
        "metadata": {"name": node, "annotations": {"heartbeat": lab::unique("heartbeat")}},
        "spec": {"holderIdentity": node, "renewTime": format!("{renewed:.6}")},
    });
    if api.patch(&format!("{LEASES}/{node}"), &lease).await.status == 404 {
        api.post(LEASES, &lease).await.ok();
    }
}
