//! Stops a controller from taking up work while its sidecar's gate is closed.
//!
//! The sidecar rejects writes at a closed gate either way. Pausing saves a controller from failing
//! against it, and from the back-off that follows such failures.
//!
//! Here the gate counts as open only while the sidecar holds a Lease. A sidecar with no Lease flag
//! lets every replica write until its controller wins an election. So a program that has no
//! election of its own stays paused behind it, and needs a sidecar with `--lease`.
//!
//! Await [`Gate::opened`] first in the reconciler. With a concurrency limit, a kube-rs
//! `Controller` then stops dequeuing, while its watches and caches carry on.
//!
//! ```no_run
//! # async fn example() -> Result<(), writegate::pause::InvalidUrl> {
//! let gate = writegate::pause::Gate::connect("http://127.0.0.1:16444")?;
//! gate.opened().await;
//! # Ok(())
//! # }
//! ```

use std::time::Duration;

use http::{StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use serde::Deserialize;
use tokio::{sync::watch, time::timeout};
use tracing::warn;

use crate::{
    BoxError,
    support::{http_client, telemetry::LogThrottle},
};

/// Longer than the sidecar holds a long poll, so that only a stopped sidecar causes a timeout.
const POLL_TIMEOUT: Duration = Duration::from_secs(35);
const RETRY: Duration = Duration::from_millis(250);
/// A sidecar with no Lease flag keeps its gate open when its controller releases a Lease, so that
/// ends no long poll. An open gate is therefore also asked for its state this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// The address given to [`Gate::connect`] is not of the form `http://HOST:PORT`.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a sidecar's admin address; write it as http://127.0.0.1:16444")]
pub struct InvalidUrl(String);

/// A view of a sidecar's gate. Clones share one polling task, which ends with the last of them.
///
/// The gate counts as closed until the sidecar says otherwise, and whenever it cannot be reached.
#[derive(Clone, Debug)]
pub struct Gate(watch::Receiver<bool>);

impl Gate {
    /// Follows the sidecar whose `--admin-listen` address is `url`.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn connect(url: &str) -> Result<Self, InvalidUrl> {
        let invalid = || InvalidUrl(url.to_owned());
        let base: Uri = url.parse().map_err(|_| invalid())?;
        let (Some("http"), Some(authority), "/" | "/leader") =
            (base.scheme_str(), base.authority(), base.path())
        else {
            return Err(invalid());
        };
        let route = |query| {
            format!("http://{authority}/leader{query}").parse::<Uri>().map_err(|_| invalid())
        };
        let routes = Routes {
            at_once: route("")?,
            when_open: route("?wait=open")?,
            when_closed: route("?wait=closed")?,
        };
        let (sender, receiver) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = follow(&sender, &routes) => {}
            }
        });
        Ok(Self(receiver))
    }

    /// Whether the gate was open when the sidecar last answered. It may close at any moment.
    pub fn is_open(&self) -> bool {
        let is_polling = self.0.has_changed().is_ok();
        is_polling && *self.0.borrow()
    }

    /// Waits until the gate is open; returns at once if it is. Cancel safe.
    pub async fn opened(&self) {
        self.reaches(true).await;
    }

    /// Waits until the gate is closed; returns at once if it is. Cancel safe.
    pub async fn closed(&self) {
        self.reaches(false).await;
    }

    async fn reaches(&self, wanted_open: bool) {
        let mut changes = self.0.clone();
        let _ = changes.wait_for(|&open| open == wanted_open).await;
        let polling_has_ended = changes.has_changed().is_err();
        // The task that polls the sidecar has ended, so the gate counts as closed for good.
        if polling_has_ended && wanted_open {
            std::future::pending().await
        }
    }
}

/// The three forms of the sidecar's `/leader`.
struct Routes {
    at_once: Uri,
    when_open: Uri,
    when_closed: Uri,
}

/// What `/leader` says.
#[derive(PartialEq)]
enum Answer {
    Closed,
    OpenWithoutLease,
    Leading,
}

/// The part of the body of `/leader` that every release sends in this form.
#[derive(Deserialize)]
struct LeaseState {
    state: String,
    #[serde(default)]
    leases: Vec<LeaseState>,
}

impl LeaseState {
    fn is_leading(&self) -> bool {
        self.state == "leading" || self.leases.iter().any(Self::is_leading)
    }
}

/// Long-polls the sidecar for each change of its gate.
async fn follow(state: &watch::Sender<bool>, routes: &Routes) {
    let no_lease_log = LogThrottle::default();
    loop {
        let was_open = *state.borrow();
        let answer = if was_open {
            match timeout(RECHECK_INTERVAL, ask(&routes.when_closed)).await {
                Ok(answer) => answer,
                Err(_elapsed) => ask(&routes.at_once).await,
            }
        } else {
            ask(&routes.when_open).await
        };
        if answer == Answer::OpenWithoutLease && no_lease_log.count_if_due().is_some() {
            warn!(
                "paused, because the sidecar holds no Lease; if this program has no election of \
                 its own, give the sidecar --lease, or the pod the annotation writegate.io/lease"
            );
        }
        let is_open = answer == Answer::Leading;
        if is_open == was_open {
            tokio::time::sleep(RETRY).await;
        } else {
            state.send_replace(is_open);
        }
    }
}

/// Any failure counts as a closed gate.
async fn ask(url: &Uri) -> Answer {
    match timeout(POLL_TIMEOUT, read_answer(url)).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(_)) | Err(_) => Answer::Closed,
    }
}

async fn read_answer(url: &Uri) -> Result<Answer, BoxError> {
    let response = http_client::get(url.clone(), POLL_TIMEOUT).await?;
    if response.status() != StatusCode::OK {
        return Ok(Answer::Closed);
    }
    let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await?;
    let state: LeaseState = serde_json::from_slice(&body.to_bytes())?;
    Ok(if state.is_leading() { Answer::Leading } else { Answer::OpenWithoutLease })
}
