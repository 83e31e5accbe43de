//! Runs the election on behalf of a controller that believes it is running its own.
//!
//! The controller is shown a free Lease only when the real one can be claimed, and its claim
//! succeeds only when the real claim does. From then on its renewals are answered here, and serve
//! as its heartbeat. Call [`ControllerSession::sync`] after anything that may have moved the [`Election`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Election, EndReason, State, Term};
use crate::support::clock::Instant;

/// A crash loop deposes one identity after another. Only the latest can still be alive.
const MAX_BANS: usize = 16;

/// A controller's write to its Lease that names a holder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LeaseWrite {
    pub(crate) identity: String,
    /// Its `leaseDurationSeconds`.
    pub(crate) declared: Duration,
    /// Tells the controller's connections apart.
    pub(crate) connection: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteOutcome {
    Accepted,
    /// The real claim is on its way. When [`ControllerSession::is_claiming`] turns false, [`ControllerSession::view`]
    /// tells how it went.
    Pending,
    /// The Lease is not to be had.
    Held,
    /// This identity led a term that has ended.
    Deposed,
}

/// How the Lease looks to the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum View<'a> {
    /// Held by the controller, under this identity.
    Own(&'a str),
    Free,
    Taken,
}

/// What must survive a restart of the sidecar.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoredTerm {
    #[serde(rename = "tenure")]
    pub(crate) term: Term,
    pub(crate) declared_seconds: u64,
    pub(crate) ended: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ControllerSession {
    state: SessionState,
    bans: Vec<DeposedIdentity>,
    memory: Option<StoredTerm>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum SessionState {
    /// Left by a bid for a vacant Lease.
    #[default]
    Empty,
    /// The sidecar restarted in this term. Left by the controller's next renewal, or its silence.
    Restored(Heartbeat, Term),
    /// Left when the real claim succeeds or fails.
    Claiming(Heartbeat),
    /// Left when the term ends.
    Leading(Heartbeat),
}

/// Keeps a deposed process out until it has run into its own renew deadline and exited.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct DeposedIdentity {
    identity: String,
    declared: Duration,
    /// Counts from its first bid after the term, since it may have been frozen until then.
    since: Option<Instant>,
}

/// The controller's signs of life.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Heartbeat {
    bid: LeaseWrite,
    at: Instant,
    longest_gap: Duration,
    /// The last two bids came on one connection, so this client does not hang up as a habit.
    keeps_alive: bool,
    hung_up: bool,
}

impl ControllerSession {
    /// Picks up where the sidecar's last process left off.
    pub(crate) fn recall(memory: StoredTerm, now: Instant) -> Self {
        let identity = memory.term.acquisition.holder.clone();
        let declared = Duration::from_secs(memory.declared_seconds);
        let bid = LeaseWrite { identity, declared, connection: u64::MAX };
        let heartbeat = Heartbeat { hung_up: true, ..Heartbeat::new(bid, now) };
        let (term, ended) = (memory.term.clone(), memory.ended);
        let mut session = Self {
            state: SessionState::Restored(heartbeat, term),
            bans: Vec::new(),
            memory: Some(memory),
        };
        if ended {
            session.depose();
        }
        session
    }

    pub(crate) fn memory(&self) -> Option<&StoredTerm> {
        self.memory.as_ref()
    }

    pub(crate) fn view(&self, election: &Election, now: Instant) -> View<'_> {
        match &self.state {
            SessionState::Leading(heartbeat) | SessionState::Restored(heartbeat, _) => {
                View::Own(&heartbeat.bid.identity)
            }
            SessionState::Empty if election.is_claimable(now) => View::Free,
            SessionState::Empty | SessionState::Claiming(_) => View::Taken,
        }
    }

    pub(crate) fn is_claiming(&self) -> bool {
        matches!(self.state, SessionState::Claiming(_))
    }

    /// Whether the controller leads and is, as far as we can tell, still running.
    pub(crate) fn is_present(&self) -> bool {
        matches!(&self.state, SessionState::Leading(heartbeat) if !heartbeat.is_gone())
    }

    pub(crate) fn bid(
        &mut self,
        election: &mut Election,
        now: Instant,
        bid: LeaseWrite,
    ) -> WriteOutcome {
        self.sync(election, now);
        if let Some(ban) = self.bans.iter_mut().find(|ban| ban.identity == bid.identity) {
            if now < *ban.since.get_or_insert(now) + ban.declared {
                return WriteOutcome::Deposed;
            }
            self.bans.retain(|ban| ban.identity != bid.identity);
        }
        match &mut self.state {
            SessionState::Leading(heartbeat) if heartbeat.bid.identity == bid.identity => {
                heartbeat.beat(bid, now);
                WriteOutcome::Accepted
            }
            SessionState::Restored(heartbeat, term) if heartbeat.bid.identity == bid.identity => {
                election.resume(term.clone(), now);
                self.state = SessionState::Leading(Heartbeat::new(bid, now));
                WriteOutcome::Accepted
            }
            SessionState::Empty if election.is_claimable(now) => {
                election.campaign(Some(bid.identity.clone()));
                self.state = SessionState::Claiming(Heartbeat::new(bid, now));
                WriteOutcome::Pending
            }
            _ => WriteOutcome::Held,
        }
    }

    /// The controller gives its Lease up. Returns whether it had one.
    pub(crate) fn release(&mut self, election: &mut Election, now: Instant) -> bool {
        self.sync(election, now);
        match &self.state {
            SessionState::Leading(_) => {}
            SessionState::Restored(_, term) => election.resume(term.clone(), now),
            SessionState::Empty | SessionState::Claiming(_) => return false,
        }
        election.resign(EndReason::Released, now);
        self.depose();
        true
    }

    pub(crate) fn hang_up(&mut self, connection: u64) {
        if let SessionState::Leading(heartbeat) | SessionState::Claiming(heartbeat) =
            &mut self.state
        {
            heartbeat.hung_up |= heartbeat.bid.connection == connection;
        }
    }

    /// When [`Self::sync`] next has something to do.
    pub(crate) fn wake_at(&self) -> Option<Instant> {
        match &self.state {
            SessionState::Leading(heartbeat) | SessionState::Restored(heartbeat, _) => {
                Some(heartbeat.expiry().0)
            }
            SessionState::Empty | SessionState::Claiming(_) => None,
        }
    }

    pub(crate) fn sync(&mut self, election: &mut Election, now: Instant) {
        election.tick(now);
        if let SessionState::Claiming(heartbeat) = &self.state {
            if let Some(term) = election.term().cloned() {
                let declared_seconds = heartbeat.bid.declared.as_secs();
                self.memory = Some(StoredTerm { term, declared_seconds, ended: false });
                self.state = SessionState::Leading(heartbeat.clone());
            } else if matches!(election.state(), State::Standby { .. })
                && (election.is_writing() || election.is_claimable(now))
            {
                return;
            } else {
                self.state = SessionState::Empty;
            }
            election.campaign(None);
        }
        match &self.state {
            SessionState::Leading(_) if election.term().is_none() => self.depose(),
            SessionState::Leading(heartbeat) | SessionState::Restored(heartbeat, _)
                if heartbeat.expiry().0 <= now =>
            {
                election.resign(heartbeat.expiry().1, now);
                self.depose();
            }
            _ => {}
        }
    }

    fn depose(&mut self) {
        if let SessionState::Leading(heartbeat) | SessionState::Restored(heartbeat, _) =
            std::mem::take(&mut self.state)
        {
            let LeaseWrite { identity, declared, .. } = heartbeat.bid;
            self.bans.insert(0, DeposedIdentity { identity, declared, since: None });
            self.bans.truncate(MAX_BANS);
        }
        if let Some(memory) = &mut self.memory {
            memory.ended = true;
        }
    }
}

impl Heartbeat {
    fn new(bid: LeaseWrite, at: Instant) -> Self {
        Self { bid, at, longest_gap: Duration::ZERO, keeps_alive: false, hung_up: false }
    }

    fn beat(&mut self, bid: LeaseWrite, now: Instant) {
        let longest_gap = self.longest_gap.max(now - self.at);
        let keeps_alive = self.bid.connection == bid.connection;
        *self = Self { longest_gap, keeps_alive, ..Self::new(bid, now) };
    }

    fn is_gone(&self) -> bool {
        self.hung_up && self.keeps_alive
    }

    /// When the controller's term ends, and why.
    fn expiry(&self) -> (Instant, EndReason) {
        let overdue = (2 * self.longest_gap).max(self.bid.declared / 4);
        if self.is_gone() && overdue < self.bid.declared {
            (self.at + overdue, EndReason::ControllerDisconnected)
        } else {
            (self.at + self.bid.declared, EndReason::ControllerSilent)
        }
    }
}
