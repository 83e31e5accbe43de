//! Ties a controller's own election to ours, for `--controller-lease`.
//!
//! The controller is shown a free Lease only when the real one can be claimed, and its claim
//! succeeds only when the real claim does. From then on its renewals are answered here, and tell
//! us that it is alive. Call [`ControllerSession::sync`] after any change to the [`Election`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    event::EndReason,
    lease_election::{Election, State},
    record::Term,
};
use crate::{k8s::lease::ConnectionId, support::clock::Instant};

/// A controller in a crash loop has a new identity each time. Only the latest can still be alive.
const MAX_DEPOSED: usize = 16;

/// A controller's write to its Lease that names a holder: a claim or a renewal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct LeaseWrite {
    pub(super) identity: String,
    /// Its `leaseDurationSeconds`.
    pub(super) lease_duration: Duration,
    pub(super) connection: ConnectionId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteOutcome {
    Accepted,
    /// The real claim is in flight. When [`ControllerSession::is_claiming`] turns false,
    /// [`ControllerSession::view`] tells how it went.
    Pending,
    /// The Lease cannot be claimed now.
    NotFree,
    /// This identity led a term that has ended.
    Deposed,
}

/// How the Lease looks to the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum View<'a> {
    /// Held by the controller, under this identity.
    Own(&'a str),
    Free,
    Taken,
}

/// The controller's last term, as kept in `term.json` across a restart of the sidecar.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoredTerm {
    /// The key in `term.json` stays as it is, so that files of earlier releases can be read.
    #[serde(rename = "tenure")]
    pub(crate) term: Term,
    pub(crate) declared_seconds: u64,
    pub(crate) ended: bool,
    /// While the term is in recovery, since when: the time from the machine's boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) recovering_since: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct ControllerSession {
    state: SessionState,
    /// The latest comes first.
    deposed: Vec<DeposedIdentity>,
    last_term: Option<StoredTerm>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
enum SessionState {
    /// Lasts until the controller writes to a Lease that can be claimed.
    #[default]
    Standby,
    /// Lasts until the real claim succeeds or fails.
    Claiming(Heartbeat),
    /// Lasts until the term ends.
    Leading(Heartbeat),
    /// The sidecar restarted in this term, and the controller has not renewed since. Lasts until
    /// its next renewal, its silence, or a read that shows the term to be over.
    Restarted(Heartbeat, Term),
}

/// An identity whose term has ended. Its writes are refused for as long as its process could take
/// to reach its own renew deadline and exit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct DeposedIdentity {
    identity: String,
    lease_duration: Duration,
    /// Refusals last one lease duration from here, and not from the end of the term, because the
    /// process may have been suspended in between.
    first_refused: Option<Instant>,
}

/// What the controller's writes to its Lease say about whether it is still running.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Heartbeat {
    identity: String,
    lease_duration: Duration,
    last_write: Instant,
    /// The longest time between two writes so far.
    longest_interval: Duration,
    /// The connection of the last write, while it is open.
    connection: Option<ConnectionId>,
    /// The last two writes came on one connection, so this client keeps its connections open.
    reuses_connection: bool,
}

impl ControllerSession {
    /// Continues from what the sidecar's previous process stored.
    pub(super) fn after_restart(stored: StoredTerm, now: Instant) -> Self {
        let heartbeat = Heartbeat {
            identity: stored.term.acquisition.holder.clone(),
            lease_duration: Duration::from_secs(stored.declared_seconds),
            last_write: now,
            longest_interval: Duration::ZERO,
            connection: None,
            reuses_connection: false,
        };
        let ended = stored.ended;
        let state = SessionState::Restarted(heartbeat, stored.term.clone());
        let mut session = Self { state, deposed: Vec::new(), last_term: Some(stored) };
        if ended {
            session.depose();
        }
        session
    }

    pub(super) fn last_term(&self) -> Option<&StoredTerm> {
        self.last_term.as_ref()
    }

    pub(super) fn view(&self, election: &Election, now: Instant) -> View<'_> {
        match &self.state {
            SessionState::Leading(heartbeat) | SessionState::Restarted(heartbeat, _) => {
                View::Own(&heartbeat.identity)
            }
            SessionState::Standby if election.is_claimable(now) => View::Free,
            SessionState::Standby | SessionState::Claiming(_) => View::Taken,
        }
    }

    pub(super) fn is_standby(&self) -> bool {
        matches!(self.state, SessionState::Standby)
    }

    pub(super) fn is_claiming(&self) -> bool {
        matches!(self.state, SessionState::Claiming(_))
    }

    /// Whether the sidecar restarted in a term that the controller has not renewed since.
    pub(super) fn is_restarted(&self) -> bool {
        matches!(self.state, SessionState::Restarted(..))
    }

    /// Whether the controller leads and is, as far as we can tell, still running.
    pub(super) fn is_leader_running(&self) -> bool {
        matches!(&self.state, SessionState::Leading(heartbeat) if !heartbeat.has_disconnected())
    }

    pub(super) fn handle_write(
        &mut self,
        election: &mut Election,
        now: Instant,
        write: LeaseWrite,
    ) -> WriteOutcome {
        self.sync(election, now);
        if matches!(&self.state, SessionState::Restarted(heartbeat, _) if heartbeat.identity == write.identity)
        {
            self.resume(election, now);
        }
        self.deposed.retain(|deposed| !deposed.has_expired(now));
        if let Some(deposed) = self.deposed.iter_mut().find(|d| d.identity == write.identity) {
            deposed.first_refused.get_or_insert(now);
            return WriteOutcome::Deposed;
        }
        match &mut self.state {
            SessionState::Leading(heartbeat) if heartbeat.identity == write.identity => {
                heartbeat.record(write, now);
                WriteOutcome::Accepted
            }
            SessionState::Standby if election.is_claimable(now) => {
                election.campaign(Some(write.identity.clone()));
                self.state = SessionState::Claiming(Heartbeat::first(write, now));
                WriteOutcome::Pending
            }
            _ => WriteOutcome::NotFree,
        }
    }

    /// The controller gives its Lease up. Returns whether it held it.
    pub(super) fn handle_release(&mut self, election: &mut Election, now: Instant) -> bool {
        self.sync(election, now);
        self.resume(election, now);
        if !matches!(self.state, SessionState::Leading(_)) {
            return false;
        }
        election.resign(EndReason::Released, now);
        self.depose();
        true
    }

    pub(super) fn handle_disconnect(&mut self, closed: ConnectionId) {
        if let SessionState::Leading(heartbeat) | SessionState::Claiming(heartbeat) =
            &mut self.state
            && heartbeat.connection == Some(closed)
        {
            heartbeat.connection = None;
        }
    }

    /// When [`Self::sync`] next has something to do.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        match &self.state {
            SessionState::Leading(heartbeat) | SessionState::Restarted(heartbeat, _) => {
                Some(heartbeat.expiry().at)
            }
            SessionState::Standby | SessionState::Claiming(_) => None,
        }
    }

    /// Follows the election, and ends the term if the controller has stopped renewing.
    pub(super) fn sync(&mut self, election: &mut Election, now: Instant) {
        election.tick(now);
        self.finish_claim(election, now);
        self.note_recovery(election);
        match &self.state {
            SessionState::Leading(_) if election.term().is_none() => self.depose(),
            SessionState::Restarted(_, term) if election.observed_end_of(term).is_some() => {
                self.depose();
            }
            SessionState::Leading(heartbeat) | SessionState::Restarted(heartbeat, _) => {
                let expiry = heartbeat.expiry();
                if expiry.at <= now {
                    election.resign(expiry.reason, now);
                    self.depose();
                }
            }
            SessionState::Standby | SessionState::Claiming(_) => {}
        }
    }

    /// Takes up the term from before a restart, if there is one. Its recovery deadline has kept
    /// running, and may depose the controller at once.
    fn resume(&mut self, election: &mut Election, now: Instant) {
        let SessionState::Restarted(heartbeat, term) = &self.state else { return };
        let stored = self.last_term.as_ref().and_then(|stored| stored.recovering_since);
        // A time in the future is from before a reboot.
        let since = stored.map_or(now, |since| now.min(Instant::ZERO + since));
        election.resume(term.clone(), since, now);
        self.state = SessionState::Leading(Heartbeat { last_write: now, ..heartbeat.clone() });
        self.sync(election, now);
    }

    /// Keeps the start of a recovery in the stored term, for the next process.
    fn note_recovery(&mut self, election: &Election) {
        let (SessionState::Leading(_), Some(stored)) = (&self.state, &mut self.last_term) else {
            return;
        };
        stored.recovering_since = match election.state() {
            State::Recovering { since, .. } => Some(*since - Instant::ZERO),
            _ => None,
        };
    }

    /// Leaves [`SessionState::Claiming`] if the real claim has succeeded or failed.
    fn finish_claim(&mut self, election: &mut Election, now: Instant) {
        let SessionState::Claiming(heartbeat) = &self.state else { return };
        let is_standby = matches!(election.state(), State::Standby { .. });
        if is_standby && (election.is_writing() || election.is_claimable(now)) {
            return;
        }
        self.state = match election.term() {
            Some(term) => {
                let declared_seconds = heartbeat.lease_duration.as_secs();
                self.last_term = Some(StoredTerm {
                    term: term.clone(),
                    declared_seconds,
                    ended: false,
                    recovering_since: None,
                });
                SessionState::Leading(heartbeat.clone())
            }
            None => SessionState::Standby,
        };
        election.campaign(None);
    }

    /// Ends the controller's part in its term.
    fn depose(&mut self) {
        if let SessionState::Leading(heartbeat) | SessionState::Restarted(heartbeat, _) =
            &self.state
        {
            let deposed = DeposedIdentity {
                identity: heartbeat.identity.clone(),
                lease_duration: heartbeat.lease_duration,
                first_refused: None,
            };
            self.deposed.insert(0, deposed);
            self.deposed.truncate(MAX_DEPOSED);
        }
        self.state = SessionState::Standby;
        if let Some(last_term) = &mut self.last_term {
            last_term.ended = true;
        }
    }
}

impl DeposedIdentity {
    fn has_expired(&self, now: Instant) -> bool {
        self.first_refused.is_some_and(|first| first + self.lease_duration <= now)
    }
}

/// When a term ends if the controller does not write again, and why.
struct Expiry {
    at: Instant,
    reason: EndReason,
}

impl Heartbeat {
    fn first(write: LeaseWrite, now: Instant) -> Self {
        Self {
            identity: write.identity,
            lease_duration: write.lease_duration,
            last_write: now,
            longest_interval: Duration::ZERO,
            connection: Some(write.connection),
            reuses_connection: false,
        }
    }

    fn record(&mut self, write: LeaseWrite, now: Instant) {
        let longest_interval = self.longest_interval.max(now - self.last_write);
        let reuses_connection = self.connection == Some(write.connection);
        *self = Self { longest_interval, reuses_connection, ..Self::first(write, now) };
    }

    /// A client that closes its connection after every call has not disconnected.
    fn has_disconnected(&self) -> bool {
        self.connection.is_none() && self.reuses_connection
    }

    /// A controller that has disconnected has probably exited, so it gets less time than it
    /// declared: two of its usual intervals, but at least a quarter of the declared duration.
    fn expiry(&self) -> Expiry {
        let shortened = (2 * self.longest_interval).max(self.lease_duration / 4);
        if self.has_disconnected() && shortened < self.lease_duration {
            Expiry { at: self.last_write + shortened, reason: EndReason::ControllerDisconnected }
        } else {
            Expiry {
                at: self.last_write + self.lease_duration,
                reason: EndReason::ControllerSilent,
            }
        }
    }
}
