//! `writegate drill`.

use std::path::Path;

use lab::{Fixture, Process, Replica, controllers::Work, http::Api};
use serde_json::json;

fn drill(fixture: &Fixture<'_>, sidecar: &Replica, state_dir: &Path, duration: &str) -> Process {
    drill_with(fixture, sidecar, state_dir, &["--duration", duration])
}

fn drill_with(
    fixture: &Fixture<'_>,
    sidecar: &Replica,
    state_dir: &Path,
    args: &[&str],
) -> Process {
    let mut command = fixture.cluster.sandbox.command(lab::writegate());
    command.arg("drill").args(args).arg("--state-dir").arg(state_dir);
    command.arg(format!("--admin-listen={}", sidecar.admin()));
    fixture.cluster.sandbox.spawn("drill", command)
}

async fn fails(drill: Process, text: &str) {
    assert_eq!(drill.exited().await.code(), Some(1));
    assert!(drill.log().contains(text), "{}", drill.log());
}

#[tokio::test]
async fn a_real_controller_passes() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&["--outside-effects=detect"]).await;
    let args = [&lab::controllers::TIMINGS[..], &["--controllers=replicaset-controller"]].concat();
    let manager = fixture.controller_manager(&sidecar.kubeconfig(), &args);
    fixture.reconciles(Work::ReplicaSet).await;
    let term = fixture.term().await;

    let running = drill(&fixture, &sidecar, &sidecar.state_dir, "12s");
    running.logged("the gate is closed").await;
    let work = fixture.assign(Work::ReplicaSet).await;
    assert!(running.log().contains("may take over"));
    assert!(running.exited().await.success(), "{}", running.log());
    let lines = ["Term:      kept", "Restarted: no", "Relisted:  no", "Failing:   nothing"];
    for line in lines.into_iter().chain(["s after the outage"]) {
        assert!(running.log().contains(line), "{}", running.log());
    }
    assert!(fixture.is_done(&work).await && manager.is_running());
    assert_eq!(fixture.term().await, term);
}

#[tokio::test]
async fn a_write_that_has_failed_is_reported_unless_it_is_repeated() {
    let fixture = Fixture::shared().await;
    let leader = fixture.leader(&[]).await;
    let path = |name| format!("{}/{name}", fixture.config_maps());
    let running = drill(&fixture, &leader, &leader.state_dir, "5s");
    leader.reaches("recovering").await;
    for name in ["given-up", "repeated"] {
        assert!(leader.api().delete(&path(name)).await.is_rejection());
    }
    leader.reaches("leading").await;
    lab::until("it passes", async || leader.api().delete(&path("repeated")).await.status == 404)
        .await;
    running.exited().await;
    let expected = format!("has failed: 1, such as {}", path("given-up"));
    assert!(running.log().contains(&expected), "{}", running.log());
}

#[tokio::test]
async fn a_takeover_fails_the_drill_and_a_standby_cannot_be_drilled() {
    let fixture = Fixture::shared().await;
    let leader = fixture.leader(&["--on-loss=standby"]).await;
    let standby = fixture.standby(&[]).await;
    fails(drill(&fixture, &standby, &standby.state_dir, "1s"), "drill the leader").await;
    let running = drill(&fixture, &leader, &leader.state_dir, "14s");
    standby.reaches("leading").await;
    fixture.cannot_write(&leader).await;
    fails(running, "ended, because the Lease changed hands").await;
}

#[tokio::test]
async fn it_waits_for_a_new_pod_to_take_the_lease_over() {
    let fixture = Fixture::shared().await;
    let old = fixture.leader(&[]).await;
    let new = fixture.standby(&[]).await;
    let running = drill(&fixture, &new, &new.state_dir, "5s");
    running.logged("for this pod to lead").await;
    old.process.terminate();
    assert!(running.exited().await.success(), "{}", running.log());
}

#[tokio::test]
async fn the_wait_for_a_takeover_follows_the_duration_on_the_lease() {
    let fixture = Fixture::shared().await;
    let _old = fixture.leader(&["--leader-elect-lease-duration=60s"]).await;
    let named = fixture.standby(&[]).await;
    let automatic = fixture.automatic_sidecar(&[]).await;
    automatic.api().get(&fixture.lease_path()).await.ok();
    for new in [named, automatic] {
        drill_with(&fixture, &new, &new.state_dir, &[]).logged("Waiting up to 120s").await;
    }
}

#[tokio::test]
async fn it_needs_the_state_folder_and_ends_although_its_command_is_killed() {
    let fixture = Fixture::shared().await;
    let leader = fixture.leader(&[]).await;
    let other = fixture.standby(&[]).await;
    other.process.kill();
    fails(drill(&fixture, &leader, &other.state_dir, "1s"), "needs the token").await;
    fails(drill(&fixture, &leader, Path::new("missing"), "1s"), "pass its --state-dir").await;
    fails(drill(&fixture, &leader, &leader.state_dir, "1s"), "would show nothing").await;
    let admin = Api::new(leader.admin(), &fixture.cluster.ca.pem.cert, None).http1().plain();
    assert_eq!(admin.post("/drill?duration=1s", &json!({})).await.status, 401);

    let running = drill(&fixture, &leader, &leader.state_dir, "8s");
    leader.reaches("recovering").await;
    running.kill();
    leader.reaches("leading").await;
    fixture.can_write(&leader).await;
}

#[tokio::test]
async fn the_duration_lies_between_the_renew_deadline_and_the_recovery_deadline() {
    let fixture = Fixture::shared().await;
    let deadlines = ["--leader-elect-renew-deadline=3s", "--leader-elect-recovery-deadline=12s"];
    let leader = fixture.leader(&[&deadlines[..], &[lab::HOUR_LONG_LEASE]].concat()).await;
    fails(drill(&fixture, &leader, &leader.state_dir, "15s"), "a shorter --duration").await;
    let running = drill_with(&fixture, &leader, &leader.state_dir, &[]);
    assert!(running.exited().await.success(), "{}", running.log());
    assert!(running.log().contains("from the apiserver for 8.25s."), "{}", running.log());
}

#[tokio::test]
async fn a_watch_that_is_not_resumed_fails_the_drill() {
    let fixture = Fixture::shared().await;
    // The sidecar waits this long for the watch, which is longer than a drill watches an open gate.
    let leader = fixture.leader(&["--on-loss=standby", "--leader-elect-lease-duration=9s"]).await;
    let _watch = leader.api().stream(&fixture.api.watch_path(&fixture.config_maps()).await).await;
    fails(drill(&fixture, &leader, &leader.state_dir, "5s"), "watches did not catch up").await;
}

#[tokio::test]
async fn a_sidecar_that_exits_with_its_term_still_gets_a_report() {
    let fixture = Fixture::shared().await;
    let leader = fixture.leader(&[]).await;
    let running = drill(&fixture, &leader, &leader.state_dir, "5s");
    leader.reaches("recovering").await;
    fixture.api.delete(&fixture.lease_path()).await.ok();
    fails(running, "The drill has failed").await;
    leader.process.exited().await;
}
