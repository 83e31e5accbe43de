//! All connections of the process, including those that no pool hands out any more.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
};

use tokio::time::Instant;

use super::{Upstream, connection::Connection};
use crate::support::sync::lock;

#[derive(Default)]
pub(super) struct Registry(Mutex<Connections>);

#[derive(Default)]
struct Connections {
    open: Vec<Weak<Connection>>,
    last_generation: u64,
}

impl Registry {
    /// `build` is given the new connection's generation.
    pub(super) fn register(&self, build: impl FnOnce(u64) -> Connection) -> Arc<Connection> {
        let mut connections = lock(&self.0);
        connections.last_generation += 1;
        let connection = Arc::new(build(connections.last_generation));
        connections.open.retain(|other| other.strong_count() > 0);
        connections.open.push(Arc::downgrade(&connection));
        connection
    }

    pub(super) fn last_generation(&self) -> u64 {
        lock(&self.0).last_generation
    }

    pub(super) fn open(&self) -> Vec<Arc<Connection>> {
        lock(&self.0).open.iter().filter_map(Weak::upgrade).collect()
    }
}

/// An apiserver on which a connection has failed. Behind a load balancer, all have one address.
pub(crate) struct FailedBackend {
    address: SocketAddr,
    failing_since: Instant,
    /// Later connections were made after the failure had been noticed.
    last_generation: u64,
}

impl Upstream {
    /// Has dials try other addresses first.
    pub(super) fn note_failure_of(&self, connection: &Connection, since: Instant) -> FailedBackend {
        self.dialer.resolver.avoid(connection.address);
        FailedBackend {
            address: connection.address,
            failing_since: since,
            last_generation: self.connections.last_generation(),
        }
    }

    /// Retires the connections that may lead to `backend` and that nothing checks, such as a
    /// standby's, or an HTTP/1.1 watch's. Call this once a connection is known to work.
    pub(crate) fn retire_unchecked_connections(&self, backend: &FailedBackend) {
        for connection in self.connections.open() {
            let may_lead_there = connection.address == backend.address
                && connection.generation <= backend.last_generation
                && !connection.has_answered_since(backend.failing_since);
            if may_lead_there && !connection.is_checked() {
                connection.retire();
            }
        }
    }
}
