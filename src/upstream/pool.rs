//! Connections for one kind of traffic. Pools share none, so that none can starve another.
//!
//! Unlike hyper-util's pool, this one never sends a request twice, and it opens another HTTP/2
//! connection when the streams run out, as they do under a large controller's watches.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::FutureExt;
use tokio::{
    sync::{Notify, SetOnce},
    time::Instant,
};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{
    AuthenticateAs, DialError, SocketPolicy, Stream, Upstream, Windows,
    connection::{Connection, ConnectionSpec},
    dial::DialFailure,
};
use crate::support::sync::lock;

/// Spare connections are closed after this.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Pool {
    pub(super) upstream: Arc<Upstream>,
    pub(super) authenticate_as: AuthenticateAs,
    windows: Windows,
    /// In order of preference.
    connections: Mutex<Vec<Arc<Connection>>>,
    /// Requests that find no room queue for this lock, so that together they make one connection.
    dial: tokio::sync::Mutex<Option<Dial>>,
    replacement_added: Notify,
    wanted: SetOnce<()>,
    /// Whoever sends a read holds a token of this, from before its dial to the end of its answer.
    pub(crate) open_reads: TaskTracker,
}

/// A dial that is in progress, or that has failed.
struct Dial {
    policy: SocketPolicy,
    state: DialState,
}

enum DialState {
    /// A task of its own, so that a slow dial goes on when the request that began it gives up.
    InProgress(AbortOnDropHandle<Result<Arc<Connection>, DialFailure>>),
    Failed(DialFailure),
}

impl Pool {
    pub(crate) fn new(
        upstream: Arc<Upstream>,
        authenticate_as: AuthenticateAs,
        windows: Windows,
    ) -> Self {
        Self {
            upstream,
            authenticate_as,
            windows,
            connections: Mutex::default(),
            dial: Default::default(),
            replacement_added: Notify::new(),
            wanted: SetOnce::new(),
            open_reads: TaskTracker::new(),
        }
    }

    /// Finds room on a connection that has `policy`, or makes a new one. Cancel safe.
    pub(crate) async fn stream(&self, policy: &SocketPolicy) -> Result<Stream, DialError> {
        self.expect_requests();
        match self.reserve(policy) {
            Some(stream) => Ok(stream),
            None => Box::pin(self.wait_for_stream(policy)).await,
        }
    }

    /// Makes a connection that is for one upgrade alone. Cancel safe.
    pub(crate) async fn tunnel(&self, policy: &SocketPolicy) -> Result<Stream, DialError> {
        let spec = ConnectionSpec { is_tunnel: true, ..self.spec(policy) };
        Ok(spec.dial().await?.take_stream())
    }

    /// Sends no more requests on the connections that may have been reset together with another
    /// connection of this process. Their open requests go on.
    pub(crate) fn drop_possibly_reset(&self) {
        if let Some(reset_at) = self.upstream.last_reset.at() {
            lock(&self.connections).retain(|connection| connection.has_worked_since(reset_at));
        }
    }

    /// Begins to dial if there is no connection, so that the first request need not wait for one.
    pub(crate) fn connect_ahead(&self, policy: &SocketPolicy) {
        if self.usable(policy).is_empty() {
            // The dial goes on when this future is dropped.
            let _ = self.stream(policy).now_or_never();
        }
    }

    /// From now on, the pool's health checks keep a connection ready.
    pub(crate) fn expect_requests(&self) {
        if !self.wanted.initialized() {
            let _ = self.wanted.set(());
        }
    }

    pub(super) async fn wait_until_wanted(&self) {
        self.wanted.wait().await;
    }

    pub(super) fn spec(&self, policy: &SocketPolicy) -> ConnectionSpec {
        ConnectionSpec {
            upstream: self.upstream.clone(),
            authenticate_as: self.authenticate_as,
            windows: self.windows,
            policy: policy.clone(),
            is_tunnel: false,
        }
    }

    /// Waits until a health check has added a connection in place of one that failed.
    pub(crate) async fn replaced(&self) {
        self.replacement_added.notified().await;
    }

    /// The connections that take new requests under `policy`, in order of preference.
    pub(super) fn usable(&self, policy: &SocketPolicy) -> Vec<Arc<Connection>> {
        let connections = self.pruned();
        connections.iter().filter(|connection| connection.serves(policy)).cloned().collect()
    }

    /// The connections that take no more requests, and whose earlier ones may be stalled on a
    /// broken apiserver.
    pub(super) fn closed_while_suspect(&self, policy: &SocketPolicy) -> Vec<Arc<Connection>> {
        let mut connections = self.pruned().clone();
        connections.retain(|other| {
            other.spec.policy == *policy && other.is_draining() && other.is_suspect()
        });
        connections
    }

    /// Adds a connection that has passed a health check, ahead of all others.
    pub(super) fn add_replacement(&self, connection: Arc<Connection>) {
        lock(&self.connections).insert(0, connection);
        self.replacement_added.notify_waiters();
    }

    fn reserve(&self, policy: &SocketPolicy) -> Option<Stream> {
        let connections = self.pruned();
        let matching = || connections.iter().filter(|connection| connection.serves(policy));
        let healthy = matching().filter(|connection| !connection.is_suspect());
        let suspect = matching().filter(|connection| connection.is_suspect());
        healthy.chain(suspect).find_map(Connection::reserve)
    }

    /// Locks the list, and drops from it the connections that are closed, outdated or spare.
    ///
    /// One that the server has closed stays while it has requests, so that a health check can
    /// retire it if it is suspect. The GOAWAY may arrive before the 401 that makes it so.
    fn pruned(&self) -> std::sync::MutexGuard<'_, Vec<Arc<Connection>>> {
        let tls = self.upstream.credentials().tls.clone();
        let mut connections = lock(&self.connections);
        connections.retain(|connection| connection.is_usable(&tls) || connection.is_draining());
        let preferred = connections.iter().find(|connection| !connection.is_closed());
        let preferred = preferred.map(|connection| connection.generation);
        connections.retain(|other| {
            Some(other.generation) == preferred || !other.is_idle_for(IDLE_TIMEOUT)
        });
        connections
    }

    async fn wait_for_stream(&self, policy: &SocketPolicy) -> Result<Stream, DialError> {
        let queued = Instant::now();
        let mut dial = self.dial.lock().await;
        if dial.as_ref().is_some_and(|dial| dial.policy != *policy) {
            *dial = None;
        }
        loop {
            if let Some(stream) = self.reserve(policy) {
                return Ok(stream);
            }
            match dial.as_mut().map(|dial| &mut dial.state) {
                Some(DialState::Failed(failure)) if failure.at > queued => {
                    return Err(failure.error.clone());
                }
                Some(DialState::InProgress(task)) => {
                    let result = tokio::select! {
                        result = task => result.unwrap_or_else(|crash| Err(DialError::new(&crash).into())),
                        () = self.replaced() => continue,
                    };
                    *dial = None;
                    match result {
                        Ok(connection) => return Ok(self.add(connection)),
                        Err(failure) => {
                            let state = DialState::Failed(failure);
                            *dial = Some(Dial { policy: policy.clone(), state });
                        }
                    }
                }
                // Each HTTP/1.1 request needs a connection to itself, so these dial side by side.
                _ if self.usable(policy).iter().any(|connection| connection.is_http1()) => {
                    drop(dial);
                    return Ok(self.add(self.spec(policy).dial().await?));
                }
                _ => *dial = Some(self.begin_dial(policy)),
            }
        }
    }

    fn begin_dial(&self, policy: &SocketPolicy) -> Dial {
        let spec = self.spec(policy);
        let task = tokio::spawn(async move { Ok(spec.dial().await?) });
        Dial { policy: policy.clone(), state: DialState::InProgress(AbortOnDropHandle::new(task)) }
    }

    /// Adds a new connection, and returns its first stream.
    fn add(&self, connection: Arc<Connection>) -> Stream {
        let stream = connection.take_stream();
        lock(&self.connections).push(connection);
        stream
    }
}
