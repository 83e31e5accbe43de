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
    node_lifecycle::{
        config::LivenessSource,
        objects::{Name, Status},
    },
    support::clock::Instant,
};

impl Machine {
    /// Begins a pass if one is due, and hands out the NoExecute taints whose time has come.
    pub(crate) fn tick(&mut self, now: Instant) {
        if let Phase::Waiting { until } = self.phase
            && until <= now
        {
            if now - until > self.config.grace_period / 2 {
                warn!("this process stood still; every node gets a fresh grace period");
                self.restart_timers(now);
            }
            self.begin_pass(now);
        }
        while let Some(name) = self.zones.grant(now, |name| {
            self.nodes.get(name).is_some_and(|record| taints::lacks_no_execute(&record.node))
        }) {
            if let Some(record) = self.nodes.get_mut(&name) {
                (record.no_execute_action, record.patch_postponed) = (NoExecuteAction::Add, false);
                self.node_queue.push_front(name);
            }
        }
    }

    /// When [`Self::tick`] next has something to do.
    pub(crate) fn next_tick(&self) -> Option<Instant> {
        let pass = if let Phase::Waiting { until } = self.phase { Some(until) } else { None };
        pass.into_iter().chain(self.zones.next_grant()).min()
    }

    fn begin_pass(&mut self, now: Instant) {
        self.reports.extend(self.removal_events.drain(..).map(Report::Event));
        let (mut expired, mut transitions) = (BTreeSet::new(), Vec::new());
        for (name, record) in &mut self.nodes {
            if !record.is_registered() && !self.config.pods_only {
                self.reports
                    .push(Report::Event(Event::for_node(&record.node, EventKind::Registered)));
            }
            transitions
                .extend(record.pass(&self.config).map(|transition| (name.clone(), transition)));
            record.patch_postponed = false;
            let down = record.is_down(&self.config);
            if down {
                self.pods.retry(name);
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

    pub(super) fn end_pass_if_checked(&mut self, now: Instant) {
        let Phase::Checking { began, ref expired } = self.phase else { return };
        if !expired.is_empty() {
            return;
        }
        self.phase = Phase::Waiting { until: now + self.config.monitor_period };
        if !self.config.pods_only {
            self.rate_zones(now);
        }
        let stale = LivenessSource::ALL.map(|source| {
            let theirs = self.nodes.values().filter(|record| record.source == source);
            (source, theirs.filter(|record| record.is_stale(&self.config, now)).count())
        });
        let summary = PassSummary { took: now - began, zones: self.zones.counts(), stale };
        self.reports.push(Report::Pass(summary));
    }

    fn rate_zones(&mut self, now: Instant) {
        let mut found = BTreeMap::<Name, ZoneNodes>::new();
        for (name, record) in &mut self.nodes {
            // An order ends once it is carried out. A request in flight may yet undo that.
            let done = match record.no_execute_action {
                NoExecuteAction::Remove => !taints::has_no_execute(&record.node),
                _ => !taints::lacks_no_execute(&record.node),
            };
            if done && !self.jobs.contains_key(name) {
                record.no_execute_action = NoExecuteAction::Keep;
            }
            let nodes = found.entry(record.zone.clone()).or_default();
            if record.node.metadata.labels.exclude_disruption.is_none() {
                nodes.counts.size += 1;
                nodes.counts.unhealthy +=
                    usize::from(record.node.readiness() != Some(Status::True));
            }
            if taints::lacks_no_execute(&record.node)
                && record.no_execute_action != NoExecuteAction::Add
            {
                nodes.waiting.push_back(name.clone());
            }
        }
        let was_out = self.zones.in_total_outage();
        self.zones.rate(found, &self.config, now);
        let no_execute_action = match (was_out, self.zones.in_total_outage()) {
            (false, true) => NoExecuteAction::Remove,
            (true, false) => {
                self.restart_timers(now);
                NoExecuteAction::Keep
            }
            _ => return,
        };
        for (name, record) in &mut self.nodes {
            record.no_execute_action = no_execute_action;
            self.node_queue.push(name);
        }
    }
}
