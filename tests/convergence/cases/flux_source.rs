//! Does the work of Flux's source-controller: serves artifacts, and announces them in the status
//! of a GitRepository.

use std::{fs, process::Command};

use bytes::Bytes;
use k8s_openapi::jiff::Timestamp;
use lab::{
    binaries,
    mock::{Mock, reply},
};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::{controller::GIT_REPOSITORY, objects::Namespace};

#[derive(Clone, Copy)]
pub(super) enum Revision {
    /// Has the ConfigMaps `kept` and `pruned`.
    First,
    /// Has only `kept`.
    Second,
}

impl Revision {
    /// Each ConfigMap holds this under the key `revision`.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::First => "first",
            Self::Second => "second",
        }
    }

    async fn artifact(self) -> &'static Artifact {
        static FIRST: OnceCell<Artifact> = OnceCell::const_new();
        static SECOND: OnceCell<Artifact> = OnceCell::const_new();
        match self {
            Self::First => FIRST.get_or_init(|| Artifact::serve(self, &["kept", "pruned"])).await,
            Self::Second => SECOND.get_or_init(|| Artifact::serve(self, &["kept"])).await,
        }
    }
}

struct Artifact {
    server: Mock,
    digest: String,
}

impl Artifact {
    async fn serve(revision: Revision, config_maps: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut tar = Command::new("tar");
        tar.current_dir(&folder).args(["-czf", "artifact.tar.gz"]);
        for name in config_maps {
            let manifest = json!({
                "apiVersion": "v1", "kind": "ConfigMap",
                "metadata": {"name": name}, "data": {"revision": revision.name()},
            });
            let file = format!("{name}.yaml");
            fs::write(folder.path().join(&file), manifest.to_string()).unwrap();
            tar.arg(file);
        }
        binaries::run(&mut tar).unwrap();
        let archive = Bytes::from(fs::read(folder.path().join("artifact.tar.gz")).unwrap());
        let digest = format!("sha256:{}", binaries::sha256(&archive));
        let server = Mock::serve(None, move |_| std::future::ready(reply(200, archive.clone())));
        Self { server: server.await, digest }
    }
}

/// Creates a GitRepository at the first revision.
pub(super) async fn create_source(namespace: &Namespace, name: &str) {
    namespace.create(GIT_REPOSITORY, name, json!({"spec": {}})).await;
    publish(namespace, name, Revision::First).await;
}

pub(super) async fn publish(namespace: &Namespace, source: &str, revision: Revision) {
    let Artifact { server, digest } = revision.artifact().await;
    let artifact = json!({
        "url": format!("http://{}/artifact.tar.gz", server.address),
        "path": "artifact.tar.gz",
        "digest": digest,
        "revision": revision.name(),
        "lastUpdateTime": Timestamp::now().to_string(),
    });
    namespace.patch_status(GIT_REPOSITORY, source, json!({"artifact": artifact})).await;
}
