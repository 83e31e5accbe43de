//! Many small client-go controllers on one side, in place of its kube-controller-manager.

use std::time::Duration;

use futures::{StreamExt, stream};
use lab::{Process, Sidecar, controllers::go_build, until};

use super::{run::Timings, side::Side};

pub(super) const GO_MODULE: &str = "tests/programs/leases";

/// One controller of a crowd. It has a Lease of its own, and so always leads.
pub(super) struct Member {
    pub(super) name: String,
    pub(super) controller: Process,
    pub(super) sidecar: Option<Sidecar>,
}

impl Member {
    pub(super) fn writes(&self) -> usize {
        self.controller.log().lines().filter(|line| *line == "wrote").count()
    }
}

impl Side<'_> {
    /// Starts a controller for each of `timings`, and waits until all work. They are idle if
    /// `write_period` is zero.
    pub(super) async fn start_crowd(&self, timings: &[Timings], write_period: Duration) {
        let start = async |(index, timings): (usize, &Timings)| {
            let (name, namespace) = (format!("member-{index:03}"), &self.fixture.namespace);
            let (kubeconfig, sidecar) =
                self.launch_sidecar(&format!("{namespace}/{name}"), *timings).await;
            let sandbox = &self.fixture.cluster.sandbox;
            let mut command = sandbox.command(go_build(GO_MODULE));
            command.args(["operate", "--name", &name, "--namespace", namespace]);
            command.arg(format!("--write-period={write_period:?}")).args(timings.flags());
            command.arg("--kubeconfig").arg(kubeconfig);
            let member = Member { name, controller: sandbox.spawn("member", command), sidecar };
            member.controller.logged("synced").await;
            until("it writes", async || write_period.is_zero() || member.writes() > 0).await;
            member
        };
        let members =
            stream::iter(timings.iter().enumerate()).map(start).buffered(4).collect().await;
        self.crowd.get_or_init(|| members);
    }

    pub(super) fn members(&self) -> &[Member] {
        self.crowd.get().map_or(&[], Vec::as_slice)
    }

    pub(super) fn writes_by_member(&self) -> Vec<usize> {
        self.members().iter().map(Member::writes).collect()
    }

    /// How many members have written since [`Self::writes_by_member`] returned `before`.
    pub(super) fn members_that_wrote(&self, before: &[usize]) -> usize {
        self.members()
            .iter()
            .zip(before)
            .filter(|(member, before)| member.writes() > **before)
            .count()
    }
}
