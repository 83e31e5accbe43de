//! Connects the machine to the apiserver, the gate and the clock.

mod events;
mod heartbeats;
mod metrics;

use std::{
    convert::Infallible,
    future::pending,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::{
    FutureExt, StreamExt,
    future::LocalBoxFuture,
    stream::{self, FuturesUnordered},
};
use kube::runtime::watcher::Event as WatchEvent;
use prometheus::Registry;
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use self::{events::Recorder, metrics::Metrics};
use super::{
    config::Config,
    machine::{Call, Failure, Machine, Reply, Report, Request},
};
use crate::{
    nodes::{
        admin,
        client::{self, Client},
        objects::Lease,
        watch::{self, Watch},
    },
    pause::Gate,
    support::{
        clock::{self, Instant, Now},
        server::Server,
        telemetry::{ErrorChain, LogThrottle},
        token_bucket::TokenBucket,
    },
};

/// How many nodes are worked on at once.
const MAX_JOBS: usize = 16;

/// Why the controller cannot go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Client(#[from] Box<kube::Error>),
    #[error("cannot start a thread")]
    Thread(#[source] io::Error),
    #[error("cannot register the metrics")]
    Metrics(#[from] prometheus::Error),
    #[error("the {0} failed")]
    TaskFailed(&'static str, #[source] JoinError),
    #[error("the watch of {0} ended")]
    WatchEnded(&'static str),
}

/// Runs the controller until it is dropped, or until one of its tasks or watches stops. Jobs and
/// events each have a rate `limit` of their own.
pub(crate) async fn run(
    config: Config,
    cluster: kube::Config,
    gate: Option<Gate>,
    limit: TokenBucket,
    admin: Server,
) -> Result<Infallible, Error> {
    let client = kube::Client::try_from(cluster.clone()).map_err(Box::new)?;
    let leases = if config.pods_only {
        None
    } else {
        Some(heartbeats::watch(cluster).map_err(Error::Thread)?)
    };
    let registry = Registry::new();
    let synced = Arc::new(AtomicBool::new(false));
    let (recorder, event_sender) = events::channel(Client(client.clone()), gate.clone(), limit);
    let driver = Driver {
        metrics: Metrics::new(&registry, &config)?,
        machine: Machine::new(config),
        client: Client(client),
        calls: FuturesUnordered::new(),
        failure_log: LogThrottle::default(),
        synced: synced.clone(),
        gate,
        limit,
        recorder,
    };
    // These run as separate tasks, so that they are not polled at every watch event.
    let event_sender = AbortOnDropHandle::new(tokio::spawn(event_sender.run()));
    let admin = AbortOnDropHandle::new(tokio::spawn(admin::serve(admin, registry, synced)));
    tokio::select! {
        result = driver.run(leases) => result,
        Err(error) = event_sender => Err(Error::TaskFailed("event sender", error)),
        Err(error) = admin => Err(Error::TaskFailed("admin server", error)),
    }
}

struct FinishedCall {
    call: Call,
    result: Result<Reply, client::Error>,
}

/// Which caches have been filled by their first list.
#[derive(Default)]
struct SyncedCaches {
    nodes: bool,
    pods: bool,
    leases: bool,
}

struct Driver {
    machine: Machine,
    client: Client,
    gate: Option<Gate>,
    limit: TokenBucket,
    calls: FuturesUnordered<LocalBoxFuture<'static, FinishedCall>>,
    recorder: Recorder,
    metrics: Metrics,
    failure_log: LogThrottle,
    /// Whether all caches have synced, for `/readyz`.
    synced: Arc<AtomicBool>,
}

impl Driver {
    /// `leases` is `None` if heartbeats are not monitored.
    async fn run(mut self, leases: Option<Watch<Lease>>) -> Result<Infallible, Error> {
        let client = &self.client.0;
        let mut nodes = watch::nodes(client.clone(), None, watch::Health::default());
        let mut pods = watch::pods(client.clone());
        let mut caches = SyncedCaches { leases: leases.is_none(), ..SyncedCaches::default() };
        let mut leases = leases.unwrap_or_else(|| stream::pending().boxed());
        loop {
            let synced = caches.nodes && caches.pods && caches.leases;
            self.synced.store(synced, Ordering::Relaxed);
            let gate_is_open = self.gate.as_ref().is_none_or(Gate::is_open);
            self.set_running(synced && gate_is_open);
            let next_work_at = self.work();
            tokio::select! {
                () = gate_changed(self.gate.as_ref(), gate_is_open) => {}
                () = clock::sleep_until_some(next_work_at) => {}
                Some(finished) = self.calls.next() => self.finish(finished),
                event = nodes.next() => {
                    let event = event.ok_or(Error::WatchEnded("nodes"))?;
                    caches.nodes |= matches!(event, WatchEvent::InitDone);
                    self.machine.observe_node(event, Now::read());
                }
                event = pods.next() => {
                    let event = event.ok_or(Error::WatchEnded("pods"))?;
                    caches.pods |= matches!(event, WatchEvent::InitDone);
                    self.machine.observe_pod(event);
                }
                event = leases.next() => {
                    let event = event.ok_or(Error::WatchEnded("Leases"))?;
                    caches.leases |= matches!(event, WatchEvent::InitDone);
                    self.machine.observe_lease(event, Instant::now());
                }
            }
        }
    }

    fn set_running(&mut self, running: bool) {
        if running == self.machine.is_running() {
            return;
        }
        if running {
            info!("running; every node has a fresh grace period");
            self.machine.resume(Instant::now());
        } else {
            info!("paused while the gate is closed");
            self.calls.clear();
            self.machine.pause();
        }
        self.metrics.set_paused(!running);
    }

    /// Starts the jobs that are due and publishes the reports. Returns when to call it again.
    fn work(&mut self) -> Option<Instant> {
        let now = Now::read();
        self.machine.tick(now.instant);
        while self.calls.len() < MAX_JOBS
            && self.limit.is_ready(now.instant)
            && let Some(call) = self.machine.start_job(now)
        {
            self.limit.take(now.instant);
            self.send(call);
        }
        for report in self.machine.take_reports() {
            match report {
                Report::Event(event) => self.recorder.record(event, now),
                Report::Eviction(zone) => self.metrics.eviction(&zone),
                Report::NodeChecked(took) => self.metrics.node_checked(took),
                Report::Pass(summary) => self.metrics.pass(&summary, now.instant.elapsed()),
            }
        }
        let next_tick = self.machine.next_tick();
        if self.limit.is_ready(now.instant) {
            return next_tick;
        }
        // Jobs may be waiting for the rate limit.
        let next_token = self.limit.ready_at();
        Some(next_tick.map_or(next_token, |tick| tick.min(next_token)))
    }

    fn send(&mut self, call: Call) {
        let client = self.client.clone();
        let sending = async move {
            let result = execute(&client, &call).await;
            FinishedCall { call, result }
        };
        self.calls.push(sending.boxed_local());
    }

    fn finish(&mut self, FinishedCall { call, result }: FinishedCall) {
        if let Err(error) = &result {
            self.log_failure(&call, error);
        }
        let result = result.map_err(|error| error.failure());
        self.metrics.request(&call.request, result.as_ref().err().copied());
        if let Some(next) = self.machine.finish_request(call.node, result, Now::read()) {
            self.send(next);
        }
    }

    fn log_failure(&self, call: &Call, error: &client::Error) {
        let is_routine = matches!(error.failure(), Failure::NotFound | Failure::Conflict);
        let node = &*call.node;
        let request = call.request.name();
        let error = ErrorChain(error).to_string();
        if !is_routine && let Some(count) = self.failure_log.count_if_due() {
            warn!(node, request, count, error, "a request failed; the next pass tries again");
        } else {
            debug!(node, request, error, "a request failed");
        }
    }
}

async fn execute(client: &Client, Call { node, request }: &Call) -> Result<Reply, client::Error> {
    match request {
        Request::GetLease => client.get_lease(node).await.map(Reply::Lease),
        Request::GetNode => client.get_node(node).await.map(Reply::Node),
        Request::PatchNodeStatus(patch) => {
            client.patch_node_status(node, patch).await.map(Reply::Node)
        }
        Request::PatchNode(patch) => client.patch_node(node, patch).await.map(Reply::Node),
        Request::PatchPodStatus(pod, patch) => {
            client.patch_pod_status(pod, patch).await.map(|_| Reply::Pod)
        }
    }
}

async fn gate_changed(gate: Option<&Gate>, was_open: bool) {
    match gate {
        Some(gate) if was_open => gate.closed().await,
        Some(gate) => gate.opened().await,
        None => pending().await,
    }
}
