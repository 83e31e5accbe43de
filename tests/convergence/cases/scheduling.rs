//! Pods for the scheduler. Each fits on one node only, so that its place is known.

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::{
    case::{Case, Observation},
    controller::Controller,
    objects::{Kind, Namespace, POD, find, numbered, pod_spec},
    wait::until,
};

const PRIORITY_CLASS: Kind = Kind::new("scheduling.k8s.io/v1", "PriorityClass");

/// The scheduler is binding pods, and others wait for a node that is added in the outage.
pub(crate) struct Backlog {
    pub(crate) pods: usize,
}

const WAITING_PODS: usize = 3;

#[async_trait(?Send)]
impl Case for Backlog {
    fn name(&self) -> &'static str {
        "scheduling"
    }

    fn controller(&self) -> Controller {
        Controller::Scheduler
    }

    async fn prepare(&self, namespace: &Namespace) {
        namespace.create_node("large", self.pods + 1).await;
        namespace.create_each(POD, &numbered("waiting", WAITING_PODS), pod_for("added")).await;
        create_and_wait_until_bound(namespace, "first", "large").await;
    }

    async fn start_backlog(&self, namespace: &Namespace) {
        namespace.create_each(POD, &numbered("backlog", self.pods), pod_for("large")).await;
    }

    async fn share_done(&self, namespace: &Namespace) -> Option<f64> {
        let pods = namespace.list(POD, "").await;
        let names = numbered("backlog", self.pods);
        let bound = names.iter().filter(|name| place(find(&pods, name)) == "large").count();
        Some(bound as f64 / self.pods as f64)
    }

    async fn change_objects(&self, namespace: &Namespace) {
        namespace.create_node("added", WAITING_PODS).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let pods = namespace.list(POD, "").await;
        let mut observations = Vec::new();
        for name in numbered("backlog", self.pods) {
            observations.push(observe_place(&pods, &name, "large"));
        }
        for name in numbered("waiting", WAITING_PODS) {
            observations.push(observe_place(&pods, &name, "added"));
        }
        observations
    }
}

/// Each node is full with one pod. A pod of higher priority needs the node before the outage, in
/// it, or never.
pub(crate) struct Preemption;

const NEEDED_BEFORE: &str = "needed-before";
const NEEDED_MEANWHILE: &str = "needed-meanwhile";
const NOT_NEEDED: &str = "not-needed";

#[async_trait(?Send)]
impl Case for Preemption {
    fn name(&self) -> &'static str {
        "preemption"
    }

    fn controller(&self) -> Controller {
        Controller::Scheduler
    }

    async fn prepare(&self, namespace: &Namespace) {
        namespace.create(PRIORITY_CLASS, "high", json!({"value": 1000})).await;
        for node in [NEEDED_BEFORE, NEEDED_MEANWHILE, NOT_NEEDED] {
            namespace.create_node(node, 1).await;
            create_and_wait_until_bound(namespace, &format!("low-{node}"), node).await;
        }
    }

    async fn start_backlog(&self, namespace: &Namespace) {
        create_preemptor(namespace, NEEDED_BEFORE).await;
    }

    async fn change_objects(&self, namespace: &Namespace) {
        create_preemptor(namespace, NEEDED_MEANWHILE).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let pods = namespace.list(POD, "").await;
        let mut observations = vec![observe_place(&pods, &format!("low-{NOT_NEEDED}"), NOT_NEEDED)];
        for node in [NEEDED_BEFORE, NEEDED_MEANWHILE] {
            observations.push(observe_place(&pods, &format!("low-{node}"), "absent"));
            observations.push(observe_place(&pods, &format!("high-{node}"), node));
        }
        observations
    }
}

fn pod_for(node: &str) -> Value {
    let mut spec = pod_spec();
    spec["schedulerName"] = "default-scheduler".into();
    spec["nodeSelector"] = json!({"node": node});
    // A new node has a taint until kube-controller-manager removes it.
    spec["tolerations"] = json!([{"operator": "Exists"}]);
    json!({"spec": spec})
}

async fn create_preemptor(namespace: &Namespace, node: &str) {
    let mut pod = pod_for(node);
    pod["spec"]["priorityClassName"] = "high".into();
    namespace.create(POD, &format!("high-{node}"), pod).await;
}

async fn create_and_wait_until_bound(namespace: &Namespace, name: &str, node: &str) {
    namespace.create(POD, name, pod_for(node)).await;
    until(&format!("{name} is bound"), async || place(&namespace.get(POD, name).await) == node)
        .await;
}

/// The pod's node, or `unscheduled`, or `absent`.
fn place(pod: &Value) -> &str {
    if pod.is_null() { "absent" } else { pod["spec"]["nodeName"].as_str().unwrap_or("unscheduled") }
}

fn observe_place(pods: &[Value], name: &str, expected: &str) -> Observation {
    Observation::new(&format!("pod {name}"), expected, place(find(pods, name)))
}
