//! Real election libraries, each in a small program of `tests/programs`.

use std::{path::PathBuf, process::Command, time::Duration};

use lab::{
    Fixture, Process, Replica,
    binaries::run,
    controllers::{go_build, source},
    holds_for, until,
};
use tokio::sync::RwLock;

/// The programs declare 8 s, but for the npm one.
const PAST_EXPIRY: Duration = Duration::from_secs(10);

/// A build would starve the elections of other tests, so it waits for them, and they for it.
static CPU: RwLock<()> = RwLock::const_new(());

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// A program behind a sidecar that has no timing flag.
struct Candidate {
    fixture: Fixture<'static>,
    sidecar: Replica,
    client: Process,
    _cpu: tokio::sync::RwLockReadGuard<'static, ()>,
}

impl Candidate {
    /// `build` returns the program and its first arguments. The program stands by while a rival
    /// leads, and takes over when that rival releases the Lease.
    async fn take_over(
        build: impl FnOnce() -> Vec<String>,
        as_standby: impl AsyncFn(&Self),
    ) -> Self {
        let building = CPU.write().await;
        let command_line = build();
        drop(building);
        let cpu = CPU.read().await;

        let fixture = Fixture::shared().await;
        let rival = fixture.leader(&[]).await;
        let sidecar = fixture.following_sidecar(&[]).await;
        let mut command = fixture.cluster.sandbox.command(&command_line[0]);
        command.args(&command_line[1..]).args([&fixture.namespace, fixture.name]);
        command.env("KUBECONFIG", sidecar.kubeconfig());
        let client = fixture.cluster.sandbox.spawn("client", command);
        client.logged("campaigning").await;
        holds_for(PAST_EXPIRY, "it stands by", async || !client.log().contains("started leading"))
            .await;

        let candidate = Self { fixture, sidecar, client, _cpu: cpu };
        as_standby(&candidate).await;
        rival.process.terminate();
        candidate.writes().await;
        assert_eq!(candidate.fixture.holder().await, "client");
        candidate
    }

    async fn writes(&self) {
        let Self { fixture, client, .. } = self;
        let written = async || {
            fixture.api.get(&fixture.config_maps()).await.text().matches("written-").count()
        };
        let before = written().await;
        until("it writes", async || {
            assert!(client.is_running(), "it has exited");
            written().await > before
        })
        .await;
    }

    async fn keeps_running(&self) {
        holds_for(PAST_EXPIRY, "it runs", async || self.client.is_running()).await;
    }

    /// Some libraries give up after one failed call, so the sidecar must restart between two.
    async fn renews(&self) {
        let renewed = async || self.fixture.lease().await["spec"]["renewTime"].take();
        let before = renewed().await;
        until("it renews", async || renewed().await != before).await;
    }

    async fn rides_out_an_outage_and_a_restart_of_the_sidecar(&self) {
        let Self { fixture, sidecar, client, .. } = self;
        let term = fixture.term().await;
        sidecar.link.partition();
        sidecar.reaches("recovering").await;
        self.keeps_running().await;
        client.logged("refused with 503").await;
        sidecar.link.heal();
        self.writes().await;

        // The first renewal after a recovery may be the sidecar's own.
        self.renews().await;
        self.renews().await;
        sidecar.process.restart();
        sidecar.ready().await;
        self.writes().await;
        assert_eq!(fixture.term().await, term);
    }

    async fn exits_when_it_loses_and_leads_again_after_a_restart(&self) {
        let Self { fixture, client, .. } = self;
        let mut lease = fixture.lease().await;
        let spec = &mut lease["spec"];
        spec["holderIdentity"] = "rival".into();
        spec["leaseDurationSeconds"] = 12.into();
        spec["renewTime"] = lab::http::lease_time();
        fixture.edit_lease(spec.take()).await;
        assert_eq!(client.exited().await.code(), Some(1));
        assert!(client.log().contains("stopped leading"));
        assert_eq!(client.log().matches("started leading").count(), 1);
        assert_eq!(fixture.holder().await, "rival");

        client.restart();
        self.writes().await;
    }

    async fn goes_through_everything(build: impl FnOnce() -> Vec<String>) {
        let candidate = Self::take_over(build, async |_| {}).await;
        candidate.rides_out_an_outage_and_a_restart_of_the_sidecar().await;
        candidate.exits_when_it_loses_and_leads_again_after_a_restart().await;
    }
}

fn text(path: PathBuf) -> String {
    path.into_os_string().into_string().unwrap()
}

fn python() -> Vec<String> {
    let folder = source("tests/programs/python");
    let venv = scratch("venv");
    run(Command::new("python3").args(["-m", "venv"]).arg(&venv)).unwrap();
    let install =
        ["install", "--quiet", "--disable-pip-version-check", "--requirement", "requirements.txt"];
    run(Command::new(venv.join("bin/pip")).args(install).current_dir(&folder)).unwrap();
    vec![text(venv.join("bin/python")), text(folder.join("elect.py"))]
}

fn java(name: &str) -> Vec<String> {
    let folder = source("tests/programs").join(name);
    let out = scratch(name);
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
    ["java", "-XX:TieredStopAtLevel=1", "-cp", &classes, "Elect"].map(str::to_owned).into()
}

fn rust(library: &str) -> Vec<String> {
    let target = source("target/electors");
    let mut cargo = Command::new("cargo");
    // Build scripts depend on these, so the values of this package would make Cargo build again.
    for (name, _) in std::env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo.args(["build", "--locked", "--target-dir"]).arg(&target);
    run(cargo.current_dir(source("tests/programs/rust"))).unwrap();
    vec![text(target.join("debug/elect")), library.to_owned()]
}

fn npm() -> Vec<String> {
    let folder = source("tests/programs/npm");
    run(Command::new("npm").args(["ci", "--no-audit", "--no-fund"]).current_dir(&folder)).unwrap();
    run(Command::new(folder.join("node_modules/.bin/eslint")).current_dir(&folder)).unwrap();
    vec!["node".to_owned(), text(folder.join("elect.js"))]
}

#[tokio::test]
#[ignore = "needs Python"]
async fn the_official_python_client() {
    Candidate::goes_through_everything(python).await;
}

#[tokio::test]
#[ignore = "needs Java and Maven"]
async fn the_official_java_client() {
    Candidate::goes_through_everything(|| java("java-client")).await;
}

#[tokio::test]
#[ignore = "needs Java and Maven"]
async fn fabric8() {
    // fabric8 watches over a WebSocket, and falls back to HTTP if that is refused. One watch
    // request and no rejection show that the WebSocket passed the closed gate.
    let watches = async |Candidate { fixture, sidecar, client, .. }: &Candidate| {
        fixture.create(&fixture.api, "while-closed").await.ok();
        client.logged("saw while-closed").await;
        assert_eq!(sidecar.metric(lab::REJECTIONS).await, 0.0);
        assert_eq!(sidecar.metric("writegate_requests_total{class=\"watch\"}").await, 1.0);
    };
    let candidate = Candidate::take_over(|| java("java"), watches).await;
    candidate.rides_out_an_outage_and_a_restart_of_the_sidecar().await;
    candidate.exits_when_it_loses_and_leads_again_after_a_restart().await;

    candidate.client.kill();
    candidate.sidecar.process.logged("the controller stopped renewing").await;
}

#[tokio::test]
#[ignore = "builds three more crates"]
async fn kube_leader_election() {
    Candidate::goes_through_everything(|| rust("kube-leader-election")).await;
}

#[tokio::test]
#[ignore = "builds three more crates"]
async fn kube_lease_manager() {
    Candidate::goes_through_everything(|| rust("kube-lease-manager")).await;
}

#[tokio::test]
#[ignore = "builds three more crates"]
async fn kubert() {
    Candidate::goes_through_everything(|| rust("kubert")).await;
}

#[tokio::test]
#[ignore = "needs Node.js"]
async fn an_npm_elector_that_watches_its_lease() {
    Candidate::goes_through_everything(npm).await;
}

#[tokio::test]
#[ignore = "needs Go"]
async fn client_gos_configmapsleases_lock() {
    let build = || vec![text(go_build("tests/programs/configmapsleases"))];
    let candidate = Candidate::take_over(build, async |_| {}).await;

    // Its ConfigMap cannot be written in an outage, so it exits as it does without a sidecar.
    candidate.sidecar.link.partition();
    assert_eq!(candidate.client.exited().await.code(), Some(1));
    candidate.sidecar.link.heal();
    candidate.client.restart();
    candidate.writes().await;
}
