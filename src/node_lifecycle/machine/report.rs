//! What the machine tells the driver, to be recorded as Events and metrics.

use std::time::Duration;

use super::{event::Event, zones::ZoneCounts};
use crate::{node_lifecycle::config::LivenessSource, nodes::objects::Name};

#[derive(Debug)]
pub(crate) enum Report {
    Event(Event),
    /// A node of this zone got its NoExecute taint.
    Eviction(Name),
    /// The check of one node whose grace period had expired took this long.
    NodeChecked(Duration),
    Pass(PassSummary),
}

#[derive(Debug)]
pub(crate) struct PassSummary {
    pub(crate) took: Duration,
    pub(crate) zones: Vec<(Name, ZoneCounts)>,
    /// The number of zones in which no pods are marked, because too many nodes are Unknown.
    pub(crate) unmarked_zones: usize,
    /// For each source, the number of nodes whose Ready condition is stale.
    pub(crate) stale: [(LivenessSource, usize); 2],
}
