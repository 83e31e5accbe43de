//! A wait that leaves the processor to the clusters. Dozens of them are under way at once.

use std::time::Duration;

use tokio::time::sleep;

pub(crate) const POLL_PERIOD: Duration = Duration::from_millis(300);

/// Like [`lab::until`], but polls less often.
pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            sleep(POLL_PERIOD).await;
        }
    };
    lab::within(what, poll).await;
}
