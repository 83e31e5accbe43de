//! `/drill` on the admin port: begins a drill, and shows what the controller has done since it started.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header::AUTHORIZATION};
use http_body_util::Full;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::{
    election::{elections::Elections, machine::Recovery},
    k8s::{duration, request},
    proxy::{self, Observer},
    support::{
        server::{self, text},
        tls,
    },
    upstream::Partition,
};

pub(crate) const MAX_DRILL: Duration = Duration::from_secs(600);

/// The body of `/drill`. The counts are from the start of the sidecar.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DrillStatus {
    pub(crate) seconds_left: f64,
    /// The longest, if the controller has several Leases.
    pub(crate) lease_duration_seconds: f64,
    /// The longest that the gate stays open without a renewal.
    pub(crate) renew_deadline_seconds: f64,
    /// How long the gate may then stay closed before the term ends. `None` if there is no limit.
    pub(crate) recovery_deadline_seconds: Option<f64>,
    /// From the gate's closing until the controller's watches have caught up.
    pub(crate) is_in_recovery: bool,
    /// Lists that the apiserver has answered.
    pub(crate) lists: u64,
    /// The same for writes, other than to Leases.
    pub(crate) writes: u64,
    /// How often the controller has closed all of its connections with a watch open, as at its exit.
    pub(crate) disconnects: u64,
    /// Some of the paths whose last write has failed, since the last drill began.
    pub(crate) failing_writes: Vec<String>,
}

pub(super) struct Drills {
    pub(super) partition: Partition,
    /// The token in the generated kubeconfig, which shows that a caller can read the state folder.
    pub(super) local_token: String,
    pub(super) observer: Arc<Observer>,
    pub(super) elections: Elections,
    pub(super) recovery: Option<Arc<proxy::Recovery>>,
}

impl Drills {
    pub(super) fn handle<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        let token = request.headers().get(AUTHORIZATION).and_then(request::bearer_token);
        if !token.is_some_and(|token| tls::same_secret(token, self.local_token.as_bytes())) {
            let line = "a drill needs the token in this sidecar's state folder; check --state-dir";
            return text(StatusCode::UNAUTHORIZED, line);
        }
        if request.method() == Method::POST {
            let wanted = request::parameter(request.uri(), "duration");
            let wanted = wanted.and_then(|text| duration::parse(&text).ok());
            let Some(duration) = wanted.filter(|&duration| duration <= MAX_DRILL) else {
                return text(
                    StatusCode::BAD_REQUEST,
                    format!("use ?duration=30s, up to {MAX_DRILL:?}"),
                );
            };
            if !self.partition.begin(duration) {
                return text(
                    StatusCode::CONFLICT,
                    "a drill is in progress; wait until it has ended",
                );
            }
            self.observer.failed_writes.clear();
            warn!(?duration, "a drill has cut this sidecar off from the apiserver");
        }
        let (lists, writes) = self.observer.lists_and_writes();
        let timings = self.elections.timings();
        let status = DrillStatus {
            seconds_left: self.partition.time_left().as_secs_f64(),
            lease_duration_seconds: self.elections.longest_lease_duration().as_secs_f64(),
            renew_deadline_seconds: timings.renew_deadline().as_secs_f64(),
            recovery_deadline_seconds: match timings.recovery() {
                Recovery::Within(limit) => Some(limit.as_secs_f64()),
                Recovery::Off | Recovery::Unlimited => None,
            },
            is_in_recovery: self.recovery.as_ref().is_some_and(|it| it.is_under_way()),
            lists,
            writes,
            disconnects: self.elections.traffic.borrow().disconnects,
            failing_writes: self.observer.failed_writes.paths(),
        };
        server::json(StatusCode::OK, serde_json::json!(status).to_string() + "\n")
    }
}
