//! Watches that yield our cut-down objects, and never end.

use std::{borrow::Cow, fmt::Debug, time::Duration};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::{coordination::v1 as coordination, core::v1 as core};
use kube::{
    Api, Client, Resource,
    api::ObjectMeta,
    runtime::watcher::{
        Event, {self},
    },
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use tracing::warn;

use super::client::LEASE_NAMESPACE;
use crate::{
    node_lifecycle::objects::{Lease, Node, Pod, Version},
    support::telemetry::{ErrorChain, LogThrottle},
};

/// A connection that died without a word is replaced this soon, in seconds.
const WATCH_TIMEOUT: u32 = 60;
/// A page is held whole while it is parsed, so its size sets our peak memory.
const PAGE_SIZE: u32 = 250;
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// Short, since the cache is going stale meanwhile.
const LAST_RETRY: Duration = Duration::from_secs(4);

pub(super) type Watch<T> = BoxStream<'static, Event<T>>;

pub(super) fn nodes(client: Client) -> Watch<Node> {
    watch(Api::all(client), watcher::Config::default())
}

pub(super) fn leases(client: Client) -> Watch<Lease> {
    watch(Api::namespaced(client, LEASE_NAMESPACE), watcher::Config::default())
}

/// Only the pods that are bound to a node.
pub(super) fn pods(client: Client) -> Watch<Pod> {
    watch(Api::all(client), watcher::Config::default().fields("spec.nodeName!="))
}

fn watch<T: PartialObject>(api: Api<Watched<T>>, config: watcher::Config) -> Watch<T> {
    let config = config.timeout(WATCH_TIMEOUT).page_size(PAGE_SIZE);
    let open = move || watcher::watcher(api.clone(), config.clone()).boxed();
    let state = (open(), open, LogThrottle::default(), FIRST_RETRY);
    let changes =
        futures::stream::unfold(state, async |(mut events, open, throttle, mut delay)| {
            let change = loop {
                let error = match events.next().await? {
                    Ok(Event::Apply(watched)) => break Event::Apply(watched.object),
                    Ok(Event::Delete(watched)) => break Event::Delete(watched.object),
                    Ok(Event::InitApply(watched)) => break Event::InitApply(watched.object),
                    Ok(Event::InitDone) => break Event::InitDone,
                    Ok(Event::Init) => break Event::Init,
                    Err(error) => error,
                };
                if let Some(count) = throttle.count_if_due() {
                    let (resource, error) = (T::Full::plural(&()), ErrorChain(&error).to_string());
                    warn!(%resource, count, error, "a watch failed; trying again");
                }
                if cannot_resume(&error) {
                    events = open();
                }
                tokio::time::sleep(delay).await;
                delay = (delay * 2).min(LAST_RETRY);
            };
            // A list that keeps failing begins anew each time, which is no sign of progress.
            if !matches!(change, Event::Init | Event::InitApply(_)) {
                delay = FIRST_RETRY;
            }
            Some((change, (events, open, throttle, delay)))
        });
    changes.boxed()
}

/// Whether the server does not have the version that the watcher would ask for again and again.
fn cannot_resume(error: &watcher::Error) -> bool {
    let (watcher::Error::WatchStartFailed(kube::Error::Api(status))
    | watcher::Error::WatchError(status)) = error
    else {
        return false;
    };
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.code == 410 || causes.any(|cause| cause.reason == "ResourceVersionTooLarge")
}

/// A cut-down form of a Kubernetes resource.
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

/// An object with the `ObjectMeta` that the watcher asks for, and reads only the version of.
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
