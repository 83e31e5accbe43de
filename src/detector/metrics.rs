//! What the detector counts.

use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};
use strum::IntoEnumIterator;

use super::machine::{Cause, Machine, NodeState, ProbeOutcome};
use crate::support::{
    clock::Instant,
    telemetry::{register, register_build_info},
};

pub(super) struct Metrics {
    is_judging: IntGauge,
    nodes: IntGaugeVec,
    probes: IntCounterVec,
    verdicts: IntCounterVec,
}

/// How an attempt to mark a node ended.
#[derive(Clone, Copy, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum VerdictOutcome {
    Written,
    DryRun,
    Failed,
}

impl Metrics {
    pub(super) fn new(registry: &Registry) -> prometheus::Result<Self> {
        register_build_info(registry)?;
        let is_judging =
            IntGauge::new("writegate_detector_judging", "1 while this replica may mark nodes.");
        let nodes = Opts::new("writegate_detector_nodes", "The selected nodes, by their state.");
        let probes = Opts::new("writegate_detector_probes_total", "Probes of nodes.");
        let verdicts = Opts::new("writegate_detector_verdicts_total", "Attempts to mark a node.");
        let metrics = Self {
            is_judging: register(registry, is_judging)?,
            nodes: register(registry, IntGaugeVec::new(nodes, &["state"]))?,
            probes: register(registry, IntCounterVec::new(probes, &["outcome"]))?,
            verdicts: register(registry, IntCounterVec::new(verdicts, &["reason", "outcome"]))?,
        };
        // Prometheus sees the first increase of a series only if the series was there before.
        for cause in Cause::iter() {
            for outcome in VerdictOutcome::iter() {
                metrics.verdicts.with_label_values::<&str>(&[cause.into(), outcome.into()]);
            }
        }
        Ok(metrics)
    }

    pub(super) fn update_gauges(&self, machine: &Machine, now: Instant) {
        self.is_judging.set(machine.is_judging(now).into());
        for state in NodeState::iter() {
            let count = machine.count_nodes(state);
            self.nodes.with_label_values::<&str>(&[state.into()]).set(count as i64);
        }
    }

    pub(super) fn count_probe(&self, outcome: &ProbeOutcome) {
        self.probes.with_label_values::<&str>(&[outcome.into()]).inc();
    }

    pub(super) fn count_verdict(&self, cause: Cause, outcome: VerdictOutcome) {
        self.verdicts.with_label_values::<&str>(&[cause.into(), outcome.into()]).inc();
    }
}
