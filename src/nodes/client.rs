//! Sends requests about nodes and their pods, and classifies their errors.

use std::time::Duration;

use http::{Method, header::CONTENT_TYPE};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::objects::{Lease, Node, PodMeta};
use crate::k8s::{
    lease::{LeaseName, NODE_LEASE_NAMESPACE},
    media_type::{JSON_PATCH, MERGE_PATCH, STRATEGIC_MERGE_PATCH},
};

/// A write can still succeed after an admission webhook's default timeout of 10 s, so wait longer.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the apiserver did not answer within {TIMEOUT:?}")]
    Timeout,
    #[error(transparent)]
    Kube(#[from] Box<kube::Error>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    NotFound,
    /// The object has changed since the version that the patch names.
    Conflict,
    /// The sidecar rejected the write without forwarding it.
    GateClosed,
    /// Any other client error, such as 403.
    Refused,
    /// No answer, or a server error. A write may or may not have happened.
    Unanswered,
}

impl Error {
    pub(crate) fn failure(&self) -> Failure {
        let Self::Kube(error) = self else { return Failure::Unanswered };
        let kube::Error::Api(status) = &**error else { return Failure::Unanswered };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let gate_closed = causes.any(|cause| cause.reason == "WriteGateClosed");
        match status.code {
            404 => Failure::NotFound,
            409 => Failure::Conflict,
            423 | 503 if gate_closed => Failure::GateClosed,
            500.. => Failure::Unanswered,
            _ => Failure::Refused,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Client(pub(crate) kube::Client);

impl Client {
    pub(crate) async fn get_lease(&self, node: &str) -> Result<Lease, Error> {
        let lease = LeaseName { namespace: NODE_LEASE_NAMESPACE.to_owned(), name: node.to_owned() };
        self.get(lease.path()).await
    }

    pub(crate) async fn get_node(&self, node: &str) -> Result<Box<Node>, Error> {
        self.get(format!("/api/v1/nodes/{node}")).await
    }

    pub(crate) async fn patch_node(
        &self,
        node: &str,
        merge_patch: &Value,
    ) -> Result<Box<Node>, Error> {
        self.write(Method::PATCH, format!("/api/v1/nodes/{node}"), MERGE_PATCH, merge_patch).await
    }

    pub(crate) async fn patch_node_status(
        &self,
        node: &str,
        json_patch: &Value,
    ) -> Result<Box<Node>, Error> {
        let path = format!("/api/v1/nodes/{node}/status");
        self.write(Method::PATCH, path, JSON_PATCH, json_patch).await
    }

    pub(crate) async fn patch_pod_status(
        &self,
        pod: &PodMeta,
        strategic_patch: &Value,
    ) -> Result<IgnoredAny, Error> {
        let path = format!("/api/v1/namespaces/{}/pods/{}/status", pod.namespace, pod.name);
        self.write(Method::PATCH, path, STRATEGIC_MERGE_PATCH, strategic_patch).await
    }

    pub(crate) async fn write<T: DeserializeOwned>(
        &self,
        method: Method,
        path: String,
        content_type: &'static str,
        body: &Value,
    ) -> Result<T, Error> {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .body(body.to_string().into());
        self.send(request).await
    }

    /// A consistent read: without a `resourceVersion`, the apiserver returns the latest version.
    async fn get<T: DeserializeOwned>(&self, path: String) -> Result<T, Error> {
        self.send(http::Request::get(path).body(Vec::new())).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: http::Result<http::Request<Vec<u8>>>,
    ) -> Result<T, Error> {
        let request = request.map_err(|error| Box::new(kube::Error::HttpError(error)))?;
        match tokio::time::timeout(TIMEOUT, self.0.request(request)).await {
            Ok(Ok(object)) => Ok(object),
            Ok(Err(error)) => Err(Error::Kube(Box::new(error))),
            Err(_elapsed) => Err(Error::Timeout),
        }
    }
}
