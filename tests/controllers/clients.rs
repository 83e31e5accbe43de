//! Clients that are not written in Go, with their own elections.

use std::{path::PathBuf, process::Command};

use lab::{
    Fixture, LEASE_DURATION, Process, Replica, binaries::run, controllers::source, holds_for, until,
};
use serde_json::json;

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// Starts the client behind a sidecar, while a rival holds the Lease.
async fn stand_by(fixture: &Fixture<'_>, mut command: Command) -> (Replica, Replica, Process) {
    let rival = fixture.leader(&[]).await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    command.args([&fixture.namespace, fixture.name]).env("KUBECONFIG", sidecar.kubeconfig());
    let client = fixture.cluster.sandbox.spawn("client", command);
    client.logged("campaigning").await;
    holds_for(2 * LEASE_DURATION, "it stands by", async || {
        !client.log().contains("started leading")
    })
    .await;
    (rival, sidecar, client)
}

/// The client wins, rides out a partition, and exits when it has really lost.
async fn lead_and_lose(
    fixture: &Fixture<'_>,
    (rival, sidecar, client): (Replica, Replica, Process),
) {
    let writes = async || {
        let written = async || {
            fixture.api.get(&fixture.config_maps()).await.text().matches("written-").count()
        };
        let before = written().await;
        until("it writes", async || client.is_running() && written().await > before).await;
    };
    rival.process.terminate();
    writes().await;
    let term = fixture.term().await;
    assert_eq!(fixture.holder().await, "client");

    sidecar.link.partition();
    sidecar.reaches("recovering").await;
    holds_for(2 * LEASE_DURATION, "it runs", async || client.is_running()).await;
    client.logged("refused with 503").await;
    sidecar.link.heal();
    writes().await;
    assert_eq!(fixture.term().await, term);

    fixture.edit_lease(json!({"holderIdentity": "", "leaseTransitions": 9})).await;
    assert_eq!(client.exited().await.code(), Some(1));
    assert!(client.log().contains("stopped leading"));
    assert_eq!(client.log().matches("started leading").count(), 1);
    assert_eq!(fixture.holder().await, "");
}

#[tokio::test]
#[ignore = "needs Python"]
async fn the_official_python_client() {
    let (folder, venv) = (source("tests/programs/python"), scratch("venv"));
    run(Command::new("python3").args(["-m", "venv"]).arg(&venv)).unwrap();
    let install =
        ["install", "--quiet", "--disable-pip-version-check", "--requirement", "requirements.txt"];
    run(Command::new(venv.join("bin/pip")).args(install).current_dir(&folder)).unwrap();

    let fixture = Fixture::shared().await;
    let mut command = fixture.cluster.sandbox.command(venv.join("bin/python"));
    command.arg(folder.join("elect.py"));
    lead_and_lose(&fixture, stand_by(&fixture, command).await).await;
}

#[tokio::test]
#[ignore = "needs Java and Maven"]
async fn fabric8() {
    let (folder, out) = (source("tests/programs/java"), scratch("java"));
    let copy = [
        "--quiet",
        "--batch-mode",
        "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies",
    ];
    let into = format!("-DoutputDirectory={}", out.display());
    run(Command::new("mvn").args(copy).arg(into).current_dir(&folder)).unwrap();
    let classes = format!("{0}:{0}/*", out.display());
    let lint = ["-Xlint:all,-classfile,-path", "-Werror", "-proc:none", "-cp", &classes, "-d"];
    run(Command::new("javac").args(lint).arg(&out).arg(folder.join("Elect.java"))).unwrap();

    let fixture = Fixture::shared().await;
    let mut command = fixture.cluster.sandbox.command("java");
    command.args(["-XX:TieredStopAtLevel=1", "-cp", &classes, "Elect"]);
    let standby = stand_by(&fixture, command).await;

    // Its watch is a WebSocket. Had the gate refused that, it would have fallen back to HTTP.
    fixture.create(&fixture.api, "while-closed").await.ok();
    standby.2.logged("saw while-closed").await;
    assert_eq!(standby.1.metric("leader_election_write_gate_rejections_total").await, 0.0);
    assert_eq!(standby.1.metric("writegate_requests_total{class=\"watch\"}").await, 1.0);
    lead_and_lose(&fixture, standby).await;
}
