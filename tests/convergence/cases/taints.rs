//! A pod whose toleration of a NoExecute taint runs out in the outage.

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::{
    case::{Case, Observation, TIMER_SECONDS},
    controller::Controller,
    objects::{NODE, Namespace, POD, pod_spec, presence},
    wait::until,
};

const TAINTED_NODE: &str = "tainted";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Toleration {
    /// The node is Ready again, and its taint stays until the controller removes it.
    NodeRecovers,
    /// A user removes a taint of their own.
    TaintRemoved,
    NodeStaysDead,
}

impl Toleration {
    pub(crate) const ALL: [Self; 3] = [Self::NodeRecovers, Self::TaintRemoved, Self::NodeStaysDead];
}

#[async_trait(?Send)]
impl Case for Toleration {
    fn name(&self) -> &'static str {
        match self {
            Self::NodeRecovers => "node-recovers",
            Self::TaintRemoved => "taint-removed",
            Self::NodeStaysDead => "node-stays-dead",
        }
    }

    fn controller(&self) -> Controller {
        Controller::Manager
    }

    async fn prepare(&self, namespace: &Namespace) {
        // The controller taints no node while all are unhealthy.
        namespace.create_node("healthy", 0).await;
        namespace.create_node(TAINTED_NODE, 1).await;
        // A new node has a taint, which the controller removes once it runs.
        until("the new node has no taint", async || taints(namespace).await.is_empty()).await;
        if *self == Self::TaintRemoved {
            set_taints(namespace, json!([{"key": "maintenance", "effect": "NoExecute"}])).await;
        } else {
            set_ready(namespace, "False").await;
        }
        until("the node has a NoExecute taint", async || has_no_execute_taint(namespace).await)
            .await;
    }

    async fn set_timers(&self, namespace: &Namespace) {
        let mut spec = pod_spec();
        spec["nodeName"] = TAINTED_NODE.into();
        spec["tolerations"] = json!([
            {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": TIMER_SECONDS},
        ]);
        namespace.create(POD, "tolerant", json!({"spec": spec})).await;
    }

    async fn cancel_timers(&self, namespace: &Namespace) {
        match self {
            Self::NodeRecovers => set_ready(namespace, "True").await,
            Self::TaintRemoved => set_taints(namespace, json!([])).await,
            Self::NodeStaysDead => {}
        }
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let is_dead = *self == Self::NodeStaysDead;
        let expected_pod = if is_dead { "absent" } else { "present" };
        let pod = namespace.get(POD, "tolerant").await;
        vec![
            Observation::new("the pod", expected_pod, presence(&pod)),
            Observation::new("the node is tainted", is_dead, has_no_execute_taint(namespace).await),
        ]
    }
}

async fn set_ready(namespace: &Namespace, status: &str) {
    let conditions = json!({"conditions": [{"type": "Ready", "status": status}]});
    namespace.patch_status(NODE, TAINTED_NODE, conditions).await;
}

async fn set_taints(namespace: &Namespace, taints: Value) {
    namespace.patch(NODE, TAINTED_NODE, json!({"spec": {"taints": taints}})).await;
}

async fn taints(namespace: &Namespace) -> Vec<Value> {
    let node = namespace.get(NODE, TAINTED_NODE).await;
    node["spec"]["taints"].as_array().cloned().unwrap_or_default()
}

async fn has_no_execute_taint(namespace: &Namespace) -> bool {
    taints(namespace).await.iter().any(|taint| taint["effect"] == "NoExecute")
}
