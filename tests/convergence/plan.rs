//! What happens in a run. It is the same with the sidecar and without.

use std::time::Duration;

use crate::{case::Case, controller::Controller, fault::Fault};

pub(crate) struct Plan {
    pub(crate) cases: Vec<Box<dyn Case>>,
    pub(crate) fault: Fault,
    /// How long the fault lasts. An apiserver's start comes on top of this.
    pub(crate) outage: Duration,
    /// The fault begins when this share of each backlog is done.
    pub(crate) share_done: f64,
}

impl Plan {
    /// The controllers that the cases need, each once.
    pub(crate) fn controllers(&self) -> Vec<Controller> {
        let mut controllers: Vec<_> = self.cases.iter().map(|case| case.controller()).collect();
        controllers.sort();
        controllers.dedup();
        controllers
    }
}
