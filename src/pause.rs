//! Stops a controller from taking up work while its sidecar's gate is closed.
//!
//! A controller needs none of this to be safe: the sidecar rejects its writes either way. Pausing
//! saves it from failing against a closed gate, and from the back-off that follows such failures.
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
use tokio::sync::watch;

use crate::support::http_client;

/// Longer than the sidecar holds a long poll, so that only a stopped sidecar causes a timeout.
const POLL_TIMEOUT: Duration = Duration::from_secs(35);
const RETRY: Duration = Duration::from_millis(250);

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
        let until = |state| {
            format!("http://{authority}/leader?wait={state}").parse::<Uri>().map_err(|_| invalid())
        };
        let until_open = until("open")?;
        let until_closed = until("closed")?;
        let (sender, receiver) = watch::channel(false);
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = follow(&sender, until_open, until_closed) => {}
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

/// Long-polls the sidecar for each change of its gate.
async fn follow(state: &watch::Sender<bool>, until_open: Uri, until_closed: Uri) {
    loop {
        let was_open = *state.borrow();
        let url = if was_open { &until_closed } else { &until_open };
        let response = http_client::get(url.clone(), POLL_TIMEOUT).await;
        let open = response.is_ok_and(|response| response.status() == StatusCode::OK);
        if open == was_open {
            tokio::time::sleep(RETRY).await;
        } else {
            state.send_replace(open);
        }
    }
}
