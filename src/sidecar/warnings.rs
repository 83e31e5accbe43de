//! Collects the warnings that are active, for `/leader`, the metrics and the Events.

use std::{sync::Arc, time::Duration};

use tracing::warn;

use crate::{
    election::{
        driver::RestartCause,
        elections::{Elections, LeaseHandle},
        machine::MAX_ADOPTED,
    },
    freeze::cannot_freeze,
    proxy::{self, Observer, Warning, WarningKind},
};

const AUDIT: &str = "--audit is on: NO WRITE IS BLOCKED, so two replicas can write at once; remove \
                     it once the --allow rules are known";
const NO_ELECTION: &str = "the program has not campaigned for any Lease, so it gains nothing from \
                           the sidecar; switch its leader election on, or pass --lease";

#[derive(Clone)]
pub(super) struct Warnings {
    pub(super) elections: Elections,
    pub(super) observer: Arc<Observer>,
    pub(super) traffic: proxy::Metrics,
    pub(super) audit: bool,
}

impl Warnings {
    pub(super) fn active(&self) -> Vec<Warning> {
        let mut warnings = self.of_present_state();
        warnings.extend(self.elections.restart_causes.recent().iter().map(warning_of));
        warnings
    }

    /// All but the causes of restarts, which are remembered for a while after they were seen.
    pub(super) fn of_present_state(&self) -> Vec<Warning> {
        let mut warnings = self.observer.warnings();
        for report in self.elections.all().iter().map(LeaseHandle::report) {
            warnings.extend(report.warning.map(|text| WarningKind::ElectionSettings.with(text)));
            warnings
                .extend(report.missing_rights.map(|text| WarningKind::MissingRights.with(text)));
        }
        warnings.dedup();
        if self.has_found_no_election() {
            warnings.push(WarningKind::NoElection.with(NO_ELECTION));
        }
        if self.elections.is_full() {
            warnings.push(WarningKind::TooManyLeases.with(format!(
                "{MAX_ADOPTED} Leases are adopted, which is the limit; any further election runs \
                 as it would without the sidecar, so split the controller"
            )));
        }
        if self.audit {
            warnings.push(WarningKind::AuditMode.with(AUDIT));
        }
        if self.traffic.upstream_up.get() == 0 {
            let waiting = self.traffic.watches_waiting.get();
            warnings.push(WarningKind::ReadsFailing.with(format!(
                "the last read got no answer, and {waiting} watches wait; check the network to the \
                 apiserver"
            )));
        }
        if let Some(freezer) = self.elections.freezing()
            && let Some(problem) = freezer.status().why_unavailable()
        {
            warnings.push(WarningKind::CannotFreeze.with(cannot_freeze(problem)));
        }
        warnings
    }

    /// Logs the warnings that nothing else does: `--audit` at once, and that the sidecar has nothing
    /// to do once the controller has had time to start.
    pub(super) async fn log_at_start(&self) {
        if self.audit {
            warn!("{AUDIT}");
        }
        self.observer.warn_if_no_traffic().await;
        while !self.elections.has_seen_election() {
            if self.has_found_no_election() {
                return warn!("{NO_ELECTION}");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn has_found_no_election(&self) -> bool {
        !self.elections.has_seen_election()
            && self.observer.has_had_time_to_campaign()
            && self.elections.restart_causes.recent().is_empty()
            && !self.observer.is_election_forbidden()
    }
}

pub(super) fn warning_of(cause: &RestartCause) -> Warning {
    let kind = match cause {
        RestartCause::ElectorThrottled { .. } => WarningKind::ElectorThrottled,
        RestartCause::ControllerStarved { .. } => WarningKind::ControllerStarved,
        RestartCause::LeaseRefused { .. } => WarningKind::LeaseRefused,
        RestartCause::SlowLeaseWrites { .. } => WarningKind::SlowLeaseWrites,
        RestartCause::ExitedInOutage => WarningKind::ExitedInOutage,
    };
    kind.with(cause.to_string())
}
