//! Keeps the number of a port's connections within its limit.

use std::sync::{Arc, Mutex};

use tokio::{task::JoinHandle, time::Instant};

use crate::support::sync::lock;

/// When a connection was accepted, or last brought a request.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<Instant>>);

impl Activity {
    pub(super) fn note_request(&self) {
        *lock(&self.0) = Instant::now();
    }

    fn last(&self) -> Instant {
        *lock(&self.0)
    }
}

#[derive(Default)]
pub(super) struct Connections(Vec<Connection>);

struct Connection {
    task: JoinHandle<()>,
    activity: Activity,
}

impl Connections {
    pub(super) fn spawn<F>(&mut self, serve: impl FnOnce(Activity) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        // Forget the closed ones only before the list would grow, so that accepting stays cheap.
        if self.0.len() == self.0.capacity() {
            self.forget_closed();
        }
        let activity = Activity(Arc::new(Mutex::new(Instant::now())));
        self.0.push(Connection { task: tokio::spawn(serve(activity.clone())), activity });
    }

    pub(super) fn has_reached(&mut self, limit: usize) -> bool {
        if self.0.len() >= limit {
            self.forget_closed();
        }
        self.0.len() >= limit
    }

    pub(super) async fn close_least_active(&mut self) {
        let least_active = (0..self.0.len()).min_by_key(|&index| self.0[index].activity.last());
        if let Some(index) = least_active {
            let task = self.0.swap_remove(index).task;
            task.abort();
            // Wait for its descriptor to be free. An error only says that the task was aborted.
            let _ = task.await;
        }
    }

    fn forget_closed(&mut self) {
        self.0.retain(|connection| !connection.task.is_finished());
    }
}
