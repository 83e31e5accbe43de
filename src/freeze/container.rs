//! The freezer in a pod. A postStart hook starts it inside the controller's container, so it runs
//! as the controller's user. It ends with that container's first process, and outlives any restart of the sidecar.

use std::{
    env,
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use super::{freezer::Freezer, own_container::OwnContainer, process::Process, processes::Scope};
use crate::support::signals;

/// The argument by which the freezer's process is started, and recognised.
pub(crate) const FREEZER_COMMAND: &str = "hold-deadline";

/// The postStart hook. It starts the freezer, and then runs the container's own hook if there is one.
pub(crate) fn start(own_hook: &[OsString]) -> io::Result<()> {
    // This error fails the hook, so the kubelet shows it and stops the container.
    first_process(&OwnContainer::find()?)?;
    // The runtime waits for the hook until its output is closed.
    let mut freezer = own_command(FREEZER_COMMAND)?;
    freezer.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    match own_hook.split_first() {
        Some((program, arguments)) => Err(Command::new(program).args(arguments).exec()),
        None => Ok(()),
    }
}

/// Runs until no process of the controller's is left.
pub(crate) async fn hold_deadline() -> io::Result<()> {
    signals::ignore_termination()?;
    let container = OwnContainer::find()?;
    let first_process = first_process(&container)?;
    // Without a shared PID namespace nothing can be killed, and the freezer only reports that.
    let _guard = if first_process.pid() == 1 {
        None
    } else {
        Some(own_command("guard")?.stdin(Stdio::piped()).spawn()?)
    };
    let binary = env::current_exe()?;
    let state_dir = binary.parent().ok_or(io::ErrorKind::NotFound)?;
    let mut freezer = Freezer::new(Scope::Container(container.into()), state_dir)?;
    freezer.try_signals(&first_process);
    loop {
        if !freezer.is_connected() {
            // The sidecar may be restarting. The next step then ends in time for another try.
            let _ = freezer.connect().await;
        }
        if let Err(reason) = freezer.step().await {
            freezer.kill(&reason).await;
            return Ok(());
        }
    }
}

/// Kills the controller when the freezer exits, which closes this process's standard input. Without
/// a freezer, the controller would run past its deadline, or stay stopped for ever.
pub(crate) fn guard() -> io::Result<()> {
    let scope = Scope::Container(OwnContainer::find()?.into());
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    scope.kill().map_err(io::Error::other)
}

fn first_process(container: &OwnContainer) -> io::Result<Process> {
    let missing = "the freezer cannot find the container's first process; if that has not exited, \
                   this runtime hides it, so remove writegate.io/freeze and use `writegate run`";
    container.first_process().cloned().ok_or_else(|| io::Error::other(missing))
}

/// Each of our processes has its own group, so that no signal to a group reaches two of them.
fn own_command(name: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["freezer", name]).process_group(0);
    Ok(command)
}
