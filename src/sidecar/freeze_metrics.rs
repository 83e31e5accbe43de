//! The metrics of `--freeze`.

use prometheus::{IntCounter, IntGaugeVec, Opts, Registry};

use crate::{
    freeze::{FreezeControl, FreezeState},
    support::telemetry::register,
};

pub(super) struct FreezeMetrics {
    freezer: FreezeControl,
    states: IntGaugeVec,
    freezes: IntCounter,
}

impl FreezeMetrics {
    pub(super) fn new(freezer: FreezeControl, registry: &Registry) -> prometheus::Result<Self> {
        let states = Opts::new("writegate_freeze_state", "1 for the controller's present state.");
        let freezes = IntCounter::new("writegate_freezes_total", "Times that it was stopped.");
        Ok(Self {
            freezer,
            states: register(registry, IntGaugeVec::new(states, &["state"]))?,
            freezes: register(registry, freezes)?,
        })
    }

    pub(super) fn update(&self) {
        let status = self.freezer.status();
        for state in FreezeState::ALL {
            self.states.with_label_values(&[state.as_str()]).set((state == status.state()).into());
        }
        self.freezes.inc_by(status.freezes.saturating_sub(self.freezes.get()));
    }
}
