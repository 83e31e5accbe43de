//! Renews the node's real Lease, on a connection of its own.

use std::{sync::Arc, time::Duration};

use http::{
    Method, Request, StatusCode,
    header::{CONTENT_TYPE, USER_AGENT},
};
use http_body_util::BodyExt;
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde_json::{Value, json};

use super::heartbeats::LeaseWrite;
use crate::{
    BoxError,
    k8s::{
        lease::LeaseName,
        media_type::{JSON, MERGE_PATCH},
    },
    upstream::{AuthenticateAs, Payload, Pool, SocketPolicy, Upstream, Windows},
};

const AGENT: &str = concat!("writegate/", env!("CARGO_PKG_VERSION"), "/kubelet-proxy");
/// The kubelet's own limit on a heartbeat.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The kubelet's default. Nothing in Kubernetes reads it.
const LEASE_DURATION_SECONDS: u32 = 40;

pub(super) struct LeaseWriter {
    name: LeaseName,
    upstream: Arc<Upstream>,
    pool: Option<Pool>,
}

impl LeaseWriter {
    pub(super) fn new(name: LeaseName, upstream: Arc<Upstream>) -> Self {
        Self { name, upstream, pool: None }
    }

    pub(super) fn disconnect(&mut self) {
        self.pool = None;
    }

    /// `owners` are the `ownerReferences` that the kubelet gave its Lease.
    pub(super) async fn write(&mut self, write: LeaseWrite, owners: Value) -> Result<(), BoxError> {
        if write.needs_new_connection {
            self.disconnect();
        }
        let now = MicroTime(Timestamp::now());
        // A kubelet that later renews the Lease itself keeps the annotation, which then has an
        // older time than the Lease.
        let annotation = write.is_annotated.then_some(&now);
        let mut patch = json!({
            "metadata": {"annotations": {"writegate.io/renewed-by-proxy": annotation}},
            "spec": {"holderIdentity": self.name.name, "renewTime": now},
        });
        if !owners.is_null() {
            patch["metadata"]["ownerReferences"] = owners;
        }
        let status = tokio::time::timeout(TIMEOUT, self.patch_or_create(&patch)).await;
        let status = status.map_err(|_| "the apiserver did not answer in time")??;
        if !status.is_success() {
            return Err(format!("the apiserver answered {status}").into());
        }
        Ok(())
    }

    async fn patch_or_create(&mut self, patch: &Value) -> Result<StatusCode, BoxError> {
        let status = self.send(Method::PATCH, self.name.path(), MERGE_PATCH, patch).await?;
        if status != StatusCode::NOT_FOUND {
            return Ok(status);
        }
        let mut lease = json!({
            "metadata": {"name": self.name.name},
            "spec": {"leaseDurationSeconds": LEASE_DURATION_SECONDS},
        });
        json_patch::merge(&mut lease, patch);
        self.send(Method::POST, self.name.collection_path(), JSON, &lease).await
    }

    async fn send(
        &mut self,
        method: Method,
        path: String,
        content_type: &str,
        body: &Value,
    ) -> Result<StatusCode, BoxError> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(CONTENT_TYPE, content_type)
            .header(USER_AGENT, AGENT)
            .body(Payload::Buffered(body.to_string().into()))?;
        let pool = self.pool.get_or_insert_with(|| {
            Pool::new(self.upstream.clone(), AuthenticateAs::Sidecar, Windows::SMALL_STREAMS)
        });
        let stream = pool.stream(&SocketPolicy::Limited(TIMEOUT)).await?;
        let (head, mut body) = stream.send(request).await?.into_parts();
        // An HTTP/1.1 connection can be used again only after the whole body has been read.
        while let Some(Ok(_)) = body.frame().await {}
        Ok(head.status)
    }
}
