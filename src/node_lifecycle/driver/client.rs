//! Sends the machine's requests, and classifies their errors.

use std::time::Duration;

use http::{Method, header::CONTENT_TYPE};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::node_lifecycle::machine::{Call, Failure, Reply, Request};

pub(super) const LEASE_NAMESPACE: &str = "kube-node-lease";
pub(super) const JSON: &str = "application/json";
pub(super) const MERGE_PATCH: &str = "application/merge-patch+json";
const JSON_PATCH: &str = "application/json-patch+json";
const STRATEGIC_PATCH: &str = "application/strategic-merge-patch+json";

/// A write can still succeed after an admission webhook's default timeout of 10 s, so wait longer.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("the apiserver did not answer within {TIMEOUT:?}")]
    Timeout,
    #[error(transparent)]
    Kube(#[from] Box<kube::Error>),
}

impl Error {
    pub(super) fn failure(&self) -> Failure {
        let Self::Kube(error) = self else { return Failure::Unanswered };
        let kube::Error::Api(status) = &**error else { return Failure::Unanswered };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        let gate_closed = causes.any(|cause| cause.reason == "WriteGateClosed");
        match status.code {
            404 => Failure::NotFound,
            409 => Failure::Conflict,
            503 if gate_closed => Failure::GateClosed,
            500.. => Failure::Unanswered,
            _ => Failure::Refused,
        }
    }
}

#[derive(Clone)]
pub(super) struct Client(pub(super) kube::Client);

impl Client {
    pub(super) async fn call(&self, Call { node, request }: &Call) -> Result<Reply, Error> {
        let path = format!("/api/v1/nodes/{node}");
        match request {
            Request::GetLease => {
                let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{LEASE_NAMESPACE}");
                self.get(format!("{leases}/leases/{node}")).await.map(Reply::Lease)
            }
            Request::GetNode => self.get(path).await.map(Reply::Node),
            Request::PatchNodeStatus(patch) => {
                let path = format!("{path}/status");
                self.write(Method::PATCH, path, JSON_PATCH, patch).await.map(Reply::Node)
            }
            Request::PatchNode(patch) => {
                self.write(Method::PATCH, path, MERGE_PATCH, patch).await.map(Reply::Node)
            }
            Request::PatchPodStatus(pod, patch) => {
                let path = format!("/api/v1/namespaces/{}/pods/{}/status", pod.namespace, pod.name);
                let IgnoredAny = self.write(Method::PATCH, path, STRATEGIC_PATCH, patch).await?;
                Ok(Reply::Pod)
            }
        }
    }

    pub(super) async fn write<T: DeserializeOwned>(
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
