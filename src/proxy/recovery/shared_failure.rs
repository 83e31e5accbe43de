//! After one request has failed, the next ones fail too for a moment.
//!
//! Many controllers record a failure in the object's status, and then wait for their next interval or
//! give up for good. Without a sidecar, an outage fails that record as well, so the work is tried
//! again. A record that we held and sent later would make the failure final.
//!
//! Each refusal of ours is a failure too, and may come at the last moment. So the refusals end in steps,
//! and those of the requests that could record an earlier one end later:
//!
//! 1. Reads, creates and deletes are refused for [`DURATION`].
//! 2. Updates and patches are refused until [`RECORDING_TIME`] after the last of those.
//! 3. Writes to a status are refused until as long after the last of either.
//! 4. So are writes to one status after each other, since a controller may record even their failure.

use std::{collections::HashMap, time::Duration};

use super::Kind;
use crate::support::clock::Instant;

/// A refusal does not extend this time, or it might never end.
const DURATION: Duration = Duration::from_secs(2);
/// How soon after a failure a controller is taken to send the next request that records it. Tekton
/// took over a second on a busy machine.
const RECORDING_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct SharedFailure {
    first_step_ends: Instant,
    updates_fail_until: Instant,
    statuses_fail_until: Instant,
    /// The same for each status that has been refused, by a hash of its path.
    status_fails_until: HashMap<u64, Instant>,
}

impl SharedFailure {
    pub(super) fn begin(&mut self, now: Instant) {
        self.status_fails_until.retain(|_, until| now < *until);
        self.first_step_ends = now + DURATION;
    }

    /// Whether a request that arrives at `now` shares the failure. `path` returns a hash of its path.
    pub(super) fn includes(&self, kind: Kind, path: impl Fn() -> u64, now: Instant) -> bool {
        match kind {
            Kind::Lease | Kind::Informer | Kind::TaintEviction => false,
            _ if now < self.first_step_ends => true,
            Kind::Update => now < self.updates_fail_until,
            Kind::Status if now < self.last_step_ends() => {
                now < self.statuses_fail_until
                    || self.status_fails_until.get(&path()).is_some_and(|&until| now < until)
            }
            _ => false,
        }
    }

    pub(super) fn note_refusal(&mut self, kind: Kind, path: u64, now: Instant) {
        let recorded_by = now + RECORDING_TIME;
        match kind {
            Kind::Status if now < self.last_step_ends() => {
                self.status_fails_until.insert(path, recorded_by);
            }
            Kind::Update if self.includes(kind, || path, now) => {
                self.statuses_fail_until = recorded_by;
            }
            Kind::Delete | Kind::Start | Kind::Other if now < self.first_step_ends => {
                self.updates_fail_until = recorded_by;
                self.statuses_fail_until = recorded_by;
            }
            _ => {}
        }
    }

    /// Only a controller that retries without backing off is still refused by then.
    fn last_step_ends(&self) -> Instant {
        self.first_step_ends + 4 * RECORDING_TIME
    }
}
