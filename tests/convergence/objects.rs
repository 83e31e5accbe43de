//! Reads and writes a case's objects, directly and as `admin`.

use futures::future::join_all;
use k8s_openapi::jiff::Timestamp;
use lab::http::Api;
use serde_json::{Value, json};

use crate::wait::until;

#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) api_version: &'static str,
    pub(crate) name: &'static str,
}

pub(crate) const CONFIG_MAP: Kind = Kind::new("v1", "ConfigMap");
pub(crate) const NODE: Kind = Kind::new("v1", "Node");
pub(crate) const POD: Kind = Kind::new("v1", "Pod");

impl Kind {
    pub(crate) const fn new(api_version: &'static str, name: &'static str) -> Self {
        Self { api_version, name }
    }

    pub(crate) fn plural(self) -> String {
        let name = self.name.to_lowercase();
        match name.strip_suffix('y') {
            Some(stem) => format!("{stem}ies"),
            None if name.ends_with('s') => format!("{name}es"),
            None => format!("{name}s"),
        }
    }

    fn is_namespaced(self) -> bool {
        !matches!(self.name, "Node" | "PriorityClass")
    }
}

pub(crate) struct Namespace {
    pub(crate) name: &'static str,
    api: Api,
}

impl Namespace {
    pub(crate) async fn new(api: &Api, name: &'static str) -> Self {
        api.post("/api/v1/namespaces", &json!({"metadata": {"name": name}})).await.ok();
        Self { name, api: api.clone() }
    }

    pub(crate) async fn create(&self, kind: Kind, name: &str, mut object: Value) -> Value {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind.name.into();
        object["metadata"]["name"] = name.into();
        self.api.post(&self.collection(kind), &object).await.ok()
    }

    /// Creates a copy of `object` under each of the names, all at once.
    pub(crate) async fn create_each(&self, kind: Kind, names: &[String], object: Value) {
        join_all(names.iter().map(|name| self.create(kind, name, object.clone()))).await;
    }

    /// Sends a merge patch. `name` may end in a subresource.
    pub(crate) async fn patch(&self, kind: Kind, name: &str, patch: Value) {
        self.api.patch(&self.path(kind, name), &patch).await.ok();
    }

    pub(crate) async fn patch_status(&self, kind: Kind, name: &str, status: Value) {
        self.patch(kind, &format!("{name}/status"), json!({"status": status})).await;
    }

    pub(crate) async fn delete(&self, kind: Kind, name: &str) {
        self.api.delete(&self.path(kind, name)).await.ok();
    }

    /// Returns `Null` if there is no such object.
    pub(crate) async fn get(&self, kind: Kind, name: &str) -> Value {
        let reply = self.api.get(&self.path(kind, name)).await;
        if reply.status == 404 { Value::Null } else { reply.ok() }
    }

    /// Lists the objects that match a label selector. An empty selector matches all.
    pub(crate) async fn list(&self, kind: Kind, selector: &str) -> Vec<Value> {
        let path = format!("{}?labelSelector={selector}", self.collection(kind));
        serde_json::from_value(self.api.get(&path).await.ok()["items"].take()).unwrap()
    }

    pub(crate) async fn count(&self, kind: Kind, selector: &str) -> usize {
        self.list(kind, selector).await.len()
    }

    /// Waits until there are `count` pods, and gives them the label `original`. That tells them
    /// from the pods that a controller creates in their place.
    pub(crate) async fn label_original_pods(&self, count: usize) {
        let what = format!("{} has {count} pods", self.name);
        until(&what, async || self.count(POD, "").await == count).await;
        for pod in self.list(POD, "").await {
            self.patch(POD, name_of(&pod), json!({"metadata": {"labels": {"original": ""}}})).await;
        }
    }

    /// Creates a Ready node with room for `pods`. Its label `node` holds its name.
    pub(crate) async fn create_node(&self, name: &str, pods: usize) {
        let node = json!({
            "metadata": {"labels": {"node": name}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}], "capacity": {"pods": pods}},
        });
        self.create(NODE, name, node).await;
    }

    fn collection(&self, kind: Kind) -> String {
        let root = if kind.api_version.contains('/') { "apis" } else { "api" };
        let mut path = format!("/{root}/{}", kind.api_version);
        if kind.is_namespaced() {
            path += &format!("/namespaces/{}", self.name);
        }
        format!("{path}/{}", kind.plural())
    }

    fn path(&self, kind: Kind, name: &str) -> String {
        format!("{}/{name}", self.collection(kind))
    }
}

/// Deletes the pods that are only marked for deletion, as a kubelet or the pod garbage collector
/// would. The apiserver deletes a pod in two steps, and a fault can come between them.
pub(crate) async fn finish_pod_deletions(api: &Api) {
    for pod in api.get("/api/v1/pods").await.ok()["items"].as_array().unwrap() {
        if pod["metadata"]["deletionTimestamp"].is_string() {
            let namespace = pod["metadata"]["namespace"].as_str().unwrap();
            let path = format!("/api/v1/namespaces/{namespace}/pods/{}", name_of(pod));
            let reply = api.delete(&format!("{path}?gracePeriodSeconds=0")).await;
            assert!(matches!(reply.status, 200 | 404), "{path}: {}", reply.text());
        }
    }
}

/// `PREFIX-0`, `PREFIX-1` and so on.
pub(crate) fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}-{number}")).collect()
}

pub(crate) fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

/// Returns `Null` if none of the objects has that name.
pub(crate) fn find<'a>(objects: &'a [Value], name: &str) -> &'a Value {
    objects.iter().find(|object| name_of(object) == name).unwrap_or(&Value::Null)
}

/// Returns `Null` if the object has no such condition.
pub(crate) fn condition<'a>(object: &'a Value, condition_type: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == condition_type).unwrap_or(&Value::Null)
}

pub(crate) fn seconds_since_start(object: &Value) -> u64 {
    let start: Timestamp = object["status"]["startTime"].as_str().unwrap().parse().unwrap();
    Timestamp::now().duration_since(start).as_secs().unsigned_abs()
}

pub(crate) fn presence(object: &Value) -> &'static str {
    if object.is_null() { "absent" } else { "present" }
}

/// The spec of a pod that no scheduler places, and whose deletion waits for no kubelet.
pub(crate) fn pod_spec() -> Value {
    json!({
        "containers": [{"name": "main", "image": "unused"}],
        "schedulerName": "none",
        "terminationGracePeriodSeconds": 0,
    })
}
