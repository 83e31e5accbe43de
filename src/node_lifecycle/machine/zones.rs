//! How disrupted each zone is, and hence how fast its nodes get their NoExecute taints.

use std::collections::{BTreeMap, VecDeque};

use tracing::{info, warn};

use crate::{
    node_lifecycle::config::Config,
    nodes::objects::Name,
    support::{clock::Instant, token_bucket::TokenBucket},
};

/// A zone with fewer unhealthy nodes than this is never partly disrupted.
const MIN_UNHEALTHY_FOR_DISRUPTION: usize = 3;

/// The nodes of a zone, without those labelled `node.kubernetes.io/exclude-disruption`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ZoneCounts {
    pub(crate) size: usize,
    /// The nodes whose Ready condition is not True.
    pub(crate) unhealthy: usize,
}

impl ZoneCounts {
    pub(super) fn has_unhealthy_share(self, threshold: f32) -> bool {
        self.unhealthy >= MIN_UNHEALTHY_FOR_DISRUPTION
            && self.unhealthy as f32 / self.size as f32 >= threshold
    }
}

/// A zone's nodes as one pass found them.
#[derive(Debug, Default)]
pub(super) struct ZoneNodes {
    pub(super) counts: ZoneCounts,
    /// The nodes that are waiting for a NoExecute taint.
    pub(super) taint_queue: VecDeque<Name>,
}

#[derive(Debug, Default)]
pub(super) struct Zones {
    zones: BTreeMap<Name, Zone>,
    total_outage: bool,
}

#[derive(Debug)]
struct Zone {
    nodes: ZoneNodes,
    state: ZoneState,
    /// NoExecute taints per second.
    rate: f32,
    /// `None` while evictions are stopped.
    bucket: Option<TokenBucket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ZoneState {
    Normal,
    /// The share of unhealthy nodes has reached `--unhealthy-zone-threshold`.
    PartialDisruption,
    /// No node is Ready here, but some are elsewhere: the zone is down, and its pods should move.
    FullDisruption,
    /// No node is Ready in any zone, so the fault is more likely the control plane's.
    TotalOutage,
}

impl Zones {
    pub(super) fn in_total_outage(&self) -> bool {
        self.total_outage
    }

    pub(super) fn counts(&self) -> Vec<(Name, ZoneCounts)> {
        self.zones.iter().map(|(name, zone)| (name.clone(), zone.nodes.counts)).collect()
    }

    /// Sets each zone's state and rate from what a pass found. A known zone that is missing from
    /// `found` has no nodes any more.
    pub(super) fn update(
        &mut self,
        mut found: BTreeMap<Name, ZoneNodes>,
        config: &Config,
        now: Instant,
    ) {
        let has_nodes = found.values().any(|zone| zone.counts.size > 0);
        let none_is_ready = found.values().all(|zone| zone.counts.unhealthy == zone.counts.size);
        self.total_outage = has_nodes && none_is_ready;
        for name in found.keys() {
            self.zones.entry(name.clone()).or_insert_with(|| Zone::new(config));
        }
        for (name, zone) in &mut self.zones {
            zone.nodes = found.remove(name).unwrap_or_default();
            let state = ZoneState::of(zone.nodes.counts, self.total_outage, config);
            // As in the stock controller, the rate changes only together with the state.
            if state == zone.state {
                continue;
            }
            let ZoneCounts { size, unhealthy } = zone.nodes.counts;
            let rate = state.eviction_rate(size, config);
            match state {
                ZoneState::Normal => {
                    info!(zone = ?name, size, unhealthy, "a zone is back to normal")
                }
                _ => warn!(zone = ?name, ?state, size, unhealthy, %rate, "a zone is disrupted"),
            }
            zone.state = state;
            zone.set_rate(rate, now);
        }
    }

    /// Takes a queued node, and one token, from the first zone that has both. Queued nodes that no
    /// longer need their taint are dropped, and cost no token.
    pub(super) fn take_node_to_taint(
        &mut self,
        now: Instant,
        still_needs_taint: impl Fn(&Name) -> bool,
    ) -> Option<Name> {
        for zone in self.zones.values_mut() {
            let Some(bucket) = &mut zone.bucket else { continue };
            if !bucket.is_ready(now) {
                continue;
            }
            while let Some(node) = zone.nodes.taint_queue.pop_front() {
                if still_needs_taint(&node) {
                    bucket.take(now);
                    return Some(node);
                }
            }
        }
        None
    }

    /// When a zone with queued nodes next has a token.
    pub(super) fn next_taint_at(&self) -> Option<Instant> {
        self.zones
            .values()
            .filter(|zone| !zone.nodes.taint_queue.is_empty())
            .filter_map(|zone| zone.bucket.as_ref())
            .map(TokenBucket::ready_at)
            .min()
    }

    /// No node is then tainted before the next [`Self::update`].
    pub(super) fn clear_taint_queues(&mut self) {
        for zone in self.zones.values_mut() {
            zone.nodes.taint_queue.clear();
        }
    }
}

impl Zone {
    fn new(config: &Config) -> Self {
        Self {
            nodes: ZoneNodes::default(),
            state: ZoneState::Normal,
            rate: config.eviction_rate,
            bucket: TokenBucket::per_second(config.eviction_rate, 1),
        }
    }

    /// The new bucket starts empty if the old one was, so that a change of rate adds no token.
    fn set_rate(&mut self, rate: f32, now: Instant) {
        if rate == self.rate {
            return;
        }
        let had_token = self.bucket.is_some_and(|bucket| bucket.is_ready(now));
        self.rate = rate;
        self.bucket = TokenBucket::per_second(rate, 1);
        if !had_token && let Some(bucket) = &mut self.bucket {
            bucket.take(now);
        }
    }
}

impl ZoneState {
    fn of(counts: ZoneCounts, total_outage: bool, config: &Config) -> Self {
        let ZoneCounts { size, unhealthy } = counts;
        if total_outage {
            Self::TotalOutage
        } else if size > 0 && unhealthy == size {
            Self::FullDisruption
        } else if counts.has_unhealthy_share(config.unhealthy_zone_threshold) {
            Self::PartialDisruption
        } else {
            Self::Normal
        }
    }

    fn eviction_rate(self, zone_size: usize, config: &Config) -> f32 {
        let is_large = zone_size > config.large_zone_threshold;
        match self {
            Self::Normal | Self::FullDisruption => config.eviction_rate,
            Self::PartialDisruption if is_large => config.secondary_eviction_rate,
            Self::PartialDisruption | Self::TotalOutage => 0.0,
        }
    }
}
