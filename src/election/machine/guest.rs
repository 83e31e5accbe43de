//! Runs the election on behalf of a controller that believes it is running its own.
//!
//! The controller is shown a free Lease only when the real one can be claimed, and its claim
//! succeeds only when the real claim does. From then on its renewals are answered here, and serve
//! as its heartbeat. Call [`Guest::sync`] after anything that may have moved the [`Election`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Election, End, State, Tenure};
use crate::support::clock::Instant;

/// A crash loop deposes one identity after another. Only the latest can still be alive.
const MAX_BANS: usize = 16;

/// A controller's write to its Lease that names a holder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bid {
    pub(crate) identity: String,
    /// Its `leaseDurationSeconds`.
    pub(crate) declared: Duration,
    /// Tells the controller's connections apart.
    pub(crate) connection: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Accepted,
    /// The real claim is on its way. When [`Guest::is_claiming`] turns false, [`Guest::view`]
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
pub(crate) struct Memory {
    pub(crate) tenure: Tenure,
    pub(crate) declared_seconds: u64,
    pub(crate) ended: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Guest {
    seat: Seat,
    bans: Vec<Ban>,
    memory: Option<Memory>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum Seat {
    /// Left by a bid for a vacant Lease.
    #[default]
    Empty,
    /// The sidecar restarted in this term. Left by the controller's next renewal, or its silence.
    Dormant(Pulse, Tenure),
    /// Left when the real claim succeeds or fails.
    Claiming(Pulse),
    /// Left when the term ends.
    Seated(Pulse),
}

/// Keeps a deposed process out until it has run into its own renew deadline and exited.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Ban {
    identity: String,
    declared: Duration,
    /// Counts from its first bid after the term, since it may have been frozen until then.
    since: Option<Instant>,
}

/// The controller's signs of life.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pulse {
    bid: Bid,
    at: Instant,
    longest_gap: Duration,
    /// The last two bids came on one connection, so this client does not hang up as a habit.
    keeps_alive: bool,
    hung_up: bool,
}

impl Guest {
    /// Picks up where the sidecar's last process left off.
    pub(crate) fn recall(memory: Memory, now: Instant) -> Self {
        let identity = memory.tenure.term.holder.clone();
        let declared = Duration::from_secs(memory.declared_seconds);
        let bid = Bid { identity, declared, connection: u64::MAX };
        let pulse = Pulse { hung_up: true, ..Pulse::new(bid, now) };
        let (tenure, ended) = (memory.tenure.clone(), memory.ended);
        let mut guest =
            Self { seat: Seat::Dormant(pulse, tenure), bans: Vec::new(), memory: Some(memory) };
        if ended {
            guest.depose();
        }
        guest
    }

    pub(crate) fn memory(&self) -> Option<&Memory> {
        self.memory.as_ref()
    }

    pub(crate) fn view(&self, election: &Election, now: Instant) -> View<'_> {
        match &self.seat {
            Seat::Seated(pulse) | Seat::Dormant(pulse, _) => View::Own(&pulse.bid.identity),
            Seat::Empty if election.is_vacant(now) => View::Free,
            Seat::Empty | Seat::Claiming(_) => View::Taken,
        }
    }

    pub(crate) fn is_claiming(&self) -> bool {
        matches!(self.seat, Seat::Claiming(_))
    }

    /// Whether the controller leads and is, as far as we can tell, still running.
    pub(crate) fn is_present(&self) -> bool {
        matches!(&self.seat, Seat::Seated(pulse) if !pulse.is_gone())
    }

    pub(crate) fn bid(&mut self, election: &mut Election, now: Instant, bid: Bid) -> Verdict {
        self.sync(election, now);
        if let Some(ban) = self.bans.iter_mut().find(|ban| ban.identity == bid.identity) {
            if now < *ban.since.get_or_insert(now) + ban.declared {
                return Verdict::Deposed;
            }
            self.bans.retain(|ban| ban.identity != bid.identity);
        }
        match &mut self.seat {
            Seat::Seated(pulse) if pulse.bid.identity == bid.identity => {
                pulse.beat(bid, now);
                Verdict::Accepted
            }
            Seat::Dormant(pulse, tenure) if pulse.bid.identity == bid.identity => {
                election.resume(tenure.clone(), now);
                self.seat = Seat::Seated(Pulse::new(bid, now));
                Verdict::Accepted
            }
            Seat::Empty if election.is_vacant(now) => {
                election.campaign(Some(bid.identity.clone()));
                self.seat = Seat::Claiming(Pulse::new(bid, now));
                Verdict::Pending
            }
            _ => Verdict::Held,
        }
    }

    /// The controller gives its Lease up. Returns whether it had one.
    pub(crate) fn release(&mut self, election: &mut Election, now: Instant) -> bool {
        self.sync(election, now);
        match &self.seat {
            Seat::Seated(_) => {}
            Seat::Dormant(_, tenure) => election.resume(tenure.clone(), now),
            Seat::Empty | Seat::Claiming(_) => return false,
        }
        election.resign(End::Released, now);
        self.depose();
        true
    }

    pub(crate) fn hang_up(&mut self, connection: u64) {
        if let Seat::Seated(pulse) | Seat::Claiming(pulse) = &mut self.seat {
            pulse.hung_up |= pulse.bid.connection == connection;
        }
    }

    /// When [`Self::sync`] next has something to do.
    pub(crate) fn wake_at(&self) -> Option<Instant> {
        match &self.seat {
            Seat::Seated(pulse) | Seat::Dormant(pulse, _) => Some(pulse.expiry().0),
            Seat::Empty | Seat::Claiming(_) => None,
        }
    }

    pub(crate) fn sync(&mut self, election: &mut Election, now: Instant) {
        election.tick(now);
        if let Seat::Claiming(pulse) = &self.seat {
            if let Some(tenure) = election.tenure().cloned() {
                let declared_seconds = pulse.bid.declared.as_secs();
                self.memory = Some(Memory { tenure, declared_seconds, ended: false });
                self.seat = Seat::Seated(pulse.clone());
            } else if matches!(election.state(), State::Standby { .. })
                && (election.is_writing() || election.is_vacant(now))
            {
                return;
            } else {
                self.seat = Seat::Empty;
            }
            election.campaign(None);
        }
        match &self.seat {
            Seat::Seated(_) if election.tenure().is_none() => self.depose(),
            Seat::Seated(pulse) | Seat::Dormant(pulse, _) if pulse.expiry().0 <= now => {
                election.resign(pulse.expiry().1, now);
                self.depose();
            }
            _ => {}
        }
    }

    fn depose(&mut self) {
        if let Seat::Seated(pulse) | Seat::Dormant(pulse, _) = std::mem::take(&mut self.seat) {
            let Bid { identity, declared, .. } = pulse.bid;
            self.bans.insert(0, Ban { identity, declared, since: None });
            self.bans.truncate(MAX_BANS);
        }
        if let Some(memory) = &mut self.memory {
            memory.ended = true;
        }
    }
}

impl Pulse {
    fn new(bid: Bid, at: Instant) -> Self {
        Self { bid, at, longest_gap: Duration::ZERO, keeps_alive: false, hung_up: false }
    }

    fn beat(&mut self, bid: Bid, now: Instant) {
        let longest_gap = self.longest_gap.max(now - self.at);
        let keeps_alive = self.bid.connection == bid.connection;
        *self = Self { longest_gap, keeps_alive, ..Self::new(bid, now) };
    }

    fn is_gone(&self) -> bool {
        self.hung_up && self.keeps_alive
    }

    /// When the controller's term ends, and why.
    fn expiry(&self) -> (Instant, End) {
        let overdue = (2 * self.longest_gap).max(self.bid.declared / 4);
        if self.is_gone() && overdue < self.bid.declared {
            (self.at + overdue, End::HungUp)
        } else {
            (self.at + self.bid.declared, End::Silent)
        }
    }
}
