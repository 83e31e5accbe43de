//! Decides which of a kubelet's heartbeats are written to its real Lease. It does no I/O.
//!
//! They are absorbed only while the leading detector is known to hear this node. When that ends, a
//! heartbeat is written at once. The detector relies on this: it declares a node dead if its
//! answers stop and no such heartbeat follows.

use std::time::Duration;

use crate::{
    nodes::probe::{ABSORB_PERIODS, Answer, Echo, Token},
    support::clock::Instant,
};

/// A kubelet sends a heartbeat every 10 s. After this long without one, the Lease is not renewed for it.
const MAX_HEARTBEAT_GAP: Duration = Duration::from_secs(25);
/// The apiserver is pinged after 10 s of silence. After this long, it counts as unreachable.
const MAX_CONTACT_GAP: Duration = Duration::from_secs(15);
/// While heartbeats are absorbed, one is written this often, to show that writing still works. The
/// random part keeps the nodes from all writing at once.
const MIN_REFRESH_PERIOD: Duration = Duration::from_secs(530);
const MAX_REFRESH_JITTER_SECONDS: u64 = 60;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The kubelet's own limit.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(7);

#[derive(Debug)]
pub(crate) struct Heartbeats {
    node: String,
    /// False with `--enable-node-lease=true`.
    may_absorb: bool,
    /// A token is this plus the time of its issue. It is random, so that the token of another node,
    /// or of an earlier process, means nothing here.
    token_offset: u64,
    probed_until: Instant,
    heartbeat_at: Option<Instant>,
    /// The kubelet's last two heartbeats were at most [`MAX_HEARTBEAT_GAP`] apart.
    is_regular: bool,
    contact_at: Instant,
    /// When one of the node's requests last failed in a way that a heartbeat might too.
    error_at: Instant,
    next_write: NextWrite,
    in_flight: Option<LeaseWrite>,
    last_success: Option<LeaseWrite>,
    failure: Option<Failure>,
}

/// In order of urgency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum NextWrite {
    NotNeeded,
    /// A heartbeat has been absorbed, or an answer has said `absorbing`, since the last write.
    WhenUnprobed,
    Now,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LeaseWrite {
    /// The Lease is to declare that it is renewed whenever the node is not probed.
    pub(crate) is_annotated: bool,
    /// The connection of the last write may have died unnoticed, or lead to a broken apiserver.
    pub(crate) may_need_new_connection: bool,
    sent_at: Instant,
}

/// Writes that have failed in a row.
#[derive(Clone, Copy, Debug)]
struct Failure {
    since: Instant,
    retry_at: Instant,
    retry_delay: Duration,
}

impl Heartbeats {
    pub(crate) fn new(node: String, may_absorb: bool, token_offset: u64) -> Self {
        Self {
            node,
            may_absorb,
            token_offset,
            probed_until: Instant::ZERO,
            heartbeat_at: None,
            is_regular: false,
            contact_at: Instant::ZERO,
            error_at: Instant::ZERO,
            next_write: NextWrite::NotNeeded,
            in_flight: None,
            last_success: None,
            failure: None,
        }
    }

    /// Records a heartbeat of the kubelet, and returns whether it is absorbed.
    pub(crate) fn note_heartbeat(&mut self, now: Instant) -> bool {
        self.is_regular = self.is_kubelet_alive(now);
        self.heartbeat_at = Some(now);
        let jitter = Duration::from_secs(self.token_offset % MAX_REFRESH_JITTER_SECONDS);
        let is_recent = |last: LeaseWrite| {
            last.is_annotated
                && self.error_at < last.sent_at
                && now - last.sent_at < MIN_REFRESH_PERIOD + jitter
        };
        let is_absorbed = self.is_absorbing(now) && self.last_success.is_some_and(is_recent);
        self.schedule_write(if is_absorbed { NextWrite::WhenUnprobed } else { NextWrite::Now });
        is_absorbed
    }

    /// Records an answer which suggests that the node's credentials or the apiserver do not work.
    /// The next heartbeat is then written, to find out.
    pub(crate) fn note_error(&mut self, at: Instant) {
        self.error_at = self.error_at.max(at);
    }

    /// Records that data arrived from the apiserver.
    pub(crate) fn note_contact(&mut self, at: Instant) {
        self.contact_at = self.contact_at.max(at);
    }

    pub(crate) fn answer_probe(&mut self, echo: Option<Echo>, now: Instant) -> Answer {
        if let Some(Echo { token, period }) = echo {
            let issued_at =
                Instant::ZERO + Duration::from_millis(token.0.wrapping_sub(self.token_offset));
            if issued_at <= now {
                self.probed_until = self.probed_until.max(issued_at + period * ABSORB_PERIODS);
            }
        }
        let millis_since = |time: Instant| (now - time).as_millis() as u64;
        let absorbing = self.is_absorbing(now);
        if absorbing {
            self.schedule_write(NextWrite::WhenUnprobed);
        }
        Answer {
            node: self.node.clone(),
            heartbeat_age_millis: self.heartbeat_at.map(millis_since),
            reaches_apiserver: self.reaches_apiserver(now),
            apiserver_lost_millis: self.apiserver_lost_at(now).map(millis_since),
            absorbing,
            token: Token(self.token_offset.wrapping_add(millis_since(Instant::ZERO))),
        }
    }

    pub(crate) fn is_absorbing(&self, now: Instant) -> bool {
        self.has_regular_heartbeats_to_absorb()
            && now < self.probed_until
            && self.is_kubelet_alive(now)
            && self.reaches_apiserver(now)
    }

    /// When to call [`Self::start_write`], unless there is other input first.
    pub(crate) fn next_write_at(&self, now: Instant) -> Option<Instant> {
        if self.in_flight.is_some() || !self.is_kubelet_alive(now) {
            return None;
        }
        match self.next_write {
            NextWrite::NotNeeded => None,
            NextWrite::WhenUnprobed => Some(self.probed_until),
            NextWrite::Now => Some(self.failure.map_or(now, |failure| failure.retry_at)),
        }
    }

    /// Returns a write if one is due. Its result must be passed to [`Self::finish_write`].
    pub(crate) fn start_write(&mut self, now: Instant) -> Option<LeaseWrite> {
        if now < self.next_write_at(now)? {
            return None;
        }
        let was_probed_since =
            |last: LeaseWrite| self.may_absorb && last.sent_at < self.probed_until;
        self.next_write = NextWrite::NotNeeded;
        self.in_flight = Some(LeaseWrite {
            is_annotated: self.has_regular_heartbeats_to_absorb(),
            may_need_new_connection: self.failure.is_some()
                || self.last_success.is_some_and(was_probed_since),
            sent_at: now,
        });
        self.in_flight
    }

    pub(crate) fn finish_write(&mut self, has_succeeded: bool, now: Instant) {
        let Some(write) = self.in_flight.take() else { return };
        if has_succeeded {
            self.last_success = Some(write);
            self.failure = None;
            self.note_contact(now);
            return;
        }
        let (since, retry_delay) = match self.failure {
            Some(earlier) => (earlier.since, MAX_RETRY_DELAY.min(earlier.retry_delay * 2)),
            None => (write.sent_at, MIN_RETRY_DELAY),
        };
        self.failure = Some(Failure { since, retry_at: now + retry_delay, retry_delay });
        self.schedule_write(NextWrite::Now);
    }

    fn schedule_write(&mut self, write: NextWrite) {
        self.next_write = self.next_write.max(write);
    }

    /// A kubelet with a very long Lease has no heartbeats to fall back on.
    fn has_regular_heartbeats_to_absorb(&self) -> bool {
        self.may_absorb && self.is_regular
    }

    fn is_kubelet_alive(&self, now: Instant) -> bool {
        self.heartbeat_at.is_some_and(|at| now - at <= MAX_HEARTBEAT_GAP)
    }

    fn reaches_apiserver(&self, now: Instant) -> bool {
        let writing_works = self.last_success.is_some() && self.failure.is_none();
        writing_works && now - self.contact_at < MAX_CONTACT_GAP
    }

    /// `None` if the apiserver is reachable, or has never been.
    fn apiserver_lost_at(&self, now: Instant) -> Option<Instant> {
        if self.last_success.is_none() || self.reaches_apiserver(now) {
            return None;
        }
        Some(self.contact_at.min(self.failure.map_or(now, |failure| failure.since)))
    }
}
