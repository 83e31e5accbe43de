//! Reads the watch of the nodes' Leases in batches.
//!
//! A large cluster has hundreds of heartbeats a second, and waking up for one costs more than
//! handling it. A runtime wakes whenever data arrives on any of its sockets. So this watch has a
//! thread of its own, which sleeps between two batches while the kernel buffers the events.
//!
//! A heartbeat that is seen late cannot make its node look dead, because the Lease is read from the
//! apiserver before a node is marked.

use std::{io, thread, time::Duration};

use futures::{StreamExt, stream};
use kube::runtime::watcher::Event;
use tokio::{sync::mpsc, time::timeout};
use tracing::error;

use crate::{
    nodes::{
        objects::Lease,
        watch::{self, Health, Watch},
    },
    support::telemetry::ErrorChain,
};

/// How long the thread sleeps once it has read all buffered events.
const BATCH_INTERVAL: Duration = Duration::from_millis(250);
/// If no event comes for this long, all that were buffered have been read.
const QUIET_TIME: Duration = Duration::from_millis(1);
const MAX_BATCH: usize = 256;

/// The stream ends only if the thread fails.
pub(super) fn watch(cluster: kube::Config) -> io::Result<Watch<Lease>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (sender, mut batches) = mpsc::channel(1);
    let read = async move {
        match kube::Client::try_from(cluster) {
            Ok(client) => send_batches(watch::leases(client, Health::default()), sender).await,
            Err(error) => error!(error = ErrorChain(&error).to_string(), "cannot watch Leases"),
        }
    };
    thread::Builder::new().name("heartbeats".to_owned()).spawn(move || runtime.block_on(read))?;
    Ok(stream::poll_fn(move |cx| batches.poll_recv(cx)).flat_map(stream::iter).boxed())
}

async fn send_batches(mut leases: Watch<Lease>, batches: mpsc::Sender<Vec<Event<Lease>>>) {
    while let Some(first) = leases.next().await {
        let mut batch = vec![first];
        while batch.len() < MAX_BATCH
            && let Ok(Some(event)) = timeout(QUIET_TIME, leases.next()).await
        {
            batch.push(event);
        }
        let is_listing = matches!(batch.last(), Some(Event::Init | Event::InitApply(_)));
        let has_backlog = is_listing || batch.len() == MAX_BATCH;
        if batches.send(batch).await.is_err() {
            return;
        }
        if !has_backlog {
            // This blocks the runtime on purpose. A timer would leave it waiting on the socket.
            thread::sleep(BATCH_INTERVAL);
        }
    }
}
