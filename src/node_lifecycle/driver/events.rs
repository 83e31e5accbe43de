//! Kubernetes Events, worded as the stock controller words them, and sent in the background.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use http::Method;
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tracing::warn;

use crate::{
    k8s::media_type::{JSON, MERGE_PATCH},
    node_lifecycle::machine::{Event, EventKind, Failure},
    nodes::{
        client::{self, Client},
        objects::Time,
    },
    pause::Gate,
    support::{
        clock::{self, Instant, Now},
        telemetry::{ErrorChain, LogThrottle},
        token_bucket::TokenBucket,
    },
};

const COMPONENT: &str = "node-controller";
/// The length of each queue: enough for one event per node in the largest supported cluster.
const MAX_QUEUED: usize = 8192;
/// How many series are remembered. At this number the older half is forgotten.
const MAX_SERIES: usize = 4096;
/// An event may be repeated this often at once, and then once in each `REPEAT_REFILL`.
const REPEAT_BURST: u32 = 25;
const REPEAT_REFILL: Duration = Duration::from_secs(300);
const MAX_ATTEMPTS: u32 = 12;
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// Leaves room for a suffix within the 253 characters that an Event's name may have.
const MAX_NAME_PREFIX: usize = 230;

struct QueuedEvent {
    event: Event,
    occurred: Timestamp,
}

/// Queues events for the [`Sender`] without waiting, and drops those for which there is no room.
pub(super) struct Recorder {
    urgent: mpsc::Sender<QueuedEvent>,
    /// Every node gets a `RegisteredNode` event at each start. Those have a queue of their own, so
    /// that they do not delay the events about a failure.
    registrations: mpsc::Sender<QueuedEvent>,
    drop_log: LogThrottle,
}

/// Writes the queued events to the apiserver, at the rate of `limit` and while the gate is open.
pub(super) struct Sender {
    urgent: mpsc::Receiver<QueuedEvent>,
    registrations: mpsc::Receiver<QueuedEvent>,
    client: Client,
    gate: Option<Gate>,
    limit: TokenBucket,
    series: HashMap<Event, Series>,
}

pub(super) fn channel(
    client: Client,
    gate: Option<Gate>,
    limit: TokenBucket,
) -> (Recorder, Sender) {
    let (urgent_tx, urgent_rx) = mpsc::channel(MAX_QUEUED);
    let (registrations_tx, registrations_rx) = mpsc::channel(MAX_QUEUED);
    let recorder = Recorder {
        urgent: urgent_tx,
        registrations: registrations_tx,
        drop_log: LogThrottle::default(),
    };
    let sender = Sender {
        urgent: urgent_rx,
        registrations: registrations_rx,
        client,
        gate,
        limit,
        series: HashMap::new(),
    };
    (recorder, sender)
}

impl Recorder {
    pub(super) fn record(&self, event: Event, now: Now) {
        let queue = match event.kind {
            EventKind::Registered => &self.registrations,
            _ => &self.urgent,
        };
        let queued = queue.try_send(QueuedEvent { event, occurred: now.wall });
        if queued.is_err()
            && let Some(count) = self.drop_log.count_if_due()
        {
            warn!(count, "dropping events, which come faster than --kube-api-qps lets them go");
        }
    }
}

impl Sender {
    pub(super) async fn run(mut self) -> Infallible {
        let error_log = LogThrottle::default();
        loop {
            let QueuedEvent { event, occurred } = tokio::select! {
                biased;
                Some(next) = self.urgent.recv() => next,
                Some(next) = self.registrations.recv() => next,
                else => std::future::pending().await,
            };
            let Some(series) = self.count_occurrence(&event, occurred) else { continue };
            if let Err(error) = self.send(&event, &series, occurred).await
                && let Some(count) = error_log.count_if_due()
            {
                warn!(count, error = ErrorChain(&error).to_string(), "cannot record an event");
            }
        }
    }

    /// Creates the series' Event object, or updates it if this is a repeat.
    async fn send(
        &mut self,
        event: &Event,
        series: &Series,
        occurred: Timestamp,
    ) -> Result<(), client::Error> {
        let body = event_body(event, series, occurred);
        let collection = format!("/api/v1/namespaces/{}/events", event.namespace());
        let mut exists = series.count > 1;
        let mut attempts = 0;
        loop {
            self.wait_for_token_and_gate().await;
            let result = if exists {
                let path = format!("{collection}/{}", event_name(event, series));
                self.client.write(Method::PATCH, path, MERGE_PATCH, &body).await
            } else {
                self.client.write(Method::POST, collection.clone(), JSON, &body).await
            };
            let error = match result {
                Ok(IgnoredAny) => return Ok(()),
                Err(error) => error,
            };
            attempts += 1;
            match error.failure() {
                // An earlier attempt created the Event, although its reply was lost.
                Failure::Conflict => return Ok(()),
                // The Event has expired, so create it again.
                Failure::NotFound if exists => exists = false,
                Failure::GateClosed | Failure::Unanswered if attempts < MAX_ATTEMPTS => {
                    tokio::time::sleep(RETRY_DELAY).await;
                }
                _ => return Err(error),
            }
        }
    }

    async fn wait_for_token_and_gate(&mut self) {
        clock::sleep_until(self.limit.ready_at()).await;
        if let Some(gate) = &self.gate {
            gate.opened().await;
        }
        self.limit.take(Instant::now());
    }

    /// Adds an occurrence to the event's series. Returns `None` if the event has been repeated too
    /// often for this occurrence to be sent.
    fn count_occurrence(&mut self, event: &Event, occurred: Timestamp) -> Option<Series> {
        let now = Instant::now();
        // These happen once for each node, so remembering them would only crowd out other series.
        if matches!(event.kind, EventKind::Registered | EventKind::Removing) {
            return Some(Series::new(occurred, now));
        }
        if self.series.len() >= MAX_SERIES {
            self.forget_older_series();
        }
        let series = self
            .series
            .entry(event.clone())
            .and_modify(|series| {
                series.count += 1;
                series.last_counted = now;
            })
            .or_insert_with(|| Series::new(occurred, now));
        if !series.budget.is_ready(now) {
            return None;
        }
        series.budget.take(now);
        Some(*series)
    }

    fn forget_older_series(&mut self) {
        let mut times: Vec<_> = self.series.values().map(|series| series.last_counted).collect();
        let (_, &mut median, _) = times.select_nth_unstable(MAX_SERIES / 2);
        self.series.retain(|_, series| series.last_counted > median);
    }
}

/// The repeats of one event, which share an Event object.
#[derive(Clone, Copy)]
struct Series {
    name_suffix: u64,
    first_occurred: Timestamp,
    last_counted: Instant,
    count: u32,
    budget: TokenBucket,
}

impl Series {
    fn new(occurred: Timestamp, now: Instant) -> Self {
        Self {
            name_suffix: fastrand::u64(..),
            first_occurred: occurred,
            last_counted: now,
            count: 1,
            budget: TokenBucket::every(REPEAT_REFILL, REPEAT_BURST),
        }
    }
}

fn event_body(event: &Event, series: &Series, occurred: Timestamp) -> Value {
    let Event { kind, name, uid } = event;
    let (reason, message) = match kind {
        EventKind::Registered => {
            ("RegisteredNode", format!("Node {name} event: Registered Node {name} in Controller"))
        }
        EventKind::Removing => {
            ("RemovingNode", format!("Node {name} event: Removing Node {name} from Controller"))
        }
        EventKind::NodeNotReady => {
            ("NodeNotReady", format!("Node {name} status is now: NodeNotReady"))
        }
        EventKind::PodNotReady { .. } => ("NodeNotReady", "Node is not ready".to_owned()),
    };
    let mut body = json!({
        "metadata": {"name": event_name(event, series)},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid},
        "type": "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": COMPONENT},
        "reportingComponent": COMPONENT,
        "count": series.count,
        "firstTimestamp": Time(series.first_occurred),
        "lastTimestamp": Time(occurred),
    });
    if let EventKind::PodNotReady { namespace } = kind {
        body["type"] = json!("Warning");
        body["involvedObject"]["kind"] = json!("Pod");
        body["involvedObject"]["namespace"] = json!(namespace);
    }
    body
}

/// The name of the node or pod, shortened if need be, followed by the series' random suffix.
fn event_name(event: &Event, series: &Series) -> String {
    let prefix = event.name.get(..MAX_NAME_PREFIX).unwrap_or(&event.name);
    let prefix = prefix.trim_end_matches(['.', '-']);
    format!("{prefix}.{:016x}", series.name_suffix)
}
