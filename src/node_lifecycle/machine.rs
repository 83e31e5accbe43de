//! The controller's decisions: observations and the time in, requests and reports out.
//!
//! Work is never stored as a plan. A queue holds only names, and what a node needs is worked out
//! from the cache when its turn comes, so nothing that waited or was interrupted can be out of date.

mod jobs;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod world;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use kube::runtime::watcher::Event as Change;
use tracing::{info, warn};

pub(super) use self::jobs::{Call, Failure, Reply, Request};
use self::jobs::{Job, Queue};
use super::{
    Config, Now, Source,
    events::{Event, What},
    objects::{Lease, Name, Node, Pod, Status, Time},
    pods::{Pods, Sentence},
    record::{Record, Turn},
    taints::{
        Eviction, {self},
    },
    zones::{Census, Survey, Zones},
};
use crate::support::clock::Instant;

/// Feed it every change through the `observe_*` methods, paused or not, and [`Self::resume`] it
/// once all three caches are filled. After any input, call [`Self::tick`], then [`Self::start`]
/// for as many requests as may be sent, then drain [`Self::reports`].
#[derive(Debug)]
pub(super) struct Machine {
    config: Config,
    phase: Phase,
    nodes: BTreeMap<Name, Record>,
    leases: HashMap<Box<str>, Time>,
    pods: Pods,
    zones: Zones,
    /// `RemovingNode` events for the next pass.
    departures: Vec<Event>,
    /// The apiserver did not answer, so the kubelets' silence proves nothing.
    out_of_contact: bool,
    /// At most one for each node.
    jobs: HashMap<Name, Job>,
    /// Nodes that need a verdict, taints or labels. They go before those that only have pods due.
    node_queue: Queue,
    pod_queue: Queue,
    reports: Vec<Report>,
}

#[derive(Debug)]
enum Phase {
    /// Has never run.
    Standby,
    Paused,
    /// Between two passes.
    Waiting {
        until: Instant,
    },
    /// In a pass, which ends when every suspect has had its verdict. Zones are rated only then,
    /// so that no taint slips past a stop that the same pass is about to call for.
    Judging {
        began: Instant,
        suspects: BTreeSet<Name>,
    },
}

#[derive(Debug)]
pub(super) enum Report {
    Event(Event),
    /// A node of this zone got its NoExecute taint.
    Eviction(Name),
    /// One silent node took this long to judge.
    Judged(Duration),
    Pass(Summary),
}

#[derive(Debug)]
pub(super) struct Summary {
    pub(super) took: Duration,
    pub(super) zones: Vec<(Name, Census)>,
    pub(super) stale: [(Source, usize); 2],
}

impl Machine {
    pub(super) fn new(config: Config) -> Self {
        Self {
            config,
            phase: Phase::Standby,
            nodes: BTreeMap::new(),
            leases: HashMap::new(),
            pods: Pods::default(),
            zones: Zones::default(),
            departures: Vec::new(),
            out_of_contact: false,
            jobs: HashMap::new(),
            node_queue: Queue::default(),
            pod_queue: Queue::default(),
            reports: Vec::new(),
        }
    }

    pub(super) fn is_running(&self) -> bool {
        !matches!(self.phase, Phase::Standby | Phase::Paused)
    }

    /// Stops all work. Requests in flight must be dropped; their replies are not expected.
    pub(super) fn pause(&mut self) {
        self.phase = Phase::Paused;
        self.jobs.clear();
        self.zones.forget_waiting();
        for record in self.nodes.values_mut().filter(|r| r.eviction == Eviction::Granted) {
            record.eviction = Eviction::Unchanged;
        }
    }

    /// Gives every node a fresh grace period. A pass follows at once, and finds the work left.
    pub(super) fn resume(&mut self, now: Instant) {
        // At the first start, the startup grace period still counts from the node's creation.
        let again = matches!(self.phase, Phase::Paused);
        for record in self.nodes.values_mut().filter(|record| again || record.has_shown_life()) {
            record.restart_timers(now);
        }
        self.out_of_contact = false;
        self.phase = Phase::Waiting { until: now };
    }

    pub(super) fn observe_node(&mut self, change: Change<Node>, now: Now) {
        match change {
            Change::Apply(node) | Change::InitApply(node) => self.store(node, now),
            Change::Delete(node) => self.forget(&node.metadata.name),
            Change::Init => self.nodes.values_mut().for_each(|record| record.listed = false),
            Change::InitDone => {
                let gone = self.nodes.iter().filter(|(_, record)| !record.listed);
                for name in gone.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                    self.forget(&name);
                }
            }
        }
    }

    pub(super) fn observe_lease(&mut self, change: Change<Lease>, now: Instant) {
        match change {
            Change::Apply(lease) | Change::InitApply(lease) => {
                self.regain_contact(now);
                let renewed = lease.renewed();
                if let Some(record) = self.nodes.get_mut(&*lease.metadata.name) {
                    record.observe_lease(renewed, now);
                }
                self.leases.insert(lease.metadata.name, renewed);
            }
            Change::Delete(lease) => drop(self.leases.remove(&lease.metadata.name)),
            Change::Init => self.leases.clear(),
            Change::InitDone => {}
        }
    }

    pub(super) fn observe_pod(&mut self, change: Change<Pod>) {
        match change {
            Change::Apply(pod) | Change::InitApply(pod) => {
                let Some(record) = self.nodes.get(&*pod.spec.node_name) else {
                    return self.pods.apply(pod, Sentence::default());
                };
                self.pods.apply(pod, record.sentence(&self.config));
                if record.is_down(&self.config) {
                    self.schedule(&record.node.metadata.name.clone());
                }
            }
            Change::Delete(pod) => self.pods.delete(&pod),
            Change::Init => self.pods.begin_list(),
            Change::InitDone => self.pods.end_list(),
        }
    }

    /// Begins a pass if one is due, and hands out the NoExecute taints whose time has come.
    pub(super) fn tick(&mut self, now: Instant) {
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
    pub(super) fn next_tick(&self) -> Option<Instant> {
        let pass = if let Phase::Waiting { until } = self.phase { Some(until) } else { None };
        pass.into_iter().chain(self.zones.next_grant()).min()
    }

    pub(super) fn reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }

    /// Caches a node from the watch or from a reply, whichever is ahead.
    fn store(&mut self, node: Node, now: Now) {
        let name = node.metadata.name.clone();
        let lease = self.leases.get(&*name).copied();
        match self.nodes.get_mut(&name) {
            // A new list is believed even if it goes back, as it does after etcd is restored.
            Some(record) if record.listed && record.node.version() >= node.version() => return,
            Some(record) if record.node.metadata.uid == node.metadata.uid => {
                record.listed = true;
                if let Some(turn) = record.update(node, lease, &self.config, now.instant) {
                    self.follow(&name, turn);
                }
            }
            _ => {
                self.forget(&name);
                self.nodes.insert(name.clone(), Record::new(node, lease, &self.config, now));
            }
        }
        self.schedule(&name);
    }

    fn forget(&mut self, name: &str) {
        let Some(record) = self.nodes.remove(name) else { return };
        self.pods.reprieve(name);
        if record.is_registered() && !self.config.pods_only {
            self.departures.push(Event::about(&record.node, What::Removing));
        }
    }

    fn follow(&mut self, name: &str, turn: Turn) {
        let Some(record) = self.nodes.get_mut(name) else { return };
        record.condemned_at = (turn != Turn::Recovered).then(|| record.node.version());
        if turn == Turn::Recovered {
            if record.eviction == Eviction::Granted {
                record.eviction = Eviction::Unchanged;
            }
            return self.pods.reprieve(name);
        }
        info!(node = name, source = record.source.name(), "a node is down; marking its pods");
        self.pods.condemn(name);
        if turn == Turn::Failed && !self.config.pods_only {
            self.reports.push(Report::Event(Event::about(&record.node, What::NodeNotReady)));
        }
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

    fn end_pass_if_judged(&mut self, now: Instant) {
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

    fn regain_contact(&mut self, now: Instant) {
        if std::mem::take(&mut self.out_of_contact) {
            info!("the apiserver answers again; every node gets a fresh grace period");
            self.restart_timers(now);
        }
    }

    fn restart_timers(&mut self, now: Instant) {
        self.nodes.values_mut().for_each(|record| record.restart_timers(now));
    }
}
