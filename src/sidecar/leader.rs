//! The gate's status for outsiders: `/leader`, `/livez` and the gauges. All three are read from
//! the gate itself when asked, so they cannot disagree with it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::Full;
use prometheus::{IntGauge, IntGaugeVec, Opts, Registry};
use serde::{Deserialize, Serialize};

use crate::{
    election::machine::Timings,
    gate::{Gate, GateStatus, State},
    k8s::lease::LeaseName,
    proxy::{
        Observer, {self},
    },
    support::{clock::Instant, server, telemetry::register},
};

pub(crate) const AUDIT_WARNING: &str =
    "--audit is on: NO WRITE IS BLOCKED, so two replicas can write at once";
/// A long poll is answered after this in any case.
const LONG_POLL: Duration = Duration::from_secs(30);

/// The body of `/leader`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Leader {
    pub(crate) lease: String,
    pub(crate) state: State,
    pub(crate) open: bool,
    pub(crate) identity: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) lease_transitions: Option<i32>,
    pub(crate) last_renewal_age_seconds: Option<f64>,
    /// How old `holder` and `leaseTransitions` are.
    pub(crate) last_contact_age_seconds: Option<f64>,
    /// Why the gate is closed.
    pub(crate) reason: Option<String>,
    pub(crate) last_term_ended: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) needed_rules: Vec<String>,
}

pub(crate) struct LeaderPage {
    gate: Gate,
    lease: LeaseName,
    timings: Timings,
    observer: Arc<Observer>,
    traffic: proxy::Metrics,
    audit: bool,
    master_status: IntGauge,
    states: IntGaugeVec,
}

impl LeaderPage {
    pub(crate) fn new(
        gate: Gate,
        lease: LeaseName,
        timings: Timings,
        observer: Arc<Observer>,
        traffic: proxy::Metrics,
        audit: bool,
        registry: &Registry,
    ) -> prometheus::Result<Self> {
        let opts = |name, help| Opts::new(name, help).const_label("name", &lease.name);
        let master_status = opts("leader_election_master_status", "1 while the gate is open.");
        let master_status = register(registry, IntGauge::with_opts(master_status))?;
        let states = opts("writegate_state", "1 for the present state.");
        let states = register(registry, IntGaugeVec::new(states, &["state"]))?;
        Ok(Self { gate, lease, timings, observer, traffic, audit, master_status, states })
    }

    pub(crate) fn update_metrics(&self) {
        let status = self.gate.status();
        self.master_status.set(status.is_open().into());
        for state in State::ALL {
            self.states.with_label_values(&[state.as_str()]).set((state == status.state).into());
        }
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.gate.status().report.attempt_at.elapsed() > self.timings.stalled_after()
    }

    pub(crate) async fn page_when(&self, open: bool) -> Response<Full<Bytes>> {
        let wanted = self.gate.wait_for(|status| status.is_open() == open);
        match tokio::time::timeout(LONG_POLL, wanted).await {
            Ok(status) => self.render(&status),
            Err(_) => self.page(),
        }
    }

    pub(crate) fn page(&self) -> Response<Full<Bytes>> {
        self.render(&self.gate.status())
    }

    fn render(&self, status: &GateStatus) -> Response<Full<Bytes>> {
        let (report, open) = (&status.report, status.is_open());
        let age = |at: Option<Instant>| at.map(|at| at.elapsed().as_millis() as f64 / 1000.0);
        let mut warnings = self.observer.warnings();
        warnings.extend(report.warning.clone());
        warnings.extend(self.audit.then(|| AUDIT_WARNING.to_owned()));
        if self.traffic.upstream_up.get() == 0 {
            let waiting = self.traffic.watches_waiting.get();
            warnings.push(format!("the last read got no answer, and {waiting} watches wait"));
        }
        let overdue = || (!open).then(|| "the Lease has not been renewed".to_owned());
        let leader = Leader {
            lease: self.lease.to_string(),
            state: status.state,
            open,
            identity: report.identity.clone(),
            holder: report.holder.clone(),
            lease_transitions: report.transitions,
            last_renewal_age_seconds: age(report.renewed_at),
            last_contact_age_seconds: age(report.contact_at),
            reason: report.reason.clone().or_else(overdue),
            last_term_ended: report.last_end.clone(),
            warnings,
            needed_rules: self.observer.needed_rules(),
        };
        let code = if open { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        server::respond(code, "application/json", serde_json::json!(leader).to_string() + "\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        election::machine::Recovery,
        gate::{
            Report, {self},
        },
    };

    #[tokio::test]
    async fn an_election_that_stops_trying_loses_the_gate_and_then_liveness() {
        let [lease, renew, retry] = [1100, 100, 10].map(Duration::from_millis);
        let timings = Timings::new(lease, renew, retry, Recovery::Unlimited).unwrap();
        let ((mut control, gate), registry) = (gate::new(), Registry::new());
        let (name, observer) = ("a/b".parse().unwrap(), Arc::new(Observer::default()));
        let traffic = proxy::Metrics::new(&registry).unwrap();
        let page = LeaderPage::new(gate, name, timings, observer, traffic, false, &registry);
        let (page, now) = (page.unwrap(), Instant::now());

        control.open_until(now + renew, Report { attempt_at: now, ..Report::default() });
        assert!(!page.is_stalled());
        tokio::time::sleep(timings.stalled_after() + retry).await;
        assert!(page.is_stalled());
        assert_eq!(page.page().status(), StatusCode::SERVICE_UNAVAILABLE);
    }
}
