//! A rate limiter that does not read the clock: its caller passes the time in.

use std::time::Duration;

use crate::support::clock::Instant;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenBucket {
    /// The time that one token takes to come back.
    interval: Duration,
    capacity: u32,
    /// When the bucket is full again if no more tokens are taken.
    full_at: Instant,
}

impl TokenBucket {
    /// A full bucket, or none if it would never refill.
    pub(crate) fn per_second(rate: f32, capacity: u32) -> Option<Self> {
        let interval = Duration::try_from_secs_f32(rate.recip()).ok()?;
        Some(Self::every(interval, capacity))
    }

    pub(crate) fn every(interval: Duration, capacity: u32) -> Self {
        Self { interval, capacity, full_at: Instant::ZERO }
    }

    /// When the next token is available, which may be in the past.
    pub(crate) fn ready_at(&self) -> Instant {
        // The first token is back this long before the last one.
        let time_to_fill = self.interval.saturating_mul(self.capacity.saturating_sub(1));
        let full_after = self.full_at - Instant::ZERO;
        Instant::ZERO + full_after.saturating_sub(time_to_fill)
    }

    pub(crate) fn is_ready(&self, now: Instant) -> bool {
        self.ready_at() <= now
    }

    /// Takes a token. If there is none, the next one is delayed instead.
    pub(crate) fn take(&mut self, now: Instant) {
        self.full_at = self.full_at.max(now) + self.interval;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allows_a_burst_and_then_the_rate() {
        let now = Instant::ZERO + Duration::from_secs(100);
        let mut bucket = TokenBucket::per_second(0.5, 3).unwrap();
        for _ in 0..3 {
            assert!(bucket.is_ready(now));
            bucket.take(now);
        }
        assert_eq!(bucket.ready_at(), now + Duration::from_secs(2));
        assert!(TokenBucket::per_second(0.0, 1).is_none());
    }
}
