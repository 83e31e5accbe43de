//! Decides whether a write is let through, held until the gate reopens, or rejected.

use std::{sync::Arc, time::Duration};

use http::Request;
use hyper::body::Body as _;
use tokio::sync::{Semaphore, SemaphorePermit};
use tracing::warn;

use super::{
    allow::Rules,
    body,
    metrics::{GateMetrics, GaugeGuard},
    repeats::RejectedWrites,
};
use crate::{
    election::elections::{Elections, Leases},
    gate::{Admission, Gate, GateStatus, OpenPeriod, WritePermit},
    k8s::{request::RequestInfo, status::Failure},
    support::telemetry::LogThrottle,
    upstream::{MAX_BODY, Payload, SocketPolicy, Upstream},
};

/// The memory that all held writes may take up together.
const HELD_BYTES: usize = 64 << 20;
/// The least that a held write counts for, which limits their number to 8,192.
const MIN_HELD_COST: usize = 8 << 10;
/// How long a write waits during recovery before it is rejected. After an outage, watches may resume
/// a moment before the renewal, and a rejection would cost their first write a `Retry-After`.
const REOPENING_WAIT: Duration = Duration::from_millis(250);

/// How writes are treated, as the flags say.
#[derive(Clone, Debug)]
pub(crate) struct WritePolicy {
    pub(crate) allow: Rules,
    pub(crate) audit: bool,
    pub(crate) pause: bool,
    pub(crate) node_status_settle: Duration,
    pub(crate) cap_timeout: bool,
}

/// The gate, with the policy for the writes that meet it.
pub(crate) struct WriteGate {
    pub(super) elections: Elections,
    pub(super) policy: WritePolicy,
    pub(super) metrics: GateMetrics,
    upstream: Arc<Upstream>,
    held_bytes: Semaphore,
    rejection_log: LogThrottle,
    rejected_writes: RejectedWrites,
}

/// One write at the gate, from its arrival until it is answered.
pub(super) struct PendingWrite<'a> {
    write_gate: &'a WriteGate,
    /// The number of the term in which it arrived.
    arrival_term_number: u64,
    is_node_status: bool,
    held: Option<Held<'a>>,
}

/// A held write's share of [`HELD_BYTES`], and its place in the gauge.
struct Held<'a> {
    _memory: SemaphorePermit<'a>,
    _gauge: GaugeGuard<'a>,
}

/// Why a write is not admitted now.
enum Refusal {
    GateClosed(GateStatus),
    NodeStatusSettling,
}

impl WriteGate {
    pub(super) fn gate(&self) -> &Gate {
        &self.elections.gate
    }

    pub(crate) fn new(
        elections: Elections,
        policy: WritePolicy,
        upstream: Arc<Upstream>,
        registry: &prometheus::Registry,
    ) -> prometheus::Result<Self> {
        // In automatic mode the gate belongs to no one Lease.
        let label = match &elections.leases {
            Leases::Named(lease) => lease.name.name.as_str(),
            Leases::Automatic(_) => "",
        };
        Ok(Self {
            metrics: GateMetrics::new(registry, label)?,
            elections,
            policy,
            upstream,
            held_bytes: Semaphore::new(HELD_BYTES),
            rejection_log: LogThrottle::default(),
            rejected_writes: RejectedWrites::default(),
        })
    }

    pub(super) fn passes_writes(&self) -> bool {
        self.policy.audit || self.gate().status().is_open()
    }

    /// The policy for the sockets that carry the writes of `period`.
    pub(super) fn socket_policy(&self, period: OpenPeriod) -> SocketPolicy {
        SocketPolicy::Gated { period, overrun: self.elections.retransmit_overrun() }
    }

    pub(super) fn arrive(&self, info: &RequestInfo<'_>) -> PendingWrite<'_> {
        let arrival_term_number = self.gate().status().term_number;
        PendingWrite {
            write_gate: self,
            arrival_term_number,
            is_node_status: info.is_node_status(),
            held: None,
        }
    }

    /// A node controller that lives through an outage, or whose watches have stalled, finds every
    /// heartbeat overdue. So it may not write node status until the kubelets have had time to
    /// report again.
    fn is_node_status_settling(&self) -> bool {
        let settle_time = self.policy.node_status_settle;
        let recovered_at = self.gate().status().recovered_at;
        let just_recovered = recovered_at.is_some_and(|at| at.elapsed() < settle_time);
        just_recovered || self.upstream.read_health.was_suspect_within(settle_time)
    }
}

impl PendingWrite<'_> {
    /// Returns a permit once the gate admits the write, or else the rejection to answer with.
    /// With `--pause-writes`, it waits while the election is recovering.
    pub(super) async fn admit(
        &mut self,
        request: &mut Request<Payload>,
    ) -> Result<WritePermit, Failure> {
        loop {
            let refusal = match self.try_admit() {
                Ok(permit) => return Ok(permit),
                Err(refusal) => refusal,
            };
            let arrival_term_number = self.arrival_term_number;
            let is_recovering = |status: &GateStatus| {
                status.admission(arrival_term_number) == Admission::AwaitRecovery
            };
            let may_reopen =
                matches!(&refusal, Refusal::GateClosed(status) if is_recovering(status));
            if may_reopen && self.hold(request).await? {
                self.write_gate.gate().wait_for(|status| !is_recovering(status)).await;
                continue;
            }
            if may_reopen && self.may_be_delayed() {
                let reopening = self.write_gate.gate().wait_for(|status| !is_recovering(status));
                if tokio::time::timeout(REOPENING_WAIT, reopening).await.is_ok() {
                    continue;
                }
            }
            let failure = self.rejection(request, &refusal);
            let is_outside_term = matches!(refusal, Refusal::GateClosed(_)) && !may_reopen;
            // With `--lease` a standby writes too, and some clients retry a 503 until a failover lets
            // the write in. So a repeated write gets 423, which clients do not retry.
            if is_outside_term && !self.write_gate.elections.controller_runs_election() {
                let is_repeat = self.write_gate.rejected_writes.is_repeat(request).await;
                return Err(if is_repeat { failure.stop_retries() } else { failure });
            }
            body::discard(request.body_mut()).await;
            return Err(failure.invite_retry(may_reopen && self.may_be_delayed()));
        }
    }

    /// For `--audit`: whether the write would be admitted now.
    pub(super) fn would_pass(&self) -> bool {
        self.try_admit().is_ok()
    }

    /// Prepares the write for waiting. Returns false if the policy forbids that, or if there is no
    /// room. The body is read in, so that it takes up none of its connection's flow-control window.
    pub(super) async fn hold(&mut self, request: &mut Request<Payload>) -> Result<bool, Failure> {
        if self.held.is_some() {
            return Ok(true);
        }
        if !self.write_gate.policy.pause || !self.may_be_delayed() {
            return Ok(false);
        }
        let head = head_size(request);
        let cost = |body: usize| (head + body).max(MIN_HELD_COST);
        let largest_body = match request.body().size_hint().upper() {
            Some(declared) => declared.min(MAX_BODY as u64) as usize,
            None => MAX_BODY,
        };
        let reserved = cost(largest_body);
        let Ok(mut memory) = self.write_gate.held_bytes.try_acquire_many(reserved as u32) else {
            return Ok(false);
        };
        let body = body::buffer(request.body_mut(), MAX_BODY).await?;
        // Give back the part of the reservation that the body did not need.
        let unused = memory.split(reserved.saturating_sub(cost(body.len())));
        drop(unused);
        self.held =
            Some(Held { _memory: memory, _gauge: GaugeGuard::new(&self.write_gate.metrics.held) });
        Ok(true)
    }

    /// A write to node status is never held or retried, because it would be out of date by then.
    fn may_be_delayed(&self) -> bool {
        !self.is_node_status
    }

    fn try_admit(&self) -> Result<WritePermit, Refusal> {
        let permit =
            self.write_gate.gate().admit(self.arrival_term_number).map_err(Refusal::GateClosed)?;
        if self.is_node_status && self.write_gate.is_node_status_settling() {
            return Err(Refusal::NodeStatusSettling);
        }
        Ok(permit)
    }

    /// Counts and logs a rejection, and builds its `Status`.
    fn rejection(&self, request: &Request<Payload>, refusal: &Refusal) -> Failure {
        let elections = &self.write_gate.elections;
        let (state, why) = match refusal {
            Refusal::GateClosed(status) if status.is_open() => {
                (status.state, "the write arrived in an earlier term")
            }
            Refusal::GateClosed(status) => (status.state, "the write gate is closed"),
            Refusal::NodeStatusSettling => (
                self.write_gate.gate().status().state,
                "node status is still settling after a recovery or a stall of reads",
            ),
        };
        let method = request.method();
        self.write_gate.metrics.count_rejection(method);
        if let Some(count) = self.write_gate.rejection_log.count_if_due() {
            warn!(count, %state, %method, path = request.uri().path(), "rejecting writes: {why}");
        }
        let Some(lease) = elections.decisive_lease() else {
            return Failure::gate_closed(format!("{why} (no Lease is held)"));
        };
        let holder = lease.report().holder.unwrap_or_else(|| "nobody".to_owned());
        Failure::gate_closed(format!(
            "{why} (Lease {}, state {state}, holder {holder})",
            lease.name
        ))
    }
}

/// About how much memory a request takes without its body.
fn head_size<B>(request: &Request<B>) -> usize {
    /// What a header takes in the map, apart from its name and value.
    const ENTRY: usize = 128;
    let headers = request.headers().iter();
    let uri = request.uri().path_and_query().map_or(0, |uri| uri.as_str().len());
    uri + headers.map(|(name, value)| ENTRY + name.as_str().len() + value.len()).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_of_a_head_counts_towards_the_memory_for_held_writes() {
        let long = "x".repeat(50_000);
        let many = (0..1000).fold(Request::builder(), |request, _| request.header("a", ""));
        for request in [
            Request::builder().uri(format!("/?{long}")),
            Request::builder().header(&long, ""),
            Request::builder().header("a", &long),
            many,
        ] {
            assert!(head_size(&request.body(()).unwrap()) >= long.len());
        }
    }
}
