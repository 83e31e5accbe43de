use std::time::Duration;

use super::{event::Event, zones::Census};
use crate::node_lifecycle::{config::Source, objects::Name};

#[derive(Debug)]
pub(crate) enum Report {
    Event(Event),
    /// A node of this zone got its NoExecute taint.
    Eviction(Name),
    /// One silent node took this long to judge.
    Judged(Duration),
    Pass(Summary),
}

#[derive(Debug)]
pub(crate) struct Summary {
    pub(crate) took: Duration,
    pub(crate) zones: Vec<(Name, Census)>,
    pub(crate) stale: [(Source, usize); 2],
}
