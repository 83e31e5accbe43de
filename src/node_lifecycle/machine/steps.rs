//! Runs jobs, one request at a time. Each request is chosen when the previous reply arrives.

use tracing::info;

use super::{
    event::Event,
    job::{HealthCheck, Job},
    patches,
    report::Report,
    request::{Call, Failure, Reply, Request},
    state::Machine,
    taints::{self, NoExecuteAction},
};
use crate::{
    node_lifecycle::config::LivenessSource,
    nodes::objects::{Name, PodMeta, Time, Version},
    support::clock::Now,
};

/// How often one pass tries to mark a node Unknown, if each patch meets a conflict.
const MARK_UNKNOWN_ATTEMPTS: u8 = 5;

/// A request to send, and the state in which its job waits for the reply.
struct Step {
    job: Job,
    request: Request,
}

/// How a request ended. The object in a successful reply has been cached already.
type Outcome = Result<(), Failure>;

impl Machine {
    /// Begins the most urgent job, if there is one, and returns its first request.
    pub(crate) fn start_job(&mut self, now: Now) -> Option<Call> {
        if !self.is_running() {
            return None;
        }
        loop {
            let name = self.node_queue.pop().or_else(|| self.pod_queue.pop())?;
            if self.jobs.contains_key(&name) {
                // The node is queued again when its current job ends.
                continue;
            }
            if let Some(step) = self.first_step(&name, now) {
                return Some(self.begin_step(name, step));
            }
        }
    }

    /// Handles the result of a node's request. Returns the job's next request, if it has one,
    /// which the caller must send at once.
    pub(crate) fn finish_request(
        &mut self,
        name: Name,
        result: Result<Reply, Failure>,
        now: Now,
    ) -> Option<Call> {
        let job = self.jobs.remove(&name)?;
        let outcome = result.and_then(|reply| self.cache_reply(&name, reply, now));
        let Some(step) = self.next_step(&name, job, outcome, now) else {
            self.schedule(&name);
            return None;
        };
        Some(self.begin_step(name, step))
    }

    fn begin_step(&mut self, node: Name, step: Step) -> Call {
        self.jobs.insert(node.clone(), step.job);
        Call { node, request: step.request }
    }

    fn first_step(&mut self, name: &Name, now: Now) -> Option<Step> {
        if self.awaits_check(name) {
            let check = HealthCheck { began: now.instant, attempt: 1 };
            if let Some(step) = self.check_if_expired(name, check, now) {
                return Some(step);
            }
            self.remove_from_pass(name, now.instant);
        }
        let record = self.nodes.get(name)?;
        if record.needs_patch(&self.config) {
            let node = &record.node;
            let action = record.no_execute_action;
            let adds_no_execute = action == NoExecuteAction::Add && taints::lacks_no_execute(node);
            let patch = patches::taints_and_labels(node, action, Time(now.wall));
            return Some(Step {
                job: Job::PatchTaintsAndLabels { version: node.version(), adds_no_execute },
                request: Request::PatchNode(patch),
            });
        }
        if record.is_down(&self.config) && self.pods.next_due(name).is_some() {
            if self.marking_limit.unmarked_zones(&self.nodes).contains(&record.zone) {
                self.pods.postpone_all(name);
                return None;
            }
            return Some(Step { job: Job::CheckNode, request: Request::GetNode });
        }
        None
    }

    /// Returns `None` when the job has ended.
    fn next_step(&mut self, name: &Name, job: Job, outcome: Outcome, now: Now) -> Option<Step> {
        match job {
            Job::CheckLease(check) | Job::MarkUnknown(check) | Job::RereadExpiredNode(check) => {
                let step = self.next_step_of_check(name, &job, outcome, now);
                if step.is_none() {
                    self.reports.push(Report::NodeChecked(now.instant - check.began));
                    self.remove_from_pass(name, now.instant);
                }
                step
            }
            Job::PatchTaintsAndLabels { version, .. } if outcome == Err(Failure::Conflict) => {
                Some(Step { job: Job::RereadAfterConflict { version }, request: Request::GetNode })
            }
            Job::PatchTaintsAndLabels { version, adds_no_execute } => {
                self.end_patch(name, version, adds_no_execute, outcome);
                None
            }
            Job::RereadAfterConflict { version } => {
                self.end_reread(name, version);
                None
            }
            Job::CheckNode if outcome.is_ok() => self.mark_next_pod(name, now),
            Job::CheckNode => {
                self.pods.postpone_all(name);
                None
            }
            Job::MarkPod(pod) => {
                self.end_mark_pod(name, &pod, outcome);
                None
            }
        }
    }

    /// Updates the cache from a reply. Only the watch adds and removes nodes, so a reply about a
    /// node that is not cached counts as NotFound.
    fn cache_reply(&mut self, name: &Name, reply: Reply, now: Now) -> Outcome {
        match (reply, self.nodes.get_mut(name)) {
            (Reply::Pod, _) => {}
            (Reply::Lease(lease), Some(record)) => {
                record.observe_lease(lease.renew_time(), now.instant);
            }
            (Reply::Node(node), Some(record)) if record.node.metadata.uid == node.metadata.uid => {
                self.store_node(*node, now);
            }
            (Reply::Lease(_) | Reply::Node(_), _) => return Err(Failure::NotFound),
        }
        Ok(())
    }

    /// The first step of a health check, unless the node has sent a heartbeat meanwhile.
    fn check_if_expired(&mut self, name: &Name, check: HealthCheck, now: Now) -> Option<Step> {
        let record = self.nodes.get(name)?;
        if !record.has_expired(&self.config, now.instant) {
            return None;
        }
        match record.source {
            LivenessSource::Kubelet => {
                Some(Step { job: Job::CheckLease(check), request: Request::GetLease })
            }
            LivenessSource::External => self.mark_unknown_if_expired(name, check, now),
        }
    }

    /// Returns `None` when the health check has ended.
    fn next_step_of_check(
        &mut self,
        name: &Name,
        job: &Job,
        outcome: Outcome,
        now: Now,
    ) -> Option<Step> {
        match (job, outcome) {
            (&Job::CheckLease(check), Ok(()) | Err(Failure::NotFound)) => {
                self.note_apiserver_reachable(now.instant);
                self.mark_unknown_if_expired(name, check, now)
            }
            (Job::CheckLease(_), Err(Failure::Unanswered)) => {
                self.apiserver_unreachable = true;
                self.skip_remaining_checks();
                None
            }
            (&Job::MarkUnknown(check), Err(Failure::Conflict))
                if check.attempt < MARK_UNKNOWN_ATTEMPTS =>
            {
                let check = HealthCheck { attempt: check.attempt + 1, ..check };
                Some(Step { job: Job::RereadExpiredNode(check), request: Request::GetNode })
            }
            (&Job::RereadExpiredNode(check), Ok(())) => self.check_if_expired(name, check, now),
            // The node has been marked Unknown, or a request failed and the next pass tries again.
            _ => None,
        }
    }

    fn mark_unknown_if_expired(
        &mut self,
        name: &Name,
        check: HealthCheck,
        now: Now,
    ) -> Option<Step> {
        let record = self.nodes.get_mut(name)?;
        // Judge by when the check began: the kubelet may have renewed its Lease since we read it.
        if !record.has_expired(&self.config, check.began) {
            return None;
        }
        record.sent_unknown = true;
        let patch = patches::mark_unknown(&record.node, Time(now.wall));
        Some(Step { job: Job::MarkUnknown(check), request: Request::PatchNodeStatus(patch) })
    }

    fn end_patch(
        &mut self,
        name: &Name,
        version: Version,
        adds_no_execute: bool,
        outcome: Outcome,
    ) {
        let Some(record) = self.nodes.get_mut(name) else { return };
        // An admission webhook can accept a patch and undo it. Patching again at once would loop.
        let unchanged = record.node.version() == version;
        record.patch_postponed = outcome.is_err() || unchanged;
        if adds_no_execute {
            record.stop_adding_no_execute();
            if outcome.is_ok() {
                info!(node = &**name, "tainted a node NoExecute");
                self.reports.push(Report::Eviction(record.zone.clone()));
            }
        }
    }

    /// The patch that conflicted is retried at once only if the read found a newer version.
    fn end_reread(&mut self, name: &Name, conflicting_version: Version) {
        let Some(record) = self.nodes.get_mut(name) else { return };
        record.patch_postponed = record.node.version() == conflicting_version;
        if record.patch_postponed {
            record.stop_adding_no_execute();
        }
    }

    fn mark_next_pod(&self, name: &Name, now: Now) -> Option<Step> {
        let record = self.nodes.get(name)?;
        if !record.is_down(&self.config) {
            return None;
        }
        let pod = self.pods.next_due(name)?;
        let patch = patches::pod_not_ready(pod, Time(now.wall));
        Some(Step {
            job: Job::MarkPod(pod.clone()),
            request: Request::PatchPodStatus(pod.clone(), patch),
        })
    }

    fn end_mark_pod(&mut self, name: &Name, pod: &PodMeta, outcome: Outcome) {
        match outcome {
            Ok(()) | Err(Failure::NotFound) => self.pods.note_marked(name, pod),
            Err(_) => self.pods.postpone(name, pod),
        }
        // Like the stock controller, record an event for each attempt, even a failed one.
        if !matches!(outcome, Err(Failure::NotFound | Failure::GateClosed)) {
            self.reports.push(Report::Event(Event::pod_not_ready(pod)));
        }
    }
}
