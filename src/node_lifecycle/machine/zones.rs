//! How disrupted each zone is, and hence how fast its nodes get their NoExecute taints.

use std::collections::{BTreeMap, VecDeque};

use tracing::{info, warn};

use crate::{
    node_lifecycle::{config::Config, objects::Name, token_bucket::TokenBucket},
    support::clock::Instant,
};

/// The nodes of a zone that count towards its health.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ZoneCounts {
    pub(crate) size: usize,
    pub(crate) unhealthy: usize,
}

/// A zone as one pass found it.
#[derive(Debug, Default)]
pub(super) struct ZoneNodes {
    pub(super) counts: ZoneCounts,
    /// The nodes that lack their NoExecute taint.
    pub(super) waiting: VecDeque<Name>,
}

#[derive(Debug, Default)]
pub(super) struct Zones {
    zones: BTreeMap<Name, Zone>,
    total_outage: bool,
}

#[derive(Debug)]
struct Zone {
    nodes: ZoneNodes,
    state: State,
    rate: f32,
    /// None while evictions are stopped.
    bucket: Option<TokenBucket>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Normal,
    PartialDisruption,
    /// No node is Ready here, but some are elsewhere: the zone is down, and its pods should move.
    FullDisruption,
    /// No node is Ready anywhere, which says more about the control plane than about the nodes.
    TotalOutage,
}

impl Zones {
    pub(super) fn in_total_outage(&self) -> bool {
        self.total_outage
    }

    pub(super) fn counts(&self) -> Vec<(Name, ZoneCounts)> {
        self.zones.iter().map(|(name, zone)| (name.clone(), zone.nodes.counts)).collect()
    }

    /// Takes a pass's findings. A zone that is not among them has no nodes any more.
    pub(super) fn rate(
        &mut self,
        mut found: BTreeMap<Name, ZoneNodes>,
        config: &Config,
        now: Instant,
    ) {
        let counts = || found.values().map(|nodes| nodes.counts);
        self.total_outage = counts().any(|counts| counts.size > 0)
            && counts().all(|counts| counts.unhealthy == counts.size);
        for name in found.keys() {
            self.zones.entry(name.clone()).or_insert_with(|| Zone {
                nodes: ZoneNodes::default(),
                state: State::Normal,
                rate: config.eviction_rate,
                bucket: TokenBucket::per_second(config.eviction_rate, 1),
            });
        }
        for (name, zone) in &mut self.zones {
            zone.nodes = found.remove(name).unwrap_or_default();
            let ZoneCounts { size, unhealthy } = zone.nodes.counts;
            let share = unhealthy as f32 / size as f32;
            let (state, rate) = if self.total_outage {
                (State::TotalOutage, 0.0)
            } else if size > 0 && unhealthy == size {
                (State::FullDisruption, config.eviction_rate)
            } else if unhealthy >= 3 && share >= config.unhealthy_zone_threshold {
                let large = size > config.large_zone_threshold;
                (State::PartialDisruption, if large { config.secondary_eviction_rate } else { 0.0 })
            } else {
                (State::Normal, config.eviction_rate)
            };
            if state == zone.state {
                continue;
            }
            match state {
                State::Normal => info!(zone = ?name, size, unhealthy, "a zone is back to normal"),
                _ => warn!(zone = ?name, ?state, size, unhealthy, %rate, "a zone is disrupted"),
            }
            zone.state = state;
            zone.set_rate(rate, now);
        }
    }

    /// Spends a token on a waiting node that is still `wanted`, if any zone has both.
    pub(super) fn grant(&mut self, now: Instant, wanted: impl Fn(&Name) -> bool) -> Option<Name> {
        self.zones.values_mut().find_map(|zone| {
            let bucket = zone.bucket.as_mut().filter(|bucket| bucket.is_ready(now))?;
            let node = std::iter::from_fn(|| zone.nodes.waiting.pop_front()).find(&wanted)?;
            bucket.take(now);
            Some(node)
        })
    }

    pub(super) fn next_grant(&self) -> Option<Instant> {
        let waiting = self.zones.values().filter(|zone| !zone.nodes.waiting.is_empty());
        waiting.filter_map(|zone| Some(zone.bucket?.ready_at())).min()
    }

    /// Grants nothing more until the zones have been rated again.
    pub(super) fn forget_waiting(&mut self) {
        self.zones.values_mut().for_each(|zone| zone.nodes.waiting.clear());
    }
}

impl Zone {
    /// A change of rate never yields a token that the zone did not have.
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
