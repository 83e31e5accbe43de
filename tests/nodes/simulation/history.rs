//! Records every version of every object of one kind, from a watch.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use kube::{
    api::{ApiResource, DynamicObject},
    runtime::{WatchStreamExt, watcher},
};
use lab::Cluster;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub(super) struct History {
    by_name: Arc<Mutex<HashMap<String, Vec<Value>>>>,
    _task: AbortOnDropHandle<()>,
}

impl History {
    /// Records the changes that are made after this returns.
    pub(super) async fn of<K: kube::Resource<DynamicType = ()>>(cluster: &Cluster) -> Self {
        let resource = ApiResource::erase::<K>(&());
        let api = kube::Api::<DynamicObject>::all_with(cluster.client(), &resource);
        let mut events = watcher(api, watcher::Config::default()).default_backoff().boxed();
        loop {
            let event = lab::within("a list", events.next()).await;
            if matches!(event, Some(Ok(watcher::Event::InitDone))) {
                break;
            }
        }
        let by_name = Arc::<Mutex<HashMap<_, Vec<_>>>>::default();
        let shared = by_name.clone();
        let mut objects = events.touched_objects().boxed();
        let task = tokio::spawn(async move {
            while let Some(result) = objects.next().await {
                let Ok(mut object) = result else { continue };
                object.metadata.managed_fields = None;
                let name = object.metadata.name.clone().unwrap();
                shared.lock().unwrap().entry(name).or_default().push(json!(object));
            }
        });
        Self { by_name, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn versions(&self, name: &str) -> Vec<Value> {
        self.by_name.lock().unwrap()[name].clone()
    }

    /// Null if the object has not been seen.
    pub(super) fn latest(&self, name: &str) -> Value {
        let by_name = self.by_name.lock().unwrap();
        by_name.get(name).and_then(|versions| versions.last()).cloned().unwrap_or_default()
    }

    pub(super) fn latest_matching(&self, wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
        let by_name = self.by_name.lock().unwrap();
        let latest = by_name.values().filter_map(|versions| versions.last());
        latest.filter(|object| wanted(object)).cloned().collect()
    }

    /// Waits until the watch has delivered the version that a write returned.
    pub(super) async fn catch_up(&self, written: &Value) {
        let name = written["metadata"]["name"].as_str().unwrap();
        let caught_up = async || resource_version(&self.latest(name)) >= resource_version(written);
        lab::until("the watch catches up", caught_up).await;
    }
}

fn resource_version(object: &Value) -> Option<u64> {
    object["metadata"]["resourceVersion"].as_str()?.parse().ok()
}
