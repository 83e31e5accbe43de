//! A real control plane with simulated nodes, and a record of everything that happens to them.

mod history;
mod kubelet;

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use k8s_openapi::{api::core::v1 as core, jiff::Timestamp};
use lab::{Cluster, http::Api};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::kubelet::{Heartbeat, kubelet_condition};
use self::{
    history::History,
    kubelet::{next_timestamp, send_heartbeat, write_condition},
};

pub(crate) const UNREACHABLE: [&str; 2] = ["unreachable:NoExecute", "unreachable:NoSchedule"];
pub(crate) const NOT_READY: [&str; 2] = ["not-ready:NoExecute", "not-ready:NoSchedule"];
pub(crate) const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];
pub(crate) const PODS: &str = "/api/v1/namespaces/default/pods";

pub(crate) struct Simulation {
    pub(crate) cluster: Cluster,
    pub(crate) api: Api,
    nodes: History,
    pods: History,
    events: History,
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

    /// Like [`Self::node`], with `changes` merged into the Node.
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
        let mut object = json!({
            "metadata": {"name": name, "labels": labels},
            "status": {"conditions": conditions},
        });
        json_patch::merge(&mut object, &changes);
        self.pod(name, Some(name), json!({})).await;

        let heartbeat = Arc::new(Mutex::new(heartbeat));
        let created = self.api.post("/api/v1/nodes", &object).await.ok();
        self.nodes.catch_up(&created).await;
        let kubelet =
            tokio::spawn(kubelet::run(self.api.clone(), name.to_owned(), heartbeat.clone()));
        Node {
            simulation: self,
            name: name.to_owned(),
            heartbeat,
            _kubelet: AbortOnDropHandle::new(kubelet),
        }
    }

    /// One node `ZONE-NUMBER` for each of `numbers`, with `changes` merged into it.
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
        let condition = |kind| {
            json!({
                "type": kind,
                "status": "True",
                "reason": "Kept",
                "lastTransitionTime": "2020-01-01T00:00:00Z",
            })
        };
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
        self.events.latest_matching(|event| {
            let about = &event["involvedObject"];
            about["name"] == name && about["kind"] == kind && event["reason"] == reason
        })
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

/// A simulated node, whose first pod is named after it. Dropping it stops its heartbeats.
pub(crate) struct Node<'a> {
    simulation: &'a Simulation,
    pub(crate) name: String,
    heartbeat: Arc<Mutex<Heartbeat>>,
    _kubelet: AbortOnDropHandle<()>,
}

impl Node<'_> {
    /// Changes the kind of heartbeat, and sends one at once. `Silent` renews the Lease a last time.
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
        let ready = json!({
            "type": "Ready",
            "status": "Unknown",
            "reason": "Detected",
            "lastTransitionTime": next_timestamp(),
        });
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

    /// Adds Ready pods, and returns the names of all of the node's pods.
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
        self.simulation.nodes.versions(&self.name)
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

    /// When the node got its NoExecute taint, in Unix seconds.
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

/// The node's taints as `KEY:EFFECT`, without the prefix `node.kubernetes.io/`.
pub(crate) fn taints(node: &Value) -> BTreeSet<String> {
    let describe = |taint: &Value| {
        let key = taint["key"].as_str().unwrap().trim_start_matches("node.kubernetes.io/");
        format!("{key}:{}", taint["effect"].as_str().unwrap())
    };
    node["spec"]["taints"].as_array().into_iter().flatten().map(describe).collect()
}

/// The `timeAdded` of the node's NoExecute taint in Unix seconds, or 0 if the taint has none.
pub(crate) fn evicted_at(node: &Value) -> Option<i64> {
    let taint = node["spec"]["taints"].as_array()?.iter().find(|t| t["effect"] == "NoExecute")?;
    let Some(added) = taint["timeAdded"].as_str() else { return Some(0) };
    Some(added.parse::<Timestamp>().unwrap().as_second())
}
