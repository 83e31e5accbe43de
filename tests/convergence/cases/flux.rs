//! Kustomizations for Flux. One that records a failure is not tried again for its whole interval.

use async_trait::async_trait;
use futures::future::join_all;
use serde_json::{Value, json};

use super::flux_source::{Revision, create_source, publish};
use crate::{
    case::{Case, Observation, TIMER_SECONDS},
    controller::{Controller, KUSTOMIZATION},
    objects::{CONFIG_MAP, Namespace, condition, find, numbered},
    wait::until,
};

/// Longer than any run.
const LONG_INTERVAL: &str = "10m";

/// Flux is applying new Kustomizations.
pub(crate) struct Backlog {
    pub(crate) kustomizations: usize,
}

#[async_trait(?Send)]
impl Case for Backlog {
    fn name(&self) -> &'static str {
        "kustomizations"
    }

    fn controller(&self) -> Controller {
        Controller::Flux
    }

    async fn prepare(&self, namespace: &Namespace) {
        create_applied(namespace, "first", LONG_INTERVAL).await;
    }

    async fn start_slow_backlog(&self, namespace: &Namespace) {
        let names = numbered("backlog", self.kustomizations);
        join_all(names.iter().map(|name| create(namespace, name, "first", LONG_INTERVAL))).await;
        // One ConfigMap more than those of the Kustomization `first`.
        until("Flux applies the backlog", async || namespace.count(CONFIG_MAP, "").await > 2).await;
    }

    async fn share_done(&self, namespace: &Namespace) -> Option<f64> {
        let kustomizations = namespace.list(KUSTOMIZATION, "").await;
        let names = numbered("backlog", self.kustomizations);
        let ready = names.iter().filter(|name| is_ready(find(&kustomizations, name))).count();
        Some(ready as f64 / self.kustomizations as f64)
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let objects = Objects::list(namespace).await;
        let names = numbered("backlog", self.kustomizations);
        names.iter().flat_map(|name| objects.observe(name, Some(Revision::First))).collect()
    }
}

/// Flux must delete objects: a new revision lacks one, or a whole Kustomization is deleted.
pub(crate) struct Pruning;

const UPDATED_BEFORE: &str = "updated-before";
const UPDATED_MEANWHILE: &str = "updated-meanwhile";
const DELETED_BEFORE: &str = "deleted-before";
const DELETED_MEANWHILE: &str = "deleted-meanwhile";

#[async_trait(?Send)]
impl Case for Pruning {
    fn name(&self) -> &'static str {
        "pruning"
    }

    fn controller(&self) -> Controller {
        Controller::Flux
    }

    async fn prepare(&self, namespace: &Namespace) {
        let names = [UPDATED_BEFORE, UPDATED_MEANWHILE, DELETED_BEFORE, DELETED_MEANWHILE];
        join_all(names.map(|name| create_applied(namespace, name, LONG_INTERVAL))).await;
    }

    async fn start_backlog(&self, namespace: &Namespace) {
        publish(namespace, UPDATED_BEFORE, Revision::Second).await;
        namespace.delete(KUSTOMIZATION, DELETED_BEFORE).await;
    }

    async fn change_objects(&self, namespace: &Namespace) {
        publish(namespace, UPDATED_MEANWHILE, Revision::Second).await;
        namespace.delete(KUSTOMIZATION, DELETED_MEANWHILE).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let objects = Objects::list(namespace).await;
        let expected = [
            (UPDATED_BEFORE, Some(Revision::Second)),
            (UPDATED_MEANWHILE, Some(Revision::Second)),
            (DELETED_BEFORE, None),
            (DELETED_MEANWHILE, None),
        ];
        expected.into_iter().flat_map(|(name, revision)| objects.observe(name, revision)).collect()
    }
}

/// A Kustomization's interval runs out in the outage, and a user edits one of its objects.
pub(crate) struct Drift;

#[async_trait(?Send)]
impl Case for Drift {
    fn name(&self) -> &'static str {
        "drift"
    }

    fn controller(&self) -> Controller {
        Controller::Flux
    }

    async fn prepare(&self, namespace: &Namespace) {
        create_applied(namespace, "edited", &format!("{TIMER_SECONDS}s")).await;
    }

    async fn change_objects(&self, namespace: &Namespace) {
        namespace.patch(CONFIG_MAP, "edited-kept", json!({"data": {"revision": "edited"}})).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let config_map = namespace.get(CONFIG_MAP, "edited-kept").await;
        vec![Observation::new("the ConfigMap", Revision::First.name(), revision_of(&config_map))]
    }
}

struct Objects {
    kustomizations: Vec<Value>,
    config_maps: Vec<Value>,
}

impl Objects {
    async fn list(namespace: &Namespace) -> Self {
        Self {
            kustomizations: namespace.list(KUSTOMIZATION, "").await,
            config_maps: namespace.list(CONFIG_MAP, "").await,
        }
    }

    /// Observes a Kustomization and its ConfigMaps. With no `revision`, all should be gone.
    fn observe(&self, name: &str, revision: Option<Revision>) -> [Observation; 3] {
        let (state, kept, pruned) = match revision {
            Some(first @ Revision::First) => ("Ready", first.name(), first.name()),
            Some(second @ Revision::Second) => ("Ready", second.name(), "absent"),
            None => ("absent", "absent", "absent"),
        };
        let observe_config_map = |suffix, expected| {
            let name = format!("{name}-{suffix}");
            let actual = revision_of(find(&self.config_maps, &name));
            Observation::new(&format!("ConfigMap {name}"), expected, actual)
        };
        let actual = state_of(find(&self.kustomizations, name));
        [
            Observation::new(&format!("Kustomization {name}"), state, actual),
            observe_config_map("kept", kept),
            observe_config_map("pruned", pruned),
        ]
    }
}

/// Creates a Kustomization whose ConfigMaps begin with its name.
async fn create(namespace: &Namespace, name: &str, source: &str, interval: &str) {
    let spec = json!({
        "sourceRef": {"kind": "GitRepository", "name": source},
        "interval": interval,
        "prune": true,
        "namePrefix": format!("{name}-"),
        "targetNamespace": namespace.name,
    });
    namespace.create(KUSTOMIZATION, name, json!({"spec": spec})).await;
}

/// Creates a Kustomization and a source of the same name, and waits until it is applied.
async fn create_applied(namespace: &Namespace, name: &str, interval: &str) {
    create_source(namespace, name).await;
    create(namespace, name, name, interval).await;
    let is_applied = async || is_ready(&namespace.get(KUSTOMIZATION, name).await);
    until(&format!("the Kustomization {name} is Ready"), is_applied).await;
}

fn is_ready(kustomization: &Value) -> bool {
    condition(kustomization, "Ready")["status"] == "True"
}

fn state_of(kustomization: &Value) -> String {
    if kustomization.is_null() {
        "absent".to_owned()
    } else if is_ready(kustomization) {
        "Ready".to_owned()
    } else {
        let message = condition(kustomization, "Ready")["message"].as_str().unwrap_or_default();
        format!("not Ready: {message}")
    }
}

fn revision_of(config_map: &Value) -> &str {
    config_map["data"]["revision"].as_str().unwrap_or("absent")
}
