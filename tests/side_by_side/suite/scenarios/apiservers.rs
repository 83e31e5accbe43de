//! One apiserver misbehaves, or is set up as in a large cluster. The lab itself always talks to the
//! cluster's first apiserver, which is healthy.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use lab::{
    Kubelets,
    http::Api,
    mock::{self, Mock},
};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::suite::{
    Form,
    run::{NODE_LIFECYCLE, ScenarioRun},
    side::Side,
};

/// The apiserver in use loses etcd. It still answers pings, and its watches stay open and silent.
pub(crate) async fn backend_loses_etcd(run: &ScenarioRun<'_>) {
    let grace_period = match run.form {
        // Long enough to end after the gate has reopened, as the default of 50 s does.
        Form::Short => Duration::from_secs(35),
        Form::Long => Duration::from_secs(50),
    };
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
    let cluster = run.cluster;
    let certificate = cluster.ca.issue("apiserver", None, &["kubernetes"]);
    let broken = CancellationToken::new();
    let relay = {
        let apiserver = cluster.api().with_token(None);
        let broken = broken.clone();
        move |request| relay_until_broken(request, apiserver.clone(), broken.clone())
    };
    let sick = Mock::serve(Some((&certificate, "h2")), relay).await;
    run.route_to(sick.address);
    run.start_and_warm_up(&[]).await;

    broken.cancel();
    tokio::join!(run.time_reconcile(), fail_over(run, cluster.address()));
    run.require_only_stock_restarted();
}

/// The balancer's health check notices the fault: after 12 s at the default timings, but always
/// before the stock controller has restarted, which would otherwise stay on the sick backend.
async fn fail_over(run: &ScenarioRun<'_>, healthy: SocketAddr) {
    let detection_time = run.timings.renew_deadline + run.timings.retry_period;
    let _ = timeout(detection_time, run.stock_has_exited()).await;
    run.route_to(healthy);
}

async fn relay_until_broken(
    request: Request<Incoming>,
    apiserver: Api,
    broken: CancellationToken,
) -> Response<mock::Body> {
    let unavailable = || mock::reply(503, "no healthy upstream");
    if broken.is_cancelled() {
        return unavailable();
    }
    let (mut head, body) = request.into_parts();
    head.uri = head.uri.path_and_query().unwrap().clone().into();
    let Ok(body) = body.collect().await else { return unavailable() };
    let Ok(response) = apiserver.send(Request::from_parts(head, body.to_bytes())).await else {
        return unavailable();
    };
    let (head, body) = response.into_parts();
    let chunks = body.into_data_stream().filter_map(async |chunk| chunk.ok());
    let body = mock::streamed(chunks.take_until(broken.cancelled_owned())).into_body();
    Response::from_parts(head, body)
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
}
