//! The requests that carry a decision out.
//!
//! A job is one write, together with the live reads that guard it. Each request is decided when
//! the reply to the one before it arrives.

use std::collections::{HashSet, VecDeque};

use serde_json::Value;
use tracing::info;

use super::{Machine, Phase, Report};
use crate::{
    node_lifecycle::{
        Now, Source,
        events::Event,
        objects::{Lease, Name, Node, PodMeta, Time, Version},
        patches,
        taints::{
            Eviction, {self},
        },
    },
    support::clock::Instant,
};

/// How often one pass writes a verdict on a node that keeps changing under it.
const VERDICT_TRIES: u8 = 5;

/// A request, and the node on whose behalf it is made.
#[derive(Debug)]
pub(in crate::node_lifecycle) struct Call {
    pub(in crate::node_lifecycle) node: Name,
    pub(in crate::node_lifecycle) request: Request,
}

#[derive(Debug)]
pub(in crate::node_lifecycle) enum Request {
    GetLease,
    GetNode,
    PatchNodeStatus(Value),
    PatchNode(Value),
    PatchPodStatus(PodMeta, Value),
}

impl Request {
    pub(in crate::node_lifecycle) fn name(&self) -> &'static str {
        match self {
            Self::GetLease => "get_lease",
            Self::GetNode => "get_node",
            Self::PatchNodeStatus(_) => "patch_node_status",
            Self::PatchNode(_) => "patch_node",
            Self::PatchPodStatus(..) => "patch_pod_status",
        }
    }
}

#[derive(Debug)]
pub(in crate::node_lifecycle) enum Reply {
    Lease(Lease),
    Node(Box<Node>),
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::node_lifecycle) enum Failure {
    NotFound,
    /// The object has changed since the version that the patch names.
    Conflict,
    /// The sidecar did not send the write on.
    GateClosed,
    Refused,
    /// No answer, or a server error. A write may or may not have happened.
    Unanswered,
}

/// The request that a node is waiting on.
#[derive(Debug)]
pub(super) enum Job {
    /// A stalled watch looks just like a dead kubelet, so the Lease is read live.
    CheckLease(Trial),
    WriteVerdict(Trial),
    /// The node changed under the verdict.
    RereadSuspect(Trial),
    Tidy {
        version: Version,
        evicts: bool,
    },
    /// The node changed under the taints.
    Reread {
        version: Version,
    },
    /// The node is read live before each pod, in case it has recovered.
    CheckNode,
    MarkPod(PodMeta),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Trial {
    began: Instant,
    tries: u8,
}

type Step = Option<(Job, Request)>;

impl Machine {
    /// Begins the most urgent job, if there is one.
    pub(in crate::node_lifecycle) fn start(&mut self, now: Now) -> Option<Call> {
        while self.is_running() {
            let name = self.node_queue.pop().or_else(|| self.pod_queue.pop())?;
            // A busy node is queued again when its job ends.
            if !self.jobs.contains_key(&name) {
                let step = self.first_step(&name, now);
                if let Some(call) = self.take(name, step) {
                    return Some(call);
                }
            }
        }
        None
    }

    /// Takes the outcome of a node's request. The job's next request is to be sent at once.
    pub(in crate::node_lifecycle) fn finish(
        &mut self,
        name: Name,
        outcome: Result<Reply, Failure>,
        now: Now,
    ) -> Option<Call> {
        let job = self.jobs.remove(&name)?;
        let outcome = outcome.and_then(|reply| self.absorb(&name, reply, now));
        let step = self.next_step(&name, job, outcome, now);
        if step.is_none() {
            self.schedule(&name);
        }
        self.take(name, step)
    }

    /// Queues a node if it needs anything. After a pause it is the first pass that does so.
    pub(super) fn schedule(&mut self, name: &Name) {
        if !self.is_running() {
            return;
        }
        let needs_tidying = self.nodes.get(name).is_some_and(|r| r.needs_tidying(&self.config));
        if needs_tidying || self.is_suspect(name) {
            self.node_queue.push(name);
        } else if self.pods.next_due(name).is_some() {
            self.pod_queue.push(name);
        }
    }

    fn take(&mut self, node: Name, step: Step) -> Option<Call> {
        let (job, request) = step?;
        self.jobs.insert(node.clone(), job);
        Some(Call { node, request })
    }

    fn first_step(&mut self, name: &Name, now: Now) -> Step {
        if self.is_suspect(name) {
            let step = self.open_trial(name, Trial { began: now.instant, tries: 1 }, now);
            if step.is_some() {
                return step;
            }
            self.dismiss(name, now.instant);
        }
        let record = self.nodes.get(name)?;
        if record.needs_tidying(&self.config) {
            let node = &record.node;
            let evicts = record.eviction == Eviction::Granted && taints::awaits_eviction(node);
            let patch = patches::tidy(node, record.eviction, Time(now.wall));
            return Some((
                Job::Tidy { version: node.version(), evicts },
                Request::PatchNode(patch),
            ));
        }
        let due = record.is_down(&self.config) && self.pods.next_due(name).is_some();
        due.then_some((Job::CheckNode, Request::GetNode))
    }

    fn next_step(&mut self, name: &Name, job: Job, outcome: Result<(), Failure>, now: Now) -> Step {
        use Failure::{Conflict, GateClosed, NotFound, Unanswered};
        match (job, outcome) {
            (Job::CheckLease(trial), Ok(()) | Err(NotFound)) => {
                self.regain_contact(now.instant);
                self.verdict(name, trial, now).or_else(|| self.close_trial(name, trial, now))
            }
            (Job::CheckLease(trial), Err(Unanswered)) => {
                self.out_of_contact = true;
                if let Phase::Judging { suspects, .. } = &mut self.phase {
                    suspects.clear();
                }
                self.close_trial(name, trial, now)
            }
            (Job::WriteVerdict(trial), Err(Conflict)) if trial.tries < VERDICT_TRIES => {
                let trial = Trial { tries: trial.tries + 1, ..trial };
                Some((Job::RereadSuspect(trial), Request::GetNode))
            }
            (Job::RereadSuspect(trial), Ok(())) => {
                self.open_trial(name, trial, now).or_else(|| self.close_trial(name, trial, now))
            }
            (Job::CheckLease(trial) | Job::WriteVerdict(trial) | Job::RereadSuspect(trial), _) => {
                self.close_trial(name, trial, now)
            }

            (Job::Tidy { version, .. }, Err(Conflict)) => {
                Some((Job::Reread { version }, Request::GetNode))
            }
            (Job::Tidy { version, evicts }, outcome) => {
                let record = self.nodes.get_mut(name)?;
                if evicts && outcome.is_ok() {
                    info!(node = &**name, "tainted a node NoExecute");
                    self.reports.push(Report::Eviction(record.zone.clone()));
                }
                // A webhook may accept a patch and undo it; that must not make us spin.
                record.postponed = outcome.is_err() || record.node.version() == version;
                if evicts && record.eviction == Eviction::Granted {
                    record.eviction = Eviction::Unchanged;
                }
                None
            }
            (Job::Reread { version }, _) => {
                let record = self.nodes.get_mut(name)?;
                record.postponed = record.node.version() == version;
                if record.postponed && record.eviction == Eviction::Granted {
                    record.eviction = Eviction::Unchanged;
                }
                None
            }

            (Job::CheckNode, Ok(())) => {
                self.nodes.get(name).filter(|record| record.is_down(&self.config))?;
                let pod = self.pods.next_due(name)?;
                let patch = patches::pod_not_ready(pod, Time(now.wall));
                Some((Job::MarkPod(pod.clone()), Request::PatchPodStatus(pod.clone(), patch)))
            }
            (Job::CheckNode, Err(_)) => {
                self.pods.postpone(name);
                None
            }
            (Job::MarkPod(pod), outcome) => {
                self.pods.settle(name, &pod, matches!(outcome, Ok(()) | Err(NotFound)));
                if !matches!(outcome, Err(NotFound | GateClosed)) {
                    self.reports.push(Report::Event(Event::pod_not_ready(&pod)));
                }
                None
            }
        }
    }

    /// Brings the cache up to a reply. Which nodes exist is left to the watch.
    fn absorb(&mut self, name: &Name, reply: Reply, now: Now) -> Result<(), Failure> {
        match (reply, self.nodes.get_mut(name)) {
            (Reply::Pod, _) => {}
            (Reply::Lease(lease), Some(record)) => {
                record.observe_lease(lease.renewed(), now.instant)
            }
            (Reply::Node(node), Some(record)) if record.node.metadata.uid == node.metadata.uid => {
                self.store(*node, now);
            }
            (Reply::Lease(_) | Reply::Node(_), _) => return Err(Failure::NotFound),
        }
        Ok(())
    }

    fn open_trial(&mut self, name: &Name, trial: Trial, now: Now) -> Step {
        let record = self.nodes.get(name).filter(|r| r.has_expired(&self.config, now.instant))?;
        match record.source {
            Source::Kubelet => Some((Job::CheckLease(trial), Request::GetLease)),
            Source::External => self.verdict(name, trial, now),
        }
    }

    fn verdict(&mut self, name: &Name, trial: Trial, now: Now) -> Step {
        let record =
            self.nodes.get_mut(name).filter(|r| r.has_expired(&self.config, now.instant))?;
        record.claimed = true;
        let patch = patches::verdict(&record.node, Time(now.wall));
        Some((Job::WriteVerdict(trial), Request::PatchNodeStatus(patch)))
    }

    fn close_trial(&mut self, name: &Name, trial: Trial, now: Now) -> Step {
        self.reports.push(Report::Judged(now.instant - trial.began));
        self.dismiss(name, now.instant);
        None
    }

    fn is_suspect(&self, name: &Name) -> bool {
        matches!(&self.phase, Phase::Judging { suspects, .. } if suspects.contains(name))
    }

    fn dismiss(&mut self, name: &Name, now: Instant) {
        if let Phase::Judging { suspects, .. } = &mut self.phase {
            suspects.remove(name);
        }
        self.end_pass_if_judged(now);
    }
}

/// Names in order of arrival, each of them once.
#[derive(Debug, Default)]
pub(super) struct Queue {
    order: VecDeque<Name>,
    members: HashSet<Name>,
}

impl Queue {
    pub(super) fn push(&mut self, name: &Name) {
        if self.members.insert(name.clone()) {
            self.order.push_back(name.clone());
        }
    }

    /// Puts a name first.
    pub(super) fn jump(&mut self, name: Name) {
        if !self.members.insert(name.clone()) {
            self.order.retain(|queued| *queued != name);
        }
        self.order.push_front(name);
    }

    fn pop(&mut self) -> Option<Name> {
        self.order.pop_front().inspect(|name| drop(self.members.take(name)))
    }
}
