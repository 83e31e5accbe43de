//! A pod as CRI-O makes it: its containers share a PID namespace, each has a mount namespace and a
//! cgroup, and nothing is killed when a container's first process exits. Needs root.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use lab::{Process, Sandbox, unique, until, until_some};
use rustix::process::{Pid, Signal, kill_process};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Moves the shell into the cgroup `$0`, and runs its other arguments.
const IN_CGROUP: &str = r#"echo 0 >"$0/cgroup.procs" && exec "$@""#;

pub(super) struct Pod {
    sandbox: Arc<Sandbox>,
    /// The parent of the namespace's PID 1.
    unshare: Process,
    pause: Pid,
    /// The pod's own comes first, and each parent before its children.
    cgroups: Mutex<Vec<PathBuf>>,
}

pub(super) struct Container {
    pub(super) first_process: Pid,
    pub(super) cgroup: PathBuf,
    /// The script's `$0`.
    pub(super) folder: PathBuf,
    _parent: Process,
}

impl Pod {
    pub(super) async fn start(sandbox: &Arc<Sandbox>) -> Self {
        let cgroup = own_cgroup().join(unique(&format!("writegate-lab-{}", std::process::id())));
        fs::create_dir(&cgroup).expect("this needs root, and a cgroup v2 hierarchy");
        let mut command = sandbox.command("unshare");
        command.args(["--pid", "--kill-child", "--mount-proc", "sleep", "600"]);
        let unshare = sandbox.spawn("pause", command);
        let pause = only_child(&unshare).await;
        // By then the namespace has its own /proc.
        let name = format!("/proc/{}/comm", pause.as_raw_pid());
        until("PID 1 sleeps", async || fs::read_to_string(&name).unwrap() == "sleep\n").await;
        Self { sandbox: sandbox.clone(), unshare, pause, cgroups: vec![cgroup].into() }
    }

    pub(super) fn add_cgroup(&self, parent: &Path) -> PathBuf {
        let cgroup = parent.join(unique("cgroup"));
        fs::create_dir(&cgroup).unwrap();
        self.cgroups.lock().unwrap().push(cgroup.clone());
        cgroup
    }

    /// Starts a container. Its script has an empty folder as `$0`, and its cgroup as `$1`.
    pub(super) async fn run(&self, script: &str) -> Container {
        let pods_cgroup = self.cgroups.lock().unwrap()[0].clone();
        let cgroup = self.add_cgroup(&pods_cgroup);
        let folder = self.sandbox.path(unique("container"));
        fs::create_dir(&folder).unwrap();
        let mut command = self.enter(self.pause, &cgroup);
        command.args(["unshare", "--mount", "sh", "-c", &format!("echo >$0/started; {script}")]);
        command.arg(&folder).arg(&cgroup);
        let parent = self.sandbox.spawn("container", command);
        until("the container starts", async || folder.join("started").exists()).await;
        Container { first_process: only_child(&parent).await, cgroup, folder, _parent: parent }
    }

    /// A command that runs its further arguments in the namespaces of `process`, and in `cgroup`.
    pub(super) fn enter(&self, process: Pid, cgroup: &Path) -> Command {
        let mut command = self.sandbox.command("nsenter");
        command.arg(format!("--target={}", process.as_raw_pid()));
        command.args(["--pid", "--mount", "sh", "-c", IN_CGROUP]).arg(cgroup);
        command
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        self.unshare.kill();
        let limit = Instant::now() + Duration::from_secs(10);
        for cgroup in self.cgroups.get_mut().unwrap().iter().rev() {
            while fs::remove_dir(cgroup).is_err() && Instant::now() < limit {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    }
}

impl Container {
    pub(super) fn kill_first_process(&self) {
        kill_process(self.first_process, Signal::KILL).unwrap();
    }

    /// The number of lines that the container's processes have written to `$0/ledger`.
    pub(super) fn entries(&self) -> u64 {
        fs::metadata(self.folder.join("ledger")).map_or(0, |ledger| ledger.len())
    }
}

/// Has each process that `start` starts get EACCES for `signals`, as under AppArmor or SELinux.
/// With a `target`, that holds only for signals to the process with this number.
pub(super) fn with_signals_refused<T: Send>(
    signals: &[Signal],
    target: Option<u64>,
    start: impl FnOnce() -> T + Send,
) -> T {
    let argument_is = |index, value| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value).unwrap()
    };
    let rule = |signal: &Signal| {
        let mut conditions = vec![argument_is(1, signal.as_raw() as u64)];
        conditions.extend(target.map(|pid| argument_is(0, pid)));
        SeccompRule::new(conditions).unwrap()
    };
    let filter = SeccompFilter::new(
        [(libc::SYS_kill, signals.iter().map(rule).collect())].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EACCES as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let filter: BpfProgram = filter.unwrap().try_into().unwrap();
    // A filter applies to one thread, and to the processes that it starts.
    let filtered = || {
        seccompiler::apply_filter(&filter).unwrap();
        start()
    };
    std::thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}

async fn only_child(parent: &Process) -> Pid {
    let children = format!("/proc/{0}/task/{0}/children", parent.pid());
    let read = async || Pid::from_raw(fs::read_to_string(&children).ok()?.trim().parse().ok()?);
    until_some("the process has started", read).await
}

/// This process's folder in the cgroup v2 hierarchy.
fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mount = mounts.lines().find(|line| line.contains(" cgroup2 ")).expect("mount cgroup2");
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
    let path = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
    Path::new(mount.split(' ').nth(1).unwrap()).join(path)
}
