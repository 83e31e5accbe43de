//! How soon a real kube-controller-manager works again: stock, with long timings, and behind the
//! sidecar, all on one cluster through the same fault.
//!
//! `cargo bench --bench recovery [-- outages | failover | backlog]`. Each part mostly waits, so
//! they run at once, on clusters of their own. `outages` also redraws `docs/outage.svg`.

mod plot;

use std::{
    cell::RefCell,
    fmt::Write,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream};
use lab::{
    Cluster, Fixture,
    comparison::{ComparedManager, Setup},
    controllers::{Work, source},
    median,
};
use serde_json::json;
use tokio::time::sleep;

const FAILOVERS: usize = 9;
const BACKLOG_SIZE: usize = 10;
const GATE_CLOSED_TIME: Duration = Duration::from_secs(240);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outage {
    Partition,
    FrozenEtcd,
    KilledApiserver,
}

/// What one outage did to one controller manager. Times are in seconds.
struct Outcome {
    /// From the outage's end.
    first_reconcile: f64,
    /// From the outage's start.
    restarts: Vec<f64>,
    relists: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let parts: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wanted = |part: &str| parts.is_empty() || parts.iter().any(|wanted| wanted == part);
    let (outages, failovers, backlogs) = tokio::join!(
        join_all([100, 10_000].into_iter().filter(|_| wanted("outages")).map(outages)),
        join_all([false, true].into_iter().filter(|_| wanted("failover")).map(failover)),
        join_all([false, true].into_iter().filter(|_| wanted("backlog")).map(backlog)),
    );
    if !outages.is_empty() {
        println!("\nSeconds from the outage's end to the first reconcile (restarts, relists):\n");
        println!("| Pods | Outage | Stock | 137s/107s/26s | writegate | writegate / stock |");
        let (rows, ratios): (Vec<_>, Vec<_>) = outages.into_iter().unzip();
        println!("|---|---|---|---|---|---|\n{}", rows.concat());
        println!("Median ratio: {:.3} (target 0.1)", median(ratios.concat()));
    }
    println!("\n{}", [failovers, backlogs].concat().join("\n"));
}

/// Gives `compared` new work, and returns the seconds from `since` until it is done.
async fn first_reconcile(compared: &ComparedManager<'_>, since: Instant) -> f64 {
    until_done(&compared.fixture, &compared.fixture.assign(compared.work).await, since).await
}

/// Waits for the work at `path` for longer than a test would, since long timings take minutes.
async fn until_done(fixture: &Fixture<'_>, path: &str, since: Instant) -> f64 {
    while !fixture.is_done(path).await {
        assert!(since.elapsed() < Duration::from_secs(600), "{path} was never reconciled");
        sleep((since.elapsed() / 100).max(Duration::from_millis(10))).await;
    }
    since.elapsed().as_secs_f64()
}

/// Returns the table's rows, and the ratios in them.
async fn outages(pods: usize) -> (String, Vec<f64>) {
    let cluster = Cluster::start().await;
    let api = cluster.api();
    let namespace = cluster.namespace().await;
    let path = format!("/api/v1/namespaces/{namespace}/pods");
    let pod = json!({"metadata": {"generateName": "cached-pod-"}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
    eprintln!("creating {pods} pods, which all three controllers cache");
    stream::iter(0..pods)
        .for_each_concurrent(8, async |_| drop(api.post(&path, &pod).await.ok()))
        .await;

    let mut managers = Vec::new();
    for (setup, work) in [
        (Setup::Stock, Work::ReplicationController),
        (Setup::LongTimings, Work::Deployment),
        (Setup::ControllerLease, Work::ReplicaSet),
    ] {
        managers.push(ComparedManager::start(Fixture::on(&cluster).await, setup, work, &[]).await);
    }
    let mut rows = String::new();
    let mut ratios = Vec::new();
    let kinds = [Outage::Partition, Outage::FrozenEtcd, Outage::KilledApiserver];
    let mut plan = Vec::new();
    for seconds in [30, 180] {
        plan.extend(kinds.map(|outage| (outage, seconds)));
    }
    if pods == 100 {
        // One outage as long as the default recovery deadline.
        plan.push((Outage::KilledApiserver, 300));
    }
    for (outage, seconds) in plan {
        let outcomes = run_outage(&cluster, &managers, outage, seconds).await;
        let [stock, _long_timings, with_sidecar] = &outcomes[..] else { unreachable!() };
        let ratio = with_sidecar.first_reconcile / stock.first_reconcile;
        let mut row = format!("| {pods} | {outage:?}, {seconds} s |");
        for Outcome { first_reconcile, restarts, relists } in &outcomes {
            write!(row, " {first_reconcile:.2} ({}, {relists}) |", restarts.len()).unwrap();
        }
        eprintln!("{row} {ratio:.3} |");
        writeln!(rows, "{row} {ratio:.3} |").unwrap();
        ratios.push(ratio);
        if pods == 10_000 && outage == Outage::Partition && seconds == 30 {
            let timelines = [("stock", stock), ("writegate", with_sidecar)];
            std::fs::write(source("docs/outage.svg"), plot::timeline(30.0, &timelines)).unwrap();
        }
    }
    (rows, ratios)
}

async fn run_outage(
    cluster: &Cluster,
    managers: &[ComparedManager<'_>],
    outage: Outage,
    seconds: u64,
) -> Vec<Outcome> {
    let restarts = RefCell::new(Vec::new());
    let supervisor = ComparedManager::supervise(managers, |c| {
        restarts.borrow_mut().push((c.setup, Instant::now()))
    });
    let outage_and_recovery = async {
        join_all(managers.iter().map(|c| first_reconcile(c, Instant::now()))).await;
        // Let the last outage's relists finish, and begin at a random point of the renewal cycle.
        sleep(Duration::from_millis(fastrand::u64(8_000..10_000))).await;
        let lists: Vec<_> = managers.iter().map(ComparedManager::lists).collect();
        let began = Instant::now();
        match outage {
            Outage::Partition => managers.iter().for_each(|c| c.link.partition()),
            Outage::FrozenEtcd => cluster.etcd.freeze(),
            Outage::KilledApiserver => cluster.apiserver.kill(),
        }
        sleep(Duration::from_secs(seconds)).await;
        match outage {
            Outage::Partition => managers.iter().for_each(|c| c.link.heal()),
            Outage::FrozenEtcd => cluster.etcd.thaw(),
            Outage::KilledApiserver => cluster.apiserver.restart(),
        }
        // The outage has ended when the apiserver is fit to take the work.
        cluster.ready().await;
        let ended = Instant::now();
        let times = join_all(managers.iter().map(|c| first_reconcile(c, ended))).await;
        let mut outcomes = Vec::new();
        for ((compared, lists_before), first_reconcile) in managers.iter().zip(lists).zip(times) {
            let restarts = (restarts.borrow().iter())
                .filter(|(setup, at)| *setup == compared.setup && *at > began)
                .map(|(_, at)| (*at - began).as_secs_f64())
                .collect();
            let relists = compared.lists() - lists_before;
            outcomes.push(Outcome { first_reconcile, restarts, relists });
        }
        outcomes
    };
    tokio::select! {
        never = supervisor => match never {},
        outcomes = outage_and_recovery => outcomes,
    }
}

/// From the leader's death to its successor's first reconcile.
async fn failover(whole_pod: bool) -> String {
    let cluster = Cluster::start().await;
    let series = async |setup: Setup, work| {
        let fixture = Fixture::on(&cluster).await;
        let mut leader = ComparedManager::start(fixture.clone(), setup, work, &[]).await;
        first_reconcile(&leader, Instant::now()).await;
        let mut times = Vec::new();
        for _ in 0..FAILOVERS {
            let standby = ComparedManager::start(fixture.clone(), setup, work, &[]).await;
            sleep(Duration::from_millis(fastrand::u64(6_000..10_000))).await;
            if whole_pod && let Some(sidecar) = &leader.sidecar {
                sidecar.process.kill();
            }
            leader.manager.kill();
            times.push(first_reconcile(&standby, Instant::now()).await);
            leader = standby;
        }
        eprintln!("failovers, {}, whole pod {whole_pod}: {times:.1?}", setup.title());
        median(times)
    };
    let (stock, with_sidecar) = tokio::join!(
        series(Setup::Stock, Work::ReplicationController),
        series(Setup::ControllerLease, Work::ReplicaSet),
    );
    let (what, target) =
        if whole_pod { ("the pod vanishes", 1.0) } else { ("the process is killed", 0.5) };
    format!(
        "Failover when {what}, median of {FAILOVERS}: stock {stock:.1} s, writegate {with_sidecar:.1} s, \
         ratio {:.2} (target {target:.1})",
        with_sidecar / stock,
    )
}

/// The gate is closed by withdrawing the right to renew, so that the work is seen and attempted.
async fn backlog(pause: bool) -> String {
    let cluster = Cluster::start().await;
    let (fixture, renewing) = Fixture::revocable(&cluster).await;
    let binding = cluster.grant(&fixture.user.name, renewing.clone()).await;
    let flag = format!("--pause-writes={pause}");
    let compared =
        ComparedManager::start(fixture.clone(), Setup::ControllerLease, Work::Deployment, &[&flag])
            .await;
    let sidecar = compared.sidecar.as_ref().unwrap();
    first_reconcile(&compared, Instant::now()).await;

    fixture.api.delete(&binding).await.ok();
    sidecar.reaches("recovering").await;
    let waiting = join_all((0..BACKLOG_SIZE).map(|_| fixture.assign(Work::Deployment))).await;
    sleep(GATE_CLOSED_TIME).await;
    cluster.grant(&fixture.user.name, renewing).await;
    lab::http::get(sidecar.admin(), "/leader?wait=open").await.unwrap().ok();
    let reopened = Instant::now();
    let times = join_all(waiting.iter().map(|path| until_done(&fixture, path, reopened))).await;
    let last = times.into_iter().fold(0.0, f64::max);
    let line = format!(
        "{BACKLOG_SIZE} Deployments after {GATE_CLOSED_TIME:?} closed, {flag}: all done in {last:.1} s"
    );
    eprintln!("{line}");
    line
}
