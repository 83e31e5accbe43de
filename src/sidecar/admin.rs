//! The sidecar's admin port. `/leader` and the gauges compare the gate's deadline with the clock when
//! they are asked, so they are right even if the election is stuck.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use prometheus::{IntGauge, IntGaugeVec, Opts, Registry};
use strum::VariantArray;

use super::{
    freeze_metrics::FreezeMetrics,
    leader_status::{Freeze, LeaderStatus, LeaseStatus},
    warnings::Warnings,
};
use crate::{
    election::elections::{Elections, LeaseHandle},
    freeze::cannot_freeze,
    gate::{GateStatus, State},
    k8s::request,
    proxy::{
        WarningKind,
        admin::{CommonRoutes, is_get},
    },
    support::{
        server::{self, text},
        telemetry::register,
    },
};

/// `/leader?wait=` is answered after this time, whether the gate has moved or not.
const LONG_POLL: Duration = Duration::from_secs(30);

pub(super) struct Admin {
    elections: Elections,
    warnings: Warnings,
    master_status: IntGaugeVec,
    states: IntGaugeVec,
    warning_kinds: IntGaugeVec,
    recovery_enabled: IntGauge,
    freeze_metrics: Option<FreezeMetrics>,
    common: CommonRoutes,
}

impl Admin {
    pub(super) fn new(warnings: Warnings, registry: Registry) -> prometheus::Result<Self> {
        let elections = warnings.elections.clone();
        let gauge = |name, help, labels: &[&str]| {
            register(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        let master_status = gauge("leader_election_master_status", "1 while leading.", &["name"])?;
        let states = gauge("writegate_state", "1 for the present state.", &["name", "state"])?;
        let warning_kinds = gauge("writegate_warnings", "1 while a warning is active.", &["kind"])?;
        let help = "1 if the controller would ride out an outage.";
        let recovery_enabled =
            register(&registry, IntGauge::new("writegate_recovery_enabled", help))?;
        let freeze_metrics =
            elections.freezing().map(|freezer| FreezeMetrics::new(freezer.clone(), &registry));
        let freeze_metrics = freeze_metrics.transpose()?;
        let common = CommonRoutes::new(registry)?;
        Ok(Self {
            elections,
            warnings,
            master_status,
            states,
            warning_kinds,
            recovery_enabled,
            freeze_metrics,
            common,
        })
    }

    pub(super) async fn handle<B>(self: Arc<Self>, request: Request<B>) -> Response<Full<Bytes>> {
        match request.uri().path() {
            _ if !is_get(&request) => self.common.handle(&request),
            "/leader" => match request::parameter(request.uri(), "wait").as_deref() {
                None => self.leader(self.elections.gate.status()),
                Some("open") => self.leader_when(self.opened()).await,
                Some("closed") => self.leader_when(self.closed()).await,
                Some(_) => text(StatusCode::BAD_REQUEST, "use ?wait=open or ?wait=closed"),
            },
            "/livez" if self.elections.all().iter().any(LeaseHandle::is_election_stuck) => {
                text(StatusCode::SERVICE_UNAVAILABLE, "the election has stopped trying")
            }
            "/controller-ready" => self.controller_readiness(),
            "/metrics" => {
                self.update_gauges();
                self.common.handle(&request)
            }
            _ => self.common.handle(&request),
        }
    }

    /// Without a sidecar the controller would have exited, which takes its pod out of every Service.
    fn controller_readiness(&self) -> Response<Full<Bytes>> {
        if self.elections.all().iter().any(LeaseHandle::may_overlap_with_rival) {
            return text(StatusCode::SERVICE_UNAVAILABLE, "another replica may be leading");
        }
        text(StatusCode::OK, "ok")
    }

    fn update_gauges(&self) {
        self.recovery_enabled.set(self.elections.is_recovery_on().into());
        if let Some(metrics) = &self.freeze_metrics {
            metrics.update();
        }
        let warnings = self.warnings.active();
        for kind in WarningKind::VARIANTS {
            let is_active = warnings.iter().any(|warning| warning.kind == *kind);
            self.warning_kinds.with_label_values::<&str>(&[kind.into()]).set(is_active.into());
        }
        self.master_status.reset();
        self.states.reset();
        for lease in self.leases() {
            let is_leading = lease.state == State::Leading;
            self.master_status.with_label_values(&[lease.name()]).add(is_leading.into());
            for state in State::ALL {
                let is_present = state == lease.state;
                self.states
                    .with_label_values(&[lease.name(), state.as_str()])
                    .add(is_present.into());
            }
        }
    }

    /// The named Lease; or the adopted ones, and then those for which the controller stands by.
    fn leases(&self) -> Vec<LeaseStatus> {
        let watched = self.elections.watched().into_iter().map(LeaseStatus::of_standby);
        self.elections.all().iter().map(LeaseStatus::of).chain(watched).collect()
    }

    async fn opened(&self) -> GateStatus {
        if let Some(freezer) = self.elections.freezing() {
            freezer.available().await;
        }
        self.elections.gate.wait_for(GateStatus::is_open).await
    }

    async fn closed(&self) -> GateStatus {
        let gate = &self.elections.gate;
        let gate_closed = gate.wait_for(|status| !status.is_open());
        let Some(freezer) = self.elections.freezing() else { return gate_closed.await };
        tokio::select! {
            status = gate_closed => status,
            () = freezer.unavailable() => gate.status(),
        }
    }

    async fn leader_when(&self, change: impl Future<Output = GateStatus>) -> Response<Full<Bytes>> {
        let status = tokio::time::timeout(LONG_POLL, change).await;
        self.leader(status.unwrap_or_else(|_| self.elections.gate.status()))
    }

    fn leader(&self, gate: GateStatus) -> Response<Full<Bytes>> {
        let mut leases = self.leases();
        let closing = leases.iter().find(|lease| lease.reason.is_some() && !gate.is_open());
        let mut main = closing.or(leases.first()).cloned().unwrap_or_default();
        if let Some(term) = self.elections.ended_terms.last() {
            leases.iter_mut().chain([&mut main]).for_each(|lease| lease.add_end_reason(&term));
        }
        let freeze = self.elections.freezing().map(|freezer| Freeze::from(freezer.status()));
        let freeze_problem = freeze.as_ref().and_then(|freeze| freeze.reason.as_ref());
        let is_open = gate.is_open() && freeze_problem.is_none();
        if let Some(problem) = freeze_problem {
            main.reason = Some(cannot_freeze(problem));
        } else if is_open {
            main.reason = None;
        } else if main.reason.is_none() {
            main.reason = Some("the controller holds no Lease".to_owned());
        }
        let body = LeaderStatus {
            main,
            open: is_open,
            warnings: self.warning_messages(),
            needed_rules: self.warnings.observer.needed_rules(),
            leases,
            version: Some(env!("CARGO_PKG_VERSION").to_owned()),
            recovery: Some(self.elections.recovery.borrow().clone()),
            freeze,
        };
        let code = if is_open { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        server::json(code, serde_json::json!(body).to_string() + "\n")
    }

    /// `/leader` has a field of its own for a problem with freezing.
    fn warning_messages(&self) -> Vec<String> {
        let warnings = self.warnings.active().into_iter();
        let warnings = warnings.filter(|warning| warning.kind != WarningKind::CannotFreeze);
        warnings.map(|warning| warning.message).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        election::{
            driver::{EndedTerms, Report},
            machine::{Policy, Recovery, Timings},
        },
        gate::GateMove,
        k8s::lease::LeaseName,
        outside::RecoveryStatus,
        support::clock::Instant,
    };

    #[tokio::test(start_paused = true)]
    async fn an_election_that_stops_trying_loses_the_gate_and_then_liveness() {
        let [lease, renew, retry] = [15, 10, 2].map(Duration::from_secs);
        let timings = Timings::new(lease, renew, retry, Recovery::Unlimited).unwrap();
        let registry = Registry::new();
        let lease: LeaseName = "test/test".parse().unwrap();
        let (policy, ended) =
            (Policy::Answer { lease: lease.clone() }, EndedTerms::new(&registry).unwrap());
        let (mut control, elections) =
            Elections::new(policy, timings, ended, None, RecoveryStatus::always_on());
        control.publish(lease, tokio::sync::watch::channel(Report::new(timings)).1);
        let traffic = crate::proxy::Metrics::new(&registry).unwrap();
        let warnings = Warnings { elections, observer: Arc::default(), traffic, audit: false };
        let admin = Arc::new(Admin::new(warnings, registry).unwrap());
        let get =
            async |path| admin.clone().handle(Request::get(path).body(()).unwrap()).await.status();

        control.gate.apply(GateMove::OpenUntil(Instant::now() + renew));
        assert_eq!(get("/livez").await, StatusCode::OK);
        tokio::time::sleep(timings.stuck_after() + retry).await;
        assert_eq!(get("/livez").await, StatusCode::SERVICE_UNAVAILABLE);
        assert_eq!(get("/leader").await, StatusCode::SERVICE_UNAVAILABLE);
    }
}
