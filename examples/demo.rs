//! Stock kube-controller-managers, with and without the sidecar, through the same outage of a real
//! control plane on loopback. Run it with `cargo run --example demo`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use lab::{
    Cluster, REJECTIONS, Scene,
    contest::{Contestant, Setup},
    controllers::Work,
};

/// Twice the stock renew deadline.
const OUTAGE: Duration = Duration::from_secs(20);

fn main() -> Result<ExitCode> {
    // Cargo builds no binaries for an example, so this program is also its own sidecar.
    if std::env::args().nth(1).as_deref() == Some("proxy") {
        return Ok(writegate::cli::writegate());
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(demo())?;
    Ok(ExitCode::SUCCESS)
}

async fn demo() -> Result<()> {
    println!("Starting etcd, kube-apiserver and three kube-controller-managers, each on its own");
    println!("Lease: one as it comes, and one behind each kind of sidecar.");
    let cluster = Cluster::start().await;
    let mut contestants = Vec::new();
    for (setup, work) in [
        (Setup::Stock, Work::ReplicationController),
        (Setup::Hosted, Work::ReplicaSet),
        (Setup::Gated, Work::Deployment),
    ] {
        let contestant = Contestant::start(Scene::on(&cluster).await, setup, work, &[]).await;
        contestant.scene.reconciles(work).await;
        println!("  {:<20}pid {} reconciled a {work:?}", setup.title(), contestant.manager.pid());
        contestants.push(contestant);
    }
    let supervisor = Contestant::supervise(&contestants, |contestant| {
        println!("  {:<20}exited; restarting it", contestant.setup.title());
    });
    tokio::select! {
        never = supervisor => match never {},
        outcome = outage(&cluster, &contestants) => outcome,
    }
}

async fn outage(cluster: &Cluster, contestants: &[Contestant<'_>]) -> Result<()> {
    let lists_before: Vec<usize> = contestants.iter().map(Contestant::lists).collect();
    println!("\nFreezing etcd for {OUTAGE:?}.");
    let began = Instant::now();
    cluster.etcd.freeze();
    try_join_all(contestants.iter().map(|contestant| see_the_gate_close(contestant, began)))
        .await?;
    tokio::time::sleep(OUTAGE.saturating_sub(began.elapsed())).await;

    println!("\nThawing etcd, and giving each of them new work.");
    cluster.etcd.thaw();
    let ended = Instant::now();
    let times = join_all(contestants.iter().map(async |contestant| {
        contestant.scene.reconciles(contestant.work).await;
        ended.elapsed()
    }))
    .await;

    println!("  {:<20}{:>8}{:>10}{:>9}{:>17}", "", "pid", "restarts", "relists", "first reconcile");
    for ((contestant, before), time) in contestants.iter().zip(lists_before).zip(times) {
        let (title, pid) = (contestant.setup.title(), contestant.manager.pid());
        let (restarts, relists) = (contestant.restarts.get(), contestant.lists() - before);
        println!("  {title:<20}{pid:>8}{restarts:>10}{relists:>9}{:>15.1} s", time.as_secs_f64());
        match contestant.sidecar {
            Some(_) => ensure!((restarts, relists) == (0, 0), "{title} did not ride it out"),
            None => ensure!(restarts > 0, "the outage was too mild to show anything"),
        }
    }
    Ok(())
}

async fn see_the_gate_close(contestant: &Contestant<'_>, began: Instant) -> Result<()> {
    let Some(sidecar) = &contestant.sidecar else { return Ok(()) };
    sidecar.reaches("recovering").await;
    let (after, before) = (began.elapsed(), sidecar.metric(REJECTIONS).await);
    let reply = contestant.scene.create(&sidecar.api(), "probe").await;
    let now = sidecar.metric(REJECTIONS).await;
    ensure!(reply.is_rejection() && now > before, "a write was not rejected: {reply:?}");
    let (title, status) = (contestant.setup.title(), reply.status);
    println!(
        "  {title:<20}gate closed after {after:.1?}; a write gets {status}; rejections {before} -> {now}"
    );
    Ok(())
}
