//! Which connections each kind of request goes out on, and their health checks.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{join_all, select_all},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::admission::WriteGate;
use crate::{
    election::driver::LeaseHandle,
    k8s::lease::LeaseName,
    support::clock::Instant,
    upstream::{
        AuthenticateAs, CheckTimings, HealthChecker, Pool, SocketPolicy, Upstream, Windows,
    },
};

/// From this round trip on, a small HTTP/2 flow-control window makes a large list noticeably slower.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(10);
/// One connection has 100 streams, and one is kept for health checks. While these lists fit on one
/// connection, its flow-control window limits the memory that they take.
const MAX_HIGH_LATENCY_LISTS: usize = 99;
/// How many round trips a list waits for such a connection, before it makes do with a small window.
const LIST_DIAL_ROUND_TRIPS: u32 = 5;
/// Watches are suspect once a check of reads has taken this long, or half the renew deadline.
const MAX_ROUND_TIME: Duration = Duration::from_secs(5);
/// Checks after an error last this long at most, and are followed by a pause that is as long.
const CHECK_TIME_AFTER_ERROR: Duration = Duration::from_secs(8);
const OPEN_READS_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Pools {
    upstream: Arc<Upstream>,
    pub(super) reads: TrafficClass,
    /// Lists, if the round trip is long. These connections have large flow-control windows.
    pub(super) high_latency_lists: TrafficClass,
    /// Writes that the gate admitted, on sockets that it can reset.
    pub(super) gated_writes: TrafficClass,
    /// Writes that pass whether the gate is open or not.
    pub(super) exempt_writes: TrafficClass,
    open_high_latency_lists: Arc<Semaphore>,
}

/// The connections for one kind of traffic, with a pool for each [`AuthenticateAs`].
pub(super) struct TrafficClass {
    sidecar: Pool,
    caller: Pool,
    unauthenticated_caller: Pool,
}

impl TrafficClass {
    fn new(upstream: &Arc<Upstream>, windows: Windows) -> Self {
        let pool = |authenticate_as| Pool::new(upstream.clone(), authenticate_as, windows);
        Self {
            sidecar: pool(AuthenticateAs::Sidecar),
            caller: pool(AuthenticateAs::Caller),
            unauthenticated_caller: pool(AuthenticateAs::UnauthenticatedCaller),
        }
    }

    pub(super) fn pool(&self, authenticate_as: AuthenticateAs) -> &Pool {
        match authenticate_as {
            AuthenticateAs::Sidecar => &self.sidecar,
            AuthenticateAs::Caller => &self.caller,
            AuthenticateAs::UnauthenticatedCaller => &self.unauthenticated_caller,
        }
    }
}

impl Pools {
    pub(super) fn new(upstream: Arc<Upstream>) -> Self {
        Self {
            reads: TrafficClass::new(&upstream, Windows::SMALL_STREAMS),
            high_latency_lists: TrafficClass::new(&upstream, Windows::LARGE_STREAMS),
            gated_writes: TrafficClass::new(&upstream, Windows::SMALL_STREAMS),
            exempt_writes: TrafficClass::new(&upstream, Windows::SMALL_STREAMS),
            open_high_latency_lists: Arc::new(Semaphore::new(MAX_HIGH_LATENCY_LISTS)),
            upstream,
        }
    }

    /// Marks the pools for writes and lists as in use, so that the health checks dial them before
    /// the first such request.
    pub(super) fn expect_more_from(&self, authenticate_as: AuthenticateAs) {
        self.gated_writes.pool(authenticate_as).expect_requests();
        if self.is_round_trip_long() {
            self.high_latency_lists.pool(authenticate_as).expect_requests();
        }
    }

    /// Dials the connections for reads now. Without a sidecar, a standby's Lease calls would keep
    /// its connection open. We answer those calls locally, so nothing else would.
    pub(super) fn connect_ahead(&self, authenticate_as: AuthenticateAs) {
        self.expect_more_from(authenticate_as);
        self.reads.pool(authenticate_as).connect_ahead(&SocketPolicy::Ordinary);
        if self.is_round_trip_long() {
            self.high_latency_lists.pool(authenticate_as).connect_ahead(&SocketPolicy::Ordinary);
        }
    }

    /// A place among [`Self::high_latency_lists`], if a list would gain from one and can have one.
    pub(super) async fn open_high_latency_list(
        &self,
        authenticate_as: AuthenticateAs,
    ) -> Option<OwnedSemaphorePermit> {
        if !self.is_round_trip_long() {
            return None;
        }
        let place = self.open_high_latency_lists.clone().try_acquire_owned().ok()?;
        let connecting =
            self.high_latency_lists.pool(authenticate_as).stream(&SocketPolicy::Ordinary);
        let limit = self.upstream.round_trip.estimate() * LIST_DIAL_ROUND_TRIPS;
        let is_connected = matches!(timeout(limit, connecting).await, Ok(Ok(_)));
        is_connected.then_some(place)
    }

    /// Checks every pool that is in use, while the gate is open. A check reads `lease`.
    pub(super) async fn check_health(&self, gate: &WriteGate, lease: LeaseHandle) -> Infallible {
        let lease = &lease;
        let mut checks = Vec::new();
        for authenticate_as in [AuthenticateAs::Sidecar, AuthenticateAs::Caller] {
            checks.extend([
                self.check_reads(self.reads.pool(authenticate_as), lease).boxed(),
                self.check_reads(self.high_latency_lists.pool(authenticate_as), lease).boxed(),
                check_exempt_writes(self.exempt_writes.pool(authenticate_as), lease).boxed(),
            ]);
            if !gate.policy.audit {
                checks.push(
                    check_gated_writes(self.gated_writes.pool(authenticate_as), gate, lease)
                        .boxed(),
                );
            }
        }
        select_all(checks).await.0
    }

    /// For a kubelet, whose connections cannot be checked regularly: in a large cluster that would
    /// cost about as much as heartbeats. Without the proxy, it reconnects when its heartbeats fail.
    pub(super) async fn check_health_after_errors(&self, lease: &LeaseName) -> Infallible {
        let classes = [&self.reads, &self.high_latency_lists, &self.exempt_writes];
        let check = async |class: &TrafficClass| {
            let pool = class.pool(AuthenticateAs::Sidecar);
            let mut checker =
                HealthChecker::new(pool, lease.path(), CheckTimings::AFTER_ERROR, None);
            if checker.wait_until_checkable().now_or_never().is_some() {
                checker.run_round(&SocketPolicy::Ordinary).await;
            }
        };
        let mut checked_at = Instant::ZERO;
        loop {
            self.upstream.last_error.wait_for_one_after(checked_at).await;
            let _ = timeout(CHECK_TIME_AFTER_ERROR, join_all(classes.map(check))).await;
            checked_at = Instant::now();
            tokio::time::sleep(CHECK_TIME_AFTER_ERROR).await;
        }
    }

    /// A round that has begun goes on after the gate has closed, until it passes.
    async fn check_reads(&self, pool: &Pool, lease: &LeaseHandle) -> Infallible {
        let mut checker = checker(pool, lease);
        loop {
            checker.wait_until_checkable().await;
            lease.gate.open_period().await;
            tokio::select! {
                biased;
                () = checker.run_round(&SocketPolicy::Ordinary) => {}
                never = self.report_pending_round(pool, lease) => match never {},
            }
            checker.wait_for_next_round(&SocketPolicy::Ordinary).await;
        }
    }

    /// Reports reads as unconfirmed until it is dropped, but only once `pool` has any. A pool that
    /// was dialled ahead of need must not make us resign.
    async fn report_pending_round(&self, pool: &Pool, lease: &LeaseHandle) -> Infallible {
        while pool.open_reads.is_empty() {
            tokio::time::sleep(OPEN_READS_POLL_INTERVAL).await;
        }
        let limit = lease.timings().attempt_timeout().min(MAX_ROUND_TIME);
        let _round = self.upstream.read_health.begin_round(limit);
        std::future::pending().await
    }

    fn is_round_trip_long(&self) -> bool {
        self.upstream.round_trip.estimate() >= LONG_ROUND_TRIP
    }
}

async fn check_exempt_writes(pool: &Pool, lease: &LeaseHandle) -> Infallible {
    let mut checker = checker(pool, lease);
    loop {
        checker.wait_until_checkable().await;
        lease.gate.open_period().await;
        checker.run_round(&SocketPolicy::Ordinary).await;
        checker.wait_for_next_round(&SocketPolicy::Ordinary).await;
    }
}

/// These connections are reset when the gate closes, so each open period begins with a new one.
async fn check_gated_writes(pool: &Pool, gate: &WriteGate, lease: &LeaseHandle) -> Infallible {
    let mut checker = checker(pool, lease);
    loop {
        checker.wait_until_checkable().await;
        let policy = gate.socket_policy(gate.gate().open_period().await);
        let round = async {
            checker.run_round(&policy).await;
            checker.wait_for_next_round(&policy).await;
        };
        policy.while_open(round).await;
    }
}

fn checker<'a>(pool: &'a Pool, lease: &LeaseHandle) -> HealthChecker<'a> {
    let timings =
        CheckTimings::for_proxy(lease.timings().retry_period(), lease.timings().renew_deadline());
    HealthChecker::new(pool, lease.name.path(), timings, Some(lease.gate.clone()))
}
