//! Pools and their health checks, against mock apiservers.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use bytes::Bytes;
use futures::{FutureExt, future::join_all};
use http::Request;
use lab::{
    Fault, holds_for,
    mock::{self, Mock},
    until, within,
};

use super::{testing::MockUpstream, *};
use crate::gate::{self, GateMove, State};

const ORDINARY: &SocketPolicy = &SocketPolicy::Ordinary;
const TIMINGS: CheckTimings = CheckTimings {
    period: Duration::from_millis(200),
    suspect_after: Duration::from_millis(100),
    retire_after: Duration::from_millis(200),
    timeout: Duration::from_secs(30),
};

struct Fixture {
    mock: MockUpstream,
    pool: Pool,
    /// What every request is answered with.
    status: Arc<AtomicU16>,
}

impl Fixture {
    async fn new(protocol: &str) -> Self {
        let status = Arc::new(AtomicU16::new(200));
        let shared = status.clone();
        let handler = move |_| std::future::ready(mock::reply(shared.load(Relaxed), ""));
        let mock =
            MockUpstream::start(async |pem| Mock::serve(Some((pem, protocol)), handler).await)
                .await;
        let pool =
            Pool::new(mock.upstream.clone(), AuthenticateAs::Sidecar, Windows::SMALL_STREAMS);
        Self { mock, pool, status }
    }

    async fn stream(&self) -> Stream {
        within("a stream is found", self.pool.stream(ORDINARY)).await.unwrap()
    }

    async fn run_round(&self) {
        HealthChecker::new(&self.pool, "/lease".to_owned(), TIMINGS, None)
            .run_round(ORDINARY)
            .await;
    }
}

async fn get(stream: &Stream) -> Result<u16, SendError> {
    let request = Request::new(Payload::Buffered(Bytes::new()));
    Ok(within("the request ends", stream.send(request)).await?.status().as_u16())
}

fn is_retired(stream: &Stream) -> bool {
    stream.retired().now_or_never().is_some()
}

#[tokio::test]
async fn many_requests_share_connections_and_leave_each_a_stream_for_checks() {
    let fixture = Fixture::new("h2").await;
    let streams = join_all((0..200).map(|_| fixture.stream())).await;
    let on = |generation| streams.iter().filter(|stream| stream.0.generation == generation).count();
    assert_eq!([on(1), on(2), on(3)], [99, 99, 2]);
    assert_eq!(fixture.mock.link.connections(), 3);
}

#[tokio::test]
async fn an_http1_connection_carries_one_request_at_a_time_and_is_used_again() {
    let fixture = Fixture::new("http/1.1").await;
    let first = fixture.stream().await;
    let second = fixture.stream().await;
    assert_ne!(first.0.generation, second.0.generation);
    assert_eq!(get(&first).await.unwrap(), 200);
    drop(first);
    until("the first is used again", async || fixture.stream().await.0.generation == 1).await;
}

#[tokio::test]
async fn a_dial_outlives_the_request_that_began_it() {
    let fixture = Fixture::new("h2").await;
    let link = &fixture.mock.link;
    link.partition();
    tokio::select! {
        _ = fixture.pool.stream(ORDINARY) => panic!("the partition let a dial through"),
        () = until("it dials", async || link.connections() > 0) => {}
    }
    link.heal();
    let connections = &fixture.mock.upstream.connections;
    until("the dial ends", async || connections.last_generation() > 0).await;
    assert_eq!(get(&fixture.stream().await).await.unwrap(), 200);
    assert_eq!(connections.open().len(), 1);
}

#[tokio::test]
async fn many_requests_share_one_failure_and_a_later_request_dials_again() {
    let fixture = Fixture::new("h2").await;
    fixture.mock.link.set(Fault::Refuse);
    let results = join_all((0..50).map(|_| fixture.pool.stream(ORDINARY))).await;
    assert!(results.iter().all(Result::is_err));
    assert_eq!(fixture.mock.link.connections(), 1);
    fixture.mock.link.heal();
    assert_eq!(get(&fixture.stream().await).await.unwrap(), 200);
}

#[tokio::test]
async fn a_connection_of_one_open_period_serves_no_other() {
    let fixture = Fixture::new("h2").await;
    let (mut control, gate) = gate::new();
    let hour = Duration::from_secs(3600);
    let mut streams = Vec::new();
    for _ in 0..2 {
        control.apply(GateMove::Close(State::Recovering));
        control.apply(GateMove::OpenUntil(crate::support::clock::Instant::now() + hour));
        let policy = SocketPolicy::Gated { period: gate.open_period().await, overrun: hour };
        streams.push(fixture.pool.stream(&policy).await.unwrap());
    }
    streams.push(fixture.stream().await);
    assert_eq!(streams.iter().map(|stream| stream.0.generation).collect::<Vec<_>>(), [1, 2, 3]);
    assert!(get(&streams[0]).await.is_err());
    assert_eq!(get(&streams[1]).await.unwrap(), 200);
}

#[tokio::test]
async fn a_stalled_connection_is_retired_with_the_unchecked_ones_to_its_address() {
    let fixture = Fixture::new("h2").await;
    let stalled = fixture.stream().await;
    let other_pool =
        || Pool::new(fixture.mock.upstream.clone(), AuthenticateAs::Caller, Windows::SMALL_STREAMS);
    let unchecked = other_pool().stream(ORDINARY).await.unwrap();
    let checked = other_pool().stream(ORDINARY).await.unwrap();
    checked.0.note_checked_for(Duration::from_secs(3600));
    fixture.mock.link.blackhole_existing();

    within("the round ends", fixture.run_round()).await;
    assert_eq!([&stalled, &unchecked, &checked].map(is_retired), [true, true, false]);
    assert_eq!(get(&fixture.stream().await).await.unwrap(), 200);
}

#[tokio::test]
async fn while_no_apiserver_works_a_connection_is_kept() {
    for status in [500, 503, 401, 403, 429] {
        let fixture = Fixture::new("h2").await;
        let stream = fixture.stream().await;
        fixture.status.store(status, Relaxed);
        let others_fail = async {
            until("it tries others", async || fixture.mock.link.connections() > 1).await;
            holds_for(TIMINGS.retire_after * 2, "it is kept", async || !is_retired(&stream)).await;
        };
        tokio::select! {
            () = fixture.run_round() => panic!("{status} passed the check"),
            () = others_fail => {}
        }
        assert_eq!(fixture.stream().await.0.generation, stream.0.generation);
    }
}

#[tokio::test]
async fn a_useful_answer_stands_in_for_a_check() {
    let fixture = Fixture::new("h2").await;
    let stream = fixture.stream().await;
    fixture.status.store(500, Relaxed);
    stream.note_useful_answer();
    let timings = CheckTimings { period: Duration::from_secs(3600), ..TIMINGS };
    let mut checker = HealthChecker::new(&fixture.pool, "/lease".to_owned(), timings, None);
    within("the round ends", checker.run_round(ORDINARY)).await;
}

#[tokio::test]
async fn a_connection_that_closes_before_it_becomes_suspect_is_still_retired() {
    let fixture = Fixture::new("h2").await;
    let stream = fixture.stream().await;
    fixture.mock.link.set(Fault::Refuse);
    until("it is closed", async || fixture.pool.usable(ORDINARY).is_empty()).await;
    fixture.mock.link.heal();

    stream.0.mark_suspect();
    within("the round ends", fixture.run_round()).await;
    assert!(is_retired(&stream));
}

#[tokio::test]
async fn an_apiserver_that_fails_every_check_gets_few_new_connections() {
    let fixture = Fixture::new("h2").await;
    let _stream = fixture.stream().await;
    fixture.status.store(429, Relaxed);
    let connections = || fixture.mock.link.connections();
    let dials_slow_down = async {
        // The first connection, its first replacement, and a burst of eight more.
        until("the burst is used up", async || connections() >= 10).await;
        holds_for(Duration::from_secs(4), "it dials seldom", async || connections() <= 11).await;
    };
    tokio::select! {
        () = fixture.run_round() => panic!("429 passed the check"),
        () = dials_slow_down => {}
    }
}

#[tokio::test]
async fn an_apiserver_that_is_slow_with_handshakes_gets_one_new_connection_at_first() {
    let fixture = Fixture::new("h2").await;
    let _stream = fixture.stream().await;
    fixture.status.store(429, Relaxed);
    fixture.mock.link.set(lab::Fault::Delay(Duration::from_millis(150)));
    let connections = || fixture.mock.link.connections();
    let dials_slow_down = async {
        until("a replacement is dialled", async || connections() == 2).await;
        holds_for(Duration::from_secs(3), "no other is", async || connections() == 2).await;
    };
    tokio::select! {
        () = fixture.run_round() => panic!("429 passed the check"),
        () = dials_slow_down => {}
    }
}
