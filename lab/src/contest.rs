//! Stock kube-controller-managers set side by side, for the demo and the benchmarks.

use std::{cell::Cell, convert::Infallible, time::Duration};

use super::{Link, Process, Scene, Sidecar, controllers::Work};

/// How a controller manager is run. A sidecar always has its default timings.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Stock,
    /// With the long timings that OpenShift uses.
    Patient,
    /// Behind `--controller-lease`, with its own election on.
    Hosted,
    /// Behind `--lease`, with `--leader-elect=false`.
    Gated,
}

pub struct Contestant<'a> {
    pub setup: Setup,
    pub scene: Scene<'a>,
    /// It runs only the controller for this, so that others can share its cluster.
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
            Self::Patient => "137s/107s/26s",
            Self::Hosted => "--controller-lease",
            Self::Gated => "--lease",
        }
    }
}

impl<'a> Contestant<'a> {
    pub async fn start(scene: Scene<'a>, setup: Setup, work: Work, sidecar_args: &[&str]) -> Self {
        let (cluster, link) = (scene.cluster, scene.cluster.link());
        let mut kubeconfig = cluster.kubeconfig(&scene.user, link.address());
        let mut sidecar = None;
        if let Setup::Hosted | Setup::Gated = setup {
            let mut command = cluster.sandbox.command(super::writegate());
            command.args(["proxy", setup.title(), &scene.lease_name()]).args(sidecar_args);
            command.arg("--kubeconfig").arg(&kubeconfig);
            kubeconfig =
                sidecar.insert(Sidecar::launch(&cluster.sandbox, command).await).kubeconfig();
        }
        let controllers = format!("--controllers={work:?}-controller").to_lowercase();
        let election: &[&str] = match setup {
            Setup::Stock | Setup::Hosted => &[],
            Setup::Gated => &["--leader-elect=false"],
            Setup::Patient => &[
                "--leader-elect-lease-duration=137s",
                "--leader-elect-renew-deadline=107s",
                "--leader-elect-retry-period=26s",
            ],
        };
        let manager = scene.controller_manager(&kubeconfig, &[election, &[&controllers]].concat());
        Self { setup, scene, work, link, manager, sidecar, restarts: Cell::new(0) }
    }

    pub fn lists(&self) -> usize {
        self.scene.cluster.lists(&self.scene.user.name)
    }

    /// Restarts whichever exits, as the kubelet would but with no back-off.
    pub async fn supervise(contestants: &[Self], on_restart: impl Fn(&Self)) -> Infallible {
        loop {
            for contestant in contestants.iter().filter(|c| !c.manager.is_running()) {
                on_restart(contestant);
                contestant.restarts.set(contestant.restarts.get() + 1);
                contestant.manager.restart();
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
