//! A Job whose `activeDeadlineSeconds` runs out in the outage.

use async_trait::async_trait;
use serde_json::{Value, json};

use crate::{
    case::{Case, Observation, TIMER_SECONDS},
    controller::Controller,
    objects::{Kind, Namespace, POD, condition, pod_spec, seconds_since_start},
    wait::until,
};

pub(super) const JOB: Kind = Kind::new("batch/v1", "Job");
const NAME: &str = "limited";
const PODS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Deadline {
    /// A user extends the deadline before it runs out.
    Extended,
    Exceeded,
}

#[async_trait(?Send)]
impl Case for Deadline {
    fn name(&self) -> &'static str {
        match self {
            Self::Extended => "deadline-extended",
            Self::Exceeded => "deadline-exceeded",
        }
    }

    fn controller(&self) -> Controller {
        Controller::Manager
    }

    async fn prepare(&self, namespace: &Namespace) {
        namespace.create(JOB, NAME, json!({"spec": job_spec(PODS)})).await;
        namespace.label_original_pods(PODS).await;
        let is_active = async || namespace.get(JOB, NAME).await["status"]["active"] == PODS;
        until("the Job is active", is_active).await;
    }

    async fn set_timers(&self, namespace: &Namespace) {
        let job = namespace.get(JOB, NAME).await;
        set_deadline(namespace, seconds_since_start(&job) + TIMER_SECONDS).await;
    }

    async fn cancel_timers(&self, namespace: &Namespace) {
        if *self == Self::Extended {
            set_deadline(namespace, 3600).await;
        }
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let job = namespace.get(JOB, NAME).await;
        // `FailureTarget` comes first, and cannot be undone. `Failed` follows when the pods are gone.
        let is_true = |condition_type: &&str| condition(&job, condition_type)["status"] == "True";
        let state = ["Failed", "FailureTarget"].into_iter().find(is_true).unwrap_or("running");
        let (expected_state, expected_pods) = match self {
            Self::Extended => ("running", PODS),
            Self::Exceeded => ("Failed", 0),
        };
        vec![
            Observation::new("the Job", expected_state, state),
            Observation::new(
                "original pods",
                expected_pods,
                namespace.count(POD, "original").await,
            ),
            Observation::new("pods", expected_pods, namespace.count(POD, "").await),
        ]
    }
}

pub(super) fn job_spec(pods: usize) -> Value {
    let mut pod = pod_spec();
    pod["restartPolicy"] = "Never".into();
    json!({"parallelism": pods, "template": {"spec": pod}})
}

async fn set_deadline(namespace: &Namespace, seconds: u64) {
    namespace.patch(JOB, NAME, json!({"spec": {"activeDeadlineSeconds": seconds}})).await;
}
