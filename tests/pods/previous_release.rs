//! An upgrade from the previous release, which is built from this repository's history.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use futures::future::join_all;
use lab::{binaries, controllers::go_build, until};
use serde_json::{Value, json};
use strum::VariantArray;

use crate::{images, node::Node};

const COMMIT: &str = "ca2e850";
const IMAGE: &str = "localhost/writegate:previous";

/// Each runs in a namespace of its name, and leaves other files in its state folder.
#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Mode {
    Automatic,
    Named,
    Frozen,
}

#[tokio::test]
#[ignore = "needs root, containerd, Go and the repository's history"]
async fn its_secret_state_folders_and_injected_pods_go_on_working() {
    crate::node::require_supported_host();
    let source = build_previous_release();
    let operator = [go_build("examples/operator")];
    let node = Node::start().await;
    let machine = &node.machine;
    machine.import(&source.join("target/writegate-image.tar")).await;
    machine.import(&images::toolbox(&machine.sandbox, "localhost/operator:1", &operator)).await;
    let chart = source.join("charts/writegate");
    let values =
        "--set=image.repository=localhost/writegate,image.tag=previous,image.pullPolicy=Never";
    let install = ["install", "writegate", chart.to_str().unwrap(), "-n=writegate", values];
    machine.run("helm", &[&install[..], &["--create-namespace", "--wait"]].concat()).await;
    let operators =
        Vec::from_iter(Mode::VARIANTS.iter().map(|&mode| Operator { node: &node, mode }));
    join_all(operators.iter().map(Operator::start)).await;
    let ca_before = injector_ca(&node).await;

    node.helm("upgrade", &[]).await;
    // While an old injector is terminating, a new pod may be admitted by it, or by no injector.
    until("the old injectors have gone", async || {
        !node.get(&["-n=writegate", "pods"]).await.to_string().contains(IMAGE)
    })
    .await;
    assert!(ca_before["ca.key"].is_string() && injector_ca(&node).await == ca_before);
    let old_command = source.join("target/debug/writegate");
    join_all(operators.iter().map(async |operator| {
        operator.reconciles("first").await;
        operator.keeps_its_term_with_the_new_sidecar().await;
        operator.runs_from_manifests_of(&old_command).await;
    }))
    .await;
}

struct Operator<'a> {
    node: &'a Node,
    mode: Mode,
}

impl Operator<'_> {
    async fn start(&self) {
        let (node, namespace) = (self.node, self.namespace());
        node.kubectl(&["create", "namespace", namespace]).await;
        node.await_namespace(namespace).await;
        node.grant_everything(namespace).await;
        node.apply(&self.manifest("first").to_string()).await;
        let pod = node.ready_pod(namespace, "first").await;
        assert_eq!(pod["spec"]["initContainers"][0]["image"], IMAGE);
        self.reconciles("first").await;
    }

    /// Only the sidecar restarts. The new one finds the old one's state folder, and its freezer.
    async fn keeps_its_term_with_the_new_sidecar(&self) {
        let (pod, term_before) = (self.get("pod/first").await, self.term().await);
        let new_image = format!("writegate={}", images::WRITEGATE);
        self.node.kubectl(&["-n", self.namespace(), "set", "image", "pod/first", &new_image]).await;
        until("the new sidecar leads", async || {
            let status = self.node.try_leader(&pod).await.unwrap_or_default();
            // The previous release has no `recovery`.
            status["recovery"].is_object() && status["state"] == "leading"
        })
        .await;
        self.reconciles("first").await;
        assert_eq!(self.term().await, term_before);
        assert_eq!(
            self.get("pod/first").await["status"]["containerStatuses"][0]["restartCount"],
            0
        );
    }

    /// A manifest that the old command has injected runs the new image, with the new webhook and without.
    async fn runs_from_manifests_of(&self, old_command: &Path) {
        self.replace("first", &self.injected_by(old_command, "second").await).await;

        let mut unlabelled = self.injected_by(old_command, "third").await;
        unlabelled["metadata"]["labels"] = json!({});
        self.replace("second", &unlabelled).await;
        let mounts = |pod: &Value| pod["spec"]["containers"][0]["volumeMounts"].clone();
        assert_eq!(mounts(&self.get("pod/third").await), mounts(&unlabelled));
    }

    async fn injected_by(&self, command: &Path, name: &str) -> Value {
        let machine = &self.node.machine;
        let manifest = self.manifest(name).to_string();
        let file = machine.sandbox.write(format!("{}.json", self.namespace()), manifest);
        let inject = ["inject", "--image", images::WRITEGATE, file.to_str().unwrap()];
        serde_json::from_str(&machine.run(command.to_str().unwrap(), &inject).await).unwrap()
    }

    /// Starts `new_pod`, deletes `old_pod`, and checks that the new one takes over.
    async fn replace(&self, old_pod: &str, new_pod: &Value) {
        let (node, namespace) = (self.node, self.namespace());
        let name = new_pod["metadata"]["name"].as_str().unwrap();
        node.apply(&new_pod.to_string()).await;
        node.ready_pod(namespace, name).await;
        node.kubectl(&["-n", namespace, "delete", "pod", old_pod]).await;
        self.reconciles(name).await;
    }

    fn manifest(&self, name: &str) -> Value {
        let annotations = match self.mode {
            Mode::Automatic => json!({}),
            Mode::Named => json!({"writegate.io/controller-lease": "example-operator"}),
            Mode::Frozen => json!({"writegate.io/freeze": "true"}),
        };
        let command = ["operator", "--watch-namespace", self.namespace()];
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {
                "name": name, "namespace": self.namespace(),
                "labels": {"writegate.io/inject": "true"}, "annotations": annotations,
            },
            "spec": {"containers": [{"name": "manager", "image": "localhost/operator:1", "command": command}]},
        })
    }

    /// Gives the operator new work, and checks that `pod` does it.
    async fn reconciles(&self, pod: &str) {
        let name = lab::unique("work");
        let labels = json!({"example.writegate.io/echo": "true"});
        let metadata = json!({"name": name, "namespace": self.namespace(), "labels": labels});
        let work = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ping": "a"}});
        self.node.apply(&work.to_string()).await;
        let author = async || self.get(&format!("configmap/{name}")).await["data"]["by"].take();
        until(&format!("{pod} reconciles"), async || author().await == pod).await;
    }

    async fn term(&self) -> [Value; 3] {
        let spec = &self.get("lease/example-operator").await["spec"];
        ["holderIdentity", "acquireTime", "leaseTransitions"].map(|key| spec[key].clone())
    }

    async fn get(&self, object: &str) -> Value {
        self.node.get(&["-n", self.namespace(), object]).await
    }

    fn namespace(&self) -> &'static str {
        self.mode.into()
    }
}

/// Returns the folder of its source, which then also has its image and its binary.
fn build_previous_release() -> PathBuf {
    let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join(COMMIT);
    let archive = source.with_extension("tar");
    std::fs::create_dir_all(&source).unwrap();
    let mut git = Command::new("git");
    git.current_dir(images::SOURCE).args(["archive", COMMIT, "--output"]).arg(&archive);
    binaries::run(&mut git).unwrap();
    binaries::run(Command::new("tar").current_dir(&source).arg("-xf").arg(&archive)).unwrap();
    let mut build = Command::new(source.join("build-image.sh"));
    images::run_cargo(
        build.args(["--tag", IMAGE, "--profile", "dev"]).env_remove("CARGO_TARGET_DIR"),
    );
    source
}

async fn injector_ca(node: &Node) -> Value {
    node.get(&["-n=writegate", "secret", "writegate-injector"]).await["data"].take()
}
