//! Tells people what the election does: in the log, in counters and in a [`Report`].
//! Nothing here decides anything.

use std::{ops::Range, time::Duration};

use prometheus::{IntCounter, IntCounterVec, Opts, Registry};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    ended_terms::{EndedTerm, EndedTerms},
    lease_client::Problem,
};
use crate::{
    election::machine::{
        BetweenTerms, Elector, EndReason, Event, Outgoing, Request, State, Timings, gate_move,
    },
    gate::{self, GateStatus},
    k8s::lease::LeaseName,
    support::{
        clock::Instant,
        telemetry::{LogThrottle, register},
    },
};

const COORDINATED: &str = "the Lease uses coordinated leader election (spec.strategy or \
    spec.preferredHolder), which is not supported; switch that off, or use another Lease";

/// The state of the election, for `/leader`.
#[derive(Clone, Debug)]
pub(crate) struct Report {
    /// Where the gate would stand if it followed this Lease alone.
    pub(crate) gate: GateStatus,
    /// Those of the last event. The sockets that the gate opens take their limits from them.
    pub(crate) timings: Timings,
    pub(crate) between_terms: BetweenTerms,
    pub(crate) identity: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) transitions: Option<i32>,
    /// The duration on the Lease, as last seen.
    pub(crate) duration: Option<Duration>,
    /// Why the gate is closed.
    pub(crate) reason: Option<String>,
    pub(crate) last_end: Option<EndReason>,
    pub(crate) warning: Option<String>,
    pub(crate) missing_rights: Option<String>,
    /// When the last successful renewal was sent.
    pub(crate) renewed_at: Option<Instant>,
    /// When the Lease was last seen.
    pub(crate) contact_at: Option<Instant>,
    /// When the last request for the Lease was sent.
    pub(crate) attempt_at: Instant,
    /// See [`Elector::possible_overlap`].
    pub(crate) possible_overlap: Option<Range<Instant>>,
}

impl Report {
    pub(crate) fn new(timings: Timings) -> Self {
        Self {
            gate: GateStatus::default(),
            timings,
            between_terms: BetweenTerms::StandingBy,
            identity: None,
            holder: None,
            transitions: None,
            duration: None,
            reason: None,
            last_end: None,
            warning: None,
            missing_rights: None,
            renewed_at: None,
            contact_at: None,
            attempt_at: Instant::now(),
            possible_overlap: None,
        }
    }
}

pub(super) struct Reporter {
    lease: String,
    report: watch::Sender<Report>,
    /// Why the last attempt failed, if it did.
    last_problem: Option<String>,
    /// Why the last write failed. It is kept apart, since reads may work while writes do not.
    last_write_problem: Option<String>,
    /// A read or a write was forbidden, and none of that kind has succeeded since.
    missing_rights: Option<MissingRights>,
    logged_state: Option<gate::State>,
    logged_warning: Option<String>,
    /// RBAC errors are throttled separately, or an earlier outage would suppress them.
    rbac_log: LogThrottle,
    problem_log: LogThrottle,
    slow_paths: IntCounter,
    terms: IntCounter,
    recoveries: IntCounter,
    ended_terms: EndedTerms,
}

struct MissingRights {
    is_for_writes: bool,
    message: String,
}

/// The counters of all Leases, each by its name.
#[derive(Clone)]
pub(super) struct Counters {
    slow_paths: IntCounterVec,
    terms: IntCounterVec,
    recoveries: IntCounterVec,
    pub(super) ended_terms: EndedTerms,
}

impl Counters {
    pub(super) fn new(registry: &Registry) -> prometheus::Result<Self> {
        let counter =
            |name, help| register(registry, IntCounterVec::new(Opts::new(name, help), &["name"]));
        Ok(Self {
            slow_paths: counter(
                "leader_election_slowpath_total",
                "Renewals that began with a read.",
            )?,
            terms: counter("writegate_terms_total", "Terms begun.")?,
            recoveries: counter("writegate_recoveries_total", "Reopenings within a term.")?,
            ended_terms: EndedTerms::new(registry)?,
        })
    }

    pub(super) fn remove(&self, lease: &LeaseName) {
        for counter in [&self.slow_paths, &self.terms, &self.recoveries] {
            // An error means that there is no such series.
            let _ = counter.remove_label_values(&[&lease.name]);
        }
    }
}

impl Reporter {
    pub(super) fn new(
        lease: &LeaseName,
        timings: Timings,
        counters: &Counters,
    ) -> (Self, watch::Receiver<Report>) {
        let (report, receiver) = watch::channel(Report::new(timings));
        let reporter = Self {
            lease: lease.to_string(),
            report,
            last_problem: None,
            last_write_problem: None,
            missing_rights: None,
            logged_state: None,
            logged_warning: None,
            rbac_log: LogThrottle::default(),
            problem_log: LogThrottle::default(),
            slow_paths: counters.slow_paths.with_label_values(&[&lease.name]),
            terms: counters.terms.with_label_values(&[&lease.name]),
            recoveries: counters.recoveries.with_label_values(&[&lease.name]),
            ended_terms: counters.ended_terms.clone(),
        };
        (reporter, receiver)
    }

    pub(super) fn note_attempt(&mut self, outgoing: &Outgoing, elector: &Elector) {
        self.report.send_modify(|report| report.attempt_at = Instant::now());
        let is_own_read = outgoing.request == Request::Read && !outgoing.is_forwarded;
        if is_own_read && elector.election().term().is_some() {
            self.slow_paths.inc();
        }
    }

    pub(super) fn note_result(&mut self, is_write: bool, problem: Option<Problem>) {
        self.last_problem = problem.as_ref().map(Problem::to_string);
        if is_write {
            self.last_write_problem.clone_from(&self.last_problem);
        }
        match &problem {
            Some(problem @ Problem::Forbidden { .. }) => {
                let message = problem.to_string();
                self.missing_rights = Some(MissingRights { is_for_writes: is_write, message });
            }
            None => _ = self.missing_rights.take_if(|missing| is_write || !missing.is_for_writes),
            Some(_) => {}
        }
        let throttle = match problem {
            None => return,
            Some(Problem::Forbidden { .. }) => &self.rbac_log,
            Some(_) => &self.problem_log,
        };
        if let Some(count) = throttle.count_if_due() {
            let problem = &self.last_problem;
            warn!(lease = self.lease, count, problem, "a request for the Lease failed");
        }
    }

    pub(super) fn timings(&self) -> Timings {
        self.report.borrow().timings
    }

    pub(super) fn is_recovering(&self) -> bool {
        self.logged_state == Some(gate::State::Recovering)
    }

    pub(super) fn publish_event(&mut self, event: Event, elector: &Elector) {
        self.publish(elector);
        self.report.send_modify(|report| {
            report.gate.apply(gate_move(event), Instant::now());
            report.timings = elector.timings();
        });
    }

    /// Brings the [`Report`] up to date. It does not block.
    pub(super) fn publish(&mut self, elector: &Elector) {
        let election = elector.election();
        let record = election.record();
        let holder = record.and_then(|record| record.holder());
        // Somebody has written the Lease, so our last failure to do so is out of date.
        if holder.is_some() && holder != self.report.borrow().holder.as_deref() {
            self.last_write_problem = None;
        }
        let reason = self.why_closed(elector);
        let is_coordinated = record.is_some_and(|record| record.coordinated);
        let warning = if is_coordinated { Some(COORDINATED) } else { elector.warning() };

        self.report.send_modify(|report| {
            report.between_terms = elector.between_terms();
            report.identity = elector.identity().map(str::to_owned);
            report.holder = holder.map(str::to_owned);
            report.transitions = record.map(|record| record.acquisition.transitions);
            report.duration = record.map(|record| record.duration);
            report.reason = reason;
            report.warning = warning.map(str::to_owned);
            report.missing_rights =
                self.missing_rights.as_ref().map(|missing| missing.message.clone());
            report.renewed_at = election.renewed_at().or(report.renewed_at);
            report.contact_at = election.last_contact();
            report.possible_overlap = elector.possible_overlap(report.possible_overlap.take());
            if let State::Ended { reason, .. } = election.state() {
                report.last_end = Some(*reason);
            }
        });
    }

    /// Counts and logs an event that has moved the gate.
    pub(super) fn log_event(&mut self, event: Event, elector: &Elector) {
        match event {
            Event::Acquired { .. } => self.terms.inc(),
            Event::Renewed { was_recovering: true, .. } => self.recoveries.inc(),
            Event::DrainEnded { is_release_delayed: true } => {
                let lease = &self.lease;
                info!(lease, "delaying the release of the Lease: a write's outcome is unknown");
            }
            _ => {}
        }
        self.log_changes(elector);
    }

    /// Logs the election's state and its warning, each if it is new.
    pub(super) fn log_changes(&mut self, elector: &Elector) {
        let Report { identity, holder, reason, warning, .. } = self.report.borrow().clone();
        let lease = &self.lease;
        if let Some(text) = &warning
            && warning != self.logged_warning
        {
            warn!(lease, "{text}");
        }
        self.logged_warning = warning;

        let (state, is_routine) = match elector.election().state() {
            State::Standby { .. } => (gate::State::Standby, true),
            State::Leading { .. } => (gate::State::Leading, true),
            State::Recovering { .. } => (gate::State::Recovering, false),
            State::Ended { reason, .. } => (gate::State::Ended, reason.is_routine()),
        };
        if self.logged_state == Some(state) {
            return;
        }
        let was_in_term =
            matches!(self.logged_state, Some(gate::State::Leading | gate::State::Recovering));
        if let Some(reason) = elector.end_reason().filter(|_| was_in_term) {
            self.ended_terms.add(EndedTerm { lease: lease.clone(), reason });
        }
        let message = match state {
            gate::State::Leading if self.logged_state == Some(gate::State::Recovering) => {
                "renewed the Lease; the gate is open again"
            }
            gate::State::Leading => "acquired the Lease; the gate is open",
            gate::State::Recovering => "cannot renew the Lease; the gate is closed",
            // Whether the gate is open outside a term depends on the other Leases too.
            gate::State::Ended => "the term has ended",
            gate::State::Standby => "standing by",
        };
        if is_routine {
            info!(%state, lease, identity, holder, reason, "{message}");
        } else {
            warn!(%state, lease, identity, holder, reason, "{message}");
        }
        self.logged_state = Some(state);
    }

    fn why_closed(&self, elector: &Elector) -> Option<String> {
        let election = elector.election();
        let record = election.record();
        let problem = self.last_problem.as_deref().or(self.last_write_problem.as_deref());
        let reason = match (election.state(), problem) {
            (State::Leading { .. }, _) if elector.is_exiting() => {
                return Some(EndReason::Shutdown.to_string());
            }
            (State::Leading { .. }, _) => return None,
            (State::Ended { reason, .. }, _) => return Some(reason.to_string()),
            (_, Some(problem)) => problem,
            (State::Recovering { .. }, None) => "the renewal is overdue",
            _ if record.is_some_and(|record| record.coordinated) => COORDINATED,
            _ if elector.lacks_freezer() => "there is no freezer yet",
            _ if !elector.app_is_healthy() => "the application's health check has not passed",
            _ if election.last_contact().is_none() => "the Lease has not been read yet",
            _ if record.is_some_and(|record| record.holder().is_some()) => {
                "the Lease is held, and has not expired"
            }
            _ if election.is_claimable(Instant::now()) => {
                "the Lease is free, and has not been claimed yet"
            }
            _ => "the Lease was deleted, and its last holder may not know yet",
        };
        Some(reason.to_owned())
    }
}
