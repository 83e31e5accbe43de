//! Runs a program's long-lived tasks, so that the program can exit if one of them panics.

use std::{convert::Infallible, panic::AssertUnwindSafe};

use futures::FutureExt;
use tokio::task::JoinSet;

#[derive(Debug, thiserror::Error)]
#[error("{0} has crashed; this is a bug in writegate")]
pub(crate) struct Crashed(pub(crate) &'static str);

/// Dropping it stops the tasks.
#[derive(Default)]
pub(crate) struct Supervisor(JoinSet<Crashed>);

impl Supervisor {
    /// The type of `task` says that it cannot return, so it can only end by panicking.
    pub(crate) fn spawn(
        &mut self,
        name: &'static str,
        task: impl Future<Output = Infallible> + Send + 'static,
    ) {
        self.0.spawn(async move {
            let Err(_panic) = AssertUnwindSafe(task).catch_unwind().await;
            Crashed(name)
        });
    }

    /// Waits until a task has crashed. Cancel safe.
    pub(crate) async fn crashed(&mut self) -> Crashed {
        match self.0.join_next().await {
            Some(ended) => ended.unwrap_or(Crashed("a task")),
            None => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_is_reported_with_the_name_of_its_task() {
        let mut supervisor = Supervisor::default();
        supervisor.spawn("the first", std::future::pending());
        supervisor.spawn("the second", async { panic!("planted") });
        assert_eq!(supervisor.crashed().await.0, "the second");
    }
}
