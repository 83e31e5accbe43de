//! Whether the connections that carry reads and watches pass their health checks.

use std::{sync::Mutex, time::Duration};

use crate::support::{clock::Instant, sync::lock};

#[derive(Default)]
pub(crate) struct ReadHealth(Mutex<Rounds>);

#[derive(Default)]
struct Rounds {
    in_progress: Vec<Round>,
    /// When a round that was overdue last ended.
    recovered_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
struct Round {
    began: Instant,
    overdue_at: Instant,
}

/// A round of checks that has not passed yet.
pub(crate) struct PendingRound<'a> {
    health: &'a ReadHealth,
    round: Round,
}

impl ReadHealth {
    /// The round lasts until the result is dropped. Watches are suspect once it exceeds `limit`.
    pub(crate) fn begin_round(&self, limit: Duration) -> PendingRound<'_> {
        let began = Instant::now();
        let round = Round { began, overdue_at: began + limit };
        lock(&self.0).in_progress.push(round);
        PendingRound { health: self, round }
    }

    /// When the oldest round that has not passed began.
    pub(crate) fn unconfirmed_since(&self) -> Option<Instant> {
        lock(&self.0).in_progress.iter().map(|round| round.began).min()
    }

    /// Whether watches are suspect now, or were less than `time` ago.
    pub(crate) fn was_suspect_within(&self, time: Duration) -> bool {
        let rounds = lock(&self.0);
        let now = Instant::now();
        let is_suspect = rounds.in_progress.iter().any(|round| round.overdue_at <= now);
        is_suspect || rounds.recovered_at.is_some_and(|at| now - at < time)
    }
}

impl Drop for PendingRound<'_> {
    fn drop(&mut self) {
        let mut rounds = lock(&self.health.0);
        if let Some(index) = rounds.in_progress.iter().position(|round| *round == self.round) {
            rounds.in_progress.swap_remove(index);
        }
        let now = Instant::now();
        if self.round.overdue_at <= now {
            rounds.recovered_at = Some(now);
        }
    }
}
