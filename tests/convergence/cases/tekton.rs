//! TaskRuns for Tekton. One that has failed is never tried again. No kubelet runs their pods, so a
//! TaskRun goes on until a case ends it.

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::{
    case::{Case, Observation, TIMER_SECONDS},
    controller::{Controller, TASK_RUN, TektonLease},
    objects::{Kind, Namespace, POD, condition, find, numbered, presence, seconds_since_start},
    wait::until,
};

const SERVICE_ACCOUNT: Kind = Kind::new("v1", "ServiceAccount");
const RUNNING: &str = "running";

/// Tekton is creating the pods of new TaskRuns.
pub(crate) struct Backlog {
    pub(crate) task_runs: usize,
    pub(crate) lease: TektonLease,
}

#[async_trait(?Send)]
impl Case for Backlog {
    fn name(&self) -> &'static str {
        "task-runs"
    }

    fn controller(&self) -> Controller {
        Controller::Tekton(self.lease)
    }

    async fn prepare(&self, namespace: &Namespace) {
        start_task_runs(namespace, &["first"]).await;
    }

    async fn start_backlog(&self, namespace: &Namespace) {
        namespace.create_each(TASK_RUN, &numbered("backlog", self.task_runs), task_run()).await;
    }

    async fn share_done(&self, namespace: &Namespace) -> Option<f64> {
        let pods = namespace.count(POD, "tekton.dev/taskRun!=first").await;
        Some(pods as f64 / self.task_runs as f64)
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let objects = Objects::list(namespace).await;
        let names = numbered("backlog", self.task_runs);
        names.iter().flat_map(|name| objects.observe(name, RUNNING, "present")).collect()
    }
}

/// TaskRuns end in each possible way around the outage. Tekton deletes the pods of some.
pub(crate) struct Endings;

const CANCELLED_BEFORE: &str = "cancelled-before";
const CANCELLED_MEANWHILE: &str = "cancelled-meanwhile";
const SUCCEEDS_MEANWHILE: &str = "succeeds-meanwhile";
const TIMES_OUT: &str = "times-out";

#[async_trait(?Send)]
impl Case for Endings {
    fn name(&self) -> &'static str {
        "task-run-endings"
    }

    fn controller(&self) -> Controller {
        Controller::Tekton(TektonLease::Short)
    }

    async fn prepare(&self, namespace: &Namespace) {
        let names = [CANCELLED_BEFORE, CANCELLED_MEANWHILE, SUCCEEDS_MEANWHILE, TIMES_OUT];
        start_task_runs(namespace, &names).await;
    }

    async fn set_timers(&self, namespace: &Namespace) {
        let task_run = namespace.get(TASK_RUN, TIMES_OUT).await;
        let timeout = format!("{}s", seconds_since_start(&task_run) + TIMER_SECONDS);
        namespace.patch(TASK_RUN, TIMES_OUT, json!({"spec": {"timeout": timeout}})).await;
    }

    async fn start_backlog(&self, namespace: &Namespace) {
        cancel(namespace, CANCELLED_BEFORE).await;
    }

    async fn change_objects(&self, namespace: &Namespace) {
        cancel(namespace, CANCELLED_MEANWHILE).await;
        let pod = pod_name(SUCCEEDS_MEANWHILE);
        namespace.patch_status(POD, &pod, json!({"phase": "Succeeded"})).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let objects = Objects::list(namespace).await;
        let expected = [
            (CANCELLED_BEFORE, "TaskRunCancelled", "absent"),
            (CANCELLED_MEANWHILE, "TaskRunCancelled", "absent"),
            (SUCCEEDS_MEANWHILE, "Succeeded", "present"),
            (TIMES_OUT, "TaskRunTimeout", "absent"),
        ];
        expected
            .into_iter()
            .flat_map(|(name, state, pod)| objects.observe(name, state, pod))
            .collect()
    }
}

struct Objects {
    task_runs: Vec<Value>,
    pods: Vec<Value>,
}

impl Objects {
    async fn list(namespace: &Namespace) -> Self {
        Self { task_runs: namespace.list(TASK_RUN, "").await, pods: namespace.list(POD, "").await }
    }

    fn observe(&self, name: &str, expected_state: &str, expected_pod: &str) -> [Observation; 2] {
        let state = state_of(find(&self.task_runs, name));
        let pod = presence(find(&self.pods, &pod_name(name)));
        [
            Observation::new(&format!("TaskRun {name}"), expected_state, state),
            Observation::new(&format!("the pod of {name}"), expected_pod, pod),
        ]
    }
}

fn task_run() -> Value {
    // Tekton asks a registry for the entry point of a step that has no command.
    let step = json!({"name": "main", "image": "unused", "command": ["true"]});
    json!({"spec": {"serviceAccountName": "default", "timeout": "1h", "taskSpec": {"steps": [step]}}})
}

/// Creates the first TaskRuns of a namespace, and waits until they run.
async fn start_task_runs(namespace: &Namespace, names: &[&str]) {
    namespace.create(SERVICE_ACCOUNT, "default", json!({})).await;
    for name in names {
        namespace.create(TASK_RUN, name, task_run()).await;
        let runs = async || state_of(&namespace.get(TASK_RUN, name).await) == RUNNING;
        until(&format!("the TaskRun {name} runs"), runs).await;
    }
}

async fn cancel(namespace: &Namespace, name: &str) {
    namespace.patch(TASK_RUN, name, json!({"spec": {"status": "TaskRunCancelled"}})).await;
}

fn pod_name(task_run: &str) -> String {
    format!("{task_run}-pod")
}

/// The reason why the TaskRun has ended, or else whether it runs.
fn state_of(task_run: &Value) -> &str {
    let succeeded = condition(task_run, "Succeeded");
    let has_ended = succeeded["status"] == "True" || succeeded["status"] == "False";
    let has_pod = task_run["status"]["podName"].as_str().is_some_and(|name| !name.is_empty());
    if has_ended {
        succeeded["reason"].as_str().unwrap()
    } else if has_pod {
        RUNNING
    } else {
        "not started"
    }
}
