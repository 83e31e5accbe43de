//! What sidecars cost the apiserver: while idle, and when many recover at once.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use lab::{
    Cluster, Fixture,
    comparison::{ComparedManager, Setup},
    controllers::Work,
};
use tokio::time::sleep;

use crate::{first_reconcile, supervised};

const MINUTE: Duration = Duration::from_secs(60);
/// Each operator of the crowd has this many objects in its cache.
const OBJECTS: usize = 20;
const OUTAGE: Duration = Duration::from_secs(30);

pub(crate) async fn compare_idle() {
    let cluster = Cluster::start().await;
    let mut managers = Vec::new();
    for setup in [Setup::Stock, Setup::Automatic] {
        let fixture = Fixture::on(&cluster).await;
        let leader = ComparedManager::start(fixture.clone(), setup, Work::Echo, &[]).await;
        first_reconcile(&leader, Instant::now()).await;
        let as_standby = Fixture { user: cluster.superuser().await, ..fixture };
        managers.extend([leader, ComparedManager::start(as_standby, setup, Work::Echo, &[]).await]);
    }
    let requests =
        || managers.iter().map(|manager| cluster.audit(&manager.fixture.user.name).len());
    sleep(MINUTE / 4).await;
    let before: Vec<_> = requests().collect();
    sleep(2 * MINUTE).await;
    let rates: Vec<_> =
        requests().zip(before).map(|(after, before)| (after - before) as f64 / 2.0).collect();
    println!("| Requests a minute | Stock | With the sidecar | Ratio |\n|---|---|---|---|");
    for (index, role) in ["A leader", "A standby"].into_iter().enumerate() {
        let (stock, ours) = (rates[index], rates[index + 2]);
        println!("| {role} | {stock:.0} | {ours:.0} | {:.2}x |", ours / stock);
    }
}

/// `OPERATORS` says how many there are.
pub(crate) async fn compare_crowds() {
    let size = lab::env_number("OPERATORS").unwrap_or(200);
    // Each connection takes two descriptors in the link that relays it.
    lab::raise_descriptor_limit();
    let stock = crowd(Setup::Stock, size).await;
    eprintln!("stock: {stock:.0?}");
    let ours = crowd(Setup::Automatic, size).await;
    println!(
        "| {size} operators, in the minute after | | Stock | With sidecars | Ratio |\n|---|---|---|---|---|"
    );
    for (outage, (stock, ours)) in ["A partition", "A restart"].iter().zip(stock.iter().zip(ours)) {
        for (index, name) in
            ["Requests", "New connections", "The apiserver's CPU seconds", "Restarts"]
                .iter()
                .enumerate()
        {
            let (stock, ours) = (stock[index], ours[index]);
            println!("| {outage} | {name} | {stock:.0} | {ours:.0} | {:.2}x |", ours / stock);
        }
    }
}

/// Requests, connections, CPU seconds and restarts: for a partition, and for a restart of the apiserver.
async fn crowd(setup: Setup, size: u64) -> [[f64; 4]; 2] {
    let cluster = Cluster::start().await;
    let shared = Fixture::on(&cluster).await;
    let start = async |_| {
        let fixture = Fixture { namespace: cluster.namespace().await, ..shared.clone() };
        for _ in 1..OBJECTS {
            fixture.assign(Work::Echo).await;
        }
        let manager = ComparedManager::start(fixture, setup, Work::Echo, &[]).await;
        first_reconcile(&manager, Instant::now()).await;
        manager
    };
    let managers: Vec<_> = stream::iter(0..size).map(start).buffer_unordered(4).collect().await;
    let requests = || cluster.audit(&shared.user.name).len() as f64;
    let connections =
        || managers.iter().map(|manager| manager.link.connections() as f64).sum::<f64>();
    let restarts = || managers.iter().map(|manager| f64::from(manager.restarts.get())).sum::<f64>();
    let measure = async |is_partition: bool| {
        sleep(MINUTE / 4).await;
        let restarts_before = restarts();
        if is_partition {
            managers.iter().for_each(|manager| manager.link.partition());
        } else {
            cluster.apiserver.kill();
        }
        sleep(OUTAGE).await;
        let mut before = [requests(), connections(), 0.0, restarts_before];
        if is_partition {
            before[2] = cluster.apiserver.cpu_seconds();
            managers.iter().for_each(|manager| manager.link.heal());
        } else {
            cluster.apiserver.restart();
            // Connections that were refused cost the apiserver nothing.
            lab::until("it listens", async || {
                tokio::net::TcpStream::connect(cluster.address()).await.is_ok()
            })
            .await;
            before[1] = connections();
        }
        sleep(MINUTE).await;
        let after = [requests(), connections(), cluster.apiserver.cpu_seconds(), restarts()];
        std::array::from_fn(|index| after[index] - before[index])
    };
    supervised(&managers, async { [measure(true).await, measure(false).await] }).await
}
