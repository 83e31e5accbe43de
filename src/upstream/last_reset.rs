//! When the other end last dropped a connection without closing it in order.
//!
//! A load balancer that restarts, or a NAT that loses its table, drops all connections at once. If
//! no reset arrives, each of them looks healthy until something is next sent on it.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::endpoint::Io;
use crate::support::{resets::InspectResets, sync::lock};

#[derive(Clone, Default)]
pub(super) struct LastReset(Arc<Mutex<Option<Instant>>>);

impl LastReset {
    pub(super) fn at(&self) -> Option<Instant> {
        *lock(&self.0)
    }

    /// `tls` is a connection after its handshake, so an end without TLS's closing alert counts too.
    pub(super) fn record_resets_of<T: Io>(&self, tls: T) -> impl Io + use<T> {
        let Self(last) = self.clone();
        InspectResets::new(tls, move |_| *lock(&last) = Some(Instant::now()))
    }
}
