//! The freezer in a pod. A postStart hook starts it inside the controller's container, so it runs
//! as the controller's user, and ends with that container. It outlives any restart of the sidecar.

use std::{
    env,
    ffi::OsString,
    io,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use super::{freezer::Freezer, processes::Scope};
use crate::support::signals;

/// The argument by which the freezer's process is started, and recognised.
pub(crate) const FREEZER_COMMAND: &str = "hold-deadline";

/// The postStart hook. It starts the freezer, and then runs the container's own hook if there is one.
pub(crate) fn start(own_hook: &[OsString]) -> io::Result<()> {
    // The runtime waits for the hook until its output is closed.
    let mut freezer = own_command(FREEZER_COMMAND)?;
    freezer.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    match own_hook.split_first() {
        Some((program, arguments)) => Err(Command::new(program).args(arguments).exec()),
        None => Ok(()),
    }
}

/// Runs until it has killed the controller.
pub(crate) async fn hold_deadline() -> io::Result<()> {
    signals::ignore_termination()?;
    let scope = Scope::own_container()?;
    // Without a shared PID namespace nothing can be killed, and the freezer only reports that.
    let _guard = if scope.includes_first_process()? {
        None
    } else {
        Some(own_command("guard")?.stdin(Stdio::piped()).spawn()?)
    };
    let binary = env::current_exe()?;
    let state_dir = binary.parent().ok_or(io::ErrorKind::NotFound)?;
    let mut freezer = Freezer::new(scope, state_dir)?;
    loop {
        if !freezer.is_connected() {
            // The sidecar may be restarting. The next step then ends in time for another try.
            let _ = freezer.connect().await;
        }
        if let Err(reason) = freezer.step().await {
            return freezer.kill(&reason);
        }
    }
}

/// Kills the controller when the freezer exits, which closes this process's standard input. Without
/// a freezer, the controller would run past its deadline, or stay stopped for ever.
pub(crate) fn guard() -> io::Result<()> {
    let scope = Scope::own_container()?;
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    scope.kill()
}

/// Each of our processes has its own group, so that no signal to a group reaches two of them.
fn own_command(name: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["freezer", name]).process_group(0);
    Ok(command)
}
