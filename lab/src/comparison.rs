//! Stock kube-controller-managers set side by side, for the demo and the benchmarks.

use std::{cell::Cell, convert::Infallible, time::Duration};

use super::{Fixture, Link, Process, Sidecar, controllers::Work};

/// How a controller manager is run. A sidecar always has its default timings.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Stock,
    /// With the long timings that OpenShift uses.
    LongTimings,
    /// Behind `--controller-lease`, with its own election on.
    ControllerLease,
    /// Behind `--lease`, with `--leader-elect=false`.
    SidecarLease,
}

pub struct ComparedManager<'a> {
    pub setup: Setup,
    pub fixture: Fixture<'a>,
    /// The manager runs only the controller for this kind, so that several can share a cluster.
    pub work: Work,
    pub link: Link,
    pub manager: Process,
    pub sidecar: Option<Sidecar>,
    pub restarts: Cell<u32>,
}

impl Setup {
    pub fn title(self) -> &'static str {
        match self {
            Self::Stock => "stock",
            Self::LongTimings => "137s/107s/26s",
            Self::ControllerLease => "--controller-lease",
            Self::SidecarLease => "--lease",
        }
    }
}

impl<'a> ComparedManager<'a> {
    pub async fn start(
        fixture: Fixture<'a>,
        setup: Setup,
        work: Work,
        sidecar_args: &[&str],
    ) -> Self {
        let cluster = fixture.cluster;
        let link = cluster.link();
        let mut kubeconfig = cluster.kubeconfig(&fixture.user, link.address());
        let mut sidecar = None;
        if let Setup::ControllerLease | Setup::SidecarLease = setup {
            let mut command = cluster.sandbox.command(super::writegate());
            command.args(["proxy", setup.title(), &fixture.lease_name()]).args(sidecar_args);
            command.arg("--kubeconfig").arg(&kubeconfig);
            let started = Sidecar::launch(&cluster.sandbox, command).await;
            kubeconfig = started.kubeconfig();
            sidecar = Some(started);
        }
        let controllers = format!("--controllers={work:?}-controller").to_lowercase();
        let election: &[&str] = match setup {
            Setup::Stock | Setup::ControllerLease => &[],
            Setup::SidecarLease => &["--leader-elect=false"],
            Setup::LongTimings => &[
                "--leader-elect-lease-duration=137s",
                "--leader-elect-renew-deadline=107s",
                "--leader-elect-retry-period=26s",
            ],
        };
        let manager =
            fixture.controller_manager(&kubeconfig, &[election, &[&controllers]].concat());
        Self { setup, fixture, work, link, manager, sidecar, restarts: Cell::new(0) }
    }

    pub fn lists(&self) -> usize {
        self.fixture.cluster.lists(&self.fixture.user.name)
    }

    /// Restarts whichever exits, as the kubelet would but with no back-off.
    pub async fn supervise(managers: &[Self], on_restart: impl Fn(&Self)) -> Infallible {
        loop {
            for compared in managers.iter().filter(|c| !c.manager.is_running()) {
                on_restart(compared);
                compared.restarts.set(compared.restarts.get() + 1);
                compared.manager.restart();
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
