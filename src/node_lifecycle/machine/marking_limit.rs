//! `--pod-marking-zone-threshold`: stops the marking of pods in a zone that has lost too many nodes.

use std::collections::{BTreeMap, BTreeSet};

use tracing::{info, warn};

use super::{node_record::NodeRecord, zones::ZoneCounts};
use crate::nodes::objects::{Name, Status};

#[derive(Debug)]
pub(super) struct MarkingLimit {
    threshold: Option<f32>,
    unmarked_zones: BTreeSet<Name>,
    /// No node has changed since `unmarked_zones` was worked out.
    is_current: bool,
}

impl MarkingLimit {
    pub(super) fn new(threshold: Option<f32>) -> Self {
        Self { threshold, unmarked_zones: BTreeSet::new(), is_current: false }
    }

    pub(super) fn invalidate(&mut self) {
        self.is_current = false;
    }

    /// The zones in which no pods may be marked at present. A count that is taken once in each pass
    /// would not do, because a whole zone can be marked between two passes.
    pub(super) fn unmarked_zones(&mut self, nodes: &BTreeMap<Name, NodeRecord>) -> &BTreeSet<Name> {
        if let Some(threshold) = self.threshold
            && !self.is_current
        {
            let unmarked_zones = zones_at_threshold(nodes, threshold);
            for zone in unmarked_zones.difference(&self.unmarked_zones) {
                warn!(?zone, "too many of a zone's nodes are Unknown; not marking its pods");
            }
            for zone in self.unmarked_zones.difference(&unmarked_zones) {
                info!(?zone, "marking a zone's pods again");
            }
            self.unmarked_zones = unmarked_zones;
            self.is_current = true;
        }
        &self.unmarked_zones
    }
}

fn zones_at_threshold(nodes: &BTreeMap<Name, NodeRecord>, threshold: f32) -> BTreeSet<Name> {
    let mut zones = BTreeMap::<&Name, ZoneCounts>::new();
    for record in nodes.values() {
        if record.node.metadata.labels.exclude_disruption.is_none() {
            let counts = zones.entry(&record.zone).or_default();
            counts.size += 1;
            counts.unhealthy += usize::from(record.node.readiness() == Some(Status::Unknown));
        }
    }
    zones.retain(|_, counts| counts.has_unhealthy_share(threshold));
    zones.into_keys().cloned().collect()
}
