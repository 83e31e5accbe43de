//! The signals that ask a process to exit, and those that it passes on.

use std::io;

use futures::future::select_all;
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind, signal};

const FORWARDED: [Signal; 7] = [
    Signal::TERM,
    Signal::INT,
    Signal::HUP,
    Signal::QUIT,
    Signal::USR1,
    Signal::USR2,
    Signal::WINCH,
];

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

/// Keeps this process alive through all of the signals that [`Signals::to_forward`] listens for. The
/// programs that it starts are not affected.
pub(crate) fn ignore_termination() -> io::Result<()> {
    // Tokio's handlers stay installed when their listeners are dropped.
    Signals::to_forward().map(drop)
}

pub(crate) struct Signals(Vec<unix::Signal>);

impl Signals {
    /// Starts to listen for the signals by which users and service managers control a program.
    pub(crate) fn to_forward() -> io::Result<Self> {
        let listen = |kind: &Signal| signal(SignalKind::from_raw(kind.as_raw()));
        FORWARDED.iter().map(listen).collect::<io::Result<_>>().map(Self)
    }

    /// Cancel safe.
    pub(crate) async fn next(&mut self) -> Signal {
        let arrivals = self.0.iter_mut().map(|listener| Box::pin(listener.recv()));
        let (_, index, _) = select_all(arrivals).await;
        FORWARDED[index]
    }
}
