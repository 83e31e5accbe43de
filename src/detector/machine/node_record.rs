//! One node's probes, its signs of life, and the timer that they restart.

use std::{net::IpAddr, time::Duration};

use serde_json::{Value, json};
use tracing::warn;

use super::{Cause, Config, NodeIdentity, NodeState, Probe, ProbeOutcome, Verdict};
use crate::{
    nodes::{
        objects::{Condition, ConditionType, Node, Status, Time},
        probe::{Answer, Echo, Token},
    },
    support::clock::Instant,
};

/// A quick verdict needs this many silent probes, so that a detector that sent none gives none.
const MIN_SILENT_PROBES: u32 = 2;
/// After this many verdicts that the kubelet refuted, with no regular heartbeats in between, the node
/// evidently lives without heartbeats.
const MAX_REFUTED_VERDICTS: u32 = 2;

#[derive(Debug)]
pub(super) struct NodeRecord {
    /// Whether the node has been seen since the latest list of nodes began.
    pub(super) is_listed: bool,
    identity: NodeIdentity,
    address: Option<IpAddr>,
    ready: Option<Ready>,
    is_judged: bool,

    next_probe_at: Instant,
    last_answer: Option<LastAnswer>,
    /// The probes that have failed since `last_answer`, and how many of those were silent.
    failed_probes: u32,
    silent_probes: u32,

    /// The last heartbeat, report of the Ready condition, or restart of the timer.
    timer_start: Instant,
    /// When the kubelet was last alive and able to reach the apiserver, by its proxy's account. A
    /// later answer can move this back, since the proxy is slow to notice a lost apiserver.
    reported_alive_at: Instant,
    /// When an answer said that a heartbeat would follow if the probes stopped. `None` once
    /// anything but silence has followed that answer.
    absorbing_answer_at: Option<Instant>,

    /// No verdict is begun before this. [`Instant::NEVER`] while one is in progress.
    next_verdict_at: Instant,
    /// A verdict has been written, and there has been no sign of life since.
    is_marked: bool,
    refuted_verdicts: u32,
}

#[derive(Clone, Copy, Debug)]
struct Ready {
    /// Its place among the node's conditions.
    index: usize,
    condition: Condition,
}

#[derive(Clone, Copy, Debug)]
struct LastAnswer {
    at: Instant,
    token: Token,
    is_absorbing: bool,
}

impl NodeRecord {
    pub(super) fn new(node: &Node, first_probe_at: Instant, now: Instant) -> Self {
        let metadata = &node.metadata;
        Self {
            is_listed: true,
            identity: NodeIdentity { name: metadata.name.clone(), uid: (*metadata.uid).into() },
            address: node.status.internal_ip,
            ready: Ready::of(node),
            is_judged: false,
            next_probe_at: first_probe_at,
            last_answer: None,
            failed_probes: 0,
            silent_probes: 0,
            timer_start: now,
            reported_alive_at: Instant::ZERO,
            absorbing_answer_at: None,
            next_verdict_at: Instant::ZERO,
            is_marked: false,
            refuted_verdicts: 0,
        }
    }

    pub(super) fn identity(&self) -> NodeIdentity {
        self.identity.clone()
    }

    pub(super) fn has_uid(&self, uid: &str) -> bool {
        *self.identity.uid == *uid
    }

    /// Of all changes to a Node, only a new Ready condition is a sign of life.
    pub(super) fn update(&mut self, node: &Node, now: Instant) {
        self.is_listed = true;
        self.address = node.status.internal_ip;
        let before = self.ready.map(|ready| ready.condition);
        self.ready = Ready::of(node);
        let Some(Ready { condition, .. }) = self.ready else { return };
        if before == Some(condition) || condition.status == Status::Unknown {
            return;
        }
        self.restart_timer(now);
        self.refuted_verdicts += u32::from(self.is_marked);
        self.is_marked = false;
        if self.refuted_verdicts >= MAX_REFUTED_VERDICTS {
            let node = &*self.identity.name;
            warn!(node, "a node lives without heartbeats; not judging it until it sends some");
            self.is_judged = false;
            self.refuted_verdicts = 0;
        }
    }

    pub(super) fn note_heartbeat(&mut self, now: Instant) {
        self.restart_timer(now);
        self.is_marked = false;
    }

    pub(super) fn note_regular_heartbeats(&mut self) {
        self.is_judged = true;
        self.refuted_verdicts = 0;
    }

    pub(super) fn restart_timer(&mut self, now: Instant) {
        self.timer_start = now;
        self.rule_out_quick_verdict();
    }

    /// Leaves the node to the grace period, unless it answers again.
    pub(super) fn rule_out_quick_verdict(&mut self) {
        self.absorbing_answer_at = None;
    }

    pub(super) fn start_probe(
        &mut self,
        echoes: bool,
        period: Duration,
        now: Instant,
    ) -> Option<Probe> {
        if now < self.next_probe_at {
            return None;
        }
        // Whole periods are added, so that the nodes' probes stay spread out after a stall.
        while self.next_probe_at <= now {
            self.next_probe_at = self.next_probe_at + period;
        }
        let token = self.last_answer.filter(|_| echoes).map(|answer| answer.token);
        Some(Probe {
            node: self.identity(),
            address: self.address?,
            echo: token.map(|token| Echo { token, period }),
            sent_at: now,
        })
    }

    pub(super) fn finish_probe(
        &mut self,
        probe: &Probe,
        outcome: &ProbeOutcome,
        config: &Config,
        now: Instant,
    ) {
        match outcome {
            ProbeOutcome::Answered(answer) => return self.note_answer(answer, probe, config, now),
            ProbeOutcome::Silent => self.silent_probes = self.silent_probes.saturating_add(1),
            ProbeOutcome::OtherNode | ProbeOutcome::Failed => self.rule_out_quick_verdict(),
        }
        self.failed_probes = self.failed_probes.saturating_add(1);
    }

    fn note_answer(&mut self, answer: &Answer, probe: &Probe, config: &Config, now: Instant) {
        let is_absorbing = answer.absorbing;
        self.last_answer = Some(LastAnswer { at: now, token: answer.token, is_absorbing });
        self.failed_probes = 0;
        self.silent_probes = 0;
        self.rule_out_quick_verdict();

        let Some(silence) = answer.silence() else { return };
        let is_healthy = silence <= config.grace_period / 4;
        // If this is the last answer, the kubelet's last heartbeat may come after it. Counting from
        // the reported one would then give less grace than the stock controller does.
        let counted = if is_healthy { silence.min(config.probe_period) } else { silence };
        self.reported_alive_at = now - counted;
        if is_healthy && is_absorbing {
            self.is_marked = false;
            self.note_regular_heartbeats();
            // If a heartbeat has arrived since the probe was sent, the node may have stopped
            // absorbing after it answered. Its next heartbeat may then be 10 s away.
            if self.timer_start < probe.sent_at {
                self.absorbing_answer_at = Some(now);
            }
        }
    }

    /// When the node last answered, if a probe has been silent since.
    pub(super) fn silent_since(&self) -> Option<Instant> {
        self.last_answer.filter(|_| self.silent_probes > 0).map(|answer| answer.at)
    }

    /// Why the node should be marked now, if it should.
    pub(super) fn due_cause(&self, config: &Config, now: Instant) -> Option<Cause> {
        // A node with no Ready condition is left to the node controller's startup grace period.
        let status = self.ready?.condition.status;
        if !self.is_judged || self.is_marked || status == Status::Unknown {
            return None;
        }
        let is_overdue = |answer_at| now >= answer_at + config.heartbeat_deadline();
        if self.absorbing_answer_at.is_some_and(is_overdue)
            && self.silent_probes >= MIN_SILENT_PROBES
        {
            return Some(Cause::NodeSilent);
        }
        let alive_at = self.timer_start.max(self.reported_alive_at);
        (now >= alive_at + config.grace_period).then_some(Cause::GracePeriodExpired)
    }

    /// Returns whether a verdict is due, and is now in progress.
    pub(super) fn start_verdict(&mut self, config: &Config, now: Instant) -> bool {
        let is_due = now >= self.next_verdict_at && self.due_cause(config, now).is_some();
        if is_due {
            self.next_verdict_at = Instant::NEVER;
        }
        is_due
    }

    pub(super) fn verdict(&self, config: &Config, now: Instant, time: Time) -> Option<Verdict> {
        let cause = self.due_cause(config, now)?;
        Some(Verdict { cause, patch: self.ready?.patch(&self.identity.uid, cause, time) })
    }

    pub(super) fn finish_verdict(&mut self, was_written: bool, next_verdict_at: Instant) {
        self.is_marked |= was_written;
        self.next_verdict_at = next_verdict_at;
    }

    pub(super) fn state(&self) -> NodeState {
        let is_unknown = self.ready.is_some_and(|ready| ready.condition.status == Status::Unknown);
        match self.last_answer.filter(|_| self.failed_probes == 0) {
            _ if is_unknown => NodeState::Unknown,
            _ if !self.is_judged => NodeState::Unjudged,
            Some(answer) if answer.is_absorbing => NodeState::Absorbing,
            Some(_) => NodeState::Answering,
            None => NodeState::NotAnswering,
        }
    }
}

impl Ready {
    fn of(node: &Node) -> Option<Self> {
        let conditions = &node.status.conditions;
        let index = conditions.iter().position(|found| found.kind == ConditionType::Ready)?;
        Some(Self { index, condition: conditions[index] })
    }

    /// A JSON patch that makes this condition Unknown, and fails if the kubelet has written it
    /// since. It names no `resourceVersion`, because any other writer of the Node changes that.
    fn patch(self, uid: &str, cause: Cause, now: Time) -> Value {
        let path = |field: &str| format!("/status/conditions/{}/{field}", self.index);
        let heartbeat = self.condition.last_heartbeat_time;
        json!([
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "test", "path": path("type"), "value": "Ready"},
            {"op": "test", "path": path("lastHeartbeatTime"), "value": heartbeat},
            {"op": "add", "path": path("status"), "value": "Unknown"},
            {"op": "add", "path": path("reason"), "value": <&str>::from(cause)},
            {"op": "add", "path": path("message"), "value": cause.message()},
            {"op": "add", "path": path("lastTransitionTime"), "value": now},
        ])
    }
}
