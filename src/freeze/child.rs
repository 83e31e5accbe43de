//! The freezer under `writegate run`. It is the program's parent and adopts the program's orphans, so
//! it can find all of its processes. It kills them when the sidecar exits.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, ExitCode, Stdio},
};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, getppid, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    freezer::{Freezer, KillReason, Step},
    process::Process,
    processes::{self, Scope},
};
use crate::support::signals;

/// Our own binary, even if its file has been replaced since we started.
pub(crate) const OWN_BINARY: &str = "/proc/self/exe";

/// Returns the program's exit status, as a shell would.
pub(crate) async fn supervise(state_dir: &Path, command_line: &[OsString]) -> io::Result<ExitCode> {
    signals::ignore_termination()?;
    processes::adopt_orphans()?;
    check_signals()?;
    let mut freezer = Freezer::new(Scope::Descendants, state_dir)?;
    freezer.connect().await?;
    let (status, reason) = match run_program(&mut freezer, command_line).await {
        Ok(status) => (status, KillReason::Exited),
        Err(reason) => (status_after(Signal::KILL.as_raw()), reason),
    };
    freezer.kill(&reason).await;
    // Wait for all that were killed, so that none is left when `writegate run` exits.
    while wait(WaitOptions::empty()).is_ok() {}
    Ok(status)
}

/// Tries the signals on a child that does nothing, before the program is started.
fn check_signals() -> io::Result<()> {
    let mut child = Command::new(OWN_BINARY).arg("--version").stdout(Stdio::null()).spawn()?;
    let process = Process::read(Pid::from_child(&child).as_raw_pid());
    let process = process.ok_or_else(|| io::Error::other("cannot read /proc; mount it"))?;
    let trial = process.try_signals().and_then(|()| process.signal(Signal::KILL));
    child.wait()?;
    trial.map_err(|failure| io::Error::other(format!("the program is not started: {failure}")))
}

/// The exit status by which a shell shows that `signal` has ended a program.
pub(crate) fn status_after(signal: i32) -> ExitCode {
    ExitCode::from(128 + signal as u8)
}

/// Runs until the program's first process has exited, or the program must be killed.
async fn run_program(
    freezer: &mut Freezer,
    command_line: &[OsString],
) -> Result<ExitCode, KillReason> {
    let mut child_changes = signal(SignalKind::child())?;
    let mut is_start_ordered = false;
    let mut program = None;
    loop {
        if program.is_none() && is_start_ordered && freezer.allows_running() {
            program = Some(start(command_line)?);
        }
        let step = tokio::select! {
            step = freezer.step() => step?,
            _ = child_changes.recv() => Step::Nothing,
        };
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if Some(pid) == program {
                return Ok(exit_code(status));
            }
        }
        match (step, program) {
            (Step::Disconnected, _) => return Err(KillReason::SidecarExited),
            (Step::Start, _) => is_start_ordered = true,
            (Step::Signal(signal), Some(program)) => _ = kill_process(program, signal),
            (Step::Signal(Signal::TERM | Signal::INT), None) => return Ok(ExitCode::SUCCESS),
            (Step::Signal(_) | Step::Nothing, _) => {}
        }
    }
}

/// The program has its own process group. So Ctrl-C reaches it only once, through the sidecar, and
/// the kernel does not continue it when the sidecar's group loses its parent.
fn start(command_line: &[OsString]) -> io::Result<Pid> {
    let mut command = Command::new(OWN_BINARY);
    command.args(["freezer", "exec", &getpid().as_raw_pid().to_string(), "--"]).args(command_line);
    // Outside the terminal's foreground group, a read from it would stop the program.
    if io::stdin().is_terminal() {
        command.stdin(Stdio::null());
    }
    Ok(Pid::from_child(&command.process_group(0).spawn()?))
}

fn exit_code(status: WaitStatus) -> ExitCode {
    match (status.exit_status(), status.terminating_signal()) {
        (Some(code), _) => ExitCode::from(code as u8),
        (None, Some(signal)) => status_after(signal),
        (None, None) => ExitCode::FAILURE,
    }
}

/// Becomes the program, which the kernel then kills if the freezer dies. That covers the case in which
/// the sidecar and the freezer are killed together. Returns only if the program cannot be run.
pub(crate) fn exec(freezer: i32, command_line: &[OsString]) -> ExitCode {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    let has_freezer = getppid() == Pid::from_raw(freezer);
    let Some((program, arguments)) = command_line.split_first().filter(|_| has_freezer) else {
        return ExitCode::FAILURE;
    };
    let error = Command::new(program).args(arguments).exec();
    eprintln!("error: cannot run {program:?}: {error}; check the program's name after `--`");
    // A shell uses the same two statuses.
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
