//! Connects the machine to the nodes, the apiserver, the gate and the clock.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use kube::runtime::watcher::Event as WatchEvent;
use prometheus::Registry;
use tokio::time::{MissedTickBehavior, interval, interval_at, sleep, timeout};
use tracing::{info, warn};

use super::{
    machine::{
        Action, Cause, Config, Machine, NodeIdentity, NodeState, Probe, ProbeOutcome, Verdict,
    },
    metrics::{Metrics, VerdictOutcome},
    prober,
};
use crate::{
    BoxError,
    nodes::{
        admin,
        client::{Client, Failure},
        objects::Lease,
        watch,
    },
    pause::Gate,
    support::{
        clock::{Instant, Now},
        server::Server,
        supervisor::Supervisor,
        tcp,
        telemetry::{ErrorChain, LogThrottle},
    },
};

/// The probes of each period go out in this many batches.
const TICKS_PER_PERIOD: u32 = 50;
/// The apiserver is checked by reading this Lease. It must query etcd to answer 404.
const CHECKED_LEASE: &str = "writegate-detector-check";
/// The nodes that need attention are logged once in this many periods.
const PERIODS_PER_SUMMARY: u32 = 12;
const MAX_NAMES_IN_SUMMARY: usize = 20;

pub(crate) struct Settings {
    pub(crate) config: Config,
    pub(crate) selector: Option<String>,
    pub(crate) probe_port: u16,
    pub(crate) client: kube::Client,
    /// Without one, this replica always leads.
    pub(crate) gate: Option<Gate>,
}

/// Runs the detector until it is dropped, or until its admin server or a watch stops.
pub(crate) async fn run(settings: Settings, admin: Server) -> Result<Infallible, BoxError> {
    // Each probe of a silent node holds a socket for most of a period.
    tcp::raise_socket_limit();
    let registry = Registry::new();
    let driver = Driver {
        machine: Machine::new(settings.config, fastrand::Rng::new()),
        metrics: Metrics::new(&registry)?,
        client: Client(settings.client.clone()),
        tasks: FuturesUnordered::new(),
        failure_log: LogThrottle::default(),
        has_listed: Arc::default(),
        watch_health: watch::Health::default(),
        settings,
    };
    let mut supervisor = Supervisor::default();
    supervisor.spawn("the admin server", admin::serve(admin, registry, driver.has_listed.clone()));
    tokio::select! {
        result = driver.run() => result,
        crashed = supervisor.crashed() => Err(crashed.into()),
    }
}

struct Driver {
    settings: Settings,
    machine: Machine,
    client: Client,
    tasks: FuturesUnordered<LocalBoxFuture<'static, Finished>>,
    metrics: Metrics,
    failure_log: LogThrottle,
    /// Whether nodes and Leases have both been listed, for `/readyz`.
    has_listed: Arc<AtomicBool>,
    watch_health: watch::Health,
}

enum Finished {
    Probe(Probe, ProbeOutcome),
    ApiserverCheck(Result<(), BoxError>),
    LeaseRead(NodeIdentity, Result<Option<Lease>, BoxError>),
    Patch(NodeIdentity, Cause, Result<(), BoxError>),
}

impl Driver {
    async fn run(mut self) -> Result<Infallible, BoxError> {
        let client = self.client.0.clone();
        let selector = self.settings.selector.clone();
        let mut nodes = watch::nodes(client.clone(), selector, self.watch_health.clone());
        let mut leases = watch::leases(client, self.watch_health.clone());
        let mut has_listed_nodes = false;
        let mut has_listed_leases = false;
        let mut ticks = interval(self.period() / TICKS_PER_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let summary_period = self.period() * PERIODS_PER_SUMMARY;
        let mut summaries =
            interval_at(tokio::time::Instant::now() + summary_period, summary_period);
        summaries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.check_apiserver_after(Duration::ZERO);
        loop {
            self.has_listed.store(has_listed_nodes && has_listed_leases, Ordering::Relaxed);
            tokio::select! {
                _ = ticks.tick() => self.tick(),
                _ = summaries.tick() => self.log_summary(),
                Some(finished) = self.tasks.next() => self.finish(finished),
                event = nodes.next() => {
                    let event = event.ok_or("the watch of nodes ended")?;
                    has_listed_nodes |= matches!(event, WatchEvent::InitDone);
                    self.machine.observe_node(event, Instant::now());
                }
                event = leases.next() => {
                    let event = event.ok_or("the watch of Leases ended")?;
                    has_listed_leases |= matches!(event, WatchEvent::InitDone);
                    self.machine.observe_lease(event, Instant::now());
                }
            }
        }
    }

    fn period(&self) -> Duration {
        self.settings.config.probe_period
    }

    fn tick(&mut self) {
        let now = Instant::now();
        let is_gate_open = self.settings.gate.as_ref().is_none_or(Gate::is_open);
        self.machine.set_leading(is_gate_open && self.has_listed.load(Ordering::Relaxed), now);
        for action in self.machine.tick(now) {
            match action {
                Action::Probe(probe) => self.probe(probe),
                Action::ReadLease(node) => self.read_lease(node),
            }
        }
        self.metrics.update_gauges(&self.machine, now);
    }

    fn finish(&mut self, finished: Finished) {
        let now = Now::read();
        match finished {
            Finished::Probe(probe, outcome) => {
                self.metrics.count_probe(&outcome);
                self.machine.finish_probe(&probe, &outcome, now.instant);
            }
            Finished::ApiserverCheck(Ok(())) => {
                if !self.watch_health.is_failing() {
                    self.machine.note_apiserver_works(now.instant);
                }
                self.check_apiserver_after(self.period() / 2);
            }
            Finished::ApiserverCheck(Err(error)) => {
                self.log_failure("check of the apiserver", &error);
                self.check_apiserver_after(self.period() / 5);
            }
            Finished::LeaseRead(node, result) => {
                let result = result.inspect_err(|error| self.log_failure("read of a Lease", error));
                if let Some(verdict) = self.machine.finish_lease_read(&node, result, now) {
                    self.write(node, verdict);
                }
            }
            Finished::Patch(node, cause, result) => {
                self.machine.finish_verdict(&node, result.is_ok(), now.instant);
                self.report_verdict(&node.name, cause, result);
            }
        }
    }

    fn probe(&self, probe: Probe) {
        let port = self.settings.probe_port;
        // A probe must end before the next one begins.
        let limit = self.period() * 4 / 5;
        self.start(async move {
            let outcome = prober::send(&probe, port, limit).await;
            Finished::Probe(probe, outcome)
        });
    }

    fn check_apiserver_after(&self, pause: Duration) {
        let client = self.client.clone();
        let limit = self.period();
        self.start(async move {
            sleep(pause).await;
            Finished::ApiserverCheck(lease_of(CHECKED_LEASE, &client, limit).await.map(drop))
        });
    }

    fn read_lease(&self, node: NodeIdentity) {
        let client = self.client.clone();
        let limit = self.period();
        self.start(async move {
            let result = lease_of(&node.name, &client, limit).await;
            Finished::LeaseRead(node, result)
        });
    }

    fn write(&self, node: NodeIdentity, Verdict { cause, patch }: Verdict) {
        if self.settings.config.dry_run {
            return self.start(async move { Finished::Patch(node, cause, Ok(())) });
        }
        let client = self.client.clone();
        self.start(async move {
            let result = client.patch_node_status(&node.name, &patch).await;
            Finished::Patch(node, cause, result.map(drop).map_err(Into::into))
        });
    }

    fn start(&self, task: impl Future<Output = Finished> + 'static) {
        self.tasks.push(task.boxed_local());
    }

    fn report_verdict(&self, node: &str, cause: Cause, result: Result<(), BoxError>) {
        let reason: &str = cause.into();
        let outcome = match result {
            Ok(()) if self.settings.config.dry_run => {
                info!(node, reason, "dry run: would have marked a node Unknown");
                VerdictOutcome::DryRun
            }
            Ok(()) => {
                warn!(node, reason, "marked a node Unknown");
                VerdictOutcome::Written
            }
            Err(error) => {
                self.log_failure(&format!("patch of node {node}"), &error);
                VerdictOutcome::Failed
            }
        };
        self.metrics.count_verdict(cause, outcome);
    }

    fn log_summary(&self) {
        for (state, problem) in [
            (NodeState::Unjudged, "not judging nodes that give no regular sign of life"),
            (NodeState::NotAnswering, "cannot probe some nodes; judging them by their heartbeats"),
        ] {
            let first: Vec<_> = self.machine.nodes_in(state).take(MAX_NAMES_IN_SUMMARY).collect();
            if !first.is_empty() {
                warn!(count = self.machine.count_nodes(state), ?first, "{problem}");
            }
        }
    }

    fn log_failure(&self, request: &str, error: &BoxError) {
        if let Some(count) = self.failure_log.count_if_due() {
            let error = ErrorChain(&**error).to_string();
            warn!(request, count, error, "a request failed; trying again");
        }
    }
}

/// `None` if the node has no Lease.
async fn lease_of(node: &str, client: &Client, limit: Duration) -> Result<Option<Lease>, BoxError> {
    match timeout(limit, client.get_lease(node)).await? {
        Ok(lease) => Ok(Some(lease)),
        Err(error) if error.failure() == Failure::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    }
}
