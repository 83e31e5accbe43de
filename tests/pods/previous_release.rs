//! An upgrade from the previous release, which is built from this repository's history.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use lab::{binaries, controllers::go_build, until};
use serde_json::{Value, json};

use crate::{images, node::Node};

const COMMIT: &str = "d938a35";
const IMAGE: &str = "localhost/writegate:0.1.0";

#[tokio::test]
#[ignore = "needs root, containerd, Go and the repository's history"]
async fn its_secret_state_folder_and_injected_pods_go_on_working() {
    crate::node::require_supported_host();
    let source = build_previous_release();
    let operator = [go_build("examples/operator")];
    let node = Node::start().await;
    let machine = &node.machine;
    machine.import(&source.join("target/writegate-image.tar")).await;
    machine.import(&images::toolbox(&machine.sandbox, "localhost/operator:1", &operator)).await;
    node.grant_everything("default").await;
    let chart = source.join("charts/writegate");
    let values = "--set=image.repository=localhost/writegate,image.pullPolicy=Never";
    let install = ["install", "writegate", chart.to_str().unwrap(), "-n=writegate", values];
    machine.run("helm", &[&install[..], &["--create-namespace", "--wait"]].concat()).await;
    node.apply(&manifest("first").to_string()).await;
    let first = node.ready_pod("default", "first").await;
    assert_eq!(first["spec"]["initContainers"][0]["image"], IMAGE);
    reconciles(&node, "first").await;
    let (ca_before, term_before) = (injector_ca(&node).await, term(&node).await);

    node.helm("upgrade", &[]).await;
    assert!(ca_before["ca.key"].is_string() && injector_ca(&node).await == ca_before);
    reconciles(&node, "first").await;

    // Only the sidecar restarts. The new one finds the old one's state folder.
    let new_image = format!("writegate={}", images::WRITEGATE);
    node.kubectl(&["set", "image", "pod/first", &new_image]).await;
    until("the new sidecar leads", async || {
        let status = node.try_leader(&first).await.unwrap_or_default();
        status["version"] == env!("CARGO_PKG_VERSION") && status["state"] == "leading"
    })
    .await;
    reconciles(&node, "first").await;
    assert_eq!(term(&node).await, term_before);
    let statuses = &node.get(&["pod", "first"]).await["status"]["containerStatuses"];
    assert_eq!(statuses[0]["restartCount"], 0);

    // A manifest that the old command injected passes the new webhook, and runs the new image.
    let file = machine.sandbox.write("second.json", manifest("second").to_string());
    let old_command = source.join("target/debug/writegate");
    let inject = ["inject", "--image", images::WRITEGATE, file.to_str().unwrap()];
    node.apply(&machine.run(old_command.to_str().unwrap(), &inject).await).await;
    node.ready_pod("default", "second").await;
    node.kubectl(&["delete", "pod", "first"]).await;
    reconciles(&node, "second").await;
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
    // Cargo would otherwise take the package for a part of the workspace that the folder is in.
    let package = std::fs::read_to_string(source.join("Cargo.toml")).unwrap();
    std::fs::write(source.join("Cargo.toml"), package + "\n[workspace]\n").unwrap();
    let mut build = Command::new(source.join("build-image.sh"));
    images::run_cargo(
        build.args(["--tag", IMAGE, "--profile", "dev"]).env_remove("CARGO_TARGET_DIR"),
    );
    source
}

fn manifest(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {"writegate.io/inject": "true"},
            "annotations": {"writegate.io/controller-lease": "example-operator"},
        },
        "spec": {"containers": [
            {"name": "manager", "image": "localhost/operator:1", "command": ["operator"]},
        ]},
    })
}

/// Gives the operator new work, and checks that `pod` does it.
async fn reconciles(node: &Node, pod: &str) {
    let name = lab::unique("work");
    let metadata = json!({"name": name, "labels": {"example.writegate.io/echo": "true"}});
    let work = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ping": "a"}});
    node.apply(&work.to_string()).await;
    let author = async || node.get(&["configmap", &name]).await["data"]["by"].take();
    until(&format!("{pod} reconciles"), async || author().await == pod).await;
}

async fn injector_ca(node: &Node) -> Value {
    node.get(&["-n=writegate", "secret", "writegate-injector"]).await["data"].take()
}

async fn term(node: &Node) -> [Value; 3] {
    let spec = &node.get(&["lease", "example-operator"]).await["spec"];
    ["holderIdentity", "acquireTime", "leaseTransitions"].map(|key| spec[key].clone())
}
