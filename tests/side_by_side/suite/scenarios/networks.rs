//! The apiserver is healthy, and the network or DNS is poor.

use std::time::{Duration, Instant};

use futures::future::join_all;
use lab::until;
use serde_json::json;
use tokio::time::sleep;

use super::create_dead_leaders_lease;
use crate::suite::run::ScenarioRun;

pub(crate) async fn slow_name_lookup(run: &ScenarioRun<'_>) {
    const LOOKUP_TIME: Duration = Duration::from_secs(5);
    run.dns.delay_answers(LOOKUP_TIME);
    run.time_start(&[]).await;
    assert!(run.stock.measured.borrow().time >= LOOKUP_TIME, "stock looked no name up");
}

/// DNS goes away while the controllers are standbys, and then they get to lead. Stock goes on with
/// the connection that it polled the Lease on.
pub(crate) async fn dns_away(run: &ScenarioRun<'_>) {
    run.on_both_sides(async |side| {
        create_dead_leaders_lease(side, Duration::from_secs(3600)).await;
        side.start(run.timings, &[]).await;
        until("the standby connects", async || side.balancer.connections() > 0).await;
    })
    .await;
    // Time for both standbys to finish starting, and to read their Leases.
    sleep(2 * run.timings.retry_period).await;
    run.dns.stop_answering();
    let release = json!({"holderIdentity": "", "leaseDurationSeconds": 1});
    let take_over = run.on_both_sides(async |side| {
        let work = side.assign().await;
        side.fixture.edit_lease(release.clone()).await;
        // client-go polls at random intervals of up to 4.4 s, which would hide what DNS costs.
        until("the standby leads", async || !side.fixture.holder().await.is_empty()).await;
        side.time_work(&[work], Instant::now()).await;
    });
    let (lookup, ()) = tokio::join!(tokio::net::lookup_host("kubernetes:443"), take_over);
    assert!(lookup.is_err(), "DNS still answers");
}

pub(crate) async fn long_round_trip(run: &ScenarioRun<'_>) {
    const ROUND_TRIP: Duration = Duration::from_secs(2);
    run.sides().iter().for_each(|side| side.balancer.set_round_trip(ROUND_TRIP));
    run.time_start(&[]).await;
    assert!(run.stock.measured.borrow().time >= 3 * ROUND_TRIP, "stock's link was not slow");
}

/// Only what the controllers send is lost, so they see the work, and write into the loss.
pub(crate) async fn packet_loss_during_a_write(run: &ScenarioRun<'_>) {
    const LOSS_TIME: Duration = Duration::from_millis(3200);
    run.start_and_warm_up(&[]).await;
    let began = Instant::now();
    run.sides().iter().for_each(|side| side.packets.drop_from_clients());
    // TCP retransmits after about 3.3 s. Without this pause, chance would decide on each side
    // whether the loss has ended by then.
    sleep(Duration::from_millis(300)).await;
    let work = join_all(run.sides().map(|side| side.assign())).await;
    sleep(LOSS_TIME.saturating_sub(began.elapsed())).await;
    for (side, work) in run.sides().into_iter().zip(&work) {
        assert!(!side.fixture.is_done(work).await, "the write got through the loss");
    }
    run.clear_packet_filters();
    let sides = run.sides().into_iter().zip(&work);
    join_all(sides.map(|(side, work)| side.time_work(std::slice::from_ref(work), began))).await;
}
