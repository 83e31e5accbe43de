//! The values of `renewTime` that we have sent. Any other in our term was written by somebody else.

use std::collections::VecDeque;

use crate::election::machine::record::{MICROS_PER_SECOND, WallMicros};

/// A write times out long before this many more have been sent.
const MAX_UNANSWERED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct RenewTimes {
    /// The last that the apiserver is known to have stored for us.
    stored: Option<WallMicros>,
    /// Those of the writes that may still commit, or may have.
    unanswered: VecDeque<WallMicros>,
    /// The time of this process's first request.
    started: Option<WallMicros>,
}

impl RenewTimes {
    pub(super) fn note_request(&mut self, wall: WallMicros) {
        self.started.get_or_insert(wall);
    }

    pub(super) fn note_sent(&mut self, renewed: WallMicros) {
        self.unanswered.push_front(renewed);
        self.unanswered.truncate(MAX_UNANSWERED);
    }

    /// Every write is conditional on the Lease's version, so no earlier one can commit now.
    pub(super) fn note_stored(&mut self, renewed: WallMicros) {
        self.stored = Some(renewed);
        self.unanswered.clear();
    }

    /// Within a term `renewTime` never goes back, unless etcd was restored.
    pub(super) fn is_before_stored(&self, renewed: WallMicros) -> bool {
        self.stored.is_some_and(|stored| renewed < stored)
    }

    pub(super) fn is_ours(&self, renewed: WallMicros) -> bool {
        let is_known = match self.stored {
            Some(stored) => renewed == stored,
            // After a restart, we know only that our previous process wrote before this one began.
            // An elector may round its time up to a whole second.
            None => self.started.is_none_or(|started| renewed <= started + MICROS_PER_SECOND),
        };
        is_known || self.unanswered.contains(&renewed)
    }
}
