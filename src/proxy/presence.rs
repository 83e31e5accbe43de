//! Notices from its connections that the controller has exited.
//!
//! A Lease is released on that, so the sign must be one that no running process gives. Clients close
//! idle connections, stop their watches, and run as a series of short-lived commands. But only an
//! exit ends the one HTTP/2 connection that carries both a client's renewals and its watches without
//! TLS's closing alert.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    election::{elections::Elections, machine::Notice},
    k8s::lease::LeaseName,
    support::{clock::Instant, server::AbruptEnd, sync::lock},
};

/// The watches and connections of a process that exits end within this time of each other.
const CLOSING_TIME: Duration = Duration::from_millis(500);

pub(super) struct Presence {
    elections: Option<Elections>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    connections_made: u64,
    open_connections: usize,
    /// When a client last left a watch that had not ended, on any connection.
    watch_abandoned_at: Option<Instant>,
    last_writers: BTreeMap<LeaseName, Writer>,
}

/// The open connection that carried the last successful write to a Lease.
struct Writer {
    connection: u64,
    /// It carried the write before that too. A command may claim a Lease for its caller, and exit.
    has_renewed: bool,
}

/// Counts a connection as open until this is dropped.
pub(super) struct OpenConnection {
    presence: Arc<Presence>,
    number: u64,
    end: AbruptEnd,
    watch_abandoned_at: Mutex<Option<Instant>>,
}

/// If this is dropped before [`Self::note_end`], the client has left its watch open.
pub(super) struct ClientWatch {
    connection: Arc<OpenConnection>,
    has_ended: AtomicBool,
}

impl Presence {
    pub(super) fn new(elections: Option<Elections>) -> Arc<Self> {
        Arc::new(Self { elections, state: Mutex::default() })
    }

    pub(super) fn connect(self: &Arc<Self>, end: AbruptEnd) -> Arc<OpenConnection> {
        let mut state = lock(&self.state);
        state.open_connections += 1;
        state.connections_made += 1;
        Arc::new(OpenConnection {
            presence: self.clone(),
            number: state.connections_made,
            end,
            watch_abandoned_at: Mutex::default(),
        })
    }
}

impl OpenConnection {
    pub(super) fn begin_watch(self: &Arc<Self>) -> Arc<ClientWatch> {
        Arc::new(ClientWatch { connection: self.clone(), has_ended: AtomicBool::new(false) })
    }

    /// A write to a named or adopted Lease has succeeded. If the client has presented a certificate,
    /// its connection proves nothing: client-go drops it without an alert when that is renewed.
    pub(super) fn note_lease_write(&self, lease: &LeaseName, has_certificate: bool) {
        let writers = &mut lock(&self.presence.state).last_writers;
        let has_written = writers.get(lease).is_some_and(|last| last.connection == self.number);
        let has_renewed = has_written && !has_certificate;
        writers.insert(lease.clone(), Writer { connection: self.number, has_renewed });
    }

    /// Counts the connection as closed, and returns the Leases whose holder has exited.
    fn close(&self, state: &mut State) -> Vec<LeaseName> {
        state.open_connections -= 1;
        let has_exited = self.end.has_happened() && is_recent(*lock(&self.watch_abandoned_at));
        let written = state.last_writers.extract_if(.., |_, last| last.connection == self.number);
        written.filter(|(_, last)| has_exited && last.has_renewed).map(|(lease, _)| lease).collect()
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        let Some(elections) = &self.presence.elections else { return };
        let mut state = lock(&self.presence.state);
        for lease in self.close(&mut state).iter().filter_map(|name| elections.lease(name)) {
            lease.notify(Notice::ControllerHungUp);
        }
        // Clients of every kind close all connections when they exit. A running one may do so too,
        // so this sign serves only drills and warnings, and releases no Lease.
        if state.open_connections == 0
            && let Some(watch_abandoned_at) = state.watch_abandoned_at
        {
            elections.restart_causes.note_disconnect(watch_abandoned_at);
            if is_recent(state.watch_abandoned_at) {
                elections.traffic.send_modify(|traffic| traffic.disconnects += 1);
            }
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
            let now = Some(Instant::now());
            *lock(&self.connection.watch_abandoned_at) = now;
            lock(&self.connection.presence.state).watch_abandoned_at = now;
        }
    }
}

fn is_recent(time: Option<Instant>) -> bool {
    time.is_some_and(|at| at.elapsed() < CLOSING_TIME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Write,
        WriteWithCertificate,
        WriteElsewhere,
        LeaveWatch,
        FinishWatch,
        EndAbruptly,
    }

    fn shows_exit(steps: &[Step]) -> bool {
        let lease: LeaseName = "a/b".parse().unwrap();
        let presence = Presence::new(None);
        let end = AbruptEnd::default();
        let connection = presence.connect(end.clone());
        let other = presence.connect(AbruptEnd::default());
        for step in steps {
            match step {
                Step::Write => connection.note_lease_write(&lease, false),
                Step::WriteWithCertificate => connection.note_lease_write(&lease, true),
                Step::WriteElsewhere => other.note_lease_write(&lease, false),
                Step::LeaveWatch => drop(connection.begin_watch()),
                Step::FinishWatch => connection.begin_watch().note_end(),
                Step::EndAbruptly => end.record(),
            }
        }
        connection.close(&mut lock(&presence.state)) == [lease]
    }

    #[test]
    fn only_the_abrupt_end_of_the_connection_with_renewals_and_a_watch_shows_an_exit() {
        use Step::*;
        assert!(shows_exit(&[Write, Write, LeaveWatch, EndAbruptly]));
        for steps in [
            &[Write, Write, LeaveWatch][..],
            &[Write, Write, FinishWatch, EndAbruptly],
            &[Write, LeaveWatch, EndAbruptly],
            &[WriteElsewhere, WriteElsewhere, LeaveWatch, EndAbruptly],
            &[Write, Write, WriteElsewhere, LeaveWatch, EndAbruptly],
            &[WriteWithCertificate, WriteWithCertificate, LeaveWatch, EndAbruptly],
        ] {
            assert!(!shows_exit(steps), "a running process could do this: {steps:?}");
        }
    }
}
