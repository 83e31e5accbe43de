//! An [`Upstream`] whose apiserver is a mock, for unit tests.

use std::sync::Arc;

use base64::prelude::*;
use lab::{Ca, Link, Pem, mock::Mock};
use serde_json::json;
use tempfile::NamedTempFile;

use super::Upstream;
use crate::k8s::kubeconfig::Source;

pub(crate) struct MockUpstream {
    pub(crate) upstream: Arc<Upstream>,
    /// The network between the two.
    pub(crate) link: Link,
    _server: Mock,
    _kubeconfig: NamedTempFile,
}

impl MockUpstream {
    /// `serve` starts the mock with the certificate that it is given.
    pub(crate) async fn start(serve: impl AsyncFnOnce(&Pem) -> Mock) -> Self {
        let ca = Ca::generate();
        let server = serve(&ca.issue("apiserver", None, &["127.0.0.1"])).await;
        let link = Link::to(server.address);
        let cluster = json!({
            "server": format!("https://{}", link.address()),
            "certificate-authority-data": BASE64_STANDARD.encode(&ca.pem.cert),
        });
        let kubeconfig = json!({
            "current-context": "mock",
            "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
            "clusters": [{"name": "mock", "cluster": cluster}],
            "users": [{"name": "mock", "user": {"token": "sidecar"}}],
        });
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        let upstream = Upstream::load(
            Source::find(Some(file.path())).unwrap(),
            super::Keepalive::FOR_CONTROLLER,
        )
        .await
        .unwrap();
        Self { upstream: Arc::new(upstream), link, _server: server, _kubeconfig: file }
    }
}
