use std::time::Duration;

use super::{event::Event, zones::ZoneCounts};
use crate::node_lifecycle::{config::LivenessSource, objects::Name};

#[derive(Debug)]
pub(crate) enum Report {
    Event(Event),
    /// A node of this zone got its NoExecute taint.
    Eviction(Name),
    /// One silent node took this long to judge.
    NodeChecked(Duration),
    Pass(PassSummary),
}

#[derive(Debug)]
pub(crate) struct PassSummary {
    pub(crate) took: Duration,
    pub(crate) zones: Vec<(Name, ZoneCounts)>,
    pub(crate) stale: [(LivenessSource, usize); 2],
}
