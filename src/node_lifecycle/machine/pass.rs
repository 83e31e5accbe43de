//! The pass over all nodes that is made once in each `--node-monitor-period`.
//!
//! A pass queues the nodes whose grace period has expired, waits until each has been checked, and
//! only then updates the zones. In that order, a pass that stops a zone's evictions cannot first
//! taint one of its nodes.

use std::collections::{BTreeMap, BTreeSet};

use tracing::warn;

use super::{
    event::{Event, EventKind},
    report::{PassSummary, Report},
    state::{Machine, Phase},
    taints::{self, NoExecuteAction},
    zones::ZoneNodes,
};
use crate::{
    node_lifecycle::config::LivenessSource,
    nodes::objects::{Name, Status},
    support::clock::Instant,
};

impl Machine {
    /// Begins a pass if one is due, and queues the NoExecute taints that the zones' rates allow.
    pub(crate) fn tick(&mut self, now: Instant) {
        if let Phase::Waiting { until } = self.phase
            && until <= now
        {
            // A pass this late means that the process was not running, and missed heartbeats.
            if now - until > self.config.grace_period / 2 {
                warn!("this process stood still; every node gets a fresh grace period");
                self.restart_grace_periods(now);
            }
            self.begin_pass(now);
        }
        while let Some(name) = self.next_node_to_taint(now) {
            if let Some(record) = self.nodes.get_mut(&name) {
                record.no_execute_action = NoExecuteAction::Add;
                record.patch_postponed = false;
                self.node_queue.push_front(name);
            }
        }
    }

    /// When [`Self::tick`] next has something to do.
    pub(crate) fn next_tick(&self) -> Option<Instant> {
        let next_pass = match self.phase {
            Phase::Waiting { until } => Some(until),
            Phase::Standby | Phase::Paused | Phase::Checking { .. } => None,
        };
        [next_pass, self.zones.next_taint_at()].into_iter().flatten().min()
    }

    /// Records that the pass need not wait for this node any longer.
    pub(super) fn remove_from_pass(&mut self, name: &Name, now: Instant) {
        if let Phase::Checking { expired, .. } = &mut self.phase {
            expired.remove(name);
        }
        self.end_pass_if_checked(now);
    }

    /// Drops the checks that the pass has yet to make.
    pub(super) fn skip_remaining_checks(&mut self) {
        if let Phase::Checking { expired, .. } = &mut self.phase {
            expired.clear();
        }
    }

    fn next_node_to_taint(&mut self, now: Instant) -> Option<Name> {
        let still_needs_taint = |name: &Name| {
            self.nodes.get(name).is_some_and(|record| taints::lacks_no_execute(&record.node))
        };
        self.zones.take_node_to_taint(now, still_needs_taint)
    }

    fn begin_pass(&mut self, now: Instant) {
        self.reports.extend(self.removal_events.drain(..).map(Report::Event));
        let mut expired = BTreeSet::new();
        let mut transitions = Vec::new();
        for (name, record) in &mut self.nodes {
            if !record.is_registered() && !self.config.pods_only {
                let event = Event::for_node(&record.node, EventKind::Registered);
                self.reports.push(Report::Event(event));
            }
            if let Some(transition) = record.visit_in_pass(&self.config) {
                transitions.push((name.clone(), transition));
            }
            record.patch_postponed = false;
            if record.is_down(&self.config) {
                self.pods.retry_postponed(name);
                self.pod_queue.push(name);
            }
            if record.has_expired(&self.config, now) {
                expired.insert(name.clone());
                self.node_queue.push(name);
            } else if record.needs_patch(&self.config) {
                self.node_queue.push(name);
            }
        }
        for (name, transition) in transitions {
            self.apply_transition(&name, transition);
        }
        self.phase = Phase::Checking { began: now, expired };
        self.end_pass_if_checked(now);
    }

    fn end_pass_if_checked(&mut self, now: Instant) {
        let Phase::Checking { began, ref expired } = self.phase else { return };
        if !expired.is_empty() {
            return;
        }
        self.phase = Phase::Waiting { until: now + self.config.monitor_period };
        if !self.config.pods_only {
            self.reset_completed_no_execute_actions();
            self.update_zones(now);
        }
        let unmarked_zones = self.marking_limit.unmarked_zones(&self.nodes).len();
        self.reports.push(Report::Pass(PassSummary {
            took: now - began,
            zones: self.zones.counts(),
            unmarked_zones,
            stale: LivenessSource::ALL.map(|source| (source, self.count_stale(source, now))),
        }));
    }

    fn count_stale(&self, source: LivenessSource, now: Instant) -> usize {
        self.nodes
            .values()
            .filter(|record| record.source == source && record.is_stale(&self.config, now))
            .count()
    }

    fn reset_completed_no_execute_actions(&mut self) {
        for (name, record) in &mut self.nodes {
            let completed = match record.no_execute_action {
                NoExecuteAction::Keep => continue,
                NoExecuteAction::Add => !taints::lacks_no_execute(&record.node),
                NoExecuteAction::Remove => !taints::has_no_execute(&record.node),
            };
            // A request that is in flight could still change the node's taints.
            if completed && !self.jobs.contains_key(name) {
                record.no_execute_action = NoExecuteAction::Keep;
            }
        }
    }

    /// Sets each zone's eviction rate, as upstream's `handleDisruption` does.
    fn update_zones(&mut self, now: Instant) {
        let was_total_outage = self.zones.in_total_outage();
        self.zones.update(self.nodes_by_zone(), &self.config, now);
        let is_total_outage = self.zones.in_total_outage();
        if is_total_outage && !was_total_outage {
            self.set_all_no_execute_actions(NoExecuteAction::Remove);
        } else if was_total_outage && !is_total_outage {
            self.restart_grace_periods(now);
            self.set_all_no_execute_actions(NoExecuteAction::Keep);
        }
    }

    fn nodes_by_zone(&self) -> BTreeMap<Name, ZoneNodes> {
        let mut zones = BTreeMap::<Name, ZoneNodes>::new();
        for (name, record) in &self.nodes {
            let zone = zones.entry(record.zone.clone()).or_default();
            if record.node.metadata.labels.exclude_disruption.is_none() {
                zone.counts.size += 1;
                if record.node.readiness() != Some(Status::True) {
                    zone.counts.unhealthy += 1;
                }
            }
            let being_tainted = record.no_execute_action == NoExecuteAction::Add;
            if taints::lacks_no_execute(&record.node) && !being_tainted {
                zone.taint_queue.push_back(name.clone());
            }
        }
        zones
    }

    fn set_all_no_execute_actions(&mut self, action: NoExecuteAction) {
        for (name, record) in &mut self.nodes {
            record.no_execute_action = action;
            self.node_queue.push(name);
        }
    }
}
