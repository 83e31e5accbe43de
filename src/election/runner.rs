//! A process's elections as a whole: one named Lease, or those that automatic mode adopts.

use std::{convert::Infallible, sync::Arc, time::Duration};

use prometheus::Registry;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    automatic::{Automatic, AutomaticConfig, AutomaticHandle},
    driver::{Context, ControllerTraffic, Driver, LeaseHandle, Mode, Stop},
    machine::{TermEnded, Timings},
};
use crate::{
    BoxError, gate::Gate, k8s::lease::LeaseName, support::state_dir::StateDir, upstream::Upstream,
};

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) leases: LeaseChoice,
    pub(crate) timings: Timings,
}

#[derive(Clone, Debug)]
pub(crate) enum LeaseChoice {
    Named(LeaseName, Mode),
    Automatic(AutomaticConfig),
}

/// Everything that the rest of the process may know of its elections.
#[derive(Clone)]
pub(crate) struct Elections {
    /// The gate that writes meet.
    pub(crate) gate: Gate,
    pub(crate) leases: Leases,
    pub(crate) traffic: watch::Sender<ControllerTraffic>,
    /// Changes each time that a term ends because etcd was restored.
    pub(crate) restores: watch::Receiver<()>,
    configured_timings: Timings,
}

#[derive(Clone)]
pub(crate) enum Leases {
    Named(LeaseHandle),
    Automatic(Arc<AutomaticHandle>),
}

impl Elections {
    /// The named Lease, or the adopted ones in the order of their names.
    pub(crate) fn all(&self) -> Vec<LeaseHandle> {
        match &self.leases {
            Leases::Named(lease) => vec![lease.clone()],
            Leases::Automatic(automatic) => automatic.adopted.borrow().values().cloned().collect(),
        }
    }

    /// A Lease that keeps the gate closed if there is one, and otherwise the first.
    pub(crate) fn decisive_lease(&self) -> Option<LeaseHandle> {
        match &self.leases {
            Leases::Named(lease) => Some(lease.clone()),
            Leases::Automatic(automatic) => {
                let adopted = automatic.adopted.borrow();
                let closed = adopted.values().find(|lease| !lease.gate.status().is_open());
                closed.or(adopted.values().next()).cloned()
            }
        }
    }

    pub(crate) fn automatic(&self) -> Option<&AutomaticHandle> {
        match &self.leases {
            Leases::Named(_) => None,
            Leases::Automatic(automatic) => Some(automatic),
        }
    }

    /// False with `--lease`, where the program has no elector and does not know whether it leads.
    pub(crate) fn are_the_controllers_own(&self) -> bool {
        !matches!(&self.leases, Leases::Named(lease) if lease.calls.is_none())
    }

    pub(crate) fn timings(&self) -> Timings {
        self.decisive_lease().map_or(self.configured_timings, |lease| lease.timings())
    }

    /// See [`Timings::retransmit_overrun`].
    pub(crate) fn retransmit_overrun(&self) -> Duration {
        match &self.leases {
            Leases::Named(lease) => lease.timings().retransmit_overrun(),
            // A socket may still be open when a Lease with the shortest timings is adopted.
            Leases::Automatic(_) => Timings::SHORTEST_RETRANSMIT_OVERRUN,
        }
    }

    /// Runs `work` whenever there is a Lease, and gives it one.
    pub(crate) async fn with_any_lease<F: Future<Output = Infallible>>(
        &self,
        mut work: impl FnMut(LeaseHandle) -> F,
    ) -> Infallible {
        match &self.leases {
            Leases::Named(lease) => work(lease.clone()).await,
            Leases::Automatic(automatic) => automatic.with_any_lease(work).await,
        }
    }

    #[cfg(test)]
    pub(crate) fn of(lease: LeaseHandle) -> Self {
        Self {
            gate: lease.gate.clone(),
            configured_timings: lease.timings(),
            leases: Leases::Named(lease),
            traffic: watch::Sender::default(),
            restores: watch::channel(()).1,
        }
    }
}

/// Elections that do not run yet.
pub(crate) struct Runner(Drivers);

enum Drivers {
    Named(Box<Driver>, Arc<Context>),
    Automatic(Automatic),
}

impl Runner {
    /// Reads the state folder, but sends nothing until [`Self::run`].
    pub(crate) fn new(
        config: Config,
        upstream: Arc<Upstream>,
        state_dir: StateDir,
        registry: &Registry,
    ) -> Result<(Self, Elections), BoxError> {
        let context = Arc::new(Context::new(config.timings, upstream, state_dir, registry)?);
        let (traffic, restores) = (context.traffic.clone(), context.restores.subscribe());
        let (drivers, gate, leases) = match config.leases {
            LeaseChoice::Named(name, mode) => {
                let (driver, lease) = Driver::for_named(name, mode, context.clone())?;
                (Drivers::Named(driver.into(), context), lease.gate.clone(), Leases::Named(lease))
            }
            LeaseChoice::Automatic(config) => {
                let (automatic, handle, gate) = Automatic::new(config, context)?;
                (Drivers::Automatic(automatic), gate, Leases::Automatic(handle))
            }
        };
        let configured_timings = config.timings;
        Ok((Self(drivers), Elections { gate, leases, traffic, restores, configured_timings }))
    }

    /// Runs until `shutdown`, or until a term ends and the process is to exit with it.
    pub(crate) async fn run(self, shutdown: CancellationToken) -> Result<(), TermEnded> {
        match self.0 {
            Drivers::Named(mut driver, context) => {
                let name = driver.name().clone();
                let stop = tokio::select! {
                    stop = driver.run(shutdown) => stop,
                    never = context.client.check_connection(&name) => match never {},
                };
                match stop {
                    Stop::Exit(result) => result,
                    Stop::AdoptionOver => Ok(()),
                }
            }
            Drivers::Automatic(automatic) => {
                automatic.run(shutdown).await;
                Ok(())
            }
        }
    }
}
