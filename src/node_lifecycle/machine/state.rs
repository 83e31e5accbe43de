use std::collections::{BTreeMap, BTreeSet, HashMap};

use tracing::info;

use super::{
    event::{Event, EventKind},
    job::Job,
    node_record::{NodeRecord, ReadyTransition},
    pods::Pods,
    queue::Queue,
    report::Report,
    taints::NoExecuteAction,
    zones::Zones,
};
use crate::{
    node_lifecycle::{
        config::Config,
        objects::{Name, Time},
    },
    support::clock::Instant,
};

/// Feed it every change through the `observe_*` methods, paused or not, and [`Self::resume`] it
/// once all three caches are filled. After any input, call [`Self::tick`], then [`Self::start`]
/// for as many requests as may be sent, then drain [`Self::reports`].
#[derive(Debug)]
pub(crate) struct Machine {
    pub(super) config: Config,
    pub(super) phase: Phase,
    pub(super) nodes: BTreeMap<Name, NodeRecord>,
    pub(super) leases: HashMap<Box<str>, Time>,
    pub(super) pods: Pods,
    pub(super) zones: Zones,
    /// `RemovingNode` events for the next pass.
    pub(super) removal_events: Vec<Event>,
    /// The apiserver did not answer, so the kubelets' silence proves nothing.
    pub(super) apiserver_unreachable: bool,
    /// At most one for each node.
    pub(super) jobs: HashMap<Name, Job>,
    /// Nodes that need a verdict, taints or labels. They go before those that only have pods due.
    pub(super) node_queue: Queue,
    pub(super) pod_queue: Queue,
    pub(super) reports: Vec<Report>,
}

#[derive(Debug)]
pub(super) enum Phase {
    /// Has never run.
    Standby,
    Paused,
    /// Between two passes.
    Waiting {
        until: Instant,
    },
    /// In a pass, which ends when every suspect has had its verdict. Zones are rated only then,
    /// so that no taint slips past a stop that the same pass is about to call for.
    Checking {
        began: Instant,
        expired: BTreeSet<Name>,
    },
}

impl Machine {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            phase: Phase::Standby,
            nodes: BTreeMap::new(),
            leases: HashMap::new(),
            pods: Pods::default(),
            zones: Zones::default(),
            removal_events: Vec::new(),
            apiserver_unreachable: false,
            jobs: HashMap::new(),
            node_queue: Queue::default(),
            pod_queue: Queue::default(),
            reports: Vec::new(),
        }
    }

    pub(crate) fn is_running(&self) -> bool {
        !matches!(self.phase, Phase::Standby | Phase::Paused)
    }

    /// Stops all work. Requests in flight must be dropped; their replies are not expected.
    pub(crate) fn pause(&mut self) {
        self.phase = Phase::Paused;
        self.jobs.clear();
        self.zones.forget_waiting();
        for record in
            self.nodes.values_mut().filter(|r| r.no_execute_action == NoExecuteAction::Add)
        {
            record.no_execute_action = NoExecuteAction::Keep;
        }
    }

    /// Gives every node a fresh grace period. A pass follows at once, and finds the work left.
    pub(crate) fn resume(&mut self, now: Instant) {
        // At the first start, the startup grace period still counts from the node's creation.
        let again = matches!(self.phase, Phase::Paused);
        for record in self.nodes.values_mut().filter(|record| again || record.has_shown_life()) {
            record.restart_timers(now);
        }
        self.apiserver_unreachable = false;
        self.phase = Phase::Waiting { until: now };
    }

    pub(crate) fn reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }

    pub(super) fn apply_transition(&mut self, name: &str, transition: ReadyTransition) {
        let Some(record) = self.nodes.get_mut(name) else { return };
        record.down_since =
            (transition != ReadyTransition::Recovered).then(|| record.node.version());
        if transition == ReadyTransition::Recovered {
            if record.no_execute_action == NoExecuteAction::Add {
                record.no_execute_action = NoExecuteAction::Keep;
            }
            return self.pods.cancel_marking(name);
        }
        info!(node = name, source = record.source.name(), "a node is down; marking its pods");
        self.pods.set_all_due(name);
        if transition == ReadyTransition::Failed && !self.config.pods_only {
            self.reports
                .push(Report::Event(Event::for_node(&record.node, EventKind::NodeNotReady)));
        }
    }

    /// Queues a node if it needs anything. After a pause it is the first pass that does so.
    pub(super) fn schedule(&mut self, name: &Name) {
        if !self.is_running() {
            return;
        }
        let needs_patch = self.nodes.get(name).is_some_and(|r| r.needs_patch(&self.config));
        if needs_patch || self.awaits_check(name) {
            self.node_queue.push(name);
        } else if self.pods.next_due(name).is_some() {
            self.pod_queue.push(name);
        }
    }

    pub(super) fn awaits_check(&self, name: &Name) -> bool {
        matches!(&self.phase, Phase::Checking { expired, .. } if expired.contains(name))
    }

    pub(super) fn note_apiserver_reachable(&mut self, now: Instant) {
        if std::mem::take(&mut self.apiserver_unreachable) {
            info!("the apiserver answers again; every node gets a fresh grace period");
            self.restart_timers(now);
        }
    }

    pub(super) fn restart_timers(&mut self, now: Instant) {
        self.nodes.values_mut().for_each(|record| record.restart_timers(now));
    }
}
