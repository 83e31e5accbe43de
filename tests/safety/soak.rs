//! One sidecar process in one term, through outage after outage, with traffic of every kind.
//!
//! Each round is an outage followed by a fixed number of requests. After each round the sidecar
//! must be back to its resting sockets and tasks, and its memory is recorded.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use http::Request;
use http_body_util::BodyExt;
use lab::{Fault, Fixture, Replica, env_number, http::Api, median, until, within};
use serde_json::json;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::renew_forever;

const FAULTS: [Fault; 3] = [Fault::Partition, Fault::Refuse, Fault::LoseReplies];
/// One pooled connection each for reads, writes and the election, the controller's, and spares.
const RESTING_CONNECTIONS: usize = 6;
/// A count and not a duration, so that a busy machine measures a leak as well as a quiet one.
const REQUESTS_PER_ROUND: usize = 1200;
const CLIENTS: usize = 4;
/// The limit on the median round's growth. The heap of a sidecar with no leak still grows now and
/// then, when a burst sets a new peak, but a leak makes it grow in every round.
const MAX_BYTES_PER_REQUEST: f64 = 128.0;
/// The limit on all growth after the first third of the rounds. It is for leaks that the median
/// misses, such as a table that grows in rare, large steps.
const MAX_TOTAL_BYTES: f64 = 2048.0 * 1024.0;

/// The sidecar's totals at the end of a round.
#[derive(Debug)]
struct Sample {
    requests: f64,
    anonymous_bytes: f64,
}

/// `SOAK_MINUTES=30` makes it thirty rounds, one a minute.
#[tokio::test]
async fn outages_leak_no_memory_sockets_or_tasks() {
    let minutes = env_number("SOAK_MINUTES");
    let rounds = minutes.unwrap_or(6) as u32;
    assert!(rounds >= 2, "SOAK_MINUTES must be at least 2, to compare one round with another");
    let round_time = if minutes.is_some() { Duration::from_secs(60) } else { Duration::ZERO };

    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&["--pause-writes"]).await;
    let process = &sidecar.process;
    let tasks = async || sidecar.metric("writegate_tasks").await as usize;
    let idle_descriptors = process.descriptors();
    let idle_tasks = tasks().await;
    let election = renew_forever(sidecar.api(), fixture.lease_path(), "controller", 60);
    let _election = AbortOnDropHandle::new(tokio::spawn(election));
    sidecar.reaches("leading").await;
    fixture.can_write(&sidecar).await;
    fixture.create(&fixture.api, "subject").await.ok();
    let term = fixture.term().await;

    let start = Instant::now();
    let mut samples = Vec::new();
    for (round, fault) in (1..=rounds).zip(FAULTS.into_iter().cycle()) {
        let mut traffic = start_background_traffic(&fixture, &sidecar).await;
        sidecar.link.set(fault);
        sidecar.reaches("recovering").await;
        sleep(Duration::from_secs(1) + round_time / 4).await;
        sidecar.link.heal();
        sidecar.reaches("leading").await;
        fixture.can_write(&sidecar).await;
        sleep_until(start + round_time * round).await;
        traffic.shutdown().await;

        let clients = (0..CLIENTS).map(|_| send_requests(&fixture, sidecar.api()));
        within("the round's requests are answered", join_all(clients)).await;
        until("the traffic leaves nothing behind", async || {
            process.descriptors() <= idle_descriptors + RESTING_CONNECTIONS
                && tasks().await <= idle_tasks + 2 * RESTING_CONNECTIONS
                && sidecar.metric("writegate_writes_held").await == 0.0
        })
        .await;

        let kilobytes = process.kilobytes("RssAnon");
        let requests = sidecar.metric("writegate_requests_total").await;
        println!(
            "outage {round}: {requests} requests, {kilobytes} kB, {} descriptors, {} tasks",
            process.descriptors(),
            tasks().await
        );
        samples.push(Sample { requests, anonymous_bytes: kilobytes as f64 * 1024.0 });
    }

    assert_eq!(fixture.term().await, term);
    assert_no_leak(&samples);
}

fn assert_no_leak(samples: &[Sample]) {
    let mut growth_per_request = Vec::new();
    for [before, after] in samples.array_windows() {
        let growth = after.anonymous_bytes - before.anonymous_bytes;
        growth_per_request.push(growth / (after.requests - before.requests));
    }
    println!("bytes of growth per request, by round: {growth_per_request:.0?}");
    let typical = median(growth_per_request);
    assert!(typical < MAX_BYTES_PER_REQUEST, "memory grows with every request: {typical:.0} bytes");

    let warmed_up = &samples[samples.len() / 3];
    let total = samples.last().unwrap().anonymous_bytes - warmed_up.anonymous_bytes;
    assert!(total <= MAX_TOTAL_BYTES, "memory grew by {total} bytes: {samples:?}");
}

/// Sends one client's share of a round's requests: reads, writes and watches in equal parts.
async fn send_requests(fixture: &Fixture<'_>, api: Api) {
    let subject = format!("{}/subject", fixture.config_maps());
    let watch = fixture.api.watch_path(&fixture.config_maps()).await;
    let mut succeeded = 0;
    while succeeded < REQUESTS_PER_ROUND / CLIENTS {
        for (method, path) in [("GET", &subject), ("PATCH", &subject), ("GET", &watch)] {
            // Dropping the response ends the watch. The empty patch costs etcd no write.
            let response = api.send(request(method, path, "{}".to_owned())).await.unwrap();
            // A busy machine may close the gate, which fails the writes in flight.
            if response.status() == 200 {
                succeeded += 1;
            }
        }
    }
}

/// Starts writes, lists and watches over both versions of HTTP, to run through an outage.
async fn start_background_traffic(fixture: &Fixture<'_>, sidecar: &Replica) -> JoinSet<()> {
    let subject = format!("{}/subject", fixture.config_maps());
    let watch = fixture.api.watch_path(&fixture.config_maps()).await;
    let mut traffic = JoinSet::new();
    for api in [sidecar.api(), sidecar.api().http1()] {
        traffic.spawn(repeat(api.clone(), "PATCH", subject.clone()));
        traffic.spawn(repeat(api.clone(), "GET", fixture.config_maps()));
        traffic.spawn(repeat(api, "GET", watch.clone()));
    }
    traffic
}

/// Repeats a request, and abandons any that takes two seconds: a watch, a held write or a read
/// that hangs.
async fn repeat(api: Api, method: &'static str, path: String) {
    for count in 0_u64.. {
        let patch = json!({"data": {"count": count.to_string()}}).to_string();
        let exchange = async {
            let Ok(mut response) = api.send(request(method, &path, patch)).await else { return };
            while let Some(Ok(_)) = response.frame().await {}
        };
        let _ = timeout(Duration::from_secs(2), exchange).await;
        sleep(Duration::from_millis(150)).await;
    }
}

/// Only a PATCH carries `patch` as its body.
fn request(method: &str, path: &str, patch: String) -> Request<Bytes> {
    let body = if method == "PATCH" { patch.into() } else { Bytes::new() };
    let request = Request::builder().method(method).uri(path);
    request.header("content-type", "application/merge-patch+json").body(body).unwrap()
}
