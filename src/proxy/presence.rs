//! Notices when the controller has probably exited: all of its connections have closed, and it left
//! a watch open. A closed connection alone proves nothing, since clients close idle ones.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::watch;

use crate::{
    election::driver::ControllerTraffic,
    support::{clock::Instant, sync::lock},
};

/// The connections of a process that exits close within this time of each other.
const CLOSING_TIME: Duration = Duration::from_millis(500);

pub(super) struct Presence {
    traffic: watch::Sender<ControllerTraffic>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open_connections: usize,
    /// When a client last left a watch that had not ended.
    watch_abandoned_at: Option<Instant>,
}

/// Counts a connection as open until this is dropped.
pub(super) struct OpenConnection(Arc<Presence>);

/// If this is dropped before [`Self::note_end`], the client has left its watch open.
pub(super) struct ClientWatch {
    connection: Arc<OpenConnection>,
    has_ended: AtomicBool,
}

impl Presence {
    pub(super) fn new(traffic: watch::Sender<ControllerTraffic>) -> Arc<Self> {
        Arc::new(Self { traffic, state: Mutex::default() })
    }

    pub(super) fn connect(self: &Arc<Self>) -> Arc<OpenConnection> {
        let mut state = lock(&self.state);
        state.open_connections += 1;
        self.traffic.send_if_modified(|traffic| traffic.hung_up_at.take().is_some());
        Arc::new(OpenConnection(self.clone()))
    }
}

impl OpenConnection {
    pub(super) fn begin_watch(self: &Arc<Self>) -> Arc<ClientWatch> {
        Arc::new(ClientWatch { connection: self.clone(), has_ended: AtomicBool::new(false) })
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.open_connections -= 1;
        let left_watch_open =
            state.watch_abandoned_at.is_some_and(|at| at.elapsed() < CLOSING_TIME);
        if state.open_connections == 0 && left_watch_open {
            self.0.traffic.send_modify(|traffic| {
                traffic.hung_up_at = Some(Instant::now());
                traffic.disconnects += 1;
            });
        }
    }
}

impl ClientWatch {
    /// The apiserver or the proxy has ended the watch.
    pub(super) fn note_end(&self) {
        self.has_ended.store(true, Relaxed);
    }
}

impl Drop for ClientWatch {
    fn drop(&mut self) {
        if !self.has_ended.load(Relaxed) {
            lock(&self.connection.0.state).watch_abandoned_at = Some(Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_closing_every_connection_with_a_watch_open_is_a_hang_up() {
        let (sender, traffic) = watch::channel(ControllerTraffic::default());
        let presence = Presence::new(sender);
        drop(presence.connect());
        presence.connect().begin_watch().note_end();
        assert!(traffic.borrow().hung_up_at.is_none());

        let other = presence.connect();
        drop(presence.connect().begin_watch());
        assert!(traffic.borrow().hung_up_at.is_none());
        drop(other);
        assert!(traffic.borrow().hung_up_at.is_some());

        let _reconnected = presence.connect();
        assert!(traffic.borrow().hung_up_at.is_none());
    }
}
