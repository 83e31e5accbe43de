//! How often a container has restarted, and whether a lost election was the cause. The kubelet keeps
//! the exit state and the log of only the last restart in each pod.

use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};
use kube::{Api, Client, ResourceExt, api::LogParams};
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use crate::fleet::cluster::describe;

const CONCURRENT_LOGS: usize = 32;
/// For all logs together, so that kubelets which do not answer cannot hold the survey up.
const LOG_TIME: Duration = Duration::from_secs(5);
/// Many controllers log a line for each of their parts as they stop.
const LAST_LINES: i64 = 50;
const MAX_LOG_BYTES: i64 = 256 << 10;
/// What client-go logs when it gives up, in lower case.
const FAILED_RENEWAL: &str = "failed to renew lease";
/// What programs log when they have lost their election. Many log the same when they are told to shut down.
const STOPPED_LEADING: [&str; 5] = [
    "leaderelection lost",
    "leader election lost",
    "stopped leading",
    "lost leader",
    "leadership lost",
];
/// The exit codes of a process that SIGKILL or SIGTERM has ended.
const KILLED: [i32; 2] = [128 + 9, 128 + 15];

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Restarts {
    #[serde(rename = "restarts")]
    pub(super) total: u64,
    #[serde(rename = "examinedRestarts")]
    pub(super) examined: u64,
    /// Among those that were examined.
    pub(super) lost_elections: u64,
}

/// Returns one result for each of `containers`, which is given by its replicas and its name.
pub(super) async fn examine<'a>(
    client: &Client,
    containers: impl Iterator<Item = (&'a [&'a Pod], &'a str)>,
    notes: &mut Vec<String>,
) -> Vec<Restarts> {
    let (mut all, mut exits) = (Vec::new(), Vec::new());
    for (index, (replicas, container)) in containers.enumerate() {
        let mut restarts = Restarts::default();
        for (pod, status) in replicas.iter().filter_map(|&it| Some((it, status_of(it, container)?)))
        {
            restarts.total += u64::from(status.restart_count.unsigned_abs());
            let exit = status.last_state.as_ref().and_then(|state| state.terminated.as_ref());
            exits.extend(exit.map(|exit| (index, pod, container, exit)));
        }
        all.push(restarts);
    }

    let deadline = Instant::now() + LOG_TIME;
    let examine_one = async |(index, pod, container, exit)| {
        let result = timeout_at(deadline, has_lost_election(client, pod, container, exit)).await;
        (index, result.unwrap_or_else(|_| Err(format!("it took more than {LOG_TIME:?}"))))
    };
    let mut results = stream::iter(exits).map(examine_one).buffer_unordered(CONCURRENT_LOGS);
    let mut problems = Vec::new();
    while let Some((index, result)) = results.next().await {
        match result {
            Ok(has_lost) => {
                all[index].examined += 1;
                all[index].lost_elections += u64::from(has_lost);
            }
            Err(problem) => problems.push(problem),
        }
    }
    if let Some(first) = problems.first() {
        let count = problems.len();
        notes
            .push(format!("restarts whose log could not be read: {count}; for the first, {first}"));
    }
    all
}

fn status_of<'a>(pod: &'a Pod, container: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|it| it.name == container)
}

async fn has_lost_election(
    client: &Client,
    pod: &Pod,
    container: &str,
    exit: &ContainerStateTerminated,
) -> Result<bool, String> {
    // A process that was killed has not chosen to exit.
    if exit.reason.as_deref() == Some("OOMKilled") || KILLED.contains(&exit.exit_code) {
        return Ok(false);
    }
    if exit.message.as_deref().is_some_and(|text| shows_lost_election(text, exit)) {
        return Ok(true);
    }
    let parameters = LogParams {
        container: Some(container.to_owned()),
        previous: true,
        tail_lines: Some(LAST_LINES),
        limit_bytes: Some(MAX_LOG_BYTES),
        ..LogParams::default()
    };
    let pods: Api<Pod> = Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let log = pods.logs(&pod.name_any(), &parameters).await.map_err(|error| describe(&error))?;
    Ok(shows_lost_election(&log, exit))
}

fn shows_lost_election(text: &str, exit: &ContainerStateTerminated) -> bool {
    let text = text.to_lowercase();
    // A shutdown cancels the renewal that is in flight.
    let has_given_up = |line: &str| line.contains(FAILED_RENEWAL) && !line.contains("canceled");
    let has_stopped_leading = STOPPED_LEADING.iter().any(|sign| text.contains(sign));
    text.lines().any(has_given_up) || (has_stopped_leading && exit.exit_code != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shutdown_is_no_lost_election() {
        let shutdown = r#"error received after stop sequence was engaged: "leader election lost""#;
        for (log, exit_code, has_lost) in [
            (shutdown, 0, false),
            ("failed to renew lease a/b: context canceled\nstopped leading", 0, false),
            ("Failed to renew lease a/b: context deadline exceeded\nstopped leading", 0, true),
            ("problem running manager: leader election lost", 1, true),
            ("panic: index out of range", 2, false),
        ] {
            let exit = ContainerStateTerminated { exit_code, ..Default::default() };
            assert_eq!(shows_lost_election(log, &exit), has_lost, "{log}");
        }
    }
}
