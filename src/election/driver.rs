//! Runs an [`Elector`]: sends its requests, stores its term, and moves the gate at its events.

mod app_health;
mod lease_client;
mod lease_request;
mod reporter;
mod term_file;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use futures::future::{BoxFuture, Fuse, FusedFuture, FutureExt};
use prometheus::Registry;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{app_health::HealthUrl, reporter::Report};
use self::{
    lease_client::{LeaseClient, Performed},
    reporter::Reporter,
    term_file::TermFile,
};
use super::machine::{
    CallId, Candidate, Elector, EndReason, Event, Output, TermEnded, Timings, VirtualLease,
    gate_move,
};
use crate::{
    BoxError,
    gate::{self, Gate, GateControl},
    k8s::lease::{LeaseAnswer, LeaseCall, LeaseName},
    support::{
        clock::{self, Instant, Now},
        state_dir::StateDir,
    },
    upstream::Upstream,
};

/// How many of the controller's calls may wait for the driver.
const CALL_QUEUE: usize = 64;
/// The driver runs at least this often. If twice this time passes, the process was not running.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub(crate) struct LeaseConfig {
    pub(crate) name: LeaseName,
    pub(crate) timings: Timings,
    pub(crate) mode: Mode,
}

#[derive(Clone, Debug)]
pub(crate) enum Mode {
    /// `--lease`. Without an identity, one is made from the host name.
    Lease { identity: Option<String>, exit_on_loss: bool, app_health: Option<HealthUrl> },
    /// `--controller-lease`.
    ControllerLease,
}

/// What the proxy sees of the controller, apart from its calls on the Lease.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ControllerTraffic {
    /// When it closed its last connection with a watch open, if it has made none since.
    pub(crate) hung_up_at: Option<Instant>,
    /// It has begun a watch that includes its Lease.
    pub(crate) watches_lease: bool,
    /// It has written the ConfigMap of a `configmapsleases` lock.
    pub(crate) locks_config_map: bool,
}

/// Everything that the rest of the process may know of one Lease.
#[derive(Clone)]
pub(crate) struct LeaseHandle {
    pub(crate) name: LeaseName,
    pub(crate) gate: Gate,
    /// With `--controller-lease`, where to send the controller's calls on the Lease.
    pub(crate) calls: Option<mpsc::Sender<LeaseCall>>,
    pub(crate) traffic: watch::Sender<ControllerTraffic>,
    /// Changes each time that a term ends because etcd was restored.
    pub(crate) restores: watch::Receiver<()>,
    report: watch::Receiver<Report>,
    timings: watch::Receiver<Timings>,
}

impl LeaseHandle {
    pub(crate) fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    /// Those of the present term.
    pub(crate) fn timings(&self) -> Timings {
        *self.timings.borrow()
    }

    /// Whether the election has stopped making attempts, which no outage can cause.
    pub(crate) fn is_election_stuck(&self) -> bool {
        self.report.borrow().attempt_at.elapsed() > self.timings().stalled_after()
    }

    /// A Lease whose gate a test moves by itself.
    #[cfg(test)]
    pub(crate) fn without_election(timings: Timings) -> (GateControl, Self) {
        let name: LeaseName = "test/test".parse().unwrap();
        let (control, gate) = gate::new();
        let (_, report) = Reporter::new(&name, &Registry::new()).unwrap();
        let (_, restores) = watch::channel(());
        let (_, timings) = watch::channel(timings);
        let traffic = watch::Sender::default();
        (control, Self { name, timings, gate, calls: None, traffic, restores, report })
    }
}

/// Owns everything that belongs to one Lease.
pub(crate) struct Driver {
    timings: watch::Sender<Timings>,
    elector: Elector,
    gate: GateControl,
    restores: watch::Sender<()>,
    upstream: Arc<Upstream>,
    client: Arc<LeaseClient>,
    /// The request for the real Lease that is in flight.
    attempt: Fuse<BoxFuture<'static, Performed>>,
    reporter: Reporter,
    term_file: TermFile,
    app_health: Option<HealthUrl>,
    calls: mpsc::Receiver<LeaseCall>,
    traffic: watch::Receiver<ControllerTraffic>,
    last_ran: Instant,
    unanswered_calls: HashMap<CallId, oneshot::Sender<LeaseAnswer>>,
    calls_received: u64,
}

impl Driver {
    /// Reads the state folder, but sends nothing until [`Self::run`].
    pub(crate) fn new(
        config: LeaseConfig,
        upstream: Arc<Upstream>,
        state_dir: StateDir,
        registry: &Registry,
    ) -> Result<(Self, LeaseHandle), BoxError> {
        let LeaseConfig { name, timings, mode } = config;
        let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let (control, gate) = gate::new();
        let (call_sender, calls) = mpsc::channel(CALL_QUEUE);
        let (reporter, report) = Reporter::new(&name, registry)?;
        let (restore_sender, restores) = watch::channel(());
        let timings_sender = watch::Sender::new(timings);
        let mut handle = LeaseHandle {
            name: name.clone(),
            timings: timings_sender.subscribe(),
            gate,
            calls: None,
            traffic: watch::Sender::default(),
            restores,
            report,
        };
        let term_file = TermFile::new(state_dir);

        let (candidate, app_health) = match mode {
            Mode::Lease { identity, exit_on_loss, app_health } => {
                let identity =
                    identity.unwrap_or_else(|| format!("{host_name}_{:016x}", fastrand::u64(..)));
                (Candidate::Sidecar { identity, exit_on_loss }, app_health)
            }
            Mode::ControllerLease => {
                handle.calls = Some(call_sender);
                let stored = term_file.load()?;
                if stored.as_ref().is_some_and(|stored| !stored.ended) {
                    control.assume_unknown_outcomes();
                }
                let lease = VirtualLease::new(name.clone(), host_name, stored, Instant::now());
                (Candidate::Controller(Box::new(lease)), None)
            }
        };
        let driver = Self {
            timings: timings_sender,
            elector: Elector::new(timings, candidate, Instant::now()),
            gate: control,
            restores: restore_sender,
            client: Arc::new(LeaseClient::new(name, timings, upstream.clone())),
            upstream,
            attempt: Fuse::terminated(),
            reporter,
            term_file,
            app_health,
            calls,
            traffic: handle.traffic.subscribe(),
            last_ran: Instant::now(),
            unanswered_calls: HashMap::new(),
            calls_received: 0,
        };
        Ok((driver, handle))
    }

    /// Runs until `shutdown`, or until a term ends and the process is to exit with it.
    pub(crate) async fn run(mut self, shutdown: CancellationToken) -> Result<(), TermEnded> {
        let (health_sender, healthy) = watch::channel(self.app_health.is_none());
        let health_probes =
            app_health::probe(self.app_health.take(), self.elector.timings(), health_sender);
        let client = self.client.clone();
        tokio::select! {
            result = self.run_elector(shutdown, healthy) => result,
            never = client.check_connection() => match never {},
            never = health_probes => match never {},
        }
    }

    async fn run_elector(
        &mut self,
        shutdown: CancellationToken,
        mut healthy: watch::Receiver<bool>,
    ) -> Result<(), TermEnded> {
        let mut shutdown = pin!(shutdown.cancelled().fuse());
        loop {
            self.check_for_stall();
            self.elector.handle_app_health(*healthy.borrow_and_update());
            self.elector.handle_read_health(self.upstream.read_health.unconfirmed_since());
            if let Some(result) = self.carry_out_outputs() {
                return result;
            }
            tokio::select! {
                biased;
                () = &mut shutdown, if !shutdown.is_terminated() => self.elector.handle_shutdown(),
                Ok(()) = self.traffic.changed() => {
                    self.check_for_stall();
                    self.handle_traffic();
                }
                performed = &mut self.attempt, if !self.attempt.is_terminated() => {
                    self.check_for_stall();
                    self.handle_performed(performed);
                }
                Some(call) = self.calls.recv(), if self.elector.accepts_calls() => self.handle_call(call),
                () = self.client.connection_replaced() => self.elector.handle_new_connection(Instant::now()),
                Ok(()) = healthy.changed() => {}
                () = self.gate.drained(), if self.elector.drain_deadline().is_some() => {}
                () = clock::sleep_until_some(self.elector.wake_at()) => {}
                () = tokio::time::sleep(STALL_CHECK_INTERVAL) => {}
            }
        }
    }

    /// Returns the election's result if the process is to exit.
    fn carry_out_outputs(&mut self) -> Option<Result<(), TermEnded>> {
        while let Some(output) = self.elector.poll_output(Now::read(), self.gate.writes_status()) {
            match output {
                Output::Event(event) => {
                    // The gate's move wakes `/leader`, which must find a report that matches.
                    self.reporter.publish(&self.elector);
                    // The sockets that the gate opens take their limits from the timings.
                    self.timings.send_replace(self.elector.timings());
                    self.gate.apply(gate_move(event));
                    self.reporter.log_event(event, &self.elector);
                    if event == Event::Lost
                        && self.elector.end_reason() == Some(EndReason::EtcdRestored)
                    {
                        self.restores.send_replace(());
                    }
                }
                Output::Store(term) => {
                    self.term_file.save(term);
                    self.elector.handle_stored(self.term_file.is_saved());
                }
                Output::Answer(id, answer) => {
                    if let Some(caller) = self.unanswered_calls.remove(&id) {
                        // An error means that the caller has gone.
                        let _ = caller.send(*answer);
                    }
                }
                Output::Send(outgoing) => {
                    self.reporter.note_attempt(&outgoing, &self.elector);
                    let limit = self.elector.timings().attempt_timeout();
                    self.attempt = self.client.clone().perform(*outgoing, limit).boxed().fuse();
                }
                Output::Exit(result) => return Some(result),
            }
        }
        self.term_file.retry_failed_save();
        self.elector.handle_stored(self.term_file.is_saved());
        self.reporter.publish(&self.elector);
        self.reporter.log_changes(&self.elector);
        None
    }

    /// A whole pod can be stopped, as when its VM is migrated.
    fn check_for_stall(&mut self) {
        let idle_time = self.last_ran.elapsed();
        self.last_ran = Instant::now();
        if idle_time > 2 * STALL_CHECK_INTERVAL {
            self.elector.handle_stall(idle_time);
        }
    }

    fn handle_traffic(&mut self) {
        let ControllerTraffic { hung_up_at, watches_lease, locks_config_map } =
            *self.traffic.borrow_and_update();
        self.elector.handle_hang_up(hung_up_at);
        if watches_lease {
            self.elector.handle_lease_watch();
        }
        if locks_config_map {
            self.elector.handle_lock_config_map();
        }
    }

    fn handle_performed(&mut self, performed: Performed) {
        let Performed { result, response } = performed;
        let reply = match &result {
            Ok(reply) => reply.clone(),
            Err(problem) => problem.reply(),
        };
        self.elector.handle_reply(Now::read(), reply, response);
        self.reporter.note_result(result.err());
    }

    fn handle_call(&mut self, call: LeaseCall) {
        self.calls_received += 1;
        let id = CallId(self.calls_received);
        self.unanswered_calls.insert(id, call.answer);
        self.elector.handle_call(Instant::now(), id, call.write);
    }
}
