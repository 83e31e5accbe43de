//! What the controller knows of one node: its last heartbeat, and how its Ready condition changed.

use std::time::Duration;

use tracing::warn;

use super::{
    pods::MarkingRule,
    taints::{self, NoExecuteAction},
};
use crate::{
    node_lifecycle::config::{Config, LivenessSource},
    nodes::objects::{Condition, Name, Node, Reason, Status, Time, Version},
    support::clock::{Instant, Now},
};

/// A Ready condition is stale once it has missed this many of the kubelet's reports.
const STALE_AFTER_REPORTS: u32 = 3;

#[derive(Debug)]
pub(super) struct NodeRecord {
    pub(super) node: Node,
    pub(super) zone: Name,
    pub(super) source: LivenessSource,
    pub(super) no_execute_action: NoExecuteAction,
    /// Whether the node has been seen since the latest list of nodes began.
    pub(super) listed: bool,
    /// A patch of the node's taints and labels had no effect, and the next pass will retry it.
    pub(super) patch_postponed: bool,
    /// The controller has sent a patch that makes Ready Unknown. This lets it recognise its own
    /// write in the watch even if the reply was lost.
    pub(super) sent_unknown: bool,
    /// The node's version when the marking of its pods began. Cleared when the node recovers.
    pub(super) down_since: Option<Version>,
    /// When the last heartbeat was observed, or the grace period was restarted. This is upstream's
    /// `probeTimestamp`.
    grace_period_start: Instant,
    /// For a node that has never sent a heartbeat, its age at `grace_period_start`. That age counts
    /// towards its startup grace period.
    initial_age: Option<Duration>,
    /// The Lease's last `renewTime`. Any different value is a renewal, even an earlier one, since
    /// a node's clock may step back.
    renew_time: Option<Time>,
    ready_changed_at: Instant,
    /// How old the Ready condition was at `ready_changed_at`. Only for a condition that was written
    /// before the controller started is this not zero, and taken from the node's own clock.
    ready_age: Duration,
    /// `None` until a pass has seen the node.
    history: Option<ReadyHistory>,
}

#[derive(Debug)]
struct ReadyHistory {
    /// Ready as the running controller last saw it, which the source `external` compares with.
    previous: Option<Condition>,
    /// Ready as the kubelet or this controller last wrote it. The source `kubelet` ignores what
    /// others write, as the stock controller does.
    reported: Option<Status>,
}

/// What a change of the Ready condition means for the node's pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReadyTransition {
    /// The node has just failed: mark its pods NotReady, and record a `NodeNotReady` event.
    Failed,
    /// The node is down, but was never seen to be up: mark its pods, and record no event.
    AlreadyDown,
    /// Stop marking the node's pods.
    Recovered,
}

impl NodeRecord {
    /// `renew_time` is that of the node's cached Lease.
    pub(super) fn new(node: Node, renew_time: Option<Time>, config: &Config, now: Now) -> Self {
        let source = liveness_source(&node, config);
        let has_lease = source == LivenessSource::Kubelet && renew_time.is_some();
        let has_sent_heartbeat = node.ready().is_some() || has_lease;
        let last_report = node.ready().and_then(|ready| ready.last_heartbeat_time);
        Self {
            zone: node.metadata.labels.zone(),
            source,
            no_execute_action: NoExecuteAction::Keep,
            listed: true,
            patch_postponed: false,
            sent_unknown: false,
            down_since: None,
            grace_period_start: now.instant,
            initial_age: if has_sent_heartbeat {
                None
            } else {
                age(node.metadata.creation_timestamp, now)
            },
            renew_time,
            ready_changed_at: now.instant,
            ready_age: age(last_report, now).unwrap_or_default(),
            history: None,
            node,
        }
    }

    /// Stores a newer version of the node. `renew_time` is that of its cached Lease.
    pub(super) fn update(
        &mut self,
        node: Node,
        renew_time: Option<Time>,
        config: &Config,
        now: Instant,
    ) -> Option<ReadyTransition> {
        let old = std::mem::replace(&mut self.node, node);
        let labels = &self.node.metadata.labels;
        self.zone = labels.zone();
        if labels.liveness_source != old.metadata.labels.liveness_source {
            self.source = liveness_source(&self.node, config);
            self.restart_grace_period(now);
        }

        match (old.ready(), self.node.ready()) {
            // Without a Ready condition the startup grace period applies. It must count from now,
            // because with this source the last heartbeat may be minutes old.
            (Some(_), None) if self.source == LivenessSource::External => {
                self.restart_grace_period(now);
                None
            }
            (before, Some(ready)) if before != Some(ready) => {
                self.observe_ready_change(before, ready, renew_time, config, now)
            }
            _ => None,
        }
    }

    fn observe_ready_change(
        &mut self,
        before: Option<Condition>,
        ready: Condition,
        renew_time: Option<Time>,
        config: &Config,
        now: Instant,
    ) -> Option<ReadyTransition> {
        self.ready_changed_at = now;
        self.ready_age = Duration::ZERO;
        let is_unknown = ready.status == Status::Unknown;
        let is_own_write = self.sent_unknown && is_unknown && ready.reason != Reason::Other;
        self.sent_unknown = false;

        let has_new_heartbeat =
            before.is_none_or(|before| before.last_heartbeat_time != ready.last_heartbeat_time);
        if has_new_heartbeat && !is_own_write {
            self.renew_time = renew_time;
            self.restart_grace_period(now);
        }

        // A kubelet that replaces Unknown, even with False, is alive and reports on its own pods.
        let status_before = before.map(|before| before.status);
        let kubelet_is_back =
            has_new_heartbeat && status_before == Some(Status::Unknown) && !is_unknown;
        let recovered = kubelet_is_back || !is_down(Some(ready.status), config);

        // There are no transitions before the node's first pass.
        let history = self.history.as_mut()?;
        if has_new_heartbeat || is_own_write {
            history.reported = Some(ready.status);
        }
        // Update `previous` now, so that the next pass notices a failure that follows a recovery,
        // and does not handle the controller's own write a second time.
        if recovered || is_own_write {
            history.previous = Some(ready);
        }

        if recovered {
            Some(ReadyTransition::Recovered)
        } else if is_own_write && status_before == Some(Status::True) {
            Some(ReadyTransition::Failed)
        } else if is_own_write && self.source == LivenessSource::External {
            Some(ReadyTransition::AlreadyDown)
        } else {
            None
        }
    }

    pub(super) fn observe_lease(&mut self, renew_time: Time, now: Instant) {
        if Some(renew_time) != self.renew_time {
            self.renew_time = Some(renew_time);
            if self.source == LivenessSource::Kubelet {
                self.restart_grace_period(now);
            }
        }
    }

    /// Whether the node's grace period counts from its creation, as it has sent no heartbeat.
    pub(super) fn counts_from_creation(&self) -> bool {
        self.initial_age.is_some()
    }

    /// Whether a pass has seen the node.
    pub(super) fn is_registered(&self) -> bool {
        self.history.is_some()
    }

    pub(super) fn visit_in_pass(&mut self, config: &Config) -> Option<ReadyTransition> {
        if self.is_registered() { self.compare_ready() } else { self.register(config) }
    }

    /// Compares a registered node's Ready condition with the one before, and remembers it.
    pub(super) fn compare_ready(&mut self) -> Option<ReadyTransition> {
        let history = self.history.as_mut()?;
        let previous = history.previous;
        history.previous = self.node.ready();

        // With the source `kubelet` only the controller's own write marks pods; `update` sees that.
        let ready = self.node.ready()?;
        if self.source == LivenessSource::Kubelet || ready.status != Status::Unknown {
            return None;
        }
        let Some(previous) = previous else { return Some(ReadyTransition::AlreadyDown) };
        // From Unknown to Unknown, a later transition time reveals a recovery that was missed.
        let failed_again = ready.last_transition_time > previous.last_transition_time;
        if previous.status != Status::Unknown || failed_again {
            Some(ReadyTransition::Failed)
        } else {
            None
        }
    }

    /// Handles the first pass that sees the node.
    fn register(&mut self, config: &Config) -> Option<ReadyTransition> {
        let ready = self.node.ready();
        self.history = Some(ReadyHistory { previous: ready, reported: self.node.readiness() });
        if ready.is_none() {
            self.no_execute_action = NoExecuteAction::Remove;
        }
        if self.source == LivenessSource::External && self.is_down(config) {
            Some(ReadyTransition::AlreadyDown)
        } else {
            None
        }
    }

    /// Whether the node's grace period has run out, so that it should be marked Unknown.
    pub(super) fn has_expired(&self, config: &Config, now: Instant) -> bool {
        if config.pods_only {
            return false;
        }
        let grace_period = match (self.node.readiness(), self.source) {
            (None, _) => config.startup_grace_period,
            (Some(Status::Unknown), _) | (Some(_), LivenessSource::External) => return false,
            (Some(_), LivenessSource::Kubelet) => config.grace_period,
        };
        let elapsed = now - self.grace_period_start;
        elapsed.saturating_add(self.initial_age.unwrap_or_default()) > grace_period
    }

    /// Whether the Ready condition is not Unknown, although nobody has written it for a long time.
    pub(super) fn is_stale(&self, config: &Config, now: Instant) -> bool {
        let age = (now - self.ready_changed_at).saturating_add(self.ready_age);
        self.node.readiness().is_some_and(|status| status != Status::Unknown)
            && age > config.status_report_frequency * STALE_AFTER_REPORTS
    }

    pub(super) fn marking_rule(&self, config: &Config) -> MarkingRule {
        let remembered = self.history.as_ref().and_then(|history| match self.source {
            LivenessSource::Kubelet => history.reported,
            LivenessSource::External => history.previous.map(|ready| ready.status),
        });
        let new_pods = is_down(remembered, config) && self.is_down(config);
        MarkingRule { new_pods, older_than: self.down_since }
    }

    /// Whether the node's pods may be marked NotReady.
    pub(super) fn is_down(&self, config: &Config) -> bool {
        is_down(self.node.readiness(), config)
    }

    /// Whether the node's taints or labels should be patched now.
    pub(super) fn needs_patch(&self, config: &Config) -> bool {
        if config.pods_only || self.patch_postponed {
            return false;
        }
        !taints::are_right(&self.node, self.no_execute_action)
            || self.node.metadata.labels.corrections().next().is_some()
    }

    /// Withdraws the permission to add a NoExecute taint. If the node still needs one, the next
    /// pass queues it in its zone again.
    pub(super) fn stop_adding_no_execute(&mut self) {
        if self.no_execute_action == NoExecuteAction::Add {
            self.no_execute_action = NoExecuteAction::Keep;
        }
    }

    pub(super) fn restart_grace_period(&mut self, now: Instant) {
        self.grace_period_start = now;
        self.initial_age = None;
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

/// `None` if `time` is missing or in the future.
fn age(time: Option<Time>, now: Now) -> Option<Duration> {
    now.wall.duration_since(time?.0).try_into().ok()
}

fn liveness_source(node: &Node, config: &Config) -> LivenessSource {
    // With `--pods-only` it is always another program that marks nodes Unknown.
    if config.pods_only {
        return LivenessSource::External;
    }
    let ignore_label = |remedy: &str| {
        let node = &*node.metadata.name;
        warn!(node, "ignoring the label writegate.io/liveness-source; {remedy}");
        config.source
    };
    match node.metadata.labels.liveness_source.as_deref() {
        None => config.source,
        Some("kubelet") => LivenessSource::Kubelet,
        Some("external") if config.external_allowed => LivenessSource::External,
        Some("external") => ignore_label("pass --feature-gates=ExternalNodeLivenessDetection=true"),
        Some(_) => ignore_label("set it to kubelet or external"),
    }
}
