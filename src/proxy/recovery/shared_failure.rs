//! After one request has failed, the next ones fail too for a moment.
//!
//! Many controllers record a failure in the object's status, and then wait for their next interval or
//! give up for good. Without a sidecar, an outage fails that record as well, so the work is tried
//! again. A record that we held and sent later would make the failure final.

use std::{collections::HashMap, time::Duration};

use super::Kind;
use crate::support::clock::Instant;

/// How long every request fails. A refusal does not extend this time, or it might never end.
const DURATION: Duration = Duration::from_secs(2);
/// How soon after a failure a controller is taken to record it.
const RECORDING_TIME: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub(super) struct SharedFailure {
    until: Instant,
    /// When a request was last refused that was not itself a write to a status.
    last_refusal: Instant,
    /// When the status of each object was last refused, by a hash of its path.
    status_refusals: HashMap<u64, Instant>,
}

impl SharedFailure {
    pub(super) fn begin(&mut self, now: Instant) {
        self.status_refusals.retain(|_, at| now < *at + RECORDING_TIME);
        self.until = now + DURATION;
    }

    /// Whether a request that arrives at `now` shares the failure. `path` returns a hash of its path.
    ///
    /// A request may be refused at the last moment, so writes to a status fail for a little longer. Some
    /// controllers also record the failure of such a write, by another to the same status.
    pub(super) fn includes(&self, kind: Kind, path: impl Fn() -> u64, now: Instant) -> bool {
        let is_recent = |at: &Instant| now < *at + RECORDING_TIME;
        match kind {
            Kind::Lease | Kind::Informer | Kind::TaintEviction => false,
            _ if now < self.until => true,
            Kind::Status if now < self.until + 2 * RECORDING_TIME => {
                is_recent(&self.last_refusal)
                    || self.status_refusals.get(&path()).is_some_and(is_recent)
            }
            _ => false,
        }
    }

    pub(super) fn note_refusal(&mut self, kind: Kind, path: u64, now: Instant) {
        match kind {
            _ if self.until + 2 * RECORDING_TIME <= now => {}
            Kind::Status => _ = self.status_refusals.insert(path, now),
            Kind::Event => {}
            _ => self.last_refusal = now,
        }
    }
}
