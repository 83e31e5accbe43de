//! One sidecar process, one term, steady traffic of every kind, and outage after outage.

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use lab::{Fault, Fixture, Process, http::Api, until};
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{env_number, renew_forever};

/// One pooled connection each for reads, writes and the election, the controller's, and spares.
const RESTING_CONNECTIONS: usize = 6;
/// What the allocator may keep or return between two rounds without anything having leaked.
const SLACK_KILOBYTES: u64 = 2048;

/// `SOAK_MINUTES=30` makes it thirty outages, one a minute.
#[tokio::test]
async fn outages_leak_no_memory_sockets_or_tasks() {
    let (rounds, period) = env_number("SOAK_MINUTES").map_or((3, 0), |minutes| (minutes, 60));
    let fixture = Fixture::shared().await;
    let replica = fixture.controller_sidecar(&["--pause-writes"]).await;
    let (process, link) = (&replica.process, &replica.link);
    let tasks = async || replica.metric("writegate_tasks").await as usize;
    let (idle_descriptors, idle_tasks) = (descriptors(process), tasks().await);
    let _controller = AbortOnDropHandle::new(tokio::spawn(renew_forever(
        replica.api(),
        fixture.lease_path(),
        "controller",
        60,
    )));
    replica.reaches("leading").await;
    fixture.can_write(&replica).await;
    fixture.create(&fixture.api, "subject").await.ok();
    let term = fixture.term().await;

    let (start, mut memory) = (Instant::now(), Vec::new());
    for round in 0..rounds {
        let mut traffic = JoinSet::new();
        let watch = fixture.api.watch_path(&fixture.config_maps()).await;
        for api in [replica.api(), replica.api().http1()] {
            let subject = format!("{}/subject", fixture.config_maps());
            traffic.spawn(repeat(api.clone(), "PATCH", subject));
            traffic.spawn(repeat(api.clone(), "GET", fixture.config_maps()));
            traffic.spawn(repeat(api, "GET", watch.clone()));
        }
        link.set([Fault::Partition, Fault::Refuse, Fault::LoseReplies][round as usize % 3]);
        replica.reaches("recovering").await;
        sleep(Duration::from_secs(1 + period / 4)).await;
        link.heal();
        replica.reaches("leading").await;
        fixture.can_write(&replica).await;
        sleep_until(start + Duration::from_secs(period * (round + 1))).await;

        traffic.shutdown().await;
        until("the traffic leaves nothing behind", async || {
            descriptors(process) <= idle_descriptors + RESTING_CONNECTIONS
                && tasks().await <= idle_tasks + 2 * RESTING_CONNECTIONS
                && replica.metric("writegate_writes_held").await == 0.0
        })
        .await;
        let (resident, requests) =
            (process.kilobytes("RssAnon"), replica.metric("writegate_requests_total").await);
        let (open, tasks) = (descriptors(process), tasks().await);
        println!(
            "outage {round}: {requests} requests, {resident} kB, {open} descriptors, {tasks} tasks"
        );
        memory.push(resident);
    }

    assert_eq!(fixture.term().await, term);
    let (warm, last) = (memory[memory.len() / 3], memory[memory.len() - 1]);
    assert!(last <= warm + SLACK_KILOBYTES, "memory grows: {memory:?}");
}

fn descriptors(process: &Process) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap().count()
}

/// An impatient client: it walks away from watches, held writes and reads that hang.
async fn repeat(api: Api, method: &'static str, path: String) {
    for count in 0_u64.. {
        let body: Value = json!({"data": {"count": count.to_string()}});
        let body = if method == "GET" { Bytes::new() } else { body.to_string().into() };
        let request = Request::builder().method(method).uri(&path);
        let request = request.header("content-type", "application/merge-patch+json");
        let exchange = async {
            let mut body = api.send(request.body(body).unwrap()).await.ok()?.into_body();
            while body.frame().await?.is_ok() {}
            Some(())
        };
        let _ = timeout(Duration::from_secs(2), exchange).await;
        sleep(Duration::from_millis(150)).await;
    }
}
