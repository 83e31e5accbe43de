//! The requests that carry a decision out.
//!
//! A job is one write, together with the live reads that guard it. Each request is decided when
//! the reply to the one before it arrives.

use tracing::info;

use super::{
    event::Event,
    job::{HealthCheck, Job},
    patches,
    report::Report,
    request::{Call, Failure, Reply, Request},
    state::{Machine, Phase},
    taints::{self, NoExecuteAction},
};
use crate::{
    node_lifecycle::{
        config::LivenessSource,
        now::Now,
        objects::{Name, Time},
    },
    support::clock::Instant,
};

/// How often one pass writes a verdict on a node that keeps changing under it.
const MARK_UNKNOWN_TRIES: u8 = 5;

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
        let outcome = outcome.and_then(|reply| self.cache_reply(&name, reply, now));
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
        if self.awaits_check(name) {
            let step = self.begin_check(name, HealthCheck { began: now.instant, tries: 1 }, now);
            if step.is_some() {
                return step;
            }
            self.remove_from_pass(name, now.instant);
        }
        let record = self.nodes.get(name)?;
        if record.needs_patch(&self.config) {
            let node = &record.node;
            let evicts =
                record.no_execute_action == NoExecuteAction::Add && taints::lacks_no_execute(node);
            let patch = patches::taints_and_labels(node, record.no_execute_action, Time(now.wall));
            return Some((
                Job::PatchTaintsAndLabels { version: node.version(), evicts },
                Request::PatchNode(patch),
            ));
        }
        let due = record.is_down(&self.config) && self.pods.next_due(name).is_some();
        due.then_some((Job::CheckNode, Request::GetNode))
    }

    fn next_step(&mut self, name: &Name, job: Job, outcome: Result<(), Failure>, now: Now) -> Step {
        use Failure::{Conflict, GateClosed, NotFound, Unanswered};
        match (job, outcome) {
            (Job::CheckLease(check), Ok(()) | Err(NotFound)) => {
                self.note_apiserver_reachable(now.instant);
                self.mark_unknown(name, check, now).or_else(|| self.end_check(name, check, now))
            }
            (Job::CheckLease(check), Err(Unanswered)) => {
                self.apiserver_unreachable = true;
                if let Phase::Checking { expired, .. } = &mut self.phase {
                    expired.clear();
                }
                self.end_check(name, check, now)
            }
            (Job::MarkUnknown(check), Err(Conflict)) if check.tries < MARK_UNKNOWN_TRIES => {
                let check = HealthCheck { tries: check.tries + 1, ..check };
                Some((Job::RereadExpiredNode(check), Request::GetNode))
            }
            (Job::RereadExpiredNode(check), Ok(())) => {
                self.begin_check(name, check, now).or_else(|| self.end_check(name, check, now))
            }
            (
                Job::CheckLease(check) | Job::MarkUnknown(check) | Job::RereadExpiredNode(check),
                _,
            ) => self.end_check(name, check, now),

            (Job::PatchTaintsAndLabels { version, .. }, Err(Conflict)) => {
                Some((Job::RereadAfterConflict { version }, Request::GetNode))
            }
            (Job::PatchTaintsAndLabels { version, evicts }, outcome) => {
                let record = self.nodes.get_mut(name)?;
                if evicts && outcome.is_ok() {
                    info!(node = &**name, "tainted a node NoExecute");
                    self.reports.push(Report::Eviction(record.zone.clone()));
                }
                // A webhook may accept a patch and undo it; that must not make us spin.
                record.patch_postponed = outcome.is_err() || record.node.version() == version;
                if evicts && record.no_execute_action == NoExecuteAction::Add {
                    record.no_execute_action = NoExecuteAction::Keep;
                }
                None
            }
            (Job::RereadAfterConflict { version }, _) => {
                let record = self.nodes.get_mut(name)?;
                record.patch_postponed = record.node.version() == version;
                if record.patch_postponed && record.no_execute_action == NoExecuteAction::Add {
                    record.no_execute_action = NoExecuteAction::Keep;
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
    fn cache_reply(&mut self, name: &Name, reply: Reply, now: Now) -> Result<(), Failure> {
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

    fn begin_check(&mut self, name: &Name, check: HealthCheck, now: Now) -> Step {
        let record = self.nodes.get(name).filter(|r| r.has_expired(&self.config, now.instant))?;
        match record.source {
            LivenessSource::Kubelet => Some((Job::CheckLease(check), Request::GetLease)),
            LivenessSource::External => self.mark_unknown(name, check, now),
        }
    }

    fn mark_unknown(&mut self, name: &Name, check: HealthCheck, now: Now) -> Step {
        let record =
            self.nodes.get_mut(name).filter(|r| r.has_expired(&self.config, now.instant))?;
        record.sent_unknown = true;
        let patch = patches::mark_unknown(&record.node, Time(now.wall));
        Some((Job::MarkUnknown(check), Request::PatchNodeStatus(patch)))
    }

    fn end_check(&mut self, name: &Name, check: HealthCheck, now: Now) -> Step {
        self.reports.push(Report::NodeChecked(now.instant - check.began));
        self.remove_from_pass(name, now.instant);
        None
    }

    fn remove_from_pass(&mut self, name: &Name, now: Instant) {
        if let Phase::Checking { expired, .. } = &mut self.phase {
            expired.remove(name);
        }
        self.end_pass_if_checked(now);
    }
}
