//! Lists and watches nodes, pods and Leases, retrying after every error.

use std::{
    borrow::Cow,
    fmt::Debug,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::{coordination::v1 as coordination, core::v1 as core};
use kube::{
    Api, Client, Resource,
    api::ObjectMeta,
    runtime::watcher::{self, Event},
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use tracing::warn;

use super::objects::{Lease, Node, Pod, Version};
use crate::{
    k8s::lease::NODE_LEASE_NAMESPACE,
    support::{
        clock::Instant,
        sync::lock,
        telemetry::{ErrorChain, LogThrottle},
    },
};

/// Each watch is restarted after this long, which also replaces a connection that died silently.
const WATCH_TIMEOUT_SECONDS: u32 = 60;
/// A whole page of a list is in memory while it is parsed, so this sets the peak memory use.
const PAGE_SIZE: u32 = 250;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
/// Kept short, because the cache goes stale while a watch is down.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);

pub(crate) type Watch<T> = BoxStream<'static, Event<T>>;

/// Whether any of the watches that share it is failing. A watch does not show that it works again,
/// so it counts as failing until it has had time to fail once more.
#[derive(Clone, Default)]
pub(crate) struct Health(Arc<Mutex<Instant>>);

impl Health {
    pub(crate) fn is_failing(&self) -> bool {
        Instant::now() < *lock(&self.0)
    }

    fn note_failure(&self, retry_delay: Duration) {
        let mut failing_until = lock(&self.0);
        *failing_until = (Instant::now() + 2 * retry_delay).max(*failing_until);
    }
}

/// The nodes that match `label_selector`, or all.
pub(crate) fn nodes(client: Client, label_selector: Option<String>, health: Health) -> Watch<Node> {
    watch(Api::all(client), watcher::Config { label_selector, ..Default::default() }, health)
}

pub(crate) fn leases(client: Client, health: Health) -> Watch<Lease> {
    watch(Api::namespaced(client, NODE_LEASE_NAMESPACE), watcher::Config::default(), health)
}

/// Only the pods that are bound to a node.
pub(crate) fn pods(client: Client) -> Watch<Pod> {
    watch(Api::all(client), watcher::Config::default().fields("spec.nodeName!="), Health::default())
}

fn watch<T: PartialObject>(
    api: Api<Watched<T>>,
    config: watcher::Config,
    health: Health,
) -> Watch<T> {
    let config = config.timeout(WATCH_TIMEOUT_SECONDS).page_size(PAGE_SIZE);
    let watcher = RetryingWatcher {
        events: watcher::watcher(api.clone(), config.clone()).boxed(),
        api,
        config,
        retry_delay: MIN_RETRY_DELAY,
        error_log: LogThrottle::default(),
        health,
    };
    let events = futures::stream::unfold(watcher, async |mut watcher| {
        let event = watcher.next().await?;
        Some((event, watcher))
    });
    events.boxed()
}

struct RetryingWatcher<T> {
    api: Api<Watched<T>>,
    config: watcher::Config,
    events: BoxStream<'static, watcher::Result<Event<Watched<T>>>>,
    retry_delay: Duration,
    error_log: LogThrottle,
    health: Health,
}

impl<T: PartialObject> RetryingWatcher<T> {
    async fn next(&mut self) -> Option<Event<T>> {
        let event = loop {
            match self.events.next().await? {
                Ok(event) => break event,
                Err(error) => self.back_off(error).await,
            }
        };
        // The start of a list does not reset the delay: a list that keeps failing keeps starting.
        if !matches!(event, Event::Init | Event::InitApply(_)) {
            self.retry_delay = MIN_RETRY_DELAY;
        }
        Some(match event {
            Event::Apply(watched) => Event::Apply(watched.object),
            Event::Delete(watched) => Event::Delete(watched.object),
            Event::InitApply(watched) => Event::InitApply(watched.object),
            Event::Init => Event::Init,
            Event::InitDone => Event::InitDone,
        })
    }

    async fn back_off(&mut self, error: watcher::Error) {
        if let Some(count) = self.error_log.count_if_due() {
            let resource = T::Full::plural(&());
            let error = ErrorChain(&error).to_string();
            warn!(%resource, count, error, "a watch failed; trying again");
        }
        if needs_relist(&error) {
            self.events = watcher::watcher(self.api.clone(), self.config.clone()).boxed();
        }
        self.health.note_failure(self.retry_delay);
        tokio::time::sleep(self.retry_delay).await;
        self.retry_delay = (self.retry_delay * 2).min(MAX_RETRY_DELAY);
    }
}

/// Whether the apiserver does not have the `resourceVersion` to resume from. kube's watcher would
/// keep asking for that version.
fn needs_relist(error: &watcher::Error) -> bool {
    let (watcher::Error::WatchStartFailed(kube::Error::Api(status))
    | watcher::Error::WatchError(status)) = error
    else {
        return false;
    };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.code == 410 || causes.any(|cause| cause.reason == "ResourceVersionTooLarge")
}

/// A type that holds some of the fields of the Kubernetes resource `Full`.
trait PartialObject: Clone + Debug + DeserializeOwned + Send + Sync + 'static {
    type Full: Resource<DynamicType = ()>;

    fn resource_version(&self) -> Version;
}

impl PartialObject for Node {
    type Full = core::Node;

    fn resource_version(&self) -> Version {
        self.metadata.resource_version
    }
}

impl PartialObject for Pod {
    type Full = core::Pod;

    fn resource_version(&self) -> Version {
        self.metadata.resource_version
    }
}

impl PartialObject for Lease {
    type Full = coordination::Lease;

    fn resource_version(&self) -> Version {
        self.metadata.resource_version
    }
}

/// Adapts a partial object to kube's watcher, which requires an `ObjectMeta` but reads only its
/// `resourceVersion`.
#[derive(Clone, Debug)]
struct Watched<T> {
    meta: ObjectMeta,
    object: T,
}

impl<'de, T: PartialObject> Deserialize<'de> for Watched<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let object = T::deserialize(from)?;
        let resource_version = Some(object.resource_version().0.to_string());
        Ok(Self { meta: ObjectMeta { resource_version, ..ObjectMeta::default() }, object })
    }
}

impl<T: PartialObject> Resource for Watched<T> {
    type DynamicType = ();
    type Scope = <T::Full as Resource>::Scope;

    fn kind(unit: &()) -> Cow<'_, str> {
        T::Full::kind(unit)
    }

    fn group(unit: &()) -> Cow<'_, str> {
        T::Full::group(unit)
    }

    fn version(unit: &()) -> Cow<'_, str> {
        T::Full::version(unit)
    }

    fn plural(unit: &()) -> Cow<'_, str> {
        T::Full::plural(unit)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}
