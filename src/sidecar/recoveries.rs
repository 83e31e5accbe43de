//! Times the recoveries of the combined gate of all Leases. One outage is one recovery, however many
//! Leases the controller holds.

use std::convert::Infallible;

use prometheus::{Histogram, HistogramOpts, Registry};

use super::events::Recorder;
use crate::{
    gate::{Gate, GateStatus, State},
    support::{clock::Instant, telemetry::register},
};

const BUCKETS: [f64; 9] = [1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0];

pub(super) struct Recoveries {
    gate: Gate,
    durations: Histogram,
}

impl Recoveries {
    pub(super) fn new(gate: Gate, registry: &Registry) -> prometheus::Result<Self> {
        let help = "How long the gate was closed before it reopened in the same term.";
        let opts = HistogramOpts::new("writegate_recovery_duration_seconds", help);
        let durations = register(registry, Histogram::with_opts(opts.buckets(BUCKETS.into())))?;
        Ok(Self { gate, durations })
    }

    pub(super) async fn observe(self, events: Recorder) -> Infallible {
        loop {
            self.gate.wait_for(GateStatus::is_open).await;
            let closed = self.gate.wait_for(|status| !status.is_open()).await;
            let closed_at = Instant::now();
            let next = self.gate.wait_for(|status| status.state != State::Recovering).await;
            if next.is_open() && next.term_number == closed.term_number {
                let duration = closed_at.elapsed();
                self.durations.observe(duration.as_secs_f64());
                events.record_recovery(duration);
            }
        }
    }
}
