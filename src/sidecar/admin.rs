//! The sidecar's admin port. `/leader` and the gauges read the gate when they are asked, so they
//! cannot disagree with it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use prometheus::{IntGauge, IntGaugeVec, Opts, Registry};

use super::leader_status::LeaderStatus;
use crate::{
    election::driver::LeaseHandle,
    gate::{GateStatus, State},
    k8s::request,
    proxy::{
        self, Observer,
        admin::{CommonRoutes, is_get},
    },
    support::{
        clock::Instant,
        server::{self, text},
        telemetry::register,
    },
};

pub(super) const AUDIT_WARNING: &str =
    "--audit is on: NO WRITE IS BLOCKED, so two replicas can write at once";
/// `/leader?wait=` is answered after this time, whether the gate has moved or not.
const LONG_POLL: Duration = Duration::from_secs(30);

pub(super) struct Admin {
    lease: LeaseHandle,
    observer: Arc<Observer>,
    traffic: proxy::Metrics,
    audit: bool,
    master_status: IntGauge,
    states: IntGaugeVec,
    common: CommonRoutes,
}

impl Admin {
    pub(super) fn new(
        lease: LeaseHandle,
        observer: Arc<Observer>,
        traffic: proxy::Metrics,
        audit: bool,
        registry: Registry,
    ) -> prometheus::Result<Self> {
        let opts = |name, help| Opts::new(name, help).const_label("name", &lease.name.name);
        let master_status = opts("leader_election_master_status", "1 while the gate is open.");
        let master_status = register(&registry, IntGauge::with_opts(master_status))?;
        let states = opts("writegate_state", "1 for the present state.");
        let states = register(&registry, IntGaugeVec::new(states, &["state"]))?;
        let common = CommonRoutes::new(registry)?;
        Ok(Self { lease, observer, traffic, audit, master_status, states, common })
    }

    pub(super) async fn handle<B>(self: Arc<Self>, request: Request<B>) -> Response<Full<Bytes>> {
        match request.uri().path() {
            _ if !is_get(&request) => self.common.handle(&request),
            "/leader" => match request::parameter(request.uri(), "wait").as_deref() {
                None => self.leader(self.lease.gate.status()),
                Some("open") => self.leader_when(GateStatus::is_open).await,
                Some("closed") => self.leader_when(|status| !status.is_open()).await,
                Some(_) => text(StatusCode::BAD_REQUEST, "use ?wait=open or ?wait=closed"),
            },
            "/livez" if self.lease.is_election_stuck() => {
                text(StatusCode::SERVICE_UNAVAILABLE, "the election has stopped trying")
            }
            "/metrics" => {
                self.update_gauges();
                self.common.handle(&request)
            }
            _ => self.common.handle(&request),
        }
    }

    fn update_gauges(&self) {
        let status = self.lease.gate.status();
        self.master_status.set(status.is_open().into());
        for state in State::ALL {
            let is_present = state == status.state;
            self.states.with_label_values(&[state.as_str()]).set(is_present.into());
        }
    }

    async fn leader_when(&self, wanted: impl Fn(&GateStatus) -> bool) -> Response<Full<Bytes>> {
        let gate = &self.lease.gate;
        let status = tokio::time::timeout(LONG_POLL, gate.wait_for(wanted)).await;
        self.leader(status.unwrap_or_else(|_| gate.status()))
    }

    fn leader(&self, status: GateStatus) -> Response<Full<Bytes>> {
        let report = self.lease.report();
        let age = |at: Option<Instant>| at.map(|at| at.elapsed().as_millis() as f64 / 1000.0);
        // The gate closes at its deadline by itself, so the election may have no reason yet.
        let reason = report.reason.unwrap_or_else(|| "the Lease has not been renewed".to_owned());
        let body = LeaderStatus {
            lease: self.lease.name.to_string(),
            state: status.state,
            open: status.is_open(),
            identity: report.identity,
            holder: report.holder,
            lease_transitions: report.transitions,
            last_renewal_age_seconds: age(report.renewed_at),
            last_contact_age_seconds: age(report.contact_at),
            reason: if status.is_open() { None } else { Some(reason) },
            last_term_ended: report.last_end.map(|reason| reason.to_string()),
            warnings: self.warnings(report.warning),
            needed_rules: self.observer.needed_rules(),
        };
        let code = if status.is_open() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        server::respond(code, "application/json", serde_json::json!(body).to_string() + "\n")
    }

    fn warnings(&self, from_election: Option<String>) -> Vec<String> {
        let mut warnings = self.observer.warnings();
        warnings.extend(from_election);
        if self.audit {
            warnings.push(AUDIT_WARNING.to_owned());
        }
        if self.traffic.upstream_up.get() == 0 {
            let waiting = self.traffic.watches_waiting.get();
            warnings.push(format!("the last read got no answer, and {waiting} watches wait"));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        election::machine::{Recovery, Timings},
        gate::GateMove,
    };

    #[tokio::test]
    async fn an_election_that_stops_trying_loses_the_gate_and_then_liveness() {
        let [lease, renew, retry] = [1100, 100, 10].map(Duration::from_millis);
        let timings = Timings::new(lease, renew, retry, Recovery::Unlimited).unwrap();
        let (mut control, lease) = LeaseHandle::without_election(timings);
        let registry = Registry::new();
        let traffic = proxy::Metrics::new(&registry).unwrap();
        let admin = Arc::new(Admin::new(lease, Arc::default(), traffic, false, registry).unwrap());
        let get =
            async |path| admin.clone().handle(Request::get(path).body(()).unwrap()).await.status();

        control.apply(GateMove::OpenUntil(Instant::now() + renew));
        assert_eq!(get("/livez").await, StatusCode::OK);
        tokio::time::sleep(timings.stalled_after() + retry).await;
        assert_eq!(get("/livez").await, StatusCode::SERVICE_UNAVAILABLE);
        assert_eq!(get("/leader").await, StatusCode::SERVICE_UNAVAILABLE);
    }
}
