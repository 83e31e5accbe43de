//! One side of a run: a cluster of its own, whose controllers all have a sidecar or all have none.

use std::{
    cell::Cell,
    convert::Infallible,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use futures::future::join_all;
use lab::{Cluster, Process, Sidecar, within};
use tokio::time::sleep;

use crate::{
    case::{Case, Observation},
    controller::Controller,
    fault::Network,
    objects::{Namespace, finish_pod_deletions},
    plan::Plan,
    wait::POLL_PERIOD,
};

/// The fault begins at most this long after kube-controller-manager's timers are set. Any later, a
/// timer could fire before the stock controller has exited.
const LATEST_FAULT: Duration = Duration::from_secs(4);
/// Objects that have not changed for this long after the outage are taken to be stuck.
const STUCK_PERIOD: Duration = Duration::from_secs(75);
/// How long after the outage the objects may go on changing.
const CONVERGENCE_LIMIT: Duration = Duration::from_secs(300);
/// How long the objects must stay in their end state, so that a late delete is seen.
const STABLE_PERIOD: Duration = Duration::from_secs(5);
/// How often a controller that has exited is restarted. A kubelet would back off for longer.
const RESTART_PERIOD: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Setup {
    Stock,
    Sidecar,
}

pub(crate) struct Outcome {
    /// The last look at the objects. Each subject begins with its namespace.
    pub(crate) observations: Vec<Observation>,
    /// The share of each backlog that was done when the fault began.
    pub(crate) shares_done: Vec<f64>,
    pub(crate) restarts: usize,
}

pub(crate) struct Side<'a> {
    plan: &'a Plan,
    setup: Setup,
    controllers: Vec<RunningController>,
    cases: Vec<(&'a dyn Case, Namespace)>,
    network: Network,
    cluster: Cluster,
}

struct RunningController {
    controller: Controller,
    process: Process,
    sidecar: Option<Sidecar>,
    restarts: Cell<usize>,
}

impl<'a> Side<'a> {
    pub(crate) async fn start(plan: &'a Plan, setup: Setup) -> Self {
        let cluster = Cluster::start().await;
        let network = Network::to(&cluster);
        let mut controllers = Vec::new();
        for controller in plan.controllers() {
            controllers.push(RunningController::start(controller, setup, &cluster, &network).await);
        }
        let mut cases = Vec::new();
        for case in &plan.cases {
            cases.push((case.as_ref(), Namespace::new(&cluster.api(), case.name()).await));
        }
        Self { plan, setup, controllers, cases, network, cluster }
    }

    pub(crate) async fn run(&self) -> Outcome {
        tokio::select! {
            never = self.restart_whatever_exits() => match never {},
            outcome = self.follow_plan() => outcome,
        }
    }

    /// Copies the audit log and the logs of the controllers and sidecars into the folder `to`.
    pub(crate) fn save_logs(&self, to: &Path) {
        fs::create_dir_all(to).unwrap();
        fs::copy(self.cluster.sandbox.path("audit.log"), to.join("audit.log")).unwrap();
        for running in &self.controllers {
            let name = running.controller.name();
            fs::write(to.join(format!("{name}.log")), running.process.log()).unwrap();
            if let Some(sidecar) = &running.sidecar {
                fs::write(to.join(format!("{name}-sidecar.log")), sidecar.process.log()).unwrap();
            }
        }
    }

    async fn follow_plan(&self) -> Outcome {
        self.in_each_case(|case, namespace| case.prepare(namespace)).await;
        // client-go lists again after a watch that lasted under a second and brought no event.
        sleep(Duration::from_secs(1)).await;

        let timers_set = Instant::now();
        self.in_each_case(|case, namespace| case.set_timers(namespace)).await;
        // Nothing in the API shows that a controller has started a timer.
        sleep(Duration::from_millis(500)).await;
        self.in_each_case(|case, namespace| case.start_slow_backlog(namespace)).await;
        self.in_each_case(|case, namespace| case.start_backlog(namespace)).await;
        let shares_done =
            within("the backlogs are under way", self.wait_for_progress(timers_set)).await;

        self.go_through_outage().await;
        let observations = tokio::select! {
            never = self.keep_finishing_pod_deletions() => match never {},
            observations = self.wait_for_end_state() => observations,
        };
        let restarts = self.controllers.iter().map(|running| running.restarts.get()).sum();
        Outcome { observations, shares_done, restarts }
    }

    /// Waits until each backlog has come as far as the plan says, or one is near its end.
    async fn wait_for_progress(&self, timers_set: Instant) -> Vec<f64> {
        let has_manager = self.plan.controllers().contains(&Controller::Manager);
        loop {
            let shares = self.in_each_case(|case, namespace| case.share_done(namespace)).await;
            let shares: Vec<f64> = shares.into_iter().flatten().collect();
            let all_far_enough = shares.iter().all(|&share| share >= self.plan.share_done);
            let one_near_its_end = shares.iter().any(|&share| share >= 0.7);
            let cannot_wait = has_manager && timers_set.elapsed() >= LATEST_FAULT;
            if all_far_enough || one_near_its_end || cannot_wait {
                let work_is_left = shares.is_empty() || shares.iter().any(|&share| share < 1.0);
                assert!(work_is_left, "every backlog was done before the fault");
                return shares;
            }
            sleep(POLL_PERIOD).await;
        }
    }

    async fn go_through_outage(&self) {
        let fault = self.plan.fault;
        self.network.hold_traffic();
        self.in_each_case(|case, namespace| case.cancel_timers(namespace)).await;
        fault.begin(&self.cluster, &self.network);
        let outage = sleep(self.plan.outage);
        if fault.leaves_apiserver_working() {
            self.in_each_case(|case, namespace| case.change_objects(namespace)).await;
        }
        outage.await;
        if self.setup == Setup::Stock {
            self.controllers.iter().for_each(RunningController::assert_lost_its_lease);
        }
        fault.end(&self.cluster, &self.network).await;
        if !fault.leaves_apiserver_working() {
            self.in_each_case(|case, namespace| case.change_objects(namespace)).await;
        }
    }

    /// Returns the last observations, whether or not the objects have reached their end state.
    async fn wait_for_end_state(&self) -> Vec<Observation> {
        let start = Instant::now();
        let mut last_change = start;
        let mut previous = Vec::new();
        loop {
            let observations = self.observe().await;
            if observations != previous {
                last_change = Instant::now();
            }
            let all_are_right = observations.iter().all(Observation::is_right);
            let period = if all_are_right { STABLE_PERIOD } else { STUCK_PERIOD };
            if last_change.elapsed() >= period || start.elapsed() >= CONVERGENCE_LIMIT {
                return observations;
            }
            previous = observations;
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn observe(&self) -> Vec<Observation> {
        let mut all = Vec::new();
        for (case, namespace) in &self.cases {
            for mut observation in case.observe(namespace).await {
                observation.subject = format!("{}: {}", namespace.name, observation.subject);
                all.push(observation);
            }
        }
        for running in &self.controllers {
            all.extend(running.controller.observe_log(&running.process));
        }
        all
    }

    /// Runs one step of all cases at the same time.
    async fn in_each_case<'s, F: Future>(
        &'s self,
        step: impl Fn(&'s dyn Case, &'s Namespace) -> F,
    ) -> Vec<F::Output> {
        join_all(self.cases.iter().map(|(case, namespace)| step(*case, namespace))).await
    }

    async fn keep_finishing_pod_deletions(&self) -> Infallible {
        let api = self.cluster.api();
        loop {
            sleep(Duration::from_secs(5)).await;
            finish_pod_deletions(&api).await;
        }
    }

    async fn restart_whatever_exits(&self) -> Infallible {
        loop {
            sleep(RESTART_PERIOD).await;
            self.controllers.iter().for_each(RunningController::restart_if_exited);
        }
    }
}

impl RunningController {
    async fn start(
        controller: Controller,
        setup: Setup,
        cluster: &Cluster,
        network: &Network,
    ) -> Self {
        controller.install(cluster).await;
        let user = cluster.superuser_named(&format!("lab-{}", controller.name())).await;
        let mut kubeconfig = cluster.kubeconfig(&user, network.address());
        let mut sidecar = None;
        if setup == Setup::Sidecar {
            let mut command = cluster.sandbox.command(lab::writegate());
            command.args(["proxy", "--kubeconfig"]).arg(&kubeconfig);
            let started = Sidecar::launch(&cluster.sandbox, command).await;
            kubeconfig = started.kubeconfig();
            sidecar = Some(started);
        }
        let command = controller.command(cluster, &kubeconfig);
        let process = cluster.sandbox.spawn(controller.name(), command);
        Self { controller, process, sidecar, restarts: Cell::new(0) }
    }

    fn restart_if_exited(&self) {
        if let Some(sidecar) = &self.sidecar {
            assert!(sidecar.process.is_running(), "a sidecar has exited");
        }
        if !self.process.is_running() {
            self.restarts.set(self.restarts.get() + 1);
            self.process.restart();
        }
    }

    fn assert_lost_its_lease(&self) {
        if self.controller.exits_on_losing_its_lease() {
            let has_exited = self.restarts.get() > 0 || !self.process.is_running();
            assert!(has_exited, "the fault was too mild to make {} exit", self.controller.name());
        }
    }
}
