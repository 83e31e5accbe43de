//! What the proxy counts. Label values come from closed sets, never from a request.

use http::Method;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry};

use crate::{k8s::request::Class, support::telemetry::register};

/// The methods that have a label value of their own.
const METHODS: [&str; 6] = ["POST", "PUT", "PATCH", "DELETE", "GET", "CONNECT"];
const OTHER_METHOD: &str = "other";

#[derive(Clone)]
pub(crate) struct Metrics {
    reads: IntCounter,
    watches: IntCounter,
    writes: IntCounter,
    pub(crate) upstream_up: IntGauge,
    pub(crate) watches_waiting: IntGauge,
    pub(super) writes_cut: IntCounter,
}

impl Metrics {
    pub(crate) fn new(registry: &Registry) -> prometheus::Result<Self> {
        let opts = Opts::new("writegate_requests_total", "Requests not answered locally.");
        let requests = register(registry, IntCounterVec::new(opts, &["class"]))?;
        let gauge = |name, help| register(registry, IntGauge::new(name, help));
        let cut = IntCounter::new("writegate_writes_cut_total", "Writes cut off after sending.");
        let metrics = Self {
            reads: requests.with_label_values(&["read"]),
            watches: requests.with_label_values(&["watch"]),
            writes: requests.with_label_values(&["write"]),
            upstream_up: gauge("writegate_upstream_up", "0 if the last read got no answer.")?,
            watches_waiting: gauge("writegate_watches_waiting", "Watches yet to be answered.")?,
            writes_cut: register(registry, cut)?,
        };
        metrics.upstream_up.set(1);
        Ok(metrics)
    }

    pub(super) fn count(&self, class: Class) {
        match class {
            Class::Read => self.reads.inc(),
            Class::Watch => self.watches.inc(),
            Class::Write => self.writes.inc(),
        }
    }
}

pub(super) struct GateMetrics {
    lease: String,
    rejections: IntCounterVec,
    pub(super) held: IntGauge,
    pub(super) audited: IntCounter,
}

impl GateMetrics {
    pub(super) fn new(registry: &Registry, lease: &str) -> prometheus::Result<Self> {
        let opts = Opts::new("leader_election_write_gate_rejections_total", "Writes rejected.");
        let rejections = register(registry, IntCounterVec::new(opts, &["name", "method"]))?;
        // Create every series now, or Prometheus' `rate` would miss its first increase.
        for method in METHODS.into_iter().chain([OTHER_METHOD]) {
            rejections.with_label_values(&[lease, method]);
        }
        let held = IntGauge::new("writegate_writes_held", "Writes waiting for the gate to reopen.");
        let audited =
            IntCounter::new("writegate_audited_writes_total", "Writes that only --audit let pass.");
        Ok(Self {
            lease: lease.to_owned(),
            rejections,
            held: register(registry, held)?,
            audited: register(registry, audited)?,
        })
    }

    pub(super) fn count_rejection(&self, method: &Method) {
        let method = METHODS.into_iter().find(|known| method == known).unwrap_or(OTHER_METHOD);
        self.rejections.with_label_values(&[&self.lease, method]).inc();
    }
}

/// Adds one to a gauge, and subtracts it again when dropped.
pub(super) struct GaugeGuard<'a>(&'a IntGauge);

impl<'a> GaugeGuard<'a> {
    pub(super) fn new(gauge: &'a IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for GaugeGuard<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}
