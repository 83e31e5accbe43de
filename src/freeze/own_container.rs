//! Tells which processes are in the same container as this one.
//!
//! They are those in the cgroups of the container's first process, or below them. Our own cgroups
//! are not enough, because CRI-O may run hooks and probes in a child of the container's cgroup.

use std::{
    env, fs, io,
    path::{Component, Path, PathBuf},
};

use rustix::process::getpid;

use super::process::Process;

pub(crate) struct OwnContainer {
    /// The process with which the container started. `None` if it has exited, or is hidden from us.
    first_process: Option<Process>,
    /// Ours, and those of the first process.
    cgroups: Vec<Cgroups>,
    own_binary: PathBuf,
}

/// The content of `/proc/PID/cgroup`, which any user may read: a line for each hierarchy.
#[derive(Clone)]
struct Cgroups(String);

impl OwnContainer {
    pub(super) fn find() -> io::Result<Self> {
        let unreadable = || io::Error::other("cannot read this process's files; mount /proc");
        let this = Process::read(getpid().as_raw_pid()).ok_or_else(unreadable)?;
        let own_mount = this.first_mount().ok_or_else(unreadable)?;
        let own_cgroups = Cgroups::of(&this).ok_or_else(unreadable)?;
        // The cgroups above ours may belong to the node, but no process there has our mounts.
        let is_in_parent_cgroup = |process: &Process| {
            Cgroups::of(process).is_some_and(|theirs| theirs.contain(&own_cgroups))
                && process.first_mount().is_some_and(|mount| mount == own_mount)
        };
        let mut container = Self {
            first_process: None,
            cgroups: vec![own_cgroups.clone()],
            own_binary: env::current_exe()?,
        };
        let oldest = Process::all()?.into_iter().find(|process| {
            let is_inside = container.contains(process) || is_in_parent_cgroup(process);
            is_inside && !process.has_exited() && !container.runs_own_binary(process)
        });
        // A child of PID 1 is an orphan, which the first process has left behind.
        container.first_process = oldest.filter(|process| process.parent_pid() != 1);
        container.cgroups.extend(container.first_process.as_ref().and_then(Cgroups::of));
        Ok(container)
    }

    pub(super) fn first_process(&self) -> Option<&Process> {
        self.first_process.as_ref()
    }

    /// Whether `process` is in the container, and is neither ours nor the runtime's.
    pub(super) fn is_controllers(&self, process: &Process) -> bool {
        let is_first = self.first_process.as_ref().is_some_and(|first| first.id() == process.id());
        is_first
            || (self.contains(process)
                && !self.runs_own_binary(process)
                && !process.is_being_set_up_by_runtime())
    }

    /// Whether one of our own processes in this container has `argument`.
    pub(super) fn has_own_process_with(&self, argument: &str) -> io::Result<bool> {
        let mut own = Process::all()?;
        own.retain(|process| self.contains(process) && self.runs_own_binary(process));
        Ok(own.iter().any(|process| process.has_argument(argument)))
    }

    fn contains(&self, process: &Process) -> bool {
        let Some(theirs) = Cgroups::of(process) else { return false };
        self.cgroups.iter().any(|ours| ours.contain(&theirs))
    }

    fn runs_own_binary(&self, process: &Process) -> bool {
        fs::read_link(process.file("exe")).is_ok_and(|theirs| theirs == self.own_binary)
    }
}

impl Cgroups {
    fn of(process: &Process) -> Option<Self> {
        let bytes = fs::read(process.file("cgroup")).ok()?;
        Some(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Whether in each hierarchy `other` has the same cgroup, or one below it.
    fn contain(&self, other: &Self) -> bool {
        self.0.lines().all(|ours| other.0.lines().any(|theirs| is_at_or_below(theirs, ours)))
    }
}

/// Compares two lines such as `4:memory:/a/b`. A cgroup outside our cgroup namespace has `..` in it.
fn is_at_or_below(line: &str, ancestor: &str) -> bool {
    let rest = Path::new(line).strip_prefix(ancestor);
    rest.is_ok_and(|rest| !rest.components().any(|part| part == Component::ParentDir))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_contains_itself_and_its_children_but_no_neighbour() {
        for (ours, theirs, expected) in [
            ("0::/", "0::/", true),
            ("0::/", "0::/exec", true),
            ("0::/", "0::/../sidecar", false),
            ("0::/", "0::/..", false),
            ("0::/pod/a", "0::/pod/a/exec", true),
            ("0::/pod/a", "0::/pod/ab", false),
            ("0::/pod/a", "0::/pod", false),
            ("4:memory:/pod/a\n0::/", "4:memory:/pod/a\n0::/", true),
            ("4:memory:/pod/a\n0::/", "4:memory:/pod/b\n0::/", false),
        ] {
            let is_contained = Cgroups(ours.into()).contain(&Cgroups(theirs.into()));
            assert_eq!(is_contained, expected, "{ours:?} and {theirs:?}");
        }
    }
}
