//! Whether the controller would ride out an outage, and why.

use serde::{Deserialize, Serialize};

/// What the flags say about recovery.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RecoveryPolicy {
    /// `--feature-gates=LeaderElectionRecovery=false`.
    SwitchedOff,
    /// `--lease`: the program does not exit in an outage, with recovery or without.
    OwnElection,
    Frozen,
    DeclaredHarmless,
    /// Recovery is on until the controller connects to anything but the sidecar.
    Detect,
}

/// The `recovery` of `/leader`. Once it is off, it stays off.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecoveryStatus {
    pub(crate) enabled: bool,
    /// If recovery is off: the cause, a semicolon, and the remedy.
    pub(crate) reason: String,
}

impl RecoveryStatus {
    pub(crate) fn at_start(policy: RecoveryPolicy, is_in_pod: bool) -> Self {
        let reason = match policy {
            RecoveryPolicy::SwitchedOff => return Self::switched_off(is_in_pod),
            RecoveryPolicy::OwnElection => "the sidecar runs the election by itself",
            RecoveryPolicy::Frozen => "the controller is frozen while it is cut off",
            RecoveryPolicy::DeclaredHarmless => {
                "what the controller does outside the cluster is declared or known to be harmless"
            }
            RecoveryPolicy::Detect => "the controller has connected to nothing but the sidecar",
        };
        Self { enabled: true, reason: reason.to_owned() }
    }

    /// For a controller that acts outside the cluster, or may do so.
    pub(super) fn off_because(cause: &str, is_in_pod: bool) -> Self {
        let remedy = if is_in_pod {
            "annotate the pod with writegate.io/freeze: \"true\", or with \
             writegate.io/outside-effects: none if two leaders at once can do no harm there"
        } else {
            "start it with `writegate run`, which freezes it, or pass --outside-effects=none if two \
             leaders at once can do no harm there"
        };
        Self { enabled: false, reason: format!("{cause}; {remedy}") }
    }

    /// The warning to give, if recovery is off.
    pub(crate) fn warning(&self) -> Option<String> {
        let consequence =
            "recovery is off, so the controller meets an outage as without the sidecar";
        (!self.enabled).then(|| format!("{consequence}: {}", self.reason))
    }

    #[cfg(test)]
    pub(crate) fn always_on() -> tokio::sync::watch::Receiver<Self> {
        tokio::sync::watch::channel(Self::at_start(RecoveryPolicy::DeclaredHarmless, false)).1
    }

    fn switched_off(is_in_pod: bool) -> Self {
        let remedy = if is_in_pod {
            "if you have set that flag, remove it, and if the injection has, see in \
             docs/controllers.md whether the program may be frozen"
        } else {
            "remove that flag"
        };
        let cause = "the sidecar has --feature-gates=LeaderElectionRecovery=false";
        Self { enabled: false, reason: format!("{cause}; {remedy}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The injection switches recovery off for programs that must not be frozen, such as istiod.
    #[test]
    fn freezing_is_advised_for_a_connection_but_not_if_recovery_was_switched_off() {
        let advises_freezing = |status: RecoveryStatus| {
            status.warning().unwrap().contains("annotate the pod with writegate.io/freeze")
        };
        assert!(advises_freezing(RecoveryStatus::off_because("it has connected", true)));
        assert!(!advises_freezing(RecoveryStatus::at_start(RecoveryPolicy::SwitchedOff, true)));
    }
}
