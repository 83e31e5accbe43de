//! Connects the machine to the apiserver, the gate and the clock.

mod admin;
mod client;
mod events;
mod metrics;
mod watch;

use std::{
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use futures::{
    FutureExt, StreamExt,
    future::LocalBoxFuture,
    stream::{
        FuturesUnordered, {self},
    },
};
use kube::runtime::watcher::Event as WatchEvent;
use prometheus::Registry;
use tracing::{debug, info, warn};

use self::{client::Client, events::Recorder, metrics::Metrics};
use super::{
    config::Config,
    machine::{Call, Failure, Machine, Reply, Report},
    now::Now,
    token_bucket::TokenBucket,
};
use crate::{
    pause::Gate,
    support::{
        clock::{self, Instant},
        server::Server,
        telemetry::{ErrorChain, LogThrottle},
    },
};

/// How many nodes are worked on at once.
const MAX_JOBS: usize = 16;

/// Runs the controller until dropped. Jobs and events each have a rate `limit` of their own.
pub(crate) async fn run(
    config: Config,
    client: kube::Client,
    gate: Option<Gate>,
    limit: TokenBucket,
    admin: Server,
) -> prometheus::Result<Infallible> {
    let (registry, synced) = (Registry::new(), Arc::new(AtomicBool::new(false)));
    let (recorder, send_events) = Recorder::new(Client(client.clone()), gate.clone(), limit);
    let driver = Driver {
        metrics: Metrics::new(&registry, &config)?,
        watch_leases: !config.pods_only,
        machine: Machine::new(config),
        client: Client(client),
        calls: FuturesUnordered::new(),
        failures: LogThrottle::default(),
        synced: synced.clone(),
        gate,
        limit,
        recorder,
    };
    // Tasks of their own, so that they are not polled at every change in the cluster.
    let mut background = tokio::task::JoinSet::new();
    background.spawn(send_events);
    background.spawn(admin::serve(admin, registry, synced));
    tokio::select! {
        never = driver.run() => Ok(never),
        Some(Err(error)) = background.join_next() => std::panic::resume_unwind(error.into_panic()),
    }
}

type Finished = (Call, Result<Reply, client::Error>);

struct Driver {
    machine: Machine,
    watch_leases: bool,
    client: Client,
    gate: Option<Gate>,
    limit: TokenBucket,
    calls: FuturesUnordered<LocalBoxFuture<'static, Finished>>,
    recorder: Recorder,
    metrics: Metrics,
    failures: LogThrottle,
    synced: Arc<AtomicBool>,
}

impl Driver {
    async fn run(mut self) -> Infallible {
        let client = &self.client.0;
        let (mut nodes, mut pods) = (watch::nodes(client.clone()), watch::pods(client.clone()));
        let mut leases = match self.watch_leases {
            true => watch::leases(client.clone()),
            false => stream::iter([WatchEvent::InitDone]).chain(stream::pending()).boxed(),
        };
        let mut listed = [false; 3];
        loop {
            let synced = listed == [true; 3];
            self.synced.store(synced, Ordering::Relaxed);
            let open = self.gate.as_ref().is_none_or(Gate::is_open);
            self.set_running(synced && open);
            let wake = self.work();
            tokio::select! {
                () = gate_moves(self.gate.as_ref(), open) => {}
                () = clock::sleep_until_some(wake) => {}
                Some((call, outcome)) = self.calls.next() => self.finish(call, outcome),
                Some(change) = nodes.next() => {
                    listed[0] |= matches!(change, WatchEvent::InitDone);
                    self.machine.observe_node(change, Now::read());
                }
                Some(change) = pods.next() => {
                    listed[1] |= matches!(change, WatchEvent::InitDone);
                    self.machine.observe_pod(change);
                }
                Some(change) = leases.next() => {
                    listed[2] |= matches!(change, WatchEvent::InitDone);
                    self.machine.observe_lease(change, Instant::now());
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

    /// Does what is due, and says when there may be more.
    fn work(&mut self) -> Option<Instant> {
        let now = Now::read();
        self.machine.tick(now.instant);
        while self.calls.len() < MAX_JOBS
            && self.limit.is_ready(now.instant)
            && let Some(call) = self.machine.start(now)
        {
            self.limit.take(now.instant);
            self.send(call);
        }
        for report in self.machine.reports() {
            match report {
                Report::Event(event) => self.recorder.record(event, now),
                Report::Eviction(zone) => self.metrics.eviction(&zone),
                Report::NodeChecked(took) => self.metrics.node_checked(took),
                Report::Pass(summary) => self.metrics.pass(&summary, now.instant.elapsed()),
            }
        }
        let refill = Some(self.limit.ready_at()).filter(|&at| at > now.instant);
        refill.into_iter().chain(self.machine.next_tick()).min()
    }

    fn send(&mut self, call: Call) {
        let client = self.client.clone();
        let sending = async move {
            let outcome = client.call(&call).await;
            (call, outcome)
        };
        self.calls.push(sending.boxed_local());
    }

    fn finish(&mut self, Call { node, request }: Call, outcome: Result<Reply, client::Error>) {
        let outcome = outcome.map_err(|error| {
            let (node, request, failure) = (&*node, request.name(), error.failure());
            let error = ErrorChain(&error).to_string();
            if matches!(failure, Failure::Refused | Failure::Unanswered | Failure::GateClosed)
                && let Some(count) = self.failures.count_if_due()
            {
                warn!(node, request, count, error, "a request failed; the next pass tries again");
            } else {
                debug!(node, request, error, "a request failed");
            }
            failure
        });
        self.metrics.request(&request, outcome.as_ref().err().copied());
        if let Some(next) = self.machine.finish(node, outcome, Now::read()) {
            self.send(next);
        }
    }
}

async fn gate_moves(gate: Option<&Gate>, open: bool) {
    match gate {
        Some(gate) if open => gate.closed().await,
        Some(gate) => gate.opened().await,
        None => pending().await,
    }
}
