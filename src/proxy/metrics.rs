//! What the proxy counts. Label values come from closed sets, never from a request.

use http::Method;
use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry};

use crate::{k8s::request::Class, support::telemetry::register};

const METHODS: [&str; 7] = ["POST", "PUT", "PATCH", "DELETE", "GET", "CONNECT", "other"];

#[derive(Clone)]
pub(crate) struct Metrics {
    requests: [IntCounter; 3],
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
            requests: ["read", "watch", "write"].map(|class| requests.with_label_values(&[class])),
            upstream_up: gauge("writegate_upstream_up", "0 if the last read got no answer.")?,
            watches_waiting: gauge("writegate_watches_waiting", "Watches yet to be answered.")?,
            writes_cut: register(registry, cut)?,
        };
        metrics.upstream_up.set(1);
        Ok(metrics)
    }

    pub(super) fn count(&self, class: Class) {
        self.requests[class as usize].inc();
    }
}

pub(super) struct GateMetrics {
    rejections: [IntCounter; METHODS.len()],
    pub(super) held: IntGauge,
    pub(super) audited: IntCounter,
}

impl GateMetrics {
    pub(super) fn new(registry: &Registry, lease: &str) -> prometheus::Result<Self> {
        let opts = Opts::new("leader_election_write_gate_rejections_total", "Writes rejected.");
        let rejections = register(registry, IntCounterVec::new(opts, &["name", "method"]))?;
        let held = IntGauge::new("writegate_writes_held", "Writes waiting for the gate to reopen.");
        let audited =
            IntCounter::new("writegate_audited_writes_total", "Writes that only --audit let pass.");
        Ok(Self {
            // Every series exists from the start, or `rate` would miss its first rise.
            rejections: METHODS.map(|method| rejections.with_label_values(&[lease, method])),
            held: register(registry, held)?,
            audited: register(registry, audited)?,
        })
    }

    pub(super) fn rejected(&self, method: &Method) {
        let known = METHODS.iter().position(|known| method == known);
        self.rejections[known.unwrap_or(METHODS.len() - 1)].inc();
    }
}

/// Keeps a gauge one higher while it lives.
pub(super) struct Counted<'a>(&'a IntGauge);

impl<'a> Counted<'a> {
    pub(super) fn new(gauge: &'a IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}
