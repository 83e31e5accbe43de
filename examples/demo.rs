//! Stock kube-controller-managers, with and without the sidecar, through the same outage of a real
//! control plane on loopback. Run it with `cargo run --example demo`.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use futures::future::{join_all, try_join_all};
use lab::{
    Cluster, Fixture,
    comparison::{ComparedManager, Setup},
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
    println!("Lease: one as it comes, one behind a sidecar with no flags, and one that leaves");
    println!("its election to the sidecar.");
    let cluster = Cluster::start().await;
    let mut managers = Vec::new();
    for (setup, work) in [
        (Setup::Stock, Work::ReplicationController),
        (Setup::Automatic, Work::ReplicaSet),
        (Setup::SidecarLease, Work::Deployment),
    ] {
        let compared = ComparedManager::start(Fixture::on(&cluster).await, setup, work, &[]).await;
        compared.fixture.reconciles(work).await;
        println!("  {:<20}pid {} reconciled a {work:?}", setup.title(), compared.manager.pid());
        managers.push(compared);
    }
    let supervisor = ComparedManager::supervise(&managers, |compared| {
        println!("  {:<20}exited; restarting it", compared.setup.title());
    });
    tokio::select! {
        never = supervisor => match never {},
        outcome = outage(&cluster, &managers) => outcome,
    }
}

async fn outage(cluster: &Cluster, managers: &[ComparedManager<'_>]) -> Result<()> {
    let lists_before: Vec<usize> = managers.iter().map(ComparedManager::lists).collect();
    println!("\nFreezing etcd for {OUTAGE:?}.");
    let began = Instant::now();
    cluster.etcd.freeze();
    try_join_all(managers.iter().map(|compared| check_that_the_gate_closes(compared, began)))
        .await?;
    tokio::time::sleep(OUTAGE.saturating_sub(began.elapsed())).await;

    println!("\nThawing etcd, and giving each of them new work.");
    cluster.etcd.thaw();
    let ended = Instant::now();
    let times = join_all(managers.iter().map(async |compared| {
        compared.fixture.reconciles(compared.work).await;
        ended.elapsed()
    }))
    .await;

    println!("  {:<20}{:>8}{:>10}{:>9}{:>17}", "", "pid", "restarts", "relists", "first reconcile");
    for ((compared, before), time) in managers.iter().zip(lists_before).zip(times) {
        let title = compared.setup.title();
        let pid = compared.manager.pid();
        let restarts = compared.restarts.get();
        let relists = compared.lists() - before;
        println!("  {title:<20}{pid:>8}{restarts:>10}{relists:>9}{:>15.1} s", time.as_secs_f64());
        match compared.sidecar {
            Some(_) => ensure!(restarts == 0 && relists == 0, "{title} did not ride it out"),
            None => ensure!(restarts > 0, "the outage was too mild to show anything"),
        }
    }
    Ok(())
}

async fn check_that_the_gate_closes(compared: &ComparedManager<'_>, began: Instant) -> Result<()> {
    let Some(sidecar) = &compared.sidecar else { return Ok(()) };
    sidecar.reaches("recovering").await;
    let closed_after = began.elapsed();
    let api = sidecar.api();
    let write = compared.fixture.create(&api, "probe");
    let is_held = async || sidecar.metric("writegate_writes_held").await > 0.0;
    tokio::select! {
        reply = write => bail!("a write was not held: {reply:?}"),
        () = lab::until("a write is held", is_held) => {}
    }
    let title = compared.setup.title();
    println!("  {title:<20}gate closed after {closed_after:.1?}; writes wait in the sidecar");
    Ok(())
}
