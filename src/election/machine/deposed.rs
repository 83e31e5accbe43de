//! A process whose term has ended, and that may still believe that it leads.
//!
//! Until it has had time to give up, the controller's session refuses its claims. In automatic mode the
//! adoption refuses its writes too. That time cannot count from the end of the term, because the process
//! may have been stopped then.

use std::time::Duration;

use crate::support::clock::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Deposed {
    /// How long the process keeps trying once it has been refused.
    give_up_time: Duration,
    contact: Contact,
}

/// What has passed between the process and us since the term ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Contact {
    /// Nothing, so the process may be stopped.
    None { call_wait: Duration },
    /// It has sent a request of some kind. If no call on the Lease is refused within `call_wait` of
    /// the first, then the process is running and its elector is not.
    Running { since: Instant, call_wait: Duration },
    /// A call on the Lease has been refused.
    Refused { at: Instant },
}

impl Deposed {
    /// No elector keeps trying for longer than the `lease_duration` that it has declared.
    pub(super) fn new(lease_duration: Duration) -> Self {
        Self::calling_within(lease_duration, lease_duration)
    }

    /// A process whose elector, if it still has one, calls within `call_wait` of any other request.
    pub(super) fn calling_within(call_wait: Duration, lease_duration: Duration) -> Self {
        Self { give_up_time: lease_duration, contact: Contact::None { call_wait } }
    }

    /// A process that knows at `now` that its term is over.
    pub(super) fn informed(now: Instant) -> Self {
        Self { give_up_time: Duration::ZERO, contact: Contact::Refused { at: now } }
    }

    pub(super) fn give_up_time(&self) -> Duration {
        self.give_up_time
    }

    /// When the process no longer believes that it leads, if that is known yet.
    pub(super) fn gives_up_at(&self) -> Option<Instant> {
        match self.contact {
            Contact::None { .. } => None,
            Contact::Running { since, call_wait } => Some(since + call_wait),
            Contact::Refused { at } => Some(at + self.give_up_time),
        }
    }

    pub(super) fn has_given_up(&self, now: Instant) -> bool {
        self.gives_up_at().is_some_and(|at| at <= now)
    }

    /// The process has sent a request of any kind.
    pub(super) fn note_request(&mut self, at: Instant) {
        if let Contact::None { call_wait } = self.contact {
            self.contact = Contact::Running { since: at, call_wait };
        }
    }

    /// A call on the Lease has arrived, so the process's elector is running.
    pub(super) fn note_call(&mut self) {
        if let Contact::None { call_wait } | Contact::Running { call_wait, .. } = &mut self.contact
        {
            *call_wait = self.give_up_time;
        }
    }

    /// A call on the Lease has got an answer from which the process cannot conclude that it leads.
    pub(super) fn note_refusal(&mut self, now: Instant) {
        if !matches!(self.contact, Contact::Refused { .. }) {
            self.contact = Contact::Refused { at: now };
        }
    }

    /// If the sidecar did not run for `duration`, the process and its clock may not have either.
    pub(super) fn note_stall(&mut self, duration: Duration) {
        if let Contact::Running { since: at, .. } | Contact::Refused { at } = &mut self.contact {
            *at = *at + duration;
        }
    }
}
