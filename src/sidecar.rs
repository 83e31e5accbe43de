//! `writegate proxy`: the proxy and the elections, joined by the gate.

mod admin;
mod leader_status;

use std::{io, sync::Arc, thread, time::Duration};

use prometheus::Registry;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use self::admin::Admin;
pub(crate) use self::leader_status::{LeaderStatus, LeaseStatus};
use crate::{
    BoxError,
    election::{
        elections::Leases,
        machine::TermEnded,
        runner::{self, LeaseChoice, Runner},
    },
    gate::Gate,
    proxy::{
        self, LocalLeases, Observer, Proxy, WriteGate, WritePolicy,
        frontend::{self, BoundFrontend, Frontend},
    },
    support::supervisor::{Crashed, Supervisor},
};

/// Time for the answers to held and cut writes to reach the controller before we exit.
const RESPONSE_FLUSH_TIME: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) elections: runner::Config,
    pub(crate) writes: WritePolicy,
    pub(crate) frontend: frontend::Config,
}

/// A sidecar whose ports are bound, but that neither serves nor campaigns yet.
pub(crate) struct Sidecar {
    frontend: BoundFrontend,
    proxy: Proxy,
    admin: Admin,
    gate: Gate,
    election: Runner,
    audit: bool,
}

impl Sidecar {
    /// Reads the kubeconfig and the state folder, and binds both ports. Sends nothing upstream.
    pub(crate) async fn bind(config: Config) -> Result<Self, BoxError> {
        let default_folder = match &config.elections.leases {
            LeaseChoice::Named(name, _) => format!("{}_{}", name.namespace, name.name),
            LeaseChoice::Automatic(_) => "automatic".to_owned(),
        };
        let frontend = Frontend::prepare(config.frontend, &default_folder).await?;
        let upstream = frontend.upstream.clone();
        let registry = Registry::new();
        let (election, elections) =
            Runner::new(config.elections, upstream.clone(), frontend.state_dir.clone(), &registry)?;

        let quiet_limit = 2 * elections.timings().lease_duration();
        let (local_leases, observer) = match &elections.leases {
            Leases::Named(lease) => {
                let local = lease.calls.clone().map(|c| LocalLeases::one(lease.name.clone(), c));
                let expected_lease = local.is_some().then(|| lease.name.clone());
                (local, Observer::new(expected_lease, quiet_limit))
            }
            Leases::Automatic(automatic) => {
                (Some(LocalLeases::adopted_by(automatic.clone())), Observer::automatic(quiet_limit))
            }
        };
        let observer = Arc::new(observer);
        let audit = config.writes.audit;
        let metrics = proxy::Metrics::new(&registry)?;
        let write_gate =
            WriteGate::new(elections.clone(), config.writes, upstream.clone(), &registry)?;
        let proxy = Proxy::new(proxy::Settings {
            upstream,
            local_token: frontend.token().to_owned(),
            write_gate: Some(write_gate),
            local_leases,
            observer: observer.clone(),
            metrics: metrics.clone(),
        });
        let gate = elections.gate.clone();
        let admin = Admin::new(elections, observer, metrics, audit, registry)?;
        Ok(Self { frontend: frontend.bind()?, proxy, admin, gate, election, audit })
    }

    /// Runs until the election has stopped, which `termination` asks it to do, or a task crashes.
    pub(crate) async fn serve(self, termination: impl Future<Output = ()>) -> Result<(), BoxError> {
        let mut supervisor = Supervisor::default();
        let admin = Arc::new(self.admin);
        let warnings = admin.clone();
        self.frontend.serve(
            self.proxy,
            move |request| admin.clone().handle(request),
            &mut supervisor,
        );
        supervisor.spawn("the gate's timer", self.gate.enforce_deadline());
        supervisor.spawn("the traffic warning", async move {
            warnings.warn_if_idle().await;
            std::future::pending().await
        });
        if self.audit {
            warn!("{}", admin::AUDIT_WARNING);
        }

        let shutdown = CancellationToken::new();
        let mut election = spawn_election(self.election, shutdown.clone())?;
        let mut termination = std::pin::pin!(termination);
        let result = loop {
            tokio::select! {
                () = &mut termination, if !shutdown.is_cancelled() => shutdown.cancel(),
                result = &mut election => break result.map_err(|_| Crashed("the election"))?,
                crashed = supervisor.crashed() => return Err(crashed.into()),
            }
        };
        tokio::time::sleep(RESPONSE_FLUSH_TIME).await;
        Ok(result?)
    }
}

/// Gives the election a thread of its own, so that no load on the proxy can delay a renewal.
fn spawn_election(
    election: Runner,
    shutdown: CancellationToken,
) -> io::Result<oneshot::Receiver<Result<(), TermEnded>>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("election".to_owned()).spawn(move || {
        let _ = sender.send(runtime.block_on(election.run(shutdown)));
    })?;
    Ok(receiver)
}
