//! Kubernetes Events, worded as the stock controller words them, and sent in the background.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use http::Method;
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tracing::warn;

use super::client::{self, Client, JSON, MERGE_PATCH};
use crate::{
    node_lifecycle::{
        machine::{Event, EventKind, Failure},
        now::Now,
        objects::Time,
        token_bucket::TokenBucket,
    },
    pause::Gate,
    support::{
        clock::{self, Instant},
        telemetry::{ErrorChain, LogThrottle},
    },
};

const COMPONENT: &str = "node-controller";
/// Of each kind; enough to register the largest cluster that Kubernetes supports.
const MAX_QUEUED: usize = 8192;
const MAX_SERIES: usize = 4096;
/// An event may be repeated this often at once, and then once in each `REPEAT_REFILL`.
const REPEAT_BURST: u32 = 25;
const REPEAT_REFILL: Duration = Duration::from_secs(300);
const TRIES: u32 = 12;
const RETRY: Duration = Duration::from_secs(2);

impl Event {
    fn body(&self, series: &Series, at: Timestamp) -> Value {
        let Self { name, uid, .. } = self;
        let mut object = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid});
        let (event_type, reason, message) = match &self.kind {
            EventKind::Registered => {
                let message = format!("Node {name} event: Registered Node {name} in Controller");
                ("Normal", "RegisteredNode", message)
            }
            EventKind::Removing => {
                let message = format!("Node {name} event: Removing Node {name} from Controller");
                ("Normal", "RemovingNode", message)
            }
            EventKind::NodeNotReady => {
                ("Normal", "NodeNotReady", format!("Node {name} status is now: NodeNotReady"))
            }
            EventKind::PodNotReady { namespace } => {
                (object["kind"], object["namespace"]) = (json!("Pod"), json!(namespace));
                ("Warning", "NodeNotReady", "Node is not ready".to_owned())
            }
        };
        json!({
            "metadata": {"name": self.object_name(series)},
            "involvedObject": object,
            "type": event_type,
            "reason": reason,
            "message": message,
            "source": {"component": COMPONENT},
            "reportingComponent": COMPONENT,
            "count": series.count,
            "firstTimestamp": Time(series.first),
            "lastTimestamp": Time(at),
        })
    }

    /// The subject's name, shortened to leave room for a suffix.
    fn object_name(&self, series: &Series) -> String {
        let stem = self.name.get(..230).unwrap_or(&self.name).trim_end_matches(['.', '-']);
        format!("{stem}.{:016x}", series.suffix)
    }
}

/// The repeats of one event, which share an Event object.
#[derive(Clone, Copy)]
struct Series {
    suffix: u64,
    first: Timestamp,
    last: Instant,
    count: u32,
    budget: TokenBucket,
}

type Queued = (Event, Timestamp);

/// Takes events without waiting, and drops those for which there is no room.
pub(super) struct Recorder {
    urgent: mpsc::Sender<Queued>,
    /// Every node is registered at each start; that must not delay word of a failure.
    registrations: mpsc::Sender<Queued>,
    dropped: LogThrottle,
}

impl Recorder {
    /// The future sends the events, at the pace of `limit` and while the gate is open.
    pub(super) fn new(
        client: Client,
        gate: Option<Gate>,
        limit: TokenBucket,
    ) -> (Self, impl Future<Output = Infallible>) {
        let (urgent, mut queued_urgent) = mpsc::channel(MAX_QUEUED);
        let (registrations, mut queued_registrations) = mpsc::channel(MAX_QUEUED);
        let mut sender = Sender { client, gate, limit, series: HashMap::new() };
        let send = async move {
            let failed = LogThrottle::default();
            loop {
                let (event, at) = tokio::select! {
                    biased;
                    Some(next) = queued_urgent.recv() => next,
                    Some(next) = queued_registrations.recv() => next,
                    else => std::future::pending().await,
                };
                if let Err(error) = sender.send(&event, at).await
                    && let Some(count) = failed.count_if_due()
                {
                    warn!(count, error = ErrorChain(&error).to_string(), "cannot record an event");
                }
            }
        };
        (Self { urgent, registrations, dropped: LogThrottle::default() }, send)
    }

    pub(super) fn record(&self, event: Event, now: Now) {
        let queue =
            if event.kind == EventKind::Registered { &self.registrations } else { &self.urgent };
        if queue.try_send((event, now.wall)).is_err()
            && let Some(count) = self.dropped.count_if_due()
        {
            warn!(count, "dropping events, which come faster than --kube-api-qps lets them go");
        }
    }
}

struct Sender {
    client: Client,
    gate: Option<Gate>,
    limit: TokenBucket,
    series: HashMap<Event, Series>,
}

impl Sender {
    async fn send(&mut self, event: &Event, at: Timestamp) -> Result<(), client::Error> {
        let Some(series) = self.count(event, at) else { return Ok(()) };
        let body = event.body(&series, at);
        let collection = format!("/api/v1/namespaces/{}/events", event.namespace());
        let mut exists = series.count > 1;
        let mut tries = 0;
        loop {
            clock::sleep_until(self.limit.ready_at()).await;
            if let Some(gate) = &self.gate {
                gate.opened().await;
            }
            self.limit.take(Instant::now());
            let (method, path, content_type) = match exists {
                true => {
                    let name = event.object_name(&series);
                    (Method::PATCH, format!("{collection}/{name}"), MERGE_PATCH)
                }
                false => (Method::POST, collection.clone(), JSON),
            };
            let error = match self.client.write(method, path, content_type, &body).await {
                Ok(IgnoredAny) => return Ok(()),
                Err(error) => error,
            };
            tries += 1;
            match error.failure() {
                // An earlier try got through after all.
                Failure::Conflict => return Ok(()),
                // Events expire.
                Failure::NotFound if exists => exists = false,
                Failure::GateClosed | Failure::Unanswered if tries < TRIES => {
                    tokio::time::sleep(RETRY).await;
                }
                _ => return Err(error),
            }
        }
    }

    /// Counts an occurrence, and returns its series unless that has used up its budget.
    fn count(&mut self, event: &Event, at: Timestamp) -> Option<Series> {
        let now = Instant::now();
        let fresh = Series {
            suffix: fastrand::u64(..),
            first: at,
            last: now,
            count: 1,
            budget: TokenBucket::every(REPEAT_REFILL, REPEAT_BURST),
        };
        if matches!(event.kind, EventKind::Registered | EventKind::Removing) {
            return Some(fresh);
        }
        if self.series.len() >= MAX_SERIES {
            let mut ages: Vec<_> = self.series.values().map(|series| series.last).collect();
            let median = *ages.select_nth_unstable(MAX_SERIES / 2).1;
            self.series.retain(|_, series| series.last > median);
        }
        let repeat = |series: &mut Series| (series.count, series.last) = (series.count + 1, now);
        let series = self.series.entry(event.clone()).and_modify(repeat).or_insert(fresh);
        series.budget.is_ready(now).then(|| {
            series.budget.take(now);
            *series
        })
    }
}
