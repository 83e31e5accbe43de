//! Two CronJobs that fall due in the outage. Only one of them may still start when it ends.

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::jobs::{JOB, job_spec};
use crate::{
    case::{Case, Observation, TIMER_SECONDS},
    controller::Controller,
    objects::{Kind, Namespace},
};

const CRON_JOB: Kind = Kind::new("batch/v1", "CronJob");
const STARTING_DEADLINE_SECONDS: u64 = 3;

pub(crate) struct StartingDeadline;

#[async_trait(?Send)]
impl Case for StartingDeadline {
    fn name(&self) -> &'static str {
        "starting-deadline"
    }

    fn controller(&self) -> Controller {
        Controller::Manager
    }

    async fn prepare(&self, namespace: &Namespace) {
        // The pod of this Job shows that the controller runs.
        namespace.create(JOB, "first", json!({"spec": job_spec(1)})).await;
        namespace.label_original_pods(1).await;
        // A schedule can name only whole minutes, so the run waits until one is a timer's length away.
        let second = Timestamp::now().as_second().unsigned_abs() % 60;
        sleep(Duration::from_secs((120 - TIMER_SECONDS - second) % 60)).await;
    }

    async fn set_timers(&self, namespace: &Namespace) {
        let mut with_deadline = due_next_minute("with-deadline");
        with_deadline["spec"]["startingDeadlineSeconds"] = STARTING_DEADLINE_SECONDS.into();
        namespace.create(CRON_JOB, "with-deadline", with_deadline).await;
        namespace.create(CRON_JOB, "without-deadline", due_next_minute("without-deadline")).await;
    }

    async fn observe(&self, namespace: &Namespace) -> Vec<Observation> {
        let mut observations = Vec::new();
        for (name, expected) in [("with-deadline", 0), ("without-deadline", 1)] {
            let jobs = namespace.count(JOB, &format!("cron-job={name}")).await;
            observations.push(Observation::new(&format!("Jobs of {name}"), expected, jobs));
        }
        observations
    }
}

fn due_next_minute(name: &str) -> Value {
    let minute = (Timestamp::now().as_second() / 60 + 1) % 60;
    json!({"spec": {
        "schedule": format!("{minute} * * * *"),
        "timeZone": "UTC",
        "jobTemplate": {"metadata": {"labels": {"cron-job": name}}, "spec": job_spec(1)},
    }})
}
