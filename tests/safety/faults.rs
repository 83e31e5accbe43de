//! Three sidecars whose clients write without pause, under random faults. Two hold writes and one
//! rejects them. The clients never exit, and retry as kube-rs and fabric8 do.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use lab::{
    Attempt, Cluster, ClusterOptions, Elector, Fault, Fixture, Replica, env_number, http::Api,
    until, until_some,
};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{assert_running_without_panic, history::History};

const IDENTITIES: [&str; 3] = ["a", "b", "c"];
/// For each replica, which also has one writer on HTTP/1.1.
const HTTP2_WRITERS: usize = 3;
/// A writer waits this long for an answer before it sends another write, so that several are in
/// flight when a link fails.
const WRITE_INTERVAL: Duration = Duration::from_millis(300);
const MAX_UNANSWERED: usize = 4;
/// The controllers declare the lease duration of [`TIMINGS`].
const DECLARED: Duration = Duration::from_secs(3);
const TIMINGS: [&str; 3] = [
    "--leader-elect-lease-duration=3s",
    "--leader-elect-renew-deadline=1500ms",
    "--leader-elect-retry-period=300ms",
];

#[derive(Clone, Copy)]
enum Mode {
    /// Two sidecars have `--lease` and one `--controller-lease`. Their clients ignore leadership.
    Named,
    /// The clients write for as long as their elector has not been refused.
    Automatic,
}

#[derive(Clone, Copy, Debug)]
enum Disruption {
    /// A fault on the leader's link that lasts until a successor has the Lease.
    LinkFaultUntilTakeover(Fault),
    /// A fault on the leader's link that lasts about as long as the gate takes to close.
    BriefLinkFault(Fault),
    BlackholeConnections,
    Freeze,
    Kill,
    /// The leader dies with writes queued in a partition, which heals after the takeover.
    KillInPartition,
    Terminate,
    DeleteLease,
    RestartApiserver,
    RestartEtcd,
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_write_commits_after_a_successor_took_the_lease() {
    run(Mode::Named).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_write_commits_in_automatic_mode_after_a_successor_took_the_lease() {
    run(Mode::Automatic).await;
}

/// Runs each disruption once. `FAULT_TAKEOVERS=200` goes on until there have been that many
/// takeovers, and `FAULT_SEED` repeats an order of disruptions.
async fn run(mode: Mode) {
    let wanted = env_number("FAULT_TAKEOVERS").unwrap_or(1);
    let seed = env_number("FAULT_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("FAULT_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);

    let apiserver_args = History::APISERVER_ARGS.map(str::to_owned).into();
    let cluster = Cluster::start_with(ClusterOptions { etcd: None, apiserver_args }).await;
    let fixture = Fixture::on(&cluster).await;
    let history = History::begin(&fixture).await;
    let mut replicas = Vec::new();
    let mut writers = JoinSet::new();
    for name in IDENTITIES {
        fixture.create(&fixture.api, name).await.ok();
        let (may_write_sender, may_write) = watch::channel(matches!(mode, Mode::Named));
        let identity = format!("--identity={name}");
        let pause = format!("--pause-writes={}", name != "a");
        let replica = match mode {
            Mode::Named if name == "c" => {
                let sidecar = fixture.following_sidecar(&[&pause]).await;
                writers.spawn(elect(sidecar.api(), fixture.lease_path(), name));
                sidecar
            }
            Mode::Named => {
                let args = [&TIMINGS[..], &[&pause, &identity, "--on-loss=standby"]].concat();
                fixture.replica(&args).await
            }
            Mode::Automatic => {
                let sidecar = fixture.automatic_sidecar(&[&pause]).await;
                let elector = Elector::new(sidecar.api(), fixture.lease_path(), name, DECLARED);
                writers.spawn(believe_until_refused(elector, may_write_sender));
                sidecar
            }
        };
        let api = replica.api();
        let path = format!("{}/{name}", fixture.config_maps());
        writers.spawn(write(api.http1(), path.clone(), may_write.clone()));
        for _ in 0..HTTP2_WRITERS {
            writers.spawn(write(api.clone(), path.clone(), may_write.clone()));
        }
        replicas.push(replica);
    }

    let mut previous_leader = None;
    let mut takeovers = 0;
    for round in 0.. {
        for disruption in shuffled_disruptions(round, &mut random) {
            let leader =
                until_some("a leader writes", async || writing_leader(&fixture, &replicas).await)
                    .await;
            if previous_leader.is_some_and(|previous| previous != leader) {
                takeovers += 1;
            }
            previous_leader = Some(leader);
            let standby_link = &replicas[(leader + random.usize(1..3)) % 3].link;
            standby_link.set(Fault::Delay(Duration::from_millis(random.u64(..100))));
            sleep(Duration::from_millis(random.u64(100..400))).await;
            println!("{disruption:?} while {} leads", IDENTITIES[leader]);
            disrupt(disruption, &fixture, &replicas[leader], &mut random).await;
            standby_link.heal();
        }
        if takeovers >= wanted {
            break;
        }
    }
    // Give writes that the last disruption delayed the time to commit.
    sleep(Duration::from_secs(1)).await;
    assert!(writers.try_join_next().is_none(), "a writer stopped");
    writers.shutdown().await;
    for replica in replicas {
        assert_running_without_panic(&replica);
    }

    let report = history.check().await;
    println!("{} takeovers, {} committed writes", report.takeovers, report.writes);
    assert!(report.violations.is_empty(), "a second writer: {:#?}", report.violations);
    assert!(report.takeovers >= wanted && report.writers > 1, "too little happened: {report:?}");
}

fn shuffled_disruptions(round: usize, random: &mut fastrand::Rng) -> Vec<Disruption> {
    let slow = Fault::Delay(Duration::from_millis(random.u64(800..2500)));
    let link_faults = [Fault::Partition, Fault::LoseReplies, Fault::Refuse, slow];
    let mut disruptions = link_faults.map(Disruption::LinkFaultUntilTakeover).to_vec();
    disruptions.push(Disruption::BriefLinkFault(link_faults[random.usize(..link_faults.len())]));
    disruptions.extend([
        Disruption::BlackholeConnections,
        Disruption::Freeze,
        Disruption::Kill,
        Disruption::KillInPartition,
        Disruption::Terminate,
        Disruption::DeleteLease,
    ]);
    // Restarts take long and seldom move the Lease, so seven rounds in eight replace them with the
    // disruptions that are likeliest to expose a second writer.
    disruptions.extend(match round % 8 {
        0 => [Disruption::RestartApiserver, Disruption::RestartEtcd],
        _ => [Disruption::Freeze, Disruption::LinkFaultUntilTakeover(Fault::Partition)],
    });
    random.shuffle(&mut disruptions);
    disruptions
}

async fn disrupt(
    disruption: Disruption,
    fixture: &Fixture<'_>,
    leader: &Replica,
    random: &mut fastrand::Rng,
) {
    let before = leader.leader().await["identity"].take();
    let takeover = until("the Lease changes hands", async || {
        let holder = holder(fixture).await;
        !holder.is_empty() && before != holder
    });
    match disruption {
        Disruption::LinkFaultUntilTakeover(fault) => {
            leader.link.set(fault);
            takeover.await;
        }
        Disruption::BriefLinkFault(fault) => {
            leader.link.set(fault);
            sleep(Duration::from_millis(random.u64(1000..3000))).await;
        }
        Disruption::BlackholeConnections => leader.link.blackhole_existing(),
        Disruption::Freeze => {
            leader.process.freeze();
            takeover.await;
            leader.process.thaw();
        }
        Disruption::Kill => leader.process.restart(),
        Disruption::KillInPartition => {
            leader.link.partition();
            sleep(2 * WRITE_INTERVAL).await;
            leader.process.kill();
            takeover.await;
            leader.process.restart();
        }
        Disruption::Terminate => {
            leader.process.terminate();
            leader.process.exited().await;
            leader.process.restart();
        }
        Disruption::DeleteLease => drop(fixture.api.delete(&fixture.lease_path()).await.ok()),
        Disruption::RestartApiserver => fixture.cluster.apiserver.restart(),
        Disruption::RestartEtcd => fixture.cluster.etcd.restart(),
    }
    leader.link.heal();
    leader.ready().await;
    fixture.cluster.ready().await;
}

/// The leader, if a write of its commits within one write interval. Disrupting a leader that has
/// no writes under way could not produce a late one.
async fn writing_leader(fixture: &Fixture<'_>, replicas: &[Replica]) -> Option<usize> {
    let index = leader(fixture, replicas).await?;
    let path = format!("{}/{}", fixture.config_maps(), IDENTITIES[index]);
    let before = try_get(fixture, &path).await?;
    sleep(WRITE_INTERVAL).await;
    let after = try_get(fixture, &path).await?;
    if after["data"] == before["data"] { None } else { Some(index) }
}

/// The index of the replica that the Lease names, once that replica says that it leads. The Lease
/// is read first because a broken sidecar may still claim to lead after a takeover.
async fn leader(fixture: &Fixture<'_>, replicas: &[Replica]) -> Option<usize> {
    let spec = lease_spec(fixture).await?;
    let index = IDENTITIES.iter().position(|name| spec["holderIdentity"] == *name)?;
    if replicas[index].is("leading").await { Some(index) } else { None }
}

async fn holder(fixture: &Fixture<'_>) -> String {
    let read = async || lease_spec(fixture).await?["holderIdentity"].as_str().map(str::to_owned);
    until_some("the Lease can be read", read).await
}

async fn lease_spec(fixture: &Fixture<'_>) -> Option<Value> {
    let mut lease = try_get(fixture, &fixture.lease_path()).await?;
    Some(lease["spec"].take())
}

/// `None` while the apiserver is away.
async fn try_get(fixture: &Fixture<'_>, path: &str) -> Option<Value> {
    let reply = fixture.api.try_call("GET", path, &Value::Null).await.ok()?;
    if reply.status == 200 { Some(reply.json()) } else { None }
}

/// A controller that ignores every refusal. Now and then it releases the Lease, or falls silent, and
/// comes back under the same identity.
async fn elect(api: Api, path: String, identity: &str) {
    loop {
        let (holder, pause) = match fastrand::u8(..40) {
            0 => ("", Duration::ZERO),
            1 => (identity, Duration::from_secs(4)),
            _ => (identity, WRITE_INTERVAL),
        };
        let _ = api.try_write_lease(&path, holder, DECLARED.as_secs() as u32).await;
        sleep(pause).await;
    }
}

/// A controller that has no renew deadline of its own, so that only the gate can stop its writes.
async fn believe_until_refused(mut elector: Elector, believes: watch::Sender<bool>) {
    loop {
        match timeout(DECLARED, elector.attempt()).await {
            Ok(Attempt::Leads) => _ = believes.send_replace(true),
            Ok(Attempt::Refused) => _ = believes.send_replace(false),
            Ok(Attempt::Failed) | Err(_) => {}
        }
        sleep(WRITE_INTERVAL).await;
    }
}

/// Sends a write again after each 429, 503 and 504, whatever its elector has learned meanwhile.
async fn send_with_retries(api: &Api, path: &str, change: &Value) -> bool {
    let mut pause = Duration::from_millis(5);
    loop {
        match api.try_call("PATCH", path, change).await.map(|reply| reply.status) {
            Ok(429 | 503 | 504) => sleep(pause).await,
            status => return status.is_ok_and(|status| status == 200),
        }
        pause = (2 * pause).min(WRITE_INTERVAL);
    }
}

/// Each write changes the object, so each one that commits gets a revision of its own.
async fn write(api: Api, path: String, may_write: watch::Receiver<bool>) {
    let attempt = || async {
        let change = json!({"data": {"nonce": fastrand::u64(..).to_string()}});
        let is_allowed = *may_write.borrow();
        if !is_allowed || !send_with_retries(&api, &path, &change).await {
            sleep(Duration::from_millis(50)).await;
        }
    };
    let mut unanswered = FuturesUnordered::new();
    loop {
        let is_overdue = timeout(WRITE_INTERVAL, unanswered.next()).await.is_err();
        if unanswered.is_empty() || (is_overdue && unanswered.len() < MAX_UNANSWERED) {
            unanswered.push(attempt());
        }
    }
}
