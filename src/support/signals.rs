//! The signals that ask a process to exit.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Starts to listen for SIGTERM and SIGINT; the future resolves at the first of them.
pub(crate) fn termination() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
