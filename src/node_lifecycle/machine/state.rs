//! The machine's fields, and the changes of state that several kinds of input can cause.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tracing::info;

use super::{
    event::{Event, EventKind},
    job::Job,
    marking_limit::MarkingLimit,
    node_record::{NodeRecord, ReadyTransition},
    pods::Pods,
    queue::Queue,
    report::Report,
    zones::Zones,
};
use crate::{
    node_lifecycle::config::Config,
    nodes::objects::{Name, Time},
    support::clock::Instant,
};

/// The node lifecycle controller as a state machine.
///
/// Pass it every watch event through the `observe_*` methods, even while it is paused, and
/// [`Self::resume`] it once the node, pod and Lease caches have synced. After any input, call
/// [`Self::tick`], then [`Self::start_job`] for as many requests as may be sent, then
/// [`Self::take_reports`].
#[derive(Debug)]
pub(crate) struct Machine {
    pub(super) config: Config,
    pub(super) phase: Phase,
    pub(super) nodes: BTreeMap<Name, NodeRecord>,
    /// The `renewTime` of each node's Lease.
    pub(super) leases: HashMap<Box<str>, Time>,
    pub(super) pods: Pods,
    pub(super) zones: Zones,
    pub(super) marking_limit: MarkingLimit,
    /// `RemovingNode` events, which the next pass reports.
    pub(super) removal_events: Vec<Event>,
    /// A read of a Lease went unanswered, so kubelets may be unable to send heartbeats too.
    pub(super) apiserver_unreachable: bool,
    /// The jobs in progress, at most one for each node.
    pub(super) jobs: HashMap<Name, Job>,
    /// Nodes that need a health check, taints or labels. This queue is served before `pod_queue`.
    pub(super) node_queue: Queue,
    /// Nodes that have pods to be marked NotReady.
    pub(super) pod_queue: Queue,
    pub(super) reports: Vec<Report>,
}

#[derive(Debug)]
pub(super) enum Phase {
    /// The machine has never run.
    Standby,
    Paused,
    /// Between two passes.
    Waiting {
        until: Instant,
    },
    /// In a pass, which ends when every node whose grace period has expired has been checked.
    Checking {
        began: Instant,
        expired: BTreeSet<Name>,
    },
}

impl Machine {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            marking_limit: MarkingLimit::new(config.pod_marking_zone_threshold),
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

    /// Stops all work. The caller must drop the requests that are in flight.
    pub(crate) fn pause(&mut self) {
        self.phase = Phase::Paused;
        self.jobs.clear();
        self.zones.clear_taint_queues();
        for record in self.nodes.values_mut() {
            record.stop_adding_no_execute();
        }
    }

    /// Gives every node a fresh grace period, and makes a pass due, which finds unfinished work.
    pub(crate) fn resume(&mut self, now: Instant) {
        let has_run_before = matches!(self.phase, Phase::Paused);
        for record in self.nodes.values_mut() {
            // At the first start, a node that has never sent a heartbeat keeps counting its
            // startup grace period from its creation.
            if has_run_before || !record.counts_from_creation() {
                record.restart_grace_period(now);
            }
        }
        self.apiserver_unreachable = false;
        self.phase = Phase::Waiting { until: now };
    }

    pub(crate) fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }

    /// Starts or stops the marking of a node's pods.
    pub(super) fn apply_transition(&mut self, name: &str, transition: ReadyTransition) {
        let Some(record) = self.nodes.get_mut(name) else { return };
        if transition == ReadyTransition::Recovered {
            record.down_since = None;
            record.stop_adding_no_execute();
            self.pods.cancel_marking(name);
            return;
        }
        info!(node = name, source = record.source.name(), "a node is down; marking its pods");
        record.down_since = Some(record.node.version());
        self.pods.set_all_due(name);
        if transition == ReadyTransition::Failed && !self.config.pods_only {
            let event = Event::for_node(&record.node, EventKind::NodeNotReady);
            self.reports.push(Report::Event(event));
        }
    }

    /// Queues a node if it needs a request. Nothing is queued while the machine is paused: the
    /// first pass after the pause finds that work.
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

    /// Whether the current pass found the node's grace period expired and has yet to check it.
    pub(super) fn awaits_check(&self, name: &Name) -> bool {
        matches!(&self.phase, Phase::Checking { expired, .. } if expired.contains(name))
    }

    pub(super) fn note_apiserver_reachable(&mut self, now: Instant) {
        if self.apiserver_unreachable {
            info!("the apiserver answers again; every node gets a fresh grace period");
            self.apiserver_unreachable = false;
            self.restart_grace_periods(now);
        }
    }

    pub(super) fn restart_grace_periods(&mut self, now: Instant) {
        for record in self.nodes.values_mut() {
            record.restart_grace_period(now);
        }
    }
}
