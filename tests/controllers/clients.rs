//! Clients that are not written in Go, with their own elections.

use std::{path::PathBuf, process::Command};

use lab::{
    Fixture, LEASE_DURATION, Process, Replica, binaries::run, controllers::source, holds_for, until,
};
use serde_json::json;

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

struct Standby {
    rival: Replica,
    sidecar: Replica,
    client: Process,
}

/// Starts the client behind a sidecar, while a rival holds the Lease.
async fn stand_by(fixture: &Fixture<'_>, mut command: Command) -> Standby {
    let rival = fixture.leader(&[]).await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    command.args([&fixture.namespace, fixture.name]).env("KUBECONFIG", sidecar.kubeconfig());
    let client = fixture.cluster.sandbox.spawn("client", command);
    client.logged("campaigning").await;
    holds_for(2 * LEASE_DURATION, "it stands by", async || {
        !client.log().contains("started leading")
    })
    .await;
    Standby { rival, sidecar, client }
}

/// The client wins, rides out a partition, and exits when it has really lost.
async fn lead_and_lose(fixture: &Fixture<'_>, standby: Standby) {
    let Standby { rival, sidecar, client } = standby;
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
    let folder = source("tests/programs/python");
    let venv = scratch("venv");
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
    let folder = source("tests/programs/java");
    let out = scratch("java");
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

    // fabric8 watches over a WebSocket, and falls back to HTTP if that is refused. One watch
    // request and no rejection show that the WebSocket passed the closed gate.
    fixture.create(&fixture.api, "while-closed").await.ok();
    standby.client.logged("saw while-closed").await;
    assert_eq!(standby.sidecar.metric("leader_election_write_gate_rejections_total").await, 0.0);
    assert_eq!(standby.sidecar.metric("writegate_requests_total{class=\"watch\"}").await, 1.0);
    lead_and_lose(&fixture, standby).await;
}
