//! The metrics of the connections to the apiserver.

use std::time::Duration;

use prometheus::{Histogram, HistogramOpts, HistogramVec, IntCounter, Registry};

const LATENCY_BUCKETS: [f64; 9] = [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];

pub(crate) struct UpstreamMetrics {
    latencies: HistogramVec,
    read_latency: Histogram,
    write_latency: Histogram,
    pub(super) retired_connections: IntCounter,
}

impl UpstreamMetrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let help = "The time from sending a request to the head of the apiserver's answer.";
        let latencies = HistogramOpts::new("writegate_upstream_latency_seconds", help);
        let latencies = HistogramVec::new(latencies.buckets(LATENCY_BUCKETS.into()), &["class"])?;
        let help = "Connections that were given up because their apiserver failed.";
        Ok(Self {
            read_latency: latencies.with_label_values(&["read"]),
            write_latency: latencies.with_label_values(&["write"]),
            latencies,
            retired_connections: IntCounter::new("writegate_connections_retired_total", help)?,
        })
    }

    pub(crate) fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        registry.register(Box::new(self.latencies.clone()))?;
        registry.register(Box::new(self.retired_connections.clone()))
    }

    pub(super) fn observe_latency(&self, is_read: bool, latency: Duration) {
        let histogram = if is_read { &self.read_latency } else { &self.write_latency };
        histogram.observe(latency.as_secs_f64());
    }
}
