//! Unmodified controllers set side by side, for the demo and the benchmarks.

use std::{cell::Cell, convert::Infallible, path::Path, process::Command, time::Duration};

use super::{
    Fixture, Link, Process, Sidecar,
    controllers::{Work, go_build},
};

/// How a controller is run. A sidecar has no timing flags.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    Stock,
    /// A program with client-go's own recovery mode, and no sidecar. Only for [`Work::Echo`].
    Upstream,
    /// Behind a sidecar with no flags.
    Automatic,
    /// The same, but declared to have no outside effects. For hundreds of sidecars in one network
    /// namespace, each of which would list all of its sockets. A pod has a namespace of its own.
    Unwatched,
    /// Behind `--controller-lease`, with its own election on.
    ControllerLease,
    /// Behind `--lease`, with `--leader-elect=false`.
    SidecarLease,
    /// Under `writegate run --freeze`.
    Frozen,
}

pub struct ComparedManager<'a> {
    pub setup: Setup,
    pub fixture: Fixture<'a>,
    /// kube-controller-manager runs only the controller for this kind, so that several can share a
    /// cluster. For [`Work::Echo`], the manager is the example operator.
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
            Self::Upstream => "client-go's recovery mode",
            Self::Automatic => "automatic",
            Self::Unwatched => "--outside-effects=none",
            Self::ControllerLease => "--controller-lease",
            Self::SidecarLease => "--lease",
            Self::Frozen => "--freeze",
        }
    }
}

impl<'a> ComparedManager<'a> {
    /// `args` are for the manager, such as its election's timings.
    pub async fn start(fixture: Fixture<'a>, setup: Setup, work: Work, args: &[&str]) -> Self {
        let sandbox = &fixture.cluster.sandbox;
        let link = fixture.cluster.link();
        let mut kubeconfig = fixture.cluster.kubeconfig(&fixture.user, link.address());
        let mut sidecar = None;
        if !matches!(setup, Setup::Stock | Setup::Upstream | Setup::Frozen) {
            let mut command = sandbox.command(super::writegate());
            let effects = if setup == Setup::Unwatched { "none" } else { "detect" };
            command.args(["proxy", "--outside-effects", effects, "--kubeconfig"]).arg(&kubeconfig);
            if let Setup::ControllerLease | Setup::SidecarLease = setup {
                command.args([setup.title(), &fixture.lease_name()]);
            }
            let started = Sidecar::launch(sandbox, command).await;
            kubeconfig = started.kubeconfig();
            sidecar = Some(started);
        }
        let mut command = manager_command(&fixture, setup, work, &kubeconfig);
        command.args(args);
        if setup == Setup::SidecarLease {
            command.arg("--leader-elect=false");
        }
        if setup == Setup::Frozen {
            let manager = command;
            command = sandbox.command(super::writegate());
            command.args(["run", "--freeze", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"]);
            command.arg("--state-dir").arg(sandbox.path(super::unique("state")));
            command.arg("--").arg(manager.get_program()).args(manager.get_args());
        }
        let manager = sandbox.spawn("manager", command);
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

fn manager_command(fixture: &Fixture<'_>, setup: Setup, work: Work, kubeconfig: &Path) -> Command {
    let namespace = &fixture.namespace;
    if let Work::Echo = work {
        let module = if setup == Setup::Upstream {
            "tests/programs/recovering"
        } else {
            "examples/operator"
        };
        let mut command = fixture.cluster.sandbox.command(go_build(module));
        command.arg("--kubeconfig").arg(kubeconfig).arg("--health-probe-bind-address=0");
        command.args(["--leader-election-namespace", namespace, "--watch-namespace", namespace]);
        return command;
    }
    let mut command = fixture.cluster.program("kube-controller-manager", kubeconfig);
    command.args(["--secure-port=0", "--root-ca-file=ca.crt", "--flex-volume-plugin-dir=flex"]);
    command.arg(format!("--controllers={work:?}-controller").to_lowercase());
    command.args(["--leader-elect-resource-name", fixture.name]);
    command.args(["--leader-elect-resource-namespace", namespace]);
    command
}
