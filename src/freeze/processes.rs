//! Finds a controller's processes in `/proc`, and stops, continues or kills all of them.

use std::{collections::HashSet, env, fs, io, path::PathBuf, thread, time::Duration};

use procfs_core::{
    FromRead,
    process::{Stat, StatFlags, Status},
};
use rustix::{
    io::Errno,
    process::{Pid, Signal, getpid, kill_process, test_kill_process},
};

use crate::support::clock::Instant;

const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long a running process is left alone while its parent has not stopped.
const PARENT_WAIT: Duration = Duration::from_millis(50);

/// Which processes are the controller's.
pub(crate) enum Scope {
    /// All that descend from this process. It must [adopt orphans](adopt_orphans).
    Descendants,
    /// All in this process's container, except those that run our own binary.
    Container { cgroups: Vec<u8>, own_binary: PathBuf },
}

/// A process as it was when it was listed.
pub(crate) struct Process(Stat);

impl Scope {
    /// Processes of one container are in the same cgroups, which any user may read.
    pub(super) fn own_container() -> io::Result<Self> {
        let cgroups = fs::read("/proc/self/cgroup")?;
        Ok(Self::Container { cgroups, own_binary: env::current_exe()? })
    }

    /// The processes that have not exited, with each parent before its children.
    pub(super) fn list(&self) -> io::Result<Vec<Process>> {
        let mut processes = all_processes()?;
        match self {
            Self::Descendants => processes = descendants(processes),
            Self::Container { .. } => processes.retain(|process| {
                self.shares_container_with(process)
                    && !self.runs_own_binary(process)
                    && !process.is_being_set_up_by_runtime()
            }),
        }
        processes.retain(|process| !process.has_exited());
        Ok(processes)
    }

    /// Whether one of our own processes in this container has `argument`.
    pub(super) fn has_own_process_with(&self, argument: &str) -> io::Result<bool> {
        let mut own = all_processes()?;
        own.retain(|process| self.shares_container_with(process) && self.runs_own_binary(process));
        Ok(own.iter().any(|process| process.has_argument(argument)))
    }

    /// The first process of a PID namespace ignores SIGSTOP and SIGKILL from within it.
    pub(super) fn includes_first_process(&self) -> io::Result<bool> {
        Ok(self.list()?.iter().any(|process| process.0.pid == 1))
    }

    /// Why [`Self::stop`] would miss a process, if it would.
    pub(super) fn problem(&self) -> io::Result<Option<String>> {
        if self.includes_first_process()? {
            let problem =
                "it is PID 1, which ignores SIGSTOP; set shareProcessNamespace in the pod";
            return Ok(Some(problem.to_owned()));
        }
        Ok(self.list()?.iter().find(|process| process.is_protected()).map(|process| {
            format!(
                "its process {} ({:?}) runs as another user; run all of its processes as one user",
                process.0.pid, process.0.comm
            )
        }))
    }

    /// Stops every process, and returns them. Returns `None` if one still runs after `limit`.
    ///
    /// A process may fork until it has stopped, so this lists them until none runs. One list can miss
    /// the child of a process that exits meanwhile, so two in a row must agree.
    pub(super) fn stop(&self, limit: Duration) -> io::Result<Option<Vec<Process>>> {
        let began = Instant::now();
        let mut were_all_stopped = false;
        loop {
            let is_past_limit = began.elapsed() > limit;
            let processes = self.list()?;
            let running: Vec<_> = processes.iter().filter(|process| process.can_run()).collect();
            if running.is_empty() {
                if were_all_stopped {
                    return Ok(Some(processes));
                }
                were_all_stopped = true;
                continue;
            }
            if is_past_limit {
                return Ok(None);
            }
            were_all_stopped = false;
            // A thread in vfork() takes no signal until its child has called exec(). If that child is
            // stopped first, the parent's other threads may never be.
            let running_pids: HashSet<i32> = running.iter().map(|process| process.0.pid).collect();
            for process in running {
                if !running_pids.contains(&process.0.ppid) || began.elapsed() > PARENT_WAIT {
                    process.signal(Signal::STOP);
                }
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Children come first, so that no parent sees a child that is stopped.
    pub(super) fn resume(&self) -> io::Result<()> {
        for process in self.list()?.iter().rev() {
            process.signal(Signal::CONT);
        }
        Ok(())
    }

    /// Returns once every process has been sent SIGKILL, after which it runs none of its code.
    ///
    /// Children come first: when a parent dies, the kernel may send its stopped children SIGCONT.
    pub(crate) fn kill(&self) -> io::Result<()> {
        let mut killed = HashSet::new();
        let mut lists_with_no_new_process = 0;
        while lists_with_no_new_process < 2 {
            lists_with_no_new_process += 1;
            for process in self.list()?.iter().rev() {
                if killed.insert(process.id()) {
                    process.signal(Signal::KILL);
                    lists_with_no_new_process = 0;
                }
            }
        }
        Ok(())
    }

    fn shares_container_with(&self, process: &Process) -> bool {
        let Self::Container { cgroups, .. } = self else { return false };
        fs::read(process.file("cgroup")).is_ok_and(|theirs| theirs == *cgroups)
    }

    fn runs_own_binary(&self, process: &Process) -> bool {
        let Self::Container { own_binary, .. } = self else { return false };
        fs::read_link(process.file("exe")).is_ok_and(|theirs| theirs == *own_binary)
    }
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        Stat::from_file(format!("/proc/{pid}/stat")).ok().map(Self)
    }

    /// The same process as it is now, unless it has exited.
    pub(super) fn refresh(&self) -> Option<Self> {
        Self::read(self.0.pid).filter(|now| now.id() == self.id() && !now.has_exited())
    }

    /// Whether it may run its own code before it gets SIGCONT.
    pub(super) fn can_run(&self) -> bool {
        // A single thread takes a pending signal before it returns to its own code.
        let is_about_to_stop = || self.0.num_threads == 1 && self.has_pending(Signal::STOP);
        !self.is_stopped() && !is_about_to_stop() && !self.is_protected()
    }

    /// Before its first thread stops, the kernel has interrupted all the others.
    pub(super) fn is_stopped(&self) -> bool {
        let is_stopped = |thread: &Stat| matches!(thread.state, 'T' | 't');
        let threads = || fs::read_dir(self.file("task")).into_iter().flatten().flatten();
        let read = |thread: fs::DirEntry| Stat::from_file(thread.path().join("stat")).ok();
        is_stopped(&self.0) || threads().filter_map(read).any(|thread| is_stopped(&thread))
    }

    pub(super) fn has_pending(&self, signal: Signal) -> bool {
        let bit = 1 << (signal.as_raw() - 1);
        Status::from_file(self.file("status")).is_ok_and(|status| status.shdpnd & bit != 0)
    }

    /// The start time tells it from a later process with the same number.
    fn id(&self) -> (u64, i32) {
        (self.0.starttime, self.0.pid)
    }

    fn file(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.0.pid)
    }

    fn has_argument(&self, argument: &str) -> bool {
        let command_line = fs::read(self.file("cmdline")).unwrap_or_default();
        command_line.split(|&byte| byte == 0).any(|word| word == argument.as_bytes())
    }

    /// A process whose first thread has exited looks like a zombie while its other threads run.
    fn has_exited(&self) -> bool {
        matches!(self.0.state, 'Z' | 'X') && self.0.num_threads <= 1
    }

    /// The container runtime is preparing a probe or a `kubectl exec`. Its process has a parent
    /// outside the pod, and has not called exec() yet. Stopping it would block the runtime.
    fn is_being_set_up_by_runtime(&self) -> bool {
        self.0.ppid == 0 && self.0.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
    }

    /// We may not send it signals.
    fn is_protected(&self) -> bool {
        Pid::from_raw(self.0.pid).is_some_and(|pid| test_kill_process(pid) == Err(Errno::PERM))
    }

    /// It may have exited since it was listed, so an error is expected.
    fn signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.0.pid) {
            let _ = kill_process(pid, signal);
        }
    }
}

/// The children of this process that have exited, and have not been waited for.
pub(crate) fn zombie_children() -> io::Result<Vec<Pid>> {
    let mut zombies = all_processes()?;
    zombies.retain(|process| process.has_exited() && process.0.ppid == getpid().as_raw_pid());
    Ok(zombies.iter().filter_map(|process| Pid::from_raw(process.0.pid)).collect())
}

/// Makes this process the parent of each descendant whose own parent exits.
pub(crate) fn adopt_orphans() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    return Ok(rustix::process::set_child_subreaper(Some(getpid()))?);
    #[cfg(not(target_os = "linux"))]
    Err(io::Error::other("`writegate run` needs Linux; use `writegate proxy`"))
}

/// In the order in which they started.
fn all_processes() -> io::Result<Vec<Process>> {
    let mut processes = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let pid = entry?.file_name().to_str().and_then(|name| name.parse().ok());
        processes.extend(pid.and_then(Process::read));
    }
    processes.sort_by_key(Process::id);
    Ok(processes)
}

/// Those of `others` that descend from this process, one generation after the other.
fn descendants(mut others: Vec<Process>) -> Vec<Process> {
    let mut found = Vec::new();
    let mut parents = HashSet::from([getpid().as_raw_pid()]);
    while !parents.is_empty() {
        let children: Vec<_> =
            others.extract_if(.., |process| parents.contains(&process.0.ppid)).collect();
        parents = children.iter().map(|child| child.0.pid).collect();
        found.extend(children);
    }
    found
}
