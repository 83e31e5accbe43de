//! One of a run's two controllers, with its own Lease, work and path to the apiservers.

use std::{
    cell::{Cell, OnceCell, RefCell},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use lab::{
    Balancer, Cluster, Fixture, Front, PacketFilter, Process, REJECTIONS, Sidecar,
    controllers::Work, http::Api,
};

use super::{
    Mode, client_log,
    crowd::Member,
    outcome::{Figures, Load},
    run::Timings,
};

/// How long a controller may take to reconcile, from when the waiting begins.
const RECONCILE_LIMIT: Duration = Duration::from_secs(75);

pub(super) struct Side<'a> {
    pub(super) fixture: Fixture<'a>,
    pub(super) balancer: Balancer,
    /// Acts on the packets between this side and its balancer.
    pub(super) packets: PacketFilter,
    /// Holds what the scenario measures itself; [`Self::figures`] adds the rest.
    pub(super) measured: RefCell<Figures>,
    /// ReplicaSets on one side and ReplicationControllers on the other. The same code reconciles
    /// both, and neither side can do the other's work.
    work: Work,
    /// `None` for stock.
    pub(super) mode: Option<Mode>,
    /// While this is set, a process that has exited is not restarted.
    pub(super) are_restarts_paused: Cell<bool>,
    controller: OnceCell<Process>,
    sidecar: OnceCell<Sidecar>,
    pub(super) crowd: OnceCell<Vec<Member>>,
    front: OnceCell<Front>,
    uncounted_load: Cell<Load>,
}

impl<'a> Side<'a> {
    pub(super) async fn stock(cluster: &'a Cluster) -> Self {
        Self::new(cluster, Work::ReplicationController).await
    }

    pub(super) async fn with_sidecar(cluster: &'a Cluster, mode: Mode) -> Self {
        Self { mode: Some(mode), ..Self::new(cluster, Work::ReplicaSet).await }
    }

    async fn new(cluster: &'a Cluster, work: Work) -> Self {
        let mut fixture = Fixture::on(cluster).await;
        // A token, unlike a client certificate, also passes through a mock in front of the apiserver.
        fixture.user = cluster.admin();
        let balancer = Balancer::to(cluster.address());
        Self {
            fixture,
            packets: PacketFilter::on(balancer.address().port()),
            balancer,
            measured: RefCell::default(),
            work,
            mode: None,
            are_restarts_paused: Cell::new(false),
            controller: OnceCell::new(),
            sidecar: OnceCell::new(),
            crowd: OnceCell::new(),
            front: OnceCell::new(),
            uncounted_load: Cell::default(),
        }
    }

    /// Starts the sidecar if this side has one, and returns the kubeconfig for the controller.
    pub(super) async fn start_sidecar(&self, timings: Timings) -> PathBuf {
        let (kubeconfig, sidecar) = self.launch_sidecar(&self.fixture.lease_name(), timings).await;
        if let Some(sidecar) = sidecar {
            self.sidecar.get_or_init(|| sidecar);
        }
        kubeconfig
    }

    pub(super) async fn launch_sidecar(
        &self,
        lease: &str,
        timings: Timings,
    ) -> (PathBuf, Option<Sidecar>) {
        let cluster = self.fixture.cluster;
        let mut kubeconfig = cluster.kubeconfig_json(&self.fixture.user, self.balancer.address());
        let by_name = format!("https://kubernetes:{}", self.balancer.address().port());
        kubeconfig["clusters"][0]["cluster"]["server"] = by_name.into();
        let kubeconfig = cluster.sandbox.write(lab::unique("kubeconfig"), kubeconfig.to_string());
        let Some(mode) = self.mode else { return (kubeconfig, None) };
        let mut command = cluster.sandbox.command(lab::writegate());
        command.args(["proxy", "--kubeconfig"]).arg(kubeconfig);
        if !mode.has_recovery {
            command.arg("--feature-gates=LeaderElectionRecovery=false");
        }
        if mode.names_lease {
            command.args(["--controller-lease", lease]).args(timings.flags());
        }
        let sidecar = Sidecar::launch(&cluster.sandbox, command).await;
        (sidecar.kubeconfig(), Some(sidecar))
    }

    /// The front between this side's balancer and the apiserver. The first call puts it there.
    pub(super) fn front(&self) -> &Front {
        self.front.get_or_init(|| {
            let front = Front::to(self.fixture.cluster);
            self.balancer.route_to(front.address());
            front
        })
    }

    /// Leaves what this side has sent so far out of its figures.
    pub(super) async fn begin_counting(&self) {
        self.uncounted_load.set(self.total_load().await);
    }

    pub(super) async fn load(&self) -> Load {
        self.total_load().await - self.uncounted_load.get()
    }

    /// Without a front, only the requests that were answered can be counted on both sides.
    async fn total_load(&self) -> Load {
        let requests = match (self.front.get(), self.sidecar.get(), self.controller.get()) {
            (Some(front), ..) => front.calls().len(),
            (_, Some(sidecar), Some(_)) => {
                sidecar.metric("writegate_upstream_latency_seconds_count").await as usize
            }
            (_, None, Some(controller)) => client_log::count(&controller.log()).answers,
            (_, _, None) => 0,
        };
        Load { requests, connections: self.balancer.connections() as usize }
    }

    /// Starts kube-controller-manager, behind the sidecar if this side has one.
    pub(super) async fn start(&self, timings: Timings, args: &[&str]) {
        let kubeconfig = self.start_sidecar(timings).await;
        let controller = format!("--controllers={:?}-controller", self.work).to_lowercase();
        let timings = timings.flags();
        let mut all_args = vec![controller.as_str(), "--kube-api-qps=200", "--kube-api-burst=200"];
        all_args.extend(timings.iter().map(String::as_str));
        all_args.extend(client_log::FLAGS);
        all_args.extend(args);
        self.controller.get_or_init(|| self.fixture.controller_manager(&kubeconfig, &all_args));
    }

    /// Another client in the controller's pod, which takes the controller's path.
    pub(super) fn client(&self) -> Api {
        let cluster = self.fixture.cluster;
        match self.sidecar.get() {
            Some(sidecar) => sidecar.api(),
            None => {
                Api::new(self.balancer.address(), &cluster.ca.pem.cert, Some(&cluster.admin_token))
            }
        }
    }

    /// Creates a piece of work, and returns its path.
    pub(super) async fn assign(&self) -> String {
        self.fixture.assign(self.work).await
    }

    /// Waits until the work at `paths` is done, and records the time from `since`.
    pub(super) async fn time_work(&self, paths: &[String], since: Instant) {
        let all_done = stream::iter(paths).for_each_concurrent(20, |path| self.fixture.done(path));
        self.time(all_done, since).await;
    }

    /// Waits for `done`, and records the time from `since`. A side that has already failed to
    /// reconcile is not waited for again.
    pub(super) async fn time(&self, done: impl Future<Output = ()>, since: Instant) {
        if self.measured.borrow().gave_up {
            return;
        }
        let timed_out = tokio::time::timeout(RECONCILE_LIMIT, Box::pin(done)).await.is_err();
        let mut measured = self.measured.borrow_mut();
        measured.time += since.elapsed();
        measured.gave_up |= timed_out;
    }

    /// Resets this side's connections and refuses new ones, until its packet filter is cleared.
    pub(super) fn refuse(&self) {
        self.packets.refuse_connections();
        self.balancer.reset_connections();
    }

    pub(super) fn restarts(&self) -> usize {
        self.measured.borrow().restarts
    }

    pub(super) fn processes(&self) -> impl Iterator<Item = &Process> {
        let members = self.members().iter();
        let sidecars = members.clone().flat_map(|member| &member.sidecar).chain(self.sidecar.get());
        let controllers = members.map(|member| &member.controller).chain(self.controller.get());
        controllers.chain(sidecars.map(|sidecar| &sidecar.process))
    }

    /// Restarts the controller or the sidecar if it has exited, as a kubelet would but at once.
    pub(super) fn restart_if_exited(&self) {
        for process in self.processes() {
            if !process.is_running() && !self.are_restarts_paused.get() {
                self.measured.borrow_mut().restarts += 1;
                process.restart();
            }
        }
    }

    pub(super) async fn figures(&self) -> Figures {
        let mut figures = *self.measured.borrow();
        figures.load = self.load().await;
        if let Some(controller) = self.controller.get() {
            if !figures.gave_up {
                let is_understood = async || client_log::is_understood(&controller.log());
                lab::until("the log shows a list and a write", is_understood).await;
            }
            let counts = client_log::count(&controller.log());
            figures.relists += counts.relists;
            figures.failed_writes += counts.failed_writes;
            figures.nodes_marked += counts.nodes_marked;
        }
        if let Some(sidecar) = self.sidecar.get() {
            figures.rejected_writes = sidecar.metric(REJECTIONS).await as usize;
        }
        figures
    }

    /// Copies this side's logs into the folder `to`.
    pub(super) fn save_logs(&self, to: &Path) {
        let name = if self.mode.is_some() { "controller-with-sidecar.log" } else { "stock.log" };
        let member = self.members().first();
        if let Some(controller) = self.controller.get().or(member.map(|member| &member.controller))
        {
            std::fs::write(to.join(name), controller.log()).unwrap();
        }
        if let Some(sidecar) =
            self.sidecar.get().or(member.and_then(|member| member.sidecar.as_ref()))
        {
            std::fs::write(to.join("sidecar.log"), sidecar.process.log()).unwrap();
        }
    }
}
