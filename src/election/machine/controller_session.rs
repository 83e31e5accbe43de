//! Ties a controller's own election to ours: whether the controller leads,
//! whether it is still running, and which identities may not lead again yet.
//!
//! Call [`ControllerSession::sync`] after any change to the [`Election`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    deposed::Deposed,
    event::EndReason,
    lease_election::{Election, State},
    record::{Term, WriteFingerprint},
};
use crate::support::clock::Instant;

/// A controller in a crash loop has a new identity each time. Only the latest can still be alive.
const MAX_DEPOSED: usize = 16;

/// Where the identity in a controller's write stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Leader,
    Candidate,
    /// It led a term that has ended, and may not know that.
    Deposed,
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
    /// If the controller gave the term up, our last write to the Lease.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) left_as: Option<WriteFingerprint>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct ControllerSession {
    state: SessionState,
    /// The identities whose claims are refused. The latest comes first.
    deposed: Vec<(String, Deposed)>,
    last_term: Option<StoredTerm>,
    /// The last term ended by the controller's release, silence or hang-up.
    gave_up_last_term: bool,
    /// The identity of the last claim, whether or not it succeeded.
    last_claimant: Option<String>,
    /// The process that last claimed the Lease has exited. Its children may not have.
    has_hung_up: bool,
    /// The freezer has shown that this process, and every other of the controller's, is gone.
    has_exited: bool,
    /// The freezer has stopped the controller, so its silence means nothing.
    is_frozen: bool,
    /// The controller has watched Leases.
    watches_lease: bool,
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

/// The controller's last write to its Lease that named a holder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Heartbeat {
    pub(super) identity: String,
    /// Its `leaseDurationSeconds`.
    pub(super) lease_duration: Duration,
    pub(super) at: Instant,
}

impl ControllerSession {
    /// Continues from what the sidecar's previous process stored.
    pub(super) fn after_restart(stored: StoredTerm, now: Instant) -> Self {
        let heartbeat = Heartbeat {
            identity: stored.term.acquisition.holder.clone(),
            lease_duration: Duration::from_secs(stored.declared_seconds),
            at: now,
        };
        let ended = stored.ended;
        let mut session = Self {
            state: SessionState::Restarted(heartbeat, stored.term.clone()),
            gave_up_last_term: stored.left_as.is_some(),
            last_term: Some(stored),
            ..Self::default()
        };
        if ended {
            session.depose();
        }
        session
    }

    /// Whether the process that last claimed the Lease is known to have exited.
    pub(super) fn is_gone(&self) -> bool {
        self.has_hung_up || self.has_exited
    }

    pub(super) fn has_exited(&self) -> bool {
        self.has_exited
    }

    pub(super) fn last_term(&self) -> Option<&StoredTerm> {
        self.last_term.as_ref()
    }

    /// The last heartbeat, while the controller is to believe that it leads.
    pub(super) fn leader(&self) -> Option<&Heartbeat> {
        match &self.state {
            SessionState::Leading(heartbeat) | SessionState::Restarted(heartbeat, _) => {
                Some(heartbeat)
            }
            SessionState::Standby | SessionState::Claiming(_) => None,
        }
    }

    /// The duration in the last renewal of the last identity that was deposed.
    pub(super) fn last_declared(&self) -> Duration {
        self.deposed.first().map_or(Duration::ZERO, |(_, process)| process.give_up_time())
    }

    /// Whether the sidecar restarted in a term that the controller has not renewed since.
    pub(super) fn is_restarted(&self) -> bool {
        matches!(self.state, SessionState::Restarted(..))
    }

    /// Whether the controller has led, or has lately tried to, under `identity`.
    pub(super) fn has_used(&self, identity: &str) -> bool {
        self.last_holder() == Some(identity) || self.last_claimant.as_deref() == Some(identity)
    }

    /// Takes note of a write that names `identity` as the holder. That resumes its term after a
    /// restart, or begins the time for which a deposed identity is refused.
    pub(super) fn handle_identity(
        &mut self,
        identity: &str,
        election: &mut Election,
        now: Instant,
    ) -> Role {
        if matches!(&self.state, SessionState::Restarted(last, _) if last.identity == identity) {
            self.resume(election, now);
            self.sync(election, now);
        }
        if self.leader().is_some_and(|leader| leader.identity == identity) {
            return Role::Leader;
        }
        self.last_claimant = Some(identity.to_owned());
        // The controller gave its last term up or let it lapse, and nobody has led since. Its caches
        // have missed no rival's writes, so it may campaign again at once.
        let has_nobody_led = election.is_as_last_written() || election.has_deleted_lease();
        let may_go_on = (self.gave_up_last_term && has_nobody_led) || election.shows_own_claim();
        if may_go_on && self.last_holder() == Some(identity) {
            return Role::Candidate;
        }
        self.deposed.retain(|(_, process)| !process.has_given_up(now));
        match self.deposed.iter_mut().find(|(deposed, _)| deposed == identity) {
            Some((_, process)) => {
                process.note_refusal(now);
                Role::Deposed
            }
            None => Role::Candidate,
        }
    }

    /// The controller has read that a rival holds the Lease, which tells it as much as a refusal.
    pub(super) fn note_rival_shown(&mut self, now: Instant) {
        for (_, process) in &mut self.deposed {
            process.note_refusal(now);
        }
    }

    pub(super) fn note_renewal(&mut self, renewal: Heartbeat) {
        if let SessionState::Leading(heartbeat) = &mut self.state {
            *heartbeat = Heartbeat { at: heartbeat.at.max(renewal.at), ..renewal };
        }
    }

    /// The claim must be sent, or adopted, before the next [`Self::sync`].
    pub(super) fn begin_claim(&mut self, claim: Heartbeat, election: &mut Election) {
        election.declare_duration(Some(claim.lease_duration));
        self.has_hung_up = false;
        self.has_exited = false;
        self.state = SessionState::Claiming(claim);
    }

    /// The leading controller gives its Lease up.
    pub(super) fn release(&mut self, election: &mut Election, now: Instant) {
        if self.is_restarted() {
            self.resume(election, now);
            self.sync(election, now);
        }
        self.give_up(EndReason::Released, election, now);
    }

    pub(super) fn handle_hang_up(&mut self) {
        self.has_hung_up = true;
    }

    pub(super) fn handle_exit(&mut self) {
        self.has_exited = true;
    }

    pub(super) fn set_frozen(&mut self, is_frozen: bool) {
        self.is_frozen = is_frozen;
    }

    pub(super) fn note_watch(&mut self) {
        self.watches_lease = true;
    }

    /// The sidecar has not run for `duration`. That is not the controller's silence.
    pub(super) fn handle_stall(&mut self, duration: Duration) {
        if let SessionState::Leading(heartbeat)
        | SessionState::Restarted(heartbeat, _)
        | SessionState::Claiming(heartbeat) = &mut self.state
        {
            heartbeat.at = heartbeat.at + duration;
        }
    }

    /// When [`Self::sync`] next has something to do.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        Some(self.expiry()?.at)
    }

    /// Follows the election, and ends the term if the controller has stopped renewing.
    pub(super) fn sync(&mut self, election: &mut Election, now: Instant) {
        self.follow_election(election, now);
        // A frozen controller cannot make the renewal that resumes its term after our restart.
        if self.is_restarted() && self.is_frozen && !self.is_gone() {
            self.resume(election, now);
            self.follow_election(election, now);
        }
        // An elector that watches its Lease may renew only after an event, and an outage brings none.
        let awaits_event = self.watches_lease && election.is_failing();
        if let SessionState::Leading(heartbeat) = &mut self.state
            && (awaits_event || self.is_frozen)
        {
            heartbeat.at = heartbeat.at.max(now);
        }
        if let Some(expiry) = self.expiry()
            && expiry.at <= now
        {
            self.give_up(expiry.reason, election, now);
        }
        if self.is_gone() {
            // Only the process that held a term can be wrong about it, whatever its identity.
            self.deposed.clear();
            election.release_after_exit();
        }
        self.update_stored_term(election);
    }

    /// Begins or ends the controller's part in a term, if the election's term has begun or ended.
    fn follow_election(&mut self, election: &mut Election, now: Instant) {
        election.tick(now);
        if let Some(left_as) = self.last_term.as_ref().and_then(|stored| stored.left_as.clone()) {
            election.restore_last_written(left_as);
        }
        self.finish_claim(election, now);
        match &self.state {
            SessionState::Leading(_) if election.term().is_none() => self.depose(),
            SessionState::Restarted(_, term) if election.observed_end_of(term).is_some() => {
                self.depose();
            }
            _ => {}
        }
    }

    fn last_holder(&self) -> Option<&str> {
        self.last_term.as_ref().map(|stored| stored.term.acquisition.holder.as_str())
    }

    fn expiry(&self) -> Option<Expiry> {
        let heartbeat = self.leader()?;
        if self.is_gone() {
            return Some(Expiry { at: Instant::ZERO, reason: EndReason::ControllerDisconnected });
        }
        let at = heartbeat.at + heartbeat.lease_duration;
        Some(Expiry { at, reason: EndReason::ControllerSilent })
    }

    /// Takes up the term from before a restart. Its recovery deadline has kept running, so the
    /// election may end it at the next tick.
    fn resume(&mut self, election: &mut Election, now: Instant) {
        let SessionState::Restarted(heartbeat, term) = &self.state else { return };
        let stored = self.last_term.as_ref().and_then(|stored| stored.recovering_since);
        // A time in the future is from before a reboot.
        let since = stored.map_or(now, |since| now.min(Instant::ZERO + since));
        election.declare_duration(Some(heartbeat.lease_duration));
        election.resume(term.clone(), since, now);
        self.state = SessionState::Leading(Heartbeat { at: now, ..heartbeat.clone() });
    }

    /// Keeps in the stored term what the next process must know.
    fn update_stored_term(&mut self, election: &Election) {
        let Some(stored) = &mut self.last_term else { return };
        if let Some(term) = election.term() {
            stored.term.clone_from(term);
            stored.recovering_since = match election.state() {
                State::Recovering { since, .. } => Some(*since - Instant::ZERO),
                _ => None,
            };
        } else if self.gave_up_last_term {
            stored.left_as = election.last_written().cloned();
        }
    }

    /// Leaves [`SessionState::Claiming`] if the real claim has succeeded or failed.
    pub(super) fn finish_claim(&mut self, election: &mut Election, now: Instant) {
        let SessionState::Claiming(heartbeat) = self.state.clone() else { return };
        if election.is_writing() {
            return;
        }
        election.campaign(None);
        let Some(term) = election.term().cloned() else {
            // This claim may have become our last write, which then no longer shows that nobody has
            // led since the previous identity gave up.
            if self.last_holder() != Some(&heartbeat.identity) {
                self.gave_up_last_term = false;
            }
            election.forget_claim_unless_unique();
            election.declare_duration(None);
            self.state = SessionState::Standby;
            return;
        };
        self.last_term = Some(StoredTerm {
            term,
            declared_seconds: heartbeat.lease_duration.as_secs(),
            ended: false,
            recovering_since: None,
            left_as: None,
        });
        self.gave_up_last_term = false;
        self.deposed.retain(|(identity, _)| *identity != heartbeat.identity);
        self.state = SessionState::Leading(Heartbeat { at: now, ..heartbeat });
    }

    fn give_up(&mut self, reason: EndReason, election: &mut Election, now: Instant) {
        self.gave_up_last_term = self.leader().is_some();
        // If the Lease still shows the term from before the restart, its record is our last write.
        if self.is_restarted()
            && let Some(record) = election.record()
        {
            election.restore_last_written(record.fingerprint());
        }
        election.resign(reason, now);
        self.depose();
    }

    /// Ends the controller's part in its term.
    fn depose(&mut self) {
        if let Some(Heartbeat { identity, lease_duration, .. }) = self.leader().cloned() {
            self.deposed.insert(0, (identity, Deposed::new(lease_duration)));
            self.deposed.truncate(MAX_DEPOSED);
        }
        self.state = SessionState::Standby;
        if let Some(last_term) = &mut self.last_term {
            last_term.ended = true;
        }
    }
}

/// When a term ends if the controller does not write again, and why.
struct Expiry {
    at: Instant,
    reason: EndReason,
}
