//! All connections of the process, including those that no pool hands out any more.

use std::sync::{Arc, Mutex, Weak};

use super::connection::Connection;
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
