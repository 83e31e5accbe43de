//! The election's three durations, checked together, and every bound that follows from them.

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

/// How long a holder that cannot renew keeps trying, with its gate closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Recovery {
    Off,
    Within(Duration),
    Unlimited,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum UnsafeTimings {
    #[error("--leader-elect-retry-period is zero; set it to a positive duration such as 2s")]
    RetryPeriod,
    #[error(
        "--leader-elect-renew-deadline ({0:?}) must be more than 1.2 times \
         --leader-elect-retry-period ({1:?}); raise the first or lower the second"
    )]
    RenewDeadline(Duration, Duration),
    #[error(
        "--leader-elect-lease-duration ({0:?}) must be at least 1s more than \
         --leader-elect-renew-deadline ({1:?}), or a rival could lead while the gate is still \
         open; raise the first or lower the second"
    )]
    LeaseDuration(Duration, Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Timings {
    lease_duration: Duration,
    renew_deadline: Duration,
    retry_period: Duration,
    recovery: Recovery,
}

impl Timings {
    pub(crate) fn new(
        lease_duration: Duration,
        renew_deadline: Duration,
        retry_period: Duration,
        recovery: Recovery,
    ) -> Result<Self, UnsafeTimings> {
        if retry_period.is_zero() {
            return Err(UnsafeTimings::RetryPeriod);
        }
        if renew_deadline * 5 <= retry_period * 6 {
            return Err(UnsafeTimings::RenewDeadline(renew_deadline, retry_period));
        }
        if lease_duration < renew_deadline + SECOND {
            return Err(UnsafeTimings::LeaseDuration(lease_duration, renew_deadline));
        }
        // A Lease holds whole seconds, and only rounding up is safe.
        let lease_duration = Duration::from_secs_f64(lease_duration.as_secs_f64().ceil());
        Ok(Self { lease_duration, renew_deadline, retry_period, recovery })
    }

    pub(crate) fn lease_duration(&self) -> Duration {
        self.lease_duration
    }

    pub(crate) fn renew_deadline(&self) -> Duration {
        self.renew_deadline
    }

    pub(crate) fn retry_period(&self) -> Duration {
        self.retry_period
    }

    pub(crate) fn recovery(&self) -> Recovery {
        self.recovery
    }

    /// How long one request for the Lease may take. It leaves time to retry before the gate closes.
    pub(crate) fn attempt_timeout(&self) -> Duration {
        self.renew_deadline / 2
    }

    /// The limit on each of the two steps after resigning: draining writes, and releasing the Lease.
    pub(crate) fn release_timeout(&self) -> Duration {
        self.attempt_timeout().min(5 * SECOND)
    }

    /// How long a release waits after a write whose outcome is unknown. If the Lease expired
    /// instead, such a write would have only the gap after the renew deadline in which to commit.
    pub(crate) fn release_delay(&self) -> Duration {
        (self.lease_duration - self.renew_deadline).min(5 * SECOND)
    }

    /// How long past the gate's deadline the kernel may retransmit a write for a sidecar that is
    /// stopped: half of the time from then until the earliest takeover, but at least the 250 ms
    /// that one retransmission takes.
    pub(crate) fn retransmit_overrun(&self) -> Duration {
        // client-go compares renewal times in whole seconds. It can miss a renewal within the same
        // second as the last, and then starts to count the lease duration up to a second early.
        let head_start = if self.retry_period < SECOND { SECOND } else { Duration::ZERO };
        let gap = self.lease_duration - self.renew_deadline - head_start;
        (gap / 2).max(Duration::from_millis(250))
    }

    /// How many renewals may succeed while reads fail, before we resign. They take one renew
    /// deadline, after which client-go would give up too.
    pub(super) fn max_renewals_without_reads(&self) -> u32 {
        self.renew_deadline.div_duration_f64(self.retry_period) as u32
    }

    /// How long to wait for a deposed controller to exit. It is slightly less than a lease
    /// duration, after which a new term can begin.
    pub(crate) fn deposed_controller_exit(&self) -> Duration {
        self.lease_duration - self.retry_period / 2
    }

    /// How long a restarted sidecar may keep the controller waiting while it reads the Lease.
    pub(super) fn first_read_wait(&self) -> Duration {
        self.attempt_timeout().min(SECOND)
    }

    /// A standby controller's GET is answered at once if our copy of the real Lease is this young.
    pub(super) fn fresh_read_age(&self) -> Duration {
        self.retry_period / 20
    }

    /// How long a standby controller's GET may wait for a fresh copy of the real Lease. It is just
    /// short of client-go's timeout for that call.
    pub(super) fn standby_read_wait(&self) -> Duration {
        self.attempt_timeout() * 9 / 10
    }

    /// An election that has begun no attempt for this long is stuck.
    pub(crate) fn stalled_after(&self) -> Duration {
        self.lease_duration + self.attempt_timeout() + self.retry_period
    }

    /// A standby that has not seen the Lease for this long has been through an outage.
    pub(super) fn out_of_contact_after(&self) -> Duration {
        (3 * self.retry_period).max(self.attempt_timeout())
    }

    /// How long a standby must have been able to see the holder fail to renew, if there has been an
    /// outage: enough for the holder to give up on a hung attempt and make two more.
    pub(super) fn holder_grace(&self) -> Duration {
        self.attempt_timeout() + 2 * self.retry_period
    }

    /// The pause between two terms. It outlasts a `Retry-After`, so that a write that was invited
    /// to retry in one term does not arrive in the next.
    pub(super) fn cooldown(&self) -> Duration {
        self.retry_period.max(2 * SECOND)
    }
}
