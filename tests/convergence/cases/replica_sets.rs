//! One ReplicaSet is growing and one is shrinking. Users scale both again in the outage.

use async_trait::async_trait;
use serde_json::json;

use crate::{
    case::{Case, Observation},
    controller::Controller,
    objects::{Kind, Namespace, POD, pod_spec},
};

const REPLICA_SET: Kind = Kind::new("apps/v1", "ReplicaSet");
/// The growing set's size at first. It never gets smaller, so these pods must stay.
const FIRST_PODS: usize = 2;
/// The shrinking set's size in the end.
const LAST_PODS: usize = 3;

pub(crate) struct Scaling {
    /// The backlog creates this many pods, and deletes as many.
    pub(crate) pods: usize,
}

impl Scaling {
    fn grown_size(&self) -> usize {
        FIRST_PODS + self.pods + 2
    }
}

#[async_trait(?Send)]
impl Case for Scaling {
    fn name(&self) -> &'static str {
        "scaling"
    }

    fn controller(&self) -> Controller {
        Controller::Manager
    }

    async fn prepare(&self, namespace: &Namespace) {
        for (name, replicas) in [("growing", FIRST_PODS), ("shrinking", self.pods)] {
            let labels = json!({"set": name});
            let spec = json!({
                "replicas": replicas,
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod_spec()},
            });
            namespace.create(REPLICA_SET, name, json!({"spec": spec})).await;
        }
        namespace.label_original_pods(FIRST_PODS + self.pods).await;
    }

    async fn start_backlog(&self, namespace: &Namespace) {
        scale(namespace, "growing", FIRST_PODS + self.pods).await;
        scale(namespace, "shrinking", 0).await;
    }

    async fn share_done(&self, namespace: &Namespace) -> Option<f64> {
        let created = namespace.count(POD, "!original").await;
        let deleted = self.pods - namespace.count(POD, "set=shrinking").await;
        Some((created + deleted) as f64 / (2 * self.pods) as f64)
    }

    async fn change_objects(&self, namespace: &Namespace) {
        scale(namespace, "growing", self.grown_size()).await;
        scale(namespace, "shrinking", LAST_PODS).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let mut observations = Vec::new();
        for (selector, expected) in [
            ("set=growing", self.grown_size()),
            ("set=growing,original", FIRST_PODS),
            ("set=shrinking", LAST_PODS),
        ] {
            let pods = namespace.count(POD, selector).await;
            observations.push(Observation::new(&format!("pods with {selector}"), expected, pods));
        }
        observations
    }
}

async fn scale(namespace: &Namespace, name: &str, replicas: usize) {
    namespace.patch(REPLICA_SET, name, json!({"spec": {"replicas": replicas}})).await;
}
