//! The current time, as the machine is given it.

use k8s_openapi::jiff::Timestamp;

use crate::support::clock::Instant;

/// One moment on both clocks: `instant` for deadlines, `wall` for what is written to the cluster.
#[derive(Clone, Copy, Debug)]
pub(super) struct Now {
    pub(super) instant: Instant,
    pub(super) wall: Timestamp,
}

impl Now {
    pub(super) fn read() -> Self {
        Self { instant: Instant::now(), wall: Timestamp::now() }
    }
}
