//! The Lease follows the controller's life, not the sidecar's.

use lab::{
    Fixture, HOUR_LONG_LEASE, LEASE_DURATION, Process, Replica,
    controllers::{TIMINGS, Work, go_build},
    holds_for, unique, until,
};
use serde_json::json;

/// A controller manager that elects, and does nothing that other tests would notice.
pub(crate) fn idle_manager(fixture: &Fixture<'_>, sidecar: &Replica) -> Process {
    let args = [&TIMINGS[..], &["--controllers=ttl-after-finished-controller"]].concat();
    fixture.controller_manager(&sidecar.kubeconfig(), &args)
}

async fn leading(fixture: &Fixture<'_>, args: &[&str]) -> (Replica, Process) {
    let sidecar = fixture.controller_sidecar(args).await;
    let manager = idle_manager(fixture, &sidecar);
    manager.logged("Started controller").await;
    (sidecar, manager)
}

#[tokio::test]
async fn the_lease_moves_when_the_controller_is_killed_or_frozen() {
    let fixture = Fixture::shared().await;
    let (first, first_manager) = leading(&fixture, &[HOUR_LONG_LEASE]).await;
    let second = fixture.controller_sidecar(&[HOUR_LONG_LEASE]).await;
    let second_manager = idle_manager(&fixture, &second);
    second_manager.logged("attempting to acquire leader lease").await;
    holds_for(2 * LEASE_DURATION, "the standby is idle", async || {
        second_manager.is_running() && !second_manager.log().contains("successfully acquired")
    })
    .await;

    first_manager.kill();
    fixture.can_write(&second).await;
    assert_eq!(first.leader().await["lastTermEnded"], "the controller has exited");

    first_manager.restart();
    second_manager.freeze();
    fixture.can_write(&first).await;
    assert_eq!(
        second.leader().await["lastTermEnded"],
        "the controller stopped renewing its Lease; if it was still running, it may need more CPU"
    );
    second_manager.thaw();
    assert!(!second_manager.exited().await.success());
}

#[tokio::test]
async fn a_restarted_controller_leads_again_but_a_crash_loop_loses_to_a_standby() {
    let fixture = Fixture::shared().await;
    let (first, manager) = leading(&fixture, &[HOUR_LONG_LEASE]).await;
    let old = fixture.holder().await;
    manager.restart();
    until("the new process leads", async || {
        let holder = fixture.holder().await;
        !holder.is_empty() && holder != old
    })
    .await;

    let second = fixture.controller_sidecar(&[]).await;
    let standby = idle_manager(&fixture, &second);
    standby.logged("attempting to acquire leader lease").await;
    until("the standby leads", async || {
        manager.restart();
        tokio::time::sleep(LEASE_DURATION / 2).await;
        second.is("leading").await
    })
    .await;
    fixture.cannot_write(&first).await;
}

#[tokio::test]
async fn the_controller_carries_on_when_only_the_sidecar_restarts() {
    let fixture = Fixture::shared().await;
    let (sidecar, manager) = leading(&fixture, &[]).await;
    let term = fixture.term().await;
    for stop in [Process::kill, Process::terminate] {
        stop(&sidecar.process);
        sidecar.process.exited().await;
        sidecar.process.restart();
        sidecar.ready().await;
        fixture.can_write(&sidecar).await;
    }
    holds_for(2 * LEASE_DURATION, "it runs", async || manager.is_running()).await;
    assert_eq!(fixture.term().await, term);
}

#[tokio::test]
async fn a_deposed_controller_exits_although_the_lease_is_free() {
    let fixture = Fixture::shared().await;
    let (sidecar, manager) = leading(&fixture, &[]).await;
    fixture.edit_lease(json!({"holderIdentity": "", "leaseTransitions": 9})).await;
    assert_eq!(manager.exited().await.code(), Some(1));
    assert!(manager.log().contains("leaderelection lost"));
    assert_eq!(fixture.holder().await, "");
    assert!(sidecar.process.is_running());
}

#[tokio::test]
async fn a_controller_that_elects_on_another_lease_draws_a_warning() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    let _manager = fixture.cluster.controller_manager(&sidecar.kubeconfig(), &[]);
    let advice = "--controller-lease kube-system/kube-controller-manager";
    sidecar.process.logged(advice).await;
    assert!(sidecar.leader().await["warnings"].to_string().contains(advice));
}

struct RolloutStep {
    injected: bool,
    predecessor_crashes: bool,
}

struct Pod {
    operator: Process,
    sidecar: Option<Replica>,
}

#[tokio::test]
#[ignore = "needs Go"]
async fn a_rollout_to_sidecars_and_back_never_has_two_writers() {
    let program = go_build("examples/operator");
    let mut fixture = Fixture::shared().await;
    let cluster = fixture.cluster;
    let prefix = unique("rollout");
    fixture.assign(Work::Echo).await;
    // Who has written, in the apiserver's order, with repeats left out.
    let writers = || {
        let writes = cluster
            .audit(&prefix)
            .into_iter()
            .filter(|e| e.verb == "update" && e.uri.contains("configmaps"));
        let mut writers: Vec<_> = writes.map(|event| event.user).collect();
        writers.dedup();
        writers
    };

    // Pods with and without a sidecar hand over to each other, both by a release and by a crash.
    let steps = [
        RolloutStep { injected: false, predecessor_crashes: false },
        RolloutStep { injected: true, predecessor_crashes: false },
        RolloutStep { injected: false, predecessor_crashes: false },
        RolloutStep { injected: true, predecessor_crashes: true },
        RolloutStep { injected: false, predecessor_crashes: true },
    ];
    let mut predecessor: Option<Pod> = None;
    let mut expected = Vec::new();
    for (i, step) in steps.into_iter().enumerate() {
        fixture.user = cluster.superuser_named(&format!("{prefix}-{i}")).await;
        let sidecar =
            if step.injected { Some(fixture.controller_sidecar(&[]).await) } else { None };
        let kubeconfig = match &sidecar {
            Some(sidecar) => sidecar.kubeconfig(),
            None => cluster.kubeconfig(&fixture.user, cluster.address()),
        };
        let operator = fixture.operator(&program, &kubeconfig, &["--resync=50ms"]);
        // client-go capitalizes this message in some versions.
        operator.logged("ttempting to acquire leader lease").await;
        if let Some(old) = &predecessor {
            holds_for(LEASE_DURATION, "the new one waits", async || writers() == expected).await;
            if step.predecessor_crashes {
                if let Some(sidecar) = &old.sidecar {
                    sidecar.process.kill();
                }
                old.operator.kill();
            } else {
                old.operator.terminate();
            }
        }
        expected.push(fixture.user.name.clone());
        until("the new one writes", async || writers().contains(&fixture.user.name)).await;
        predecessor = Some(Pod { operator, sidecar });
    }
    assert_eq!(writers(), expected);
}
