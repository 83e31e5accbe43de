//! The stock controller's `node_collector_*` metrics, and ours.

use std::time::Duration;

use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounterVec, IntGauge, Opts, Registry,
    exponential_buckets,
};

use crate::{
    node_lifecycle::{
        config::Config,
        machine::{Failure, PassSummary, Request, ZoneCounts},
    },
    support::telemetry::register,
};

pub(super) struct Metrics {
    zone_size: GaugeVec,
    zone_unhealthy: GaugeVec,
    zone_health: GaugeVec,
    evictions: IntCounterVec,
    node_duration: Histogram,
    pass_duration: Histogram,
    stale_nodes: GaugeVec,
    unmarked_zones: IntGauge,
    paused: IntGauge,
    requests: IntCounterVec,
}

impl Metrics {
    pub(super) fn new(registry: &Registry, config: &Config) -> prometheus::Result<Self> {
        let gauge =
            |name, label, help| register(registry, GaugeVec::new(Opts::new(name, help), &[label]));
        let counter = |name, labels: &[&str], help| {
            register(registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let histogram = |name, start, help| {
            let opts = HistogramOpts::new(name, help).buckets(exponential_buckets(start, 4.0, 8)?);
            register(registry, Histogram::with_opts(opts))
        };
        let source =
            gauge("node_collector_liveness_source", "source", "1 for --node-liveness-source.")?;
        source.with_label_values(&[config.source.name()]).set(1.0);
        let paused = IntGauge::new(
            "writegate_node_lifecycle_paused",
            "1 while the gate is closed or the caches are still filling.",
        );
        let unmarked_zones = IntGauge::new(
            "writegate_node_lifecycle_unmarked_zones",
            "Zones in which --pod-marking-zone-threshold has stopped the marking of pods.",
        );
        let metrics = Self {
            zone_size: gauge("node_collector_zone_size", "zone", "Nodes in the zone.")?,
            zone_unhealthy: gauge(
                "node_collector_unhealthy_nodes_in_zone",
                "zone",
                "Nodes in the zone that are not Ready.",
            )?,
            zone_health: gauge(
                "node_collector_zone_health",
                "zone",
                "Percentage of the zone's nodes that are Ready.",
            )?,
            evictions: counter(
                "node_collector_evictions_total",
                &["zone"],
                "NoExecute taints given to nodes that had none.",
            )?,
            node_duration: histogram(
                "node_collector_update_node_health_duration_seconds",
                0.001,
                "Time taken to judge one node whose grace period has run out.",
            )?,
            pass_duration: histogram(
                "node_collector_update_all_nodes_health_duration_seconds",
                0.01,
                "Time taken by one pass over all nodes.",
            )?,
            stale_nodes: gauge(
                "writegate_node_lifecycle_stale_nodes",
                "source",
                "Nodes, not Unknown, whose Ready condition has missed three status reports.",
            )?,
            unmarked_zones: register(registry, unmarked_zones)?,
            paused: register(registry, paused)?,
            requests: counter(
                "writegate_node_lifecycle_requests_total",
                &["request", "outcome"],
                "Requests to the apiserver, other than watches and events.",
            )?,
        };
        metrics.set_paused(true);
        Ok(metrics)
    }

    /// Also removes the gauges of zones and stale nodes, which a paused replica does not update.
    pub(super) fn set_paused(&self, paused: bool) {
        self.paused.set(paused.into());
        self.unmarked_zones.set(0);
        for gauge in [&self.zone_size, &self.zone_unhealthy, &self.zone_health, &self.stale_nodes] {
            gauge.reset();
        }
    }

    /// `summary.took` is zero for a pass that sent no request, because the machine does not read
    /// the clock. `computing_time`, which the driver measures, covers that case.
    pub(super) fn pass(&self, summary: &PassSummary, computing_time: Duration) {
        self.pass_duration.observe(summary.took.max(computing_time).as_secs_f64());
        for (zone, ZoneCounts { size, unhealthy }) in &summary.zones {
            let zone = [&**zone];
            let size = *size as f64;
            let unhealthy = *unhealthy as f64;
            let health = if size > 0.0 { 100.0 * (size - unhealthy) / size } else { 100.0 };
            self.zone_size.with_label_values(&zone).set(size);
            self.zone_unhealthy.with_label_values(&zone).set(unhealthy);
            self.zone_health.with_label_values(&zone).set(health);
            // Create the zone's counter, so that it shows 0 before the first eviction.
            self.evictions.with_label_values(&zone);
        }
        self.unmarked_zones.set(summary.unmarked_zones as i64);
        for (source, count) in summary.stale {
            self.stale_nodes.with_label_values(&[source.name()]).set(count as f64);
        }
    }

    pub(super) fn node_checked(&self, took: Duration) {
        self.node_duration.observe(took.as_secs_f64());
    }

    pub(super) fn eviction(&self, zone: &str) {
        self.evictions.with_label_values(&[zone]).inc();
    }

    pub(super) fn request(&self, request: &Request, failure: Option<Failure>) {
        let outcome = match failure {
            None => "ok",
            Some(Failure::NotFound) => "not_found",
            Some(Failure::Conflict) => "conflict",
            Some(Failure::GateClosed) => "gate_closed",
            Some(Failure::Refused) => "refused",
            Some(Failure::Unanswered) => "unanswered",
        };
        self.requests.with_label_values(&[request.name(), outcome]).inc();
    }
}
