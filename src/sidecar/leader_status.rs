//! The body of `/leader`.

use serde::{Deserialize, Serialize};

use crate::{
    election::{
        driver::EndedTerm,
        elections::LeaseHandle,
        machine::{BetweenTerms, WatchedElection},
    },
    freeze::{FreezeState, FreezeStatus, cannot_freeze},
    gate::State,
    k8s::lease::LeaseName,
    outside::RecoveryStatus,
    support::clock::Instant,
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LeaderStatus {
    /// The named Lease. In automatic mode, one that keeps the gate closed, or else the first.
    #[serde(flatten)]
    pub(crate) main: LeaseStatus,
    pub(crate) open: bool,
    pub(crate) warnings: Vec<String>,
    pub(crate) needed_rules: Vec<String>,
    /// Sidecars of earlier releases do not send this.
    #[serde(default)]
    pub(crate) leases: Vec<LeaseStatus>,
    /// Sidecars of version 0.1.0 do not send this.
    #[serde(default)]
    pub(crate) version: Option<String>,
    /// Sidecars of earlier releases do not send this.
    #[serde(default)]
    pub(crate) recovery: Option<RecoveryStatus>,
    /// Only with `--freeze`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) freeze: Option<Freeze>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Freeze {
    pub(crate) state: FreezeState,
    /// Why the controller cannot be frozen.
    pub(crate) reason: Option<String>,
    pub(crate) freezes: u64,
}

impl LeaderStatus {
    /// The warnings, and why the controller cannot be frozen.
    pub(crate) fn all_warnings(&self) -> Vec<String> {
        let reason = self.freeze.as_ref().and_then(|freeze| freeze.reason.as_deref());
        self.warnings.iter().cloned().chain(reason.map(cannot_freeze)).collect()
    }

    /// Says why the controller would not ride out an outage, if it would not.
    pub(crate) fn recovery_warning(&self) -> Option<String> {
        self.recovery.as_ref()?.warning()
    }
}

impl From<FreezeStatus> for Freeze {
    fn from(status: FreezeStatus) -> Self {
        let reason = status.why_unavailable().map(str::to_owned);
        Self { state: status.state(), reason, freezes: status.freezes }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LeaseStatus {
    /// `NAMESPACE/NAME`, or empty if automatic mode has found no election.
    pub(crate) lease: String,
    pub(crate) state: State,
    pub(crate) identity: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) lease_transitions: Option<i32>,
    pub(crate) last_renewal_age_seconds: Option<f64>,
    /// How old `holder` and `leaseTransitions` are.
    pub(crate) last_contact_age_seconds: Option<f64>,
    /// Why the Lease keeps the gate closed.
    pub(crate) reason: Option<String>,
    pub(crate) last_term_ended: Option<String>,
}

impl LeaseStatus {
    pub(super) fn of(lease: &LeaseHandle) -> Self {
        let report = lease.report();
        let (state, reason) = match (lease.state(), report.between_terms) {
            (State::Standby, BetweenTerms::AwaitingRenewal) => {
                (State::Recovering, "the controller has not renewed since the sidecar restarted")
            }
            (State::Standby, BetweenTerms::BlockingWrites) => {
                (State::Ended, "the controller may not know yet that its term has ended")
            }
            // The gate closes at its deadline by itself, so the election may have no reason yet.
            (state, _) => {
                (state, report.reason.as_deref().unwrap_or("the Lease has not been renewed"))
            }
        };
        Self {
            lease: lease.name.to_string(),
            state,
            identity: report.identity,
            holder: report.holder,
            lease_transitions: report.transitions,
            last_renewal_age_seconds: report.renewed_at.map(age),
            last_contact_age_seconds: report.contact_at.map(age),
            reason: (state != State::Leading).then(|| reason.to_owned()),
            last_term_ended: report.last_end.map(|reason| reason.to_string()),
        }
    }

    pub(super) fn of_standby((lease, election): (LeaseName, WatchedElection)) -> Self {
        Self {
            lease: lease.to_string(),
            holder: Some(election.record.acquisition.holder),
            lease_transitions: Some(election.record.acquisition.transitions),
            last_contact_age_seconds: Some(age(election.seen_at)),
            ..Self::default()
        }
    }

    /// Adds why `term` ended, unless this is the status of another Lease.
    pub(super) fn add_end_reason(&mut self, term: &EndedTerm) {
        if self.lease.is_empty() || self.lease == term.lease {
            self.last_term_ended.get_or_insert_with(|| term.reason.to_string());
        }
    }

    /// The Lease's name without its namespace.
    pub(super) fn name(&self) -> &str {
        self.lease.split_once('/').map_or("", |(_, name)| name)
    }
}

fn age(at: Instant) -> f64 {
    at.elapsed().as_millis() as f64 / 1000.0
}
