//! Shows the election's state to the rest of the world: the gate, the log and the metrics.

use std::time::Duration;

use prometheus::{IntCounter, Opts, Registry};
use tracing::{info, warn};

use super::Candidate;
use crate::{
    election::machine::{Election, EndReason, Release, Request, State},
    gate::{
        GateControl, Report, {self},
    },
    k8s::lease::LeaseName,
    support::{
        clock::Instant,
        telemetry::{LogThrottle, register},
    },
};

const COORDINATED: &str = "the Lease uses coordinated leader election (spec.strategy or \
    spec.preferredHolder), which is not supported; switch that off, or use another Lease";

pub(super) struct Publisher {
    gate: GateControl,
    lease: String,
    /// What was last published.
    report: Report,
    state: Option<gate::State>,
    until: Option<Instant>,
    /// Why the last attempt failed, if it did.
    problem: Option<String>,
    /// A read that works says nothing about the writes that do not.
    writing: bool,
    write_problem: Option<String>,
    problems: [LogThrottle; 2],
    slow_paths: IntCounter,
    terms: IntCounter,
    recoveries: IntCounter,
}

impl Publisher {
    pub(super) fn new(
        gate: GateControl,
        lease: &LeaseName,
        registry: &Registry,
    ) -> prometheus::Result<Self> {
        let counter = |name, help| {
            let opts = Opts::new(name, help).const_label("name", &lease.name);
            register(registry, IntCounter::with_opts(opts))
        };
        Ok(Self {
            gate,
            lease: lease.to_string(),
            report: Report { attempt_at: Instant::now(), ..Report::default() },
            state: None,
            until: None,
            problem: None,
            writing: false,
            write_problem: None,
            problems: Default::default(),
            slow_paths: counter(
                "leader_election_slowpath_total",
                "Renewals that began with a read.",
            )?,
            terms: counter("writegate_terms_total", "Terms begun.")?,
            recoveries: counter("writegate_recoveries_total", "Reopenings within a term.")?,
        })
    }

    pub(super) fn gate(&self) -> &GateControl {
        &self.gate
    }

    pub(super) fn attempted(&mut self, now: Instant, request: &Request, election: &Election) {
        self.report.attempt_at = now;
        self.writing = *request != Request::Read;
        if !self.writing && election.term().is_some() {
            self.slow_paths.inc();
        }
    }

    pub(super) fn answered(&mut self, problem: Option<String>) {
        // Apart, so that an outage at the start cannot hide the missing rights that follow it.
        let needs_rights = problem.as_ref().is_some_and(|text| text.contains("apiGroups"));
        if let Some(problem) = &problem
            && let Some(count) = self.problems[usize::from(needs_rights)].count_if_due()
        {
            warn!(lease = self.lease, count, problem, "a request for the Lease failed");
        }
        if self.writing {
            self.write_problem.clone_from(&problem);
        }
        self.problem = problem;
    }

    pub(super) fn publish(&mut self, election: &Election, candidate: &Candidate, healthy: bool) {
        let (record, before) = (election.record(), self.report.clone());
        let holder =
            record.map(|record| &record.acquisition.holder).filter(|holder| !holder.is_empty());
        let coordinated = record.is_some_and(|record| record.coordinated);
        if holder.is_some() && holder != before.holder.as_ref() {
            self.write_problem = None;
        }
        let problem = self.problem.as_deref().or(self.write_problem.as_deref());
        let (state, reason) = match election.state() {
            State::Leading { .. } => (gate::State::Leading, None),
            State::Recovering { .. } => {
                (gate::State::Recovering, Some(problem.unwrap_or("the renewal is overdue").into()))
            }
            State::Ended { why, .. } => (gate::State::Ended, Some(why.to_string())),
            State::Standby { .. } => {
                let reason = match (problem, holder) {
                    (Some(problem), _) => problem,
                    _ if coordinated => COORDINATED,
                    _ if !healthy => "the application's health check has not passed",
                    _ if election.last_contact().is_none() => "the Lease has not been read yet",
                    (_, Some(_)) => "the Lease is held, and has not expired",
                    _ if !election.is_claimable(Instant::now()) => {
                        "the Lease was deleted, and its last holder may not know yet"
                    }
                    _ => "the Lease is free, and has not been claimed yet",
                };
                (gate::State::Standby, Some(reason.to_owned()))
            }
        };
        let until = match election.state() {
            State::Leading { until, .. } => Some(*until),
            _ => None,
        };
        let renewed = until.is_some() && std::mem::replace(&mut self.until, until) != until;
        self.report = Report {
            identity: match candidate {
                Candidate::Sidecar { identity, .. } => Some(identity.clone()),
                Candidate::Controller { host, .. } => host.identity().map(str::to_owned),
            },
            holder: holder.cloned(),
            transitions: record.map(|record| record.acquisition.transitions),
            last_end: reason.clone().filter(|_| state == gate::State::Ended).or(before.last_end),
            reason,
            warning: coordinated
                .then(|| COORDINATED.to_owned())
                .or_else(|| candidate.host()?.warning().map(str::to_owned)),
            renewed_at: if renewed { Some(before.attempt_at) } else { before.renewed_at },
            contact_at: election.last_contact(),
            attempt_at: before.attempt_at,
        };

        let report = self.report.clone();
        match election.state() {
            State::Leading { until, .. } => self.gate.open_until(*until, report),
            State::Ended { parting: Release::AwaitingWrites(_), .. } => self.gate.drain(report),
            _ => self.gate.close(state, report),
        }
        if let Some(warning) =
            self.report.warning.as_ref().filter(|&w| Some(w) != before.warning.as_ref())
        {
            warn!(lease = self.lease, "{warning}");
        }
        if self.state != Some(state) {
            self.announce(state, election);
        }
    }

    /// Admits no more writes, and gives those in flight until `limit` to finish.
    pub(super) async fn drain(&mut self, limit: Duration) {
        let reason = self.report.reason.clone().or_else(|| Some(EndReason::Shutdown.to_string()));
        self.gate.drain(Report { reason, ..self.report.clone() });
        let _ = tokio::time::timeout(limit, self.gate.drained()).await;
    }

    /// Cuts whatever is still in flight. Returns whether the Lease may be released.
    pub(super) fn finish_drain(&mut self) -> bool {
        self.gate.close(gate::State::Ended, self.report.clone());
        let settled = self.gate.is_settled();
        if !settled {
            warn!(lease = self.lease, "leaving the Lease to expire: a write's outcome is unknown");
        }
        settled
    }

    fn announce(&mut self, state: gate::State, election: &Election) {
        use gate::State::{Ended, Leading, Recovering, Standby};
        let Report { identity, holder, reason, .. } = &self.report;
        let (lease, from) = (&self.lease, self.state.replace(state));
        let message = match (from, state) {
            (Some(Recovering), Leading) => {
                self.recoveries.inc();
                "renewed the Lease; the gate is open again"
            }
            (_, Leading) => {
                self.terms.inc();
                "acquired the Lease; the gate is open"
            }
            (_, Recovering) => "cannot renew the Lease; the gate is closed",
            (_, Ended) => "the term has ended; the gate is closed",
            (_, Standby) => "standing by; the gate is closed",
        };
        let planned = matches!(
            election.state(),
            State::Ended { why: EndReason::Shutdown | EndReason::Released, .. }
        );
        if matches!(state, Leading | Standby) || planned {
            info!(%state, lease, identity, holder, reason, "{message}");
        } else {
            warn!(%state, lease, identity, holder, reason, "{message}");
        }
    }
}
