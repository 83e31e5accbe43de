//! The requests that carry a decision out.
//!
//! A job is one write, together with the live reads that guard it. Each request is decided when
//! the reply to the one before it arrives.

use tracing::info;

use super::{
    event::Event,
    job::{Job, Trial},
    patches,
    report::Report,
    request::{Call, Failure, Reply, Request},
    state::{Machine, Phase},
    taints::{self, Eviction},
};
use crate::{
    node_lifecycle::{
        config::Source,
        now::Now,
        objects::{Name, Time},
    },
    support::clock::Instant,
};

/// How often one pass writes a verdict on a node that keeps changing under it.
const VERDICT_TRIES: u8 = 5;

type Step = Option<(Job, Request)>;

impl Machine {
    /// Begins the most urgent job, if there is one.
    pub(crate) fn start(&mut self, now: Now) -> Option<Call> {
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
    pub(crate) fn finish(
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

    fn dismiss(&mut self, name: &Name, now: Instant) {
        if let Phase::Judging { suspects, .. } = &mut self.phase {
            suspects.remove(name);
        }
        self.end_pass_if_judged(now);
    }
}
