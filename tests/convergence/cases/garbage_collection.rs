//! Owners that are deleted before the outage, in it, or never, and their dependents.

use async_trait::async_trait;
use serde_json::json;

use crate::{
    case::{Case, Observation},
    controller::Controller,
    objects::{CONFIG_MAP, Namespace, numbered},
    wait::until,
};

const DELETED_AT_START: &str = "deleted-at-start";
const DELETED_BEFORE: &str = "deleted-before";
const DELETED_MEANWHILE: &str = "deleted-meanwhile";
const KEPT: &str = "kept";
const FEW: usize = 3;

pub(crate) struct Owners {
    /// The backlog deletes this many objects.
    pub(crate) dependents: usize,
}

#[async_trait(?Send)]
impl Case for Owners {
    fn name(&self) -> &'static str {
        "garbage-collection"
    }

    fn controller(&self) -> Controller {
        Controller::Manager
    }

    async fn prepare(&self, namespace: &Namespace) {
        create_owner(namespace, DELETED_BEFORE, self.dependents).await;
        create_owner(namespace, DELETED_MEANWHILE, FEW).await;
        create_owner(namespace, KEPT, FEW).await;
        create_owner(namespace, DELETED_AT_START, 1).await;
        namespace.delete(CONFIG_MAP, DELETED_AT_START).await;
        let is_collected = async || dependents(namespace, DELETED_AT_START).await == 0;
        until("the garbage collector runs", is_collected).await;
    }

    async fn start_backlog(&self, namespace: &Namespace) {
        namespace.delete(CONFIG_MAP, DELETED_BEFORE).await;
    }

    async fn share_done(&self, namespace: &Namespace) -> Option<f64> {
        Some(1.0 - dependents(namespace, DELETED_BEFORE).await as f64 / self.dependents as f64)
    }

    async fn change_objects(&self, namespace: &Namespace) {
        namespace.delete(CONFIG_MAP, DELETED_MEANWHILE).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let mut observations = Vec::new();
        for (owner, expected) in [(DELETED_BEFORE, 0), (DELETED_MEANWHILE, 0), (KEPT, FEW)] {
            let actual = dependents(namespace, owner).await;
            observations.push(Observation::new(
                &format!("dependents of {owner}"),
                expected,
                actual,
            ));
        }
        observations
    }
}

async fn create_owner(namespace: &Namespace, name: &str, dependents: usize) {
    let owner = namespace.create(CONFIG_MAP, name, json!({})).await;
    let uid = &owner["metadata"]["uid"];
    let reference = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": uid});
    let dependent =
        json!({"metadata": {"labels": {"owner": name}, "ownerReferences": [reference]}});
    namespace.create_each(CONFIG_MAP, &numbered(name, dependents), dependent).await;
}

async fn dependents(namespace: &Namespace, owner: &str) -> usize {
    namespace.count(CONFIG_MAP, &format!("owner={owner}")).await
}
