//! `writegate run`, with shell scripts as the program.

use std::{fs, path::PathBuf, time::Duration};

use lab::{Fixture, HOUR_LONG_LEASE, Replica, holds_for, unique, until, until_some};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

pub(crate) const KILLED: Option<i32> = Some(137);

/// A program under `writegate run`. Its script gets the path of an empty folder as `$0`.
pub(crate) struct Run {
    pub(crate) replica: Replica,
    folder: PathBuf,
}

impl Run {
    pub(crate) async fn start(fixture: &Fixture<'_>, args: &[&str], script: &str) -> Self {
        let folder = fixture.cluster.sandbox.path(unique("program"));
        fs::create_dir(&folder).unwrap();
        let replica = fixture.run(args, &["sh", "-c", script, folder.to_str().unwrap()]).await;
        Self { replica, folder }
    }

    /// Empty if the script has not written that file.
    pub(crate) fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.join(name)).unwrap_or_default()
    }

    /// Waits until the script has written a process id to a file.
    pub(crate) async fn pid(&self, name: &str) -> Pid {
        let read = async || Pid::from_raw(self.file(name).trim().parse().ok()?);
        until_some(&format!("the script writes {name}"), read).await
    }

    pub(crate) async fn exit_code(&self) -> Option<i32> {
        self.replica.process.exited().await.code()
    }
}

/// The letter that `ps` shows, or `None` if there is no such process.
pub(crate) fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

async fn ends(pid: Pid) {
    until("the process has ended", async || matches!(state(pid), None | Some('Z'))).await;
}

/// Its last process is an orphan in a session of its own.
const WITH_DAEMON: &str = "echo $PPID >$0/freezer; (setsid sleep 600 & echo $! >$0/daemon); echo $$ >$0/pid; exec sleep 600";

#[tokio::test]
async fn the_programs_kubeconfig_goes_to_the_sidecar_and_its_status_is_the_result() {
    let fixture = Fixture::shared().await;
    let sandbox = &fixture.cluster.sandbox;
    let real = fixture.cluster.kubeconfig(&fixture.user, fixture.cluster.address());
    let run = async |program: &[&str]| {
        let mut command = sandbox.command(lab::writegate());
        command.args(["run", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]);
        command.args(["--state-dir", &unique(&"long".repeat(30)), "--"]).args(program);
        command.arg("--kubeconfig").arg(&real);
        let process = sandbox.spawn("writegate", command);
        (process.exited().await.code(), process.log())
    };

    let kubectl = lab::binaries::find("kubectl");
    let (code, log) = run(&[kubectl.to_str().unwrap(), "get", "--raw=/readyz", "-v=6"]).await;
    assert_eq!(code, Some(0), "{log}");
    let listen = log.split_once("listen=").unwrap().1.split(' ').next().unwrap();
    assert!(log.contains(&format!("https://{listen}/readyz")), "{log}");

    let script = r#"[ "$KUBECONFIG" = "$2" ] && cd / && [ -f "$2" ] && exit 7"#;
    assert_eq!(run(&["sh", "-c", script, "sh"]).await.0, Some(7));
    assert_eq!(run(&["sh", "-c", "kill -USR1 $$"]).await.0, Some(138));
    let (code, log) = run(&["no-such-program"]).await;
    assert!(code == Some(127) && log.contains(r#"cannot run "no-such-program""#), "{log}");
}

#[tokio::test]
async fn signals_are_forwarded_orphans_are_reaped_and_nothing_is_left() {
    let fixture = Fixture::shared().await;
    let script = "trap 'echo HUP >>$0/signals' HUP; trap 'exit 3' TERM
        (true & echo $! >$0/orphan); setsid sleep 600 & echo $! >$0/daemon
        for i in $(seq 6000); do sleep 0.1; done";
    let run = Run::start(&fixture, &[], script).await;
    let (orphan, daemon) = (run.pid("orphan").await, run.pid("daemon").await);
    until("the orphan is reaped", async || state(orphan).is_none()).await;

    let sidecar = Pid::from_raw(run.replica.process.pid() as i32).unwrap();
    kill_process(sidecar, Signal::HUP).unwrap();
    until("the program gets the signal", async || run.file("signals") == "HUP\n").await;
    run.replica.process.terminate();
    assert_eq!(run.exit_code().await, Some(3));
    assert_eq!(state(daemon), None);
}

#[tokio::test]
async fn the_program_outlives_neither_the_sidecar_nor_the_freezer() {
    let fixture = Fixture::shared().await;
    let run = Run::start(&fixture, &[], WITH_DAEMON).await;
    let pids = [run.pid("pid").await, run.pid("daemon").await, run.pid("freezer").await];
    run.replica.process.kill();
    for pid in pids {
        ends(pid).await;
    }

    let run = Run::start(&fixture, &[], WITH_DAEMON).await;
    let pids = [run.pid("pid").await, run.pid("daemon").await];
    kill_process(run.pid("freezer").await, Signal::KILL).unwrap();
    assert_eq!(run.exit_code().await, KILLED);
    for pid in pids {
        ends(pid).await;
    }

    let run =
        Run::start(&fixture, &[], "echo $PPID >$0/freezer; echo $$ >$0/pid; exec sleep 600").await;
    let program = run.pid("pid").await;
    run.replica.process.freeze();
    kill_process(run.pid("freezer").await, Signal::KILL).unwrap();
    ends(program).await;
}

#[tokio::test]
async fn with_a_lease_the_program_runs_only_in_a_term() {
    let fixture = Fixture::shared().await;
    let args = ["--lease", &fixture.lease_name(), HOUR_LONG_LEASE];
    let first = Run::start(&fixture, &args, WITH_DAEMON).await;
    let first_pid = first.pid("pid").await;
    let idle = Run::start(&fixture, &args, WITH_DAEMON).await;
    let second =
        Run::start(&fixture, &[&args[..], &["--on-loss=standby"]].concat(), WITH_DAEMON).await;
    holds_for(Duration::from_secs(1), "standbys are idle", async || {
        idle.file("pid").is_empty() && second.file("pid").is_empty()
    })
    .await;
    idle.replica.process.terminate();
    assert_eq!(idle.exit_code().await, Some(0));

    // The Lease cannot expire, so only a release lets the second lead.
    kill_process(first_pid, Signal::TERM).unwrap();
    assert_eq!(first.exit_code().await, Some(143));
    let second_pid = second.pid("pid").await;

    fixture.edit_lease(json!({"holderIdentity": "rival"})).await;
    ends(second_pid).await;
    second.replica.reaches("standby").await;
    fixture.edit_lease(json!({"holderIdentity": ""})).await;
    until("it starts again", async || second.pid("pid").await != second_pid).await;
}

#[tokio::test]
async fn by_default_the_loss_of_the_lease_ends_the_command() {
    let fixture = Fixture::shared().await;
    let run = Run::start(&fixture, &["--lease", &fixture.lease_name()], WITH_DAEMON).await;
    let daemon = run.pid("daemon").await;
    fixture.edit_lease(json!({"holderIdentity": "rival"})).await;
    assert_eq!(run.exit_code().await, KILLED);
    assert_eq!(state(daemon), None);
    assert!(run.replica.process.log().contains("changed hands"));
}
