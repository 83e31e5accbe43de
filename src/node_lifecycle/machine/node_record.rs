//! EventKind we know of one node: when it last showed life, and how its Ready condition has moved.

use std::time::Duration;

use tracing::warn;

use super::{
    pods::MarkingRule,
    taints::{self, NoExecuteAction},
};
use crate::{
    node_lifecycle::{
        config::{Config, LivenessSource},
        now::Now,
        objects::{Condition, Name, Node, Reason, Status, Time, Version},
    },
    support::clock::Instant,
};

/// A Ready condition is stale once it has missed this many of the kubelet's reports.
const STALE_AFTER_REPORTS: u32 = 3;

#[derive(Debug)]
pub(super) struct NodeRecord {
    pub(super) node: Node,
    pub(super) zone: Name,
    pub(super) source: LivenessSource,
    pub(super) no_execute_action: NoExecuteAction,
    /// Seen since the latest list began.
    pub(super) listed: bool,
    /// Writing its taints and labels failed, and waits for the next pass.
    pub(super) patch_postponed: bool,
    /// We sent a verdict. It is ours when it shows up, even if the reply never came.
    pub(super) sent_unknown: bool,
    /// The node's version when its pods fell due, until it recovers.
    pub(super) down_since: Option<Version>,
    last_seen: Instant,
    /// The age at `last_seen` of a node that has never shown life.
    silent_before: Option<Duration>,
    /// The `renewTime` last seen. Any other is a renewal, since a node's clock may step back.
    lease: Option<Time>,
    ready_written: Instant,
    /// None until a pass has seen the node.
    history: Option<ReadyHistory>,
}

#[derive(Debug)]
struct ReadyHistory {
    /// Ready at the previous pass.
    previous: Option<Condition>,
    /// Ready as the kubelet or we last wrote it, which is all that `kubelet` mode heeds.
    reported: Option<Status>,
}

/// EventKind a change of Ready means for the node's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReadyTransition {
    /// The node has failed: record an event and mark them.
    Failed,
    /// It is down, but we did not see it fall: only mark them.
    AlreadyDown,
    /// Stop marking them.
    Recovered,
}

impl NodeRecord {
    pub(super) fn new(node: Node, lease: Option<Time>, config: &Config, now: Now) -> Self {
        let source = source_of(&node, config);
        let alive =
            node.ready().is_some() || (source == LivenessSource::Kubelet && lease.is_some());
        let age = |Time(created)| now.wall.duration_since(created).try_into().ok();
        Self {
            zone: node.metadata.labels.zone(),
            source,
            no_execute_action: NoExecuteAction::Keep,
            listed: true,
            patch_postponed: false,
            sent_unknown: false,
            down_since: None,
            last_seen: now.instant,
            silent_before: node.metadata.creation_timestamp.filter(|_| !alive).and_then(age),
            lease,
            ready_written: now.instant,
            history: None,
            node,
        }
    }

    /// Takes a newer version of the node. `lease` is its Lease in the cache.
    pub(super) fn update(
        &mut self,
        node: Node,
        lease: Option<Time>,
        config: &Config,
        now: Instant,
    ) -> Option<ReadyTransition> {
        let old = std::mem::replace(&mut self.node, node);
        let labels = &self.node.metadata.labels;
        self.zone = labels.zone();
        if labels.liveness_source != old.metadata.labels.liveness_source {
            self.source = source_of(&self.node, config);
            self.restart_grace_period(now);
        }

        let (before, ready) = (old.ready(), self.node.ready());
        // The startup grace period then applies, and the last report may be minutes old.
        if self.source == LivenessSource::External && before.is_some() && ready.is_none() {
            self.restart_grace_period(now);
            return None;
        }
        let ready = ready.filter(|&ready| Some(ready) != before)?;
        self.ready_written = now;
        let ours = std::mem::take(&mut self.sent_unknown)
            && ready.status == Status::Unknown
            && ready.reason != Reason::Other;
        let heartbeat = before.is_none_or(|b| b.last_heartbeat_time != ready.last_heartbeat_time);
        if heartbeat && !ours {
            self.lease = lease;
            self.restart_grace_period(now);
        }

        let was_unknown = before.is_some_and(|before| before.status == Status::Unknown);
        let overturned = heartbeat && was_unknown && ready.status != Status::Unknown;
        let recovered = overturned || !is_down(Some(ready.status), config);
        let history = self.history.as_mut()?;
        if heartbeat || ours {
            history.reported = Some(ready.status);
        }
        // A recovery counts at once, so that a new failure before the next pass is seen as one.
        if recovered || ours {
            history.previous = Some(ready);
        }
        match (self.source, before.map(|before| before.status)) {
            _ if recovered => Some(ReadyTransition::Recovered),
            (_, Some(Status::True)) if ours => Some(ReadyTransition::Failed),
            (LivenessSource::External, _) if ours => Some(ReadyTransition::AlreadyDown),
            _ => None,
        }
    }

    pub(super) fn observe_lease(&mut self, renewed: Time, now: Instant) {
        if Some(renewed) != self.lease {
            self.lease = Some(renewed);
            if self.source == LivenessSource::Kubelet {
                self.restart_grace_period(now);
            }
        }
    }

    /// Starts every timer afresh, after a time in which the node could not have been heard.
    pub(super) fn restart_timers(&mut self, now: Instant) {
        self.restart_grace_period(now);
        self.ready_written = now;
    }

    pub(super) fn has_shown_life(&self) -> bool {
        self.silent_before.is_none()
    }

    pub(super) fn is_registered(&self) -> bool {
        self.history.is_some()
    }

    /// The node's part in a pass: compares Ready with what the previous pass saw.
    pub(super) fn pass(&mut self, config: &Config) -> Option<ReadyTransition> {
        let (ready, status) = (self.node.ready(), self.node.readiness());
        let Some(history) = &mut self.history else {
            self.history = Some(ReadyHistory { previous: ready, reported: status });
            if ready.is_none() {
                self.no_execute_action = NoExecuteAction::Remove;
            }
            let down = self.source == LivenessSource::External && is_down(status, config);
            return down.then_some(ReadyTransition::AlreadyDown);
        };
        let previous = std::mem::replace(&mut history.previous, ready);
        let ready = ready.filter(|ready| ready.status == Status::Unknown)?;
        match previous {
            _ if self.source == LivenessSource::Kubelet => None,
            None => Some(ReadyTransition::AlreadyDown),
            Some(previous) if previous.status != Status::Unknown => Some(ReadyTransition::Failed),
            // A later transition means that it recovered in between, unseen.
            Some(previous) => (ready.last_transition_time > previous.last_transition_time)
                .then_some(ReadyTransition::Failed),
        }
    }

    /// Whether it has been silent for so long that we should make it Unknown.
    pub(super) fn has_expired(&self, config: &Config, now: Instant) -> bool {
        let grace = match (self.node.readiness(), self.source) {
            _ if config.pods_only => return false,
            (None, _) => config.startup_grace_period,
            (Some(Status::Unknown), _) | (Some(_), LivenessSource::External) => return false,
            (Some(_), LivenessSource::Kubelet) => config.grace_period,
        };
        (now - self.last_seen).saturating_add(self.silent_before.unwrap_or_default()) > grace
    }

    /// Whether nobody has written Ready for a long time, not even to make it Unknown.
    pub(super) fn is_stale(&self, config: &Config, now: Instant) -> bool {
        self.node.readiness().is_some_and(|status| status != Status::Unknown)
            && now - self.ready_written > config.status_report_frequency * STALE_AFTER_REPORTS
    }

    pub(super) fn marking_rule(&self, config: &Config) -> MarkingRule {
        let remembered = self.history.as_ref().and_then(|history| match self.source {
            LivenessSource::Kubelet => history.reported,
            LivenessSource::External => history.previous.map(|ready| ready.status),
        });
        let new_pods = is_down(remembered, config) && self.is_down(config);
        MarkingRule { new_pods, older_than: self.down_since }
    }

    pub(super) fn is_down(&self, config: &Config) -> bool {
        is_down(self.node.readiness(), config)
    }

    pub(super) fn needs_patch(&self, config: &Config) -> bool {
        let is_tidy = || {
            taints::are_right(&self.node, self.no_execute_action)
                && self.node.metadata.labels.corrections().next().is_none()
        };
        !config.pods_only && !self.patch_postponed && !is_tidy()
    }

    fn restart_grace_period(&mut self, now: Instant) {
        self.last_seen = now;
        self.silent_before = None;
    }
}

/// Whether pods may be marked on a node whose Ready condition has this status.
fn is_down(status: Option<Status>, config: &Config) -> bool {
    match status {
        None | Some(Status::True) => false,
        Some(Status::Unknown) => true,
        Some(Status::False | Status::Other) => !config.pods_only,
    }
}

fn source_of(node: &Node, config: &Config) -> LivenessSource {
    let remedy = match node.metadata.labels.liveness_source.as_deref() {
        // The verdicts are then the stock controller's, or a detector's: external either way.
        _ if config.pods_only => return LivenessSource::External,
        None => return config.source,
        Some("kubelet") => return LivenessSource::Kubelet,
        Some("external") if config.external_allowed => return LivenessSource::External,
        Some("external") => "pass --feature-gates=ExternalNodeLivenessDetection=true",
        Some(_) => "set it to kubelet or external",
    };
    warn!(node = &*node.metadata.name, "ignoring the label writegate.io/liveness-source; {remedy}");
    config.source
}
