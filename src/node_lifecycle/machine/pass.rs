use std::collections::{BTreeMap, BTreeSet};

use tracing::warn;

use super::{
    event::{Event, What},
    report::{Report, Summary},
    state::{Machine, Phase},
    taints::{self, Eviction},
    zones::Survey,
};
use crate::{
    node_lifecycle::{
        config::Source,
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
            self.nodes.get(name).is_some_and(|record| taints::awaits_eviction(&record.node))
        }) {
            if let Some(record) = self.nodes.get_mut(&name) {
                (record.eviction, record.postponed) = (Eviction::Granted, false);
                self.node_queue.jump(name);
            }
        }
    }

    /// When [`Self::tick`] next has something to do.
    pub(crate) fn next_tick(&self) -> Option<Instant> {
        let pass = if let Phase::Waiting { until } = self.phase { Some(until) } else { None };
        pass.into_iter().chain(self.zones.next_grant()).min()
    }

    fn begin_pass(&mut self, now: Instant) {
        self.reports.extend(self.departures.drain(..).map(Report::Event));
        let (mut suspects, mut turns) = (BTreeSet::new(), Vec::new());
        for (name, record) in &mut self.nodes {
            if !record.is_registered() && !self.config.pods_only {
                self.reports.push(Report::Event(Event::about(&record.node, What::Registered)));
            }
            turns.extend(record.pass(&self.config).map(|turn| (name.clone(), turn)));
            record.postponed = false;
            let down = record.is_down(&self.config);
            if down {
                self.pods.retry(name);
                self.pod_queue.push(name);
            }
            if record.has_expired(&self.config, now) {
                suspects.insert(name.clone());
                self.node_queue.push(name);
            } else if record.needs_tidying(&self.config) {
                self.node_queue.push(name);
            }
        }
        for (name, turn) in turns {
            self.follow(&name, turn);
        }
        self.phase = Phase::Judging { began: now, suspects };
        self.end_pass_if_judged(now);
    }

    pub(super) fn end_pass_if_judged(&mut self, now: Instant) {
        let Phase::Judging { began, ref suspects } = self.phase else { return };
        if !suspects.is_empty() {
            return;
        }
        self.phase = Phase::Waiting { until: now + self.config.monitor_period };
        if !self.config.pods_only {
            self.rate_zones(now);
        }
        let stale = Source::ALL.map(|source| {
            let theirs = self.nodes.values().filter(|record| record.source == source);
            (source, theirs.filter(|record| record.is_stale(&self.config, now)).count())
        });
        let summary = Summary { took: now - began, zones: self.zones.census(), stale };
        self.reports.push(Report::Pass(summary));
    }

    fn rate_zones(&mut self, now: Instant) {
        let mut found = BTreeMap::<Name, Survey>::new();
        for (name, record) in &mut self.nodes {
            // An order ends once it is carried out. A request in flight may yet undo that.
            let done = match record.eviction {
                Eviction::Lifted => !taints::evicting(&record.node),
                _ => !taints::awaits_eviction(&record.node),
            };
            if done && !self.jobs.contains_key(name) {
                record.eviction = Eviction::Unchanged;
            }
            let survey = found.entry(record.zone.clone()).or_default();
            if record.node.metadata.labels.exclude_disruption.is_none() {
                survey.census.size += 1;
                survey.census.unhealthy +=
                    usize::from(record.node.readiness() != Some(Status::True));
            }
            if taints::awaits_eviction(&record.node) && record.eviction != Eviction::Granted {
                survey.waiting.push_back(name.clone());
            }
        }
        let was_out = self.zones.in_total_outage();
        self.zones.rate(found, &self.config, now);
        let eviction = match (was_out, self.zones.in_total_outage()) {
            (false, true) => Eviction::Lifted,
            (true, false) => {
                self.restart_timers(now);
                Eviction::Unchanged
            }
            _ => return,
        };
        for (name, record) in &mut self.nodes {
            record.eviction = eviction;
            self.node_queue.push(name);
        }
    }
}
