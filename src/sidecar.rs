//! `writegate proxy`: the proxy and the elections, joined by the gate.

mod admin;
mod drill;
mod events;
mod freeze_metrics;
mod leader_status;
mod recoveries;
mod warnings;

use std::{net::SocketAddr, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use futures::future::Either;
use prometheus::Registry;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::{
    admin::Admin,
    drill::Drills,
    events::{EventSender, Recorder},
    recoveries::Recoveries,
    warnings::Warnings,
};
pub(crate) use self::{
    drill::{DrillStatus, MAX_DRILL},
    events::PodReference,
    leader_status::{LeaderStatus, LeaseStatus},
};
use crate::{
    BoxError,
    election::driver::{self, Driver},
    freeze::{self, Enforcement, FreezeControl, FreezerListener},
    gate::Gate,
    outside::{NewClients, PodLayout, RecoveryPolicy, RecoveryStatus, Watcher},
    proxy::{
        self, ExpectedElection, LocalLeases, Observer, Proxy, WriteGate, WritePolicy,
        frontend::{self, BoundFrontend, Frontend},
    },
    support::{state_dir::StateDir, supervisor::Supervisor},
    upstream::{Keepalive, Pool},
};

/// Time for the answers to held and cut writes to reach the controller before we exit.
const RESPONSE_FLUSH_TIME: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) elections: driver::Config,
    pub(crate) writes: WritePolicy,
    pub(crate) frontend: frontend::Config,
    /// The name of the state folder, if the user gives no path.
    pub(crate) default_folder: String,
    pub(crate) expected_election: ExpectedElection,
    /// False if the program may not have been started, or may be no controller. Its silence is then
    /// no cause for a warning.
    pub(crate) expects_traffic: bool,
    /// Where to record Events, if anywhere.
    pub(crate) pod: Option<PodReference>,
    /// `None` unless the sidecar was injected.
    pub(crate) pod_layout: Option<PodLayout>,
    pub(crate) recovery: RecoveryPolicy,
}

/// A sidecar whose ports are bound, but that neither serves nor campaigns yet.
pub(crate) struct Sidecar {
    frontend: BoundFrontend,
    proxy: Proxy,
    admin: Admin,
    drills: Drills,
    handle: SidecarHandle,
    election: Driver,
    freezer_listener: Option<FreezerListener>,
    warnings: Warnings,
    recoveries: Recoveries,
    event_sender: Option<EventSender>,
}

/// What `writegate run` needs of a sidecar while that serves.
#[derive(Clone)]
pub(crate) struct SidecarHandle {
    pub(crate) address: SocketAddr,
    pub(crate) state_dir: PathBuf,
    pub(crate) gate: Gate,
    pub(crate) freezer: Option<FreezeControl>,
}

impl Sidecar {
    /// Reads the kubeconfig and the state folder, and binds both ports. Sends nothing upstream.
    pub(crate) async fn bind(config: Config) -> Result<Self, BoxError> {
        let is_state_shared = config.frontend.shared_state;
        let frontend =
            Frontend::prepare(config.frontend, &config.default_folder, Keepalive::FOR_CONTROLLER)
                .await?;
        let state_dir = frontend.state_dir.clone();
        let freezer_listener = match config.elections.enforcement {
            Some(enforcement) => Some(prepare_freezer(&state_dir, enforcement, is_state_shared)?),
            None => None,
        };
        let upstream = frontend.upstream.clone();
        let registry = Registry::new();
        upstream.metrics.register(&registry)?;
        let shared_pool = Arc::new(Pool::shared(upstream.clone()));
        let event_sender = config.pod.map(|pod| EventSender { pod, pool: shared_pool.clone() });
        let recovery = RecoveryStatus::at_start(config.recovery, config.pod_layout.is_some());
        let recovery = watch::Sender::new(recovery);
        let (election, elections) = Driver::new(
            config.elections,
            shared_pool.clone(),
            state_dir.clone(),
            recovery.subscribe(),
            &registry,
        )?;

        let quiet_limit = if config.expects_traffic {
            2 * elections.timings().lease_duration()
        } else {
            Duration::MAX
        };
        let has_calls = config.expected_election != ExpectedElection::None;
        let local_leases = has_calls.then(|| LocalLeases::of(elections.clone()));
        let observer = Arc::new(Observer::new(config.expected_election, quiet_limit));
        let audit = config.writes.audit;
        let metrics = proxy::Metrics::new(&registry)?;
        let write_gate =
            WriteGate::new(elections.clone(), config.writes, upstream.clone(), &registry)?;
        let new_clients = Arc::new(NewClients::default());
        let proxy = Proxy::new(proxy::Settings {
            shared_pool,
            new_clients: new_clients.clone(),
            local_token: frontend.token().to_owned(),
            write_gate: Some(write_gate),
            local_leases,
            observer: observer.clone(),
            metrics: metrics.clone(),
        });
        let drills = Drills {
            partition: upstream.partition().clone(),
            local_token: frontend.token().to_owned(),
            observer: observer.clone(),
            elections: elections.clone(),
            recovery: proxy.recovery.clone(),
        };
        let frontend = frontend.bind()?;
        let handle = SidecarHandle {
            address: frontend.address(),
            state_dir: state_dir.folder().to_owned(),
            gate: elections.gate.clone(),
            freezer: elections.freezer.clone(),
        };
        if config.recovery == RecoveryPolicy::Detect {
            let watcher = Watcher {
                proxy: frontend.address(),
                admin_port: frontend.admin_port(),
                pod: config.pod_layout,
                upstream,
                gate: elections.gate.clone(),
                state_dir,
                status: recovery,
                new_clients,
            };
            watcher.start()?;
        }
        let recoveries = Recoveries::new(elections.gate.clone(), &registry)?;
        let warnings = Warnings { elections, observer, traffic: metrics, audit };
        let admin = Admin::new(warnings.clone(), registry)?;
        Ok(Self {
            frontend,
            proxy,
            admin,
            drills,
            handle,
            election,
            freezer_listener,
            warnings,
            recoveries,
            event_sender,
        })
    }

    pub(crate) fn handle(&self) -> SidecarHandle {
        self.handle.clone()
    }

    /// Runs until the election has stopped, which `termination` asks it to do, or a task crashes.
    pub(crate) async fn serve(self, termination: impl Future<Output = ()>) -> Result<(), BoxError> {
        let mut supervisor = Supervisor::default();
        let admin = Arc::new(self.admin);
        let drills = Arc::new(self.drills);
        let admin_routes = move |request: http::Request<_>| match request.uri().path() {
            "/drill" => Either::Left(std::future::ready(drills.handle(&request))),
            _ => Either::Right(admin.clone().handle(request)),
        };
        self.frontend.serve(self.proxy, admin_routes, &mut supervisor);
        supervisor.spawn("the gate's timer", self.handle.gate.enforce_deadline());
        if let Some((listener, freezer)) = self.freezer_listener.zip(self.handle.freezer) {
            supervisor.spawn("the connection to the freezer", listener.serve(freezer));
        }
        spawn_reporting(self.warnings, self.recoveries, self.event_sender, &mut supervisor);

        let shutdown = CancellationToken::new();
        let mut election = pin!(self.election.run(shutdown.clone()));
        let mut termination = pin!(termination);
        let result = loop {
            tokio::select! {
                () = &mut termination, if !shutdown.is_cancelled() => shutdown.cancel(),
                result = &mut election => break result,
                crashed = supervisor.crashed() => return Err(crashed.into()),
            }
        };
        tokio::time::sleep(RESPONSE_FLUSH_TIME).await;
        Ok(result?)
    }
}

/// Starts the tasks that only listen: to time recoveries, log warnings and record Events.
fn spawn_reporting(
    warnings: Warnings,
    recoveries: Recoveries,
    event_sender: Option<EventSender>,
    supervisor: &mut Supervisor,
) {
    let (events, queue) = Recorder::new();
    supervisor.spawn("the timing of recoveries", recoveries.observe(events.clone()));
    let recovery = warnings.elections.recovery.clone();
    supervisor
        .spawn("the notice that recovery is off", events.clone().record_recovery_off(recovery));
    if let Some(sender) = event_sender {
        let ended_terms = warnings.elections.ended_terms.subscribe();
        supervisor.spawn("the Events for terms", events.clone().record_ended_terms(ended_terms));
        let causes = warnings.elections.restart_causes.subscribe();
        supervisor.spawn("the Events for restarts", events.clone().record_restart_causes(causes));
        supervisor.spawn("the Events for warnings", events.record_warnings(warnings.clone()));
        supervisor.spawn("the sending of Events", sender.run(queue));
    }
    supervisor.spawn("the logging of warnings", async move {
        warnings.log_at_start().await;
        std::future::pending().await
    });
}

/// In a pod, the controller's container runs the freezer from the shared state folder.
fn prepare_freezer(
    state_dir: &StateDir,
    enforcement: Enforcement,
    is_state_shared: bool,
) -> Result<FreezerListener, BoxError> {
    if is_state_shared && enforcement == Enforcement::Freeze {
        state_dir.copy_own_binary(freeze::BINARY)?;
    }
    let folder = state_dir.folder();
    let listener = FreezerListener::bind(folder, is_state_shared).map_err(|error| {
        format!("cannot make a socket in {folder:?} ({error}); choose another --state-dir")
    });
    Ok(listener?)
}
