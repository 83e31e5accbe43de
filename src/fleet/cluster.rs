//! The user's cluster, and the namespaces to look at.

use std::{fmt::Debug, time::Duration};

use k8s_openapi::{NamespaceResourceScope, api::core::v1::Namespace};
use kube::{Api, Client, Resource, api::ListParams};
use serde::de::DeserializeOwned;

use crate::{BoxError, support::telemetry::ErrorChain};

const PAGE_SIZE: u32 = 500;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Cluster {
    pub(super) client: Client,
    /// `None` stands for all.
    pub(super) namespace: Option<String>,
}

impl Cluster {
    pub(crate) fn new(
        mut config: kube::Config,
        namespace: Option<String>,
    ) -> Result<Self, BoxError> {
        // A sidecar whose gate is closed answers 503, which kube-rs would retry for minutes.
        config.default_retry = false;
        config.connect_timeout = Some(REQUEST_TIMEOUT);
        config.read_timeout = Some(REQUEST_TIMEOUT);
        Ok(Self { client: Client::try_from(config)?, namespace })
    }

    pub(super) fn in_namespace(&self, namespace: &str) -> Self {
        Self { client: self.client.clone(), namespace: Some(namespace.to_owned()) }
    }

    /// A list in a namespace that does not exist is empty, which would look like a healthy one.
    pub(super) async fn require_namespace(&self) -> Result<(), BoxError> {
        let Some(name) = &self.namespace else { return Ok(()) };
        match Api::<Namespace>::all(self.client.clone()).get_metadata_opt(name).await {
            Ok(None) => Err(format!("there is no namespace {name:?}; check -n").into()),
            // The user may have rights only inside the namespace.
            Ok(Some(_)) | Err(_) => Ok(()),
        }
    }

    /// Lists one page at a time, so that only the objects which are wanted stay in memory.
    pub(super) async fn list<K>(&self, is_wanted: impl Fn(&K) -> bool) -> Result<Vec<K>, BoxError>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + Debug + DeserializeOwned,
    {
        let api: Api<K> = match &self.namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let mut parameters = ListParams::default().limit(PAGE_SIZE);
        let mut wanted = Vec::new();
        loop {
            let page = api.list(&parameters).await.map_err(|error| {
                let (kind, error) = (K::plural(&()), describe(&error));
                format!("cannot list {kind}: {error}; check --kubeconfig and --context, or pass -n")
            })?;
            wanted.extend(page.items.into_iter().filter(&is_wanted));
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => parameters = parameters.continue_token(&token),
                None => return Ok(wanted),
            }
        }
    }
}

/// The apiserver's own message, if it has answered.
pub(super) fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        other => ErrorChain(other).to_string(),
    }
}
