//! One apiserver misbehaves, or is set up as in a large cluster. The lab itself always talks to the
//! cluster's first apiserver, which is healthy.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all};
use lab::{Call, Front, Kubelets, Treatment};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::suite::{
    outcome::Load,
    run::{NODE_LIFECYCLE, ScenarioRun},
    side::Side,
};

/// The apiserver in use loses etcd. It still answers pings, and its watches stay open and silent.
pub(crate) async fn backend_loses_etcd(run: &ScenarioRun<'_>) {
    // Long enough to end after the gate has reopened, as the default of 50 s does.
    let grace_period = Duration::from_secs(run.by_form(35, 50));
    let sick = run.cluster.add_apiserver(&[]).await;
    run.route_to(sick.address());
    let _kubelets = Kubelets::start(&run.cluster.api(), 3).await;
    let grace_flag = format!("--node-monitor-grace-period={grace_period:?}");
    run.start_and_warm_up(&[NODE_LIFECYCLE, &grace_flag]).await;

    sick.etcd_link.partition();
    // Two of the node lifecycle controller's passes after the grace period.
    let observation = sleep(grace_period + Duration::from_secs(11));
    tokio::join!(run.time_reconcile(), fail_over(run, run.cluster.address()), observation);
    run.require_only_stock_restarted();
}

/// The apiserver in use ends its watches, and answers every request with 503 at once.
pub(crate) async fn backend_answers_503(run: &ScenarioRun<'_>) {
    let sick = Front::to(run.cluster);
    run.route_to(sick.address());
    run.start_and_warm_up(&[]).await;

    sick.fail(None, Treatment::Refuse(503));
    tokio::join!(run.time_reconcile(), fail_over(run, run.cluster.address()));
    run.require_only_stock_restarted();
}

/// The balancer's health check notices the fault: after 12 s at the default timings, but always
/// before the stock controller has restarted, which would otherwise stay on the sick backend.
async fn fail_over(run: &ScenarioRun<'_>, healthy: SocketAddr) {
    let detection_time = run.timings.renew_deadline + run.timings.retry_period;
    let has_exited = async || run.stock.processes().any(|process| !process.is_running());
    run.stock.are_restarts_paused.set(true);
    let _ = timeout(detection_time, lab::until("the stock controller exits", has_exited)).await;
    run.route_to(healthy);
    run.stock.are_restarts_paused.set(false);
}

pub(crate) async fn connection_for_watches_stalls(run: &ScenarioRun<'_>) {
    one_connection_fails(run, Call::is_watch, Treatment::Hang).await;
}

pub(crate) async fn connection_for_writes_stalls(run: &ScenarioRun<'_>) {
    one_connection_fails(run, is_work, Treatment::Hang).await;
}

pub(crate) async fn connection_for_writes_gets_503(run: &ScenarioRun<'_>) {
    one_connection_fails(run, is_work, Treatment::Refuse(503)).await;
}

fn is_work(call: &Call) -> bool {
    call.is_write() && !call.is_for_lease()
}

/// Only the connection that carries one kind of request leads to a sick backend. Stock has no other.
async fn one_connection_fails(
    run: &ScenarioRun<'_>,
    kind: fn(&Call) -> bool,
    treatment: Treatment,
) {
    run.add_fronts();
    run.start_and_warm_up(&[]).await;
    for front in run.sides().map(Side::front) {
        front.fail(Some(front.connection_of(kind)), treatment);
    }
    run.time_reconcile().await;
    run.require_only_stock_restarted();
    // Stock exits with writes unanswered, which its log then does not show as failed.
    run.limits.borrow_mut().ignores_failed_writes = true;
}

/// The apiserver asks one request in fifty to move to a new connection.
pub(crate) async fn goaway_chance(run: &ScenarioRun<'_>) {
    let apiserver = run.cluster.add_apiserver(&["--goaway-chance=0.02"]).await;
    run.route_to(apiserver.address());
    run.start_and_warm_up(&[]).await;
    let before = run.stock.balancer.connections();
    run.on_both_sides(time_many_writes).await;
    assert!(run.stock.balancer.connections() > before, "the apiserver sent no GOAWAY");
}

/// Another client in the pod has a bad token, and the apiserver closes a connection with each 401.
/// The controller writes with a service account's token of its own, as under kubeadm.
pub(crate) async fn another_callers_401s(run: &ScenarioRun<'_>) {
    run.start_and_warm_up(&["--use-service-account-credentials"]).await;
    run.on_both_sides(async |side| {
        let stranger = side.client().with_token(Some("expired"));
        let config_map = json!({"metadata": {"name": "unauthorized"}});
        let path = side.fixture.config_maps();
        let mut refusals = 0;
        let keep_failing = async {
            loop {
                let reply = stranger.try_call("POST", &path, &config_map).await;
                if reply.is_ok_and(|reply| reply.status == 401) {
                    refusals += 1;
                }
                sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            () = time_many_writes(side) => {}
            () = keep_failing => {}
        }
        assert!(refusals > 0, "the bad token drew no 401");
        // Stock's requests are counted in the controller's log, which lacks the other client's.
        if side.mode.is_some() {
            run.excuse(Load { requests: refusals, connections: refusals });
        }
    })
    .await;
}

/// Gives `side` enough work, in bursts, for its writes to overlap.
async fn time_many_writes(side: &Side<'_>) {
    let since = Instant::now();
    let assignments = futures::stream::iter(0..250).map(|_| side.assign());
    let paths: Vec<_> = assignments.buffered(20).collect().await;
    side.time_work(&paths, since).await;
}

/// A connection may carry fewer streams than the controller has watches. After each reset they all
/// start again at once, a round trip before the new connection has told its limit.
pub(crate) async fn low_stream_limit(run: &ScenarioRun<'_>) {
    let apiserver = run.cluster.add_apiserver(&["--http2-max-streams-per-connection=2"]).await;
    run.route_to(apiserver.address());
    run.sides().iter().for_each(|side| side.balancer.set_round_trip(Duration::from_millis(50)));
    // These controllers bring the number of watches to nine.
    let more_watches = "--controllers=statefulset-controller,job-controller";
    run.start_and_warm_up(&[NODE_LIFECYCLE, more_watches]).await;
    assert!(run.stock.balancer.connections() > 2, "stock needed no further connections");
    for _ in 0..3 {
        // Let the last write be answered: one that a reset cuts off fails on either side, by chance.
        sleep(Duration::from_secs(1)).await;
        run.sides().iter().for_each(|side| side.balancer.reset_connections());
        sleep(Duration::from_secs(3)).await;
        run.time_reconcile().await;
    }

    // A hung watch shows above only if it is the one for the work, so also check a whole crowd,
    // as a large controller opens at its start. This client is not Go's, so it has no stock side.
    run.sidecar.balancer.set_round_trip(Duration::ZERO);
    let client = run.sidecar.client();
    let path = format!("{}?watch=true", run.sidecar.fixture.config_maps());
    let crowd = join_all((0..60).map(|_| client.stream(&path)));
    let all_began = timeout(Duration::from_secs(30), crowd).await.is_ok();
    run.require(all_began, "watches hang");
    run.excuse(Load { requests: 60, connections: 60 });
}
