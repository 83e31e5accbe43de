//! Which connections each kind of request goes out on, and their health checks.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures::{FutureExt, future::select_all};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::admission::WriteGate;
use crate::{
    election::driver::LeaseHandle,
    upstream::{HealthChecker, Identity, Pool, SocketPolicy, Upstream, Windows},
};

/// From this round trip on, the small window would make a large list noticeably slower.
const LONG_ROUND_TRIP: Duration = Duration::from_millis(10);
/// So few that they fit on one connection, whose window then limits the memory that they take.
const MAX_DISTANT_LISTS: usize = 99;

pub(super) struct Pools {
    upstream: Arc<Upstream>,
    pub(super) reads: TrafficClass,
    /// Lists, if the apiserver is far away. These connections have large windows.
    pub(super) distant_lists: TrafficClass,
    /// Writes that the gate admitted, on sockets that it can reset.
    pub(super) gated_writes: TrafficClass,
    /// Writes that pass whether the gate is open or not.
    pub(super) exempt_writes: TrafficClass,
    open_distant_lists: Arc<Semaphore>,
}

/// The connections for one kind of traffic, with a pool for each [`Identity`].
pub(super) struct TrafficClass {
    sidecar: Pool,
    caller: Pool,
    unauthenticated_caller: Pool,
}

impl TrafficClass {
    fn new(upstream: &Arc<Upstream>, windows: Windows) -> Self {
        let pool = |identity| Pool::new(upstream.clone(), identity, windows);
        Self {
            sidecar: pool(Identity::Sidecar),
            caller: pool(Identity::Caller),
            unauthenticated_caller: pool(Identity::UnauthenticatedCaller),
        }
    }

    pub(super) fn pool(&self, identity: Identity) -> &Pool {
        match identity {
            Identity::Sidecar => &self.sidecar,
            Identity::Caller => &self.caller,
            Identity::UnauthenticatedCaller => &self.unauthenticated_caller,
        }
    }
}

impl Pools {
    pub(super) fn new(upstream: Arc<Upstream>) -> Self {
        Self {
            reads: TrafficClass::new(&upstream, Windows::SMALL),
            distant_lists: TrafficClass::new(&upstream, Windows::LARGE),
            gated_writes: TrafficClass::new(&upstream, Windows::SMALL),
            exempt_writes: TrafficClass::new(&upstream, Windows::SMALL),
            open_distant_lists: Arc::new(Semaphore::new(MAX_DISTANT_LISTS)),
            upstream,
        }
    }

    /// A client that reads will also list and write. A stock client has its connection ready for
    /// that, so a leader's health checks make ours ahead of time.
    pub(super) fn expect_more_from(&self, identity: Identity) {
        self.gated_writes.pool(identity).expect_requests();
        if self.is_apiserver_distant() {
            self.distant_lists.pool(identity).expect_requests();
        }
    }

    /// A stock controller's Lease calls keep its connection ready for the moment when it wins.
    /// Ours are answered locally, so each of them makes sure of the connections for reads instead.
    pub(super) fn connect_ahead(&self, identity: Identity) {
        self.expect_more_from(identity);
        self.reads.pool(identity).connect_ahead();
        if self.is_apiserver_distant() {
            self.distant_lists.pool(identity).connect_ahead();
        }
    }

    /// A place among [`Self::distant_lists`], if a list would gain from one and one is free.
    pub(super) fn open_distant_list(&self) -> Option<OwnedSemaphorePermit> {
        if !self.is_apiserver_distant() {
            return None;
        }
        self.open_distant_lists.clone().try_acquire_owned().ok()
    }

    /// Checks every pool that is in use, while the gate is open.
    pub(super) async fn check_health(&self, gate: &WriteGate) -> Infallible {
        let lease = &gate.lease;
        let mut checks = Vec::new();
        for identity in [Identity::Sidecar, Identity::Caller] {
            checks.extend([
                self.check_reads(self.reads.pool(identity), lease).boxed(),
                self.check_reads(self.distant_lists.pool(identity), lease).boxed(),
                check_exempt_writes(self.exempt_writes.pool(identity), lease).boxed(),
            ]);
            if !gate.policy.audit {
                checks.push(check_gated_writes(self.gated_writes.pool(identity), gate).boxed());
            }
        }
        select_all(checks).await.0
    }

    /// A round that has begun goes on after the gate has closed, until it passes.
    async fn check_reads(&self, pool: &Pool, lease: &LeaseHandle) -> Infallible {
        let mut checker = checker(pool, lease);
        loop {
            checker.wait_until_checkable().await;
            lease.gate.open_period().await;
            let round = self.upstream.read_health.begin_round(lease.timings.attempt_timeout());
            checker.run_round(&SocketPolicy::Ordinary).await;
            drop(round);
            checker.wait_for_next_round(&SocketPolicy::Ordinary).await;
        }
    }

    fn is_apiserver_distant(&self) -> bool {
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
async fn check_gated_writes(pool: &Pool, gate: &WriteGate) -> Infallible {
    let mut checker = checker(pool, &gate.lease);
    loop {
        checker.wait_until_checkable().await;
        let policy = gate.socket_policy(gate.lease.gate.open_period().await);
        let round = async {
            checker.run_round(&policy).await;
            checker.wait_for_next_round(&policy).await;
        };
        policy.while_open(round).await;
    }
}

fn checker<'a>(pool: &'a Pool, lease: &LeaseHandle) -> HealthChecker<'a> {
    HealthChecker::new(pool, lease.name.path(), lease.timings.checks(), Some(lease.gate.clone()))
}
