//! The freezer in a container, under what other runtimes and security modules do to it.

mod pod;

use std::{path::Path, process::Command, time::Duration};

use lab::{Fixture, Process, Replica, holds_for, until};
use rustix::process::Signal;
use serde_json::{Value, json};

use self::pod::{Container, Pod, with_signals_refused};

const WRITER: &str = "for i in $(seq 12000); do echo >>$0/ledger; sleep 0.05; done";
const A_WHILE: Duration = Duration::from_secs(1);
const REFUSED: &str = "Permission denied";

struct Setup {
    pod: Pod,
    sidecar: Replica,
    fixture: Fixture<'static>,
}

impl Setup {
    async fn start() -> Self {
        let fixture = Fixture::shared().await;
        let sidecar = fixture.replica(&["--freeze", "--shared-state", "--on-loss=standby"]).await;
        Self { pod: Pod::start(&fixture.cluster.sandbox).await, sidecar, fixture }
    }

    /// `writegate freezer ARGS` in `container`, as the runtime runs a hook or a probe.
    fn command(&self, container: &Container, cgroup: &Path, args: &[&str]) -> Command {
        let mut command = self.pod.enter(container.first_process, cgroup);
        command.arg(self.sidecar.state_dir.join("writegate")).arg("freezer").args(args);
        command
    }

    fn spawn(&self, command: Command) -> Process {
        self.fixture.cluster.sandbox.spawn("freezer", command)
    }

    async fn run_hook(&self, container: &Container, cgroup: &Path, refused: &[Signal]) {
        let command = self.command(container, cgroup, &["start"]);
        let hook = match refused {
            [] => self.spawn(command),
            _ => with_signals_refused(refused, None, || self.spawn(command)),
        };
        assert!(hook.exited().await.success(), "{}", hook.log());
    }

    async fn freeze_status(&self) -> Value {
        self.sidecar.leader().await["freeze"].clone()
    }

    /// Cuts the leader off, and checks that the container is as frozen as the sidecar says.
    async fn assert_freezes(&self, container: &Container) {
        self.sidecar.reaches("leading").await;
        writes(container).await;
        self.sidecar.link.partition();
        until("it is frozen", async || self.freeze_status().await["state"] == "frozen").await;
        writes_nothing(container).await;
    }

    /// Waits for a problem that mentions `cause`, while the sidecar claims no success.
    async fn assert_reports(&self, cause: &str) {
        until("the problem is reported", async || {
            let log = self.sidecar.process.log();
            assert!(!log.contains("killed the controller"), "it reports a kill that failed");
            assert!(!log.contains("froze the controller"), "it reports a stop that failed");
            self.freeze_status().await["reason"].as_str().is_some_and(|text| text.contains(cause))
        })
        .await;
    }
}

async fn writes(container: &Container) {
    let before = container.entries();
    until("the container writes", async || container.entries() > before).await;
}

async fn writes_nothing(container: &Container) {
    let before = container.entries();
    holds_for(A_WHILE, "the container writes nothing", async || container.entries() == before)
        .await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn after_a_restart_the_new_container_is_frozen_and_nothing_is_left_of_the_old() {
    let setup = Setup::start().await;
    let old = setup.pod.run(&format!("({WRITER}) & exec sleep 600")).await;
    setup.run_hook(&old, &old.cgroup, &[]).await;
    setup.sidecar.reaches("leading").await;
    old.kill_first_process();

    let new = setup.pod.run(WRITER).await;
    setup.run_hook(&new, &new.cgroup, &[]).await;
    let processes = old.cgroup.join("cgroup.procs");
    let emptied = until("it is empty", async || std::fs::read(&processes).unwrap().is_empty());
    let emptied = tokio::time::timeout(Duration::from_secs(20), emptied).await;
    emptied.expect("the old freezer has outlived its container");
    setup.fixture.can_write(&setup.sidecar).await;
    setup.assert_freezes(&new).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_hook_in_a_child_cgroup_freezes_its_whole_container_and_no_other() {
    let setup = Setup::start().await;
    let neighbour = setup.pod.run(WRITER).await;
    let container = setup.pod.run(WRITER).await;
    let [exec, other] = [(); 2].map(|()| setup.pod.add_cgroup(&container.cgroup));
    let mut worker = setup.pod.enter(container.first_process, &other);
    worker.args(["sh", "-c", WRITER]).arg(&container.folder);
    let _worker = setup.spawn(worker);
    setup.run_hook(&container, &exec, &[]).await;
    setup.assert_freezes(&container).await;
    writes(&neighbour).await;

    let probe = ["probe", "--while-frozen=pass", "{}", "--", "false"];
    assert!(setup.spawn(setup.command(&container, &exec, &probe)).exited().await.success());
    setup.sidecar.link.heal();
    writes(&container).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_hook_that_finds_no_process_fails() {
    let setup = Setup::start().await;
    let container = setup.pod.run(WRITER).await;
    let mut hook =
        setup.pod.enter(container.first_process, &setup.pod.add_cgroup(&container.cgroup));
    hook.args(["unshare", "--mount"]).arg(setup.sidecar.state_dir.join("writegate"));
    hook.args(["freezer", "start"]);
    let hook = setup.spawn(hook);
    assert!(!hook.exited().await.success(), "a hook passed without a controller");
    assert!(hook.log().contains("cannot find the container's first process"), "{}", hook.log());
    assert_eq!(setup.freeze_status().await["state"], "unavailable");
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_controller_that_cannot_be_stopped_or_continued_never_leads() {
    futures::future::join_all([Signal::STOP, Signal::CONT].map(async |signal| {
        let setup = Setup::start().await;
        let container = setup.pod.run(WRITER).await;
        setup.run_hook(&container, &container.cgroup, &[signal]).await;
        let is_reported = async || {
            assert_eq!(setup.fixture.holder().await, "", "it leads, and cannot be frozen");
            setup.freeze_status().await["reason"]
                .as_str()
                .is_some_and(|text| text.contains(REFUSED))
        };
        until("the refusal is reported", is_reported).await;
        holds_for(A_WHILE, "the refusal is reported", is_reported).await;
        writes(&container).await;
    }))
    .await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_controller_that_cannot_be_killed_is_stopped_and_reported_until_it_is_gone() {
    let setup = Setup::start().await;
    let container = setup.pod.run("exec sleep 600").await;
    setup.run_hook(&container, &container.cgroup, &[Signal::KILL]).await;
    setup.sidecar.reaches("leading").await;
    setup.fixture.edit_lease(json!({"holderIdentity": "rival"})).await;
    setup.assert_reports(REFUSED).await;
    let is_stopped = async || crate::run::state(container.first_process) == Some('T');
    until("it is stopped", is_stopped).await;

    setup.sidecar.process.restart();
    setup.sidecar.ready().await;
    setup.assert_reports(REFUSED).await;
    container.kill_first_process();
    setup.sidecar.process.logged("killed the controller").await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_refusal_that_shows_only_at_the_deadline_is_reported_and_the_rest_is_killed() {
    let setup = Setup::start().await;
    let container = setup.pod.run(&format!("sleep 600 & echo $! >$0/worker; {WRITER}")).await;
    writes(&container).await;
    let worker = std::fs::read_to_string(container.folder.join("worker")).unwrap();
    let worker = Some(worker.trim().parse().unwrap());
    let command = setup.command(&container, &container.cgroup, &["start"]);
    let hook = with_signals_refused(&[Signal::STOP, Signal::KILL], worker, || setup.spawn(command));
    assert!(hook.exited().await.success());
    setup.sidecar.reaches("leading").await;
    setup.sidecar.link.partition();
    setup.assert_reports(REFUSED).await;
    writes_nothing(&container).await;
}

#[tokio::test]
#[ignore = "needs root"]
async fn a_process_of_another_user_is_never_reported_as_frozen() {
    let setup = Setup::start().await;
    let container = setup.pod.run("exec sleep 600").await;
    let mut hook = setup.pod.enter(container.first_process, &container.cgroup);
    hook.args(["setpriv", "--bounding-set=-kill"]).arg(setup.sidecar.state_dir.join("writegate"));
    hook.args(["freezer", "start"]);
    assert!(setup.spawn(hook).exited().await.success());
    setup.sidecar.reaches("leading").await;

    let mut other = setup.pod.enter(container.first_process, &container.cgroup);
    other.args(["setpriv", "--reuid=1234", "sh", "-c", "echo started; exec sleep 600"]);
    let other = setup.spawn(other);
    other.logged("started").await;
    setup.sidecar.link.partition();
    setup.assert_reports("as one user").await;
}

#[tokio::test]
async fn writegate_run_starts_no_program_that_it_could_not_kill() {
    let fixture = Fixture::shared().await;
    let sandbox = &fixture.cluster.sandbox;
    let started = sandbox.path(lab::unique("started"));
    let mut command = sandbox.command(lab::writegate());
    command.args(["run", "--freeze", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]);
    command
        .arg("--kubeconfig")
        .arg(fixture.cluster.kubeconfig(&fixture.user, fixture.cluster.address()));
    command.args(["--state-dir", &lab::unique("state"), "--", "touch"]).arg(&started);
    let run = with_signals_refused(&[Signal::KILL], None, || sandbox.spawn("writegate", command));
    assert!(!run.exited().await.success() && !started.exists(), "the program was started");
    assert!(run.log().contains(REFUSED), "{}", run.log());
}
