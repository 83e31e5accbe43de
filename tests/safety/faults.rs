//! Three sidecars whose clients write without pause and ignore leadership, under random faults.
//! Two have `--lease` and one `--controller-lease`; two hold writes and one rejects them.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use lab::{Cluster, ClusterOptions, Fault, Fixture, Replica, http::Api, until, until_some};
use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{history::History, is_unharmed, knob, renew};

const NAMES: [&str; 3] = ["a", "b", "c"];
const WRITERS: usize = 4;
/// A writer sends its next write after this, answered or not, so that a cut link strands some.
const PATIENCE: Duration = Duration::from_millis(300);
const MAX_UNANSWERED: usize = 4;
const FLAGS: [&str; 3] = [
    "--leader-elect-lease-duration=3s",
    "--leader-elect-renew-deadline=1500ms",
    "--leader-elect-retry-period=300ms",
];

#[derive(Clone, Copy, Debug)]
enum Blow {
    /// On the leader's link, until a successor has the Lease.
    Cut(Fault),
    /// On the leader's link, for about as long as it takes the gate to close.
    Flicker(Fault),
    Sever,
    Freeze,
    Kill,
    Terminate,
    RestartApiserver,
    RestartEtcd,
}

/// One round of every blow. `FAULT_TAKEOVERS=200` goes on until there have been that many, and
/// `FAULT_SEED` repeats an order of blows.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_write_commits_after_a_successor_took_the_lease() {
    let wanted = knob("FAULT_TAKEOVERS").unwrap_or(1);
    let seed = knob("FAULT_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("FAULT_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);

    let apiserver_args = History::APISERVER_ARGS.map(str::to_owned).into();
    let cluster = Cluster::start_with(ClusterOptions { etcd: None, apiserver_args }).await;
    let fixture = Fixture::on(&cluster).await;
    let history = History::begin(&fixture).await;
    let (mut replicas, mut writers) = (Vec::new(), JoinSet::new());
    for name in NAMES {
        fixture.create(&fixture.api, name).await.ok();
        let (identity, pause) =
            (format!("--identity={name}"), format!("--pause-writes={}", name != "a"));
        let flags = [&FLAGS[..], &[&pause]].concat();
        let replica = if name == "c" {
            let host = fixture.controller_sidecar(&flags).await;
            writers.spawn(renew(host.api(), fixture.lease_path(), name, 3));
            host
        } else {
            fixture.replica(&[&flags[..], &[&identity, "--on-loss=standby"]].concat()).await
        };
        let (api, path) = (replica.api(), format!("{}/{name}", fixture.config_maps()));
        for writer in 0..WRITERS {
            writers.spawn(write(if writer == 0 { api.http1() } else { api.clone() }, path.clone()));
        }
        replicas.push(replica);
    }

    let (mut last, mut takeovers) = (None, 0);
    for round in 0.. {
        for blow in deck(round, &mut random) {
            let leader =
                until_some("somebody leads", async || leader(&fixture, &replicas).await).await;
            takeovers += u64::from(last.replace(leader).is_some_and(|last| last != leader));
            let bystander = &replicas[(leader + random.usize(1..3)) % 3].link;
            bystander.set(Fault::Delay(Duration::from_millis(random.u64(..100))));
            sleep(Duration::from_millis(random.u64(100..400))).await;
            println!("{blow:?} while {} leads", NAMES[leader]);
            strike(blow, &fixture, &replicas[leader], &mut random).await;
            bystander.heal();
        }
        if takeovers >= wanted {
            break;
        }
    }
    // Whatever the last blow stranded needs time to land.
    sleep(Duration::from_secs(1)).await;
    assert!(writers.try_join_next().is_none(), "a writer stopped");
    writers.shutdown().await;
    for replica in replicas {
        is_unharmed(&replica);
    }

    let verdict = history.check().await;
    println!("{} takeovers, {} committed writes", verdict.takeovers, verdict.writes);
    assert!(verdict.strays.is_empty(), "a second writer: {:#?}", verdict.strays);
    assert!(verdict.takeovers >= wanted && verdict.writers > 1, "too little happened: {verdict:?}");
}

fn deck(round: usize, random: &mut fastrand::Rng) -> Vec<Blow> {
    let slow = Fault::Delay(Duration::from_millis(random.u64(800..2500)));
    let cuts = [Fault::Partition, Fault::LoseReplies, Fault::Refuse, slow];
    let mut deck = cuts.map(Blow::Cut).to_vec();
    deck.push(Blow::Flicker(cuts[random.usize(..cuts.len())]));
    deck.extend([Blow::Sever, Blow::Freeze, Blow::Kill, Blow::Terminate]);
    // These take long and seldom move the Lease, so most rounds have more of the sharpest instead.
    deck.extend(match round % 8 {
        0 => [Blow::RestartApiserver, Blow::RestartEtcd],
        _ => [Blow::Freeze, Blow::Cut(Fault::Partition)],
    });
    random.shuffle(&mut deck);
    deck
}

async fn strike(blow: Blow, fixture: &Fixture<'_>, leader: &Replica, random: &mut fastrand::Rng) {
    let before = transitions(fixture).await;
    let takeover = until("the Lease changes hands", async || transitions(fixture).await > before);
    match blow {
        Blow::Cut(fault) => {
            leader.link.set(fault);
            takeover.await;
        }
        Blow::Flicker(fault) => {
            leader.link.set(fault);
            sleep(Duration::from_millis(random.u64(1000..3000))).await;
        }
        Blow::Sever => leader.link.blackhole_existing(),
        Blow::Freeze => {
            leader.process.freeze();
            takeover.await;
            leader.process.thaw();
        }
        Blow::Kill => leader.process.restart(),
        Blow::Terminate => {
            leader.process.terminate();
            leader.process.exited().await;
            leader.process.restart();
        }
        Blow::RestartApiserver => fixture.cluster.apiserver.restart(),
        Blow::RestartEtcd => fixture.cluster.etcd.restart(),
    }
    leader.link.heal();
    leader.ready().await;
    fixture.cluster.ready().await;
}

/// The Lease has the last word, since a broken sidecar may go on saying that it leads.
async fn leader(fixture: &Fixture<'_>, replicas: &[Replica]) -> Option<usize> {
    let spec = lease_spec(fixture).await?;
    let index = NAMES.iter().position(|name| spec["holderIdentity"] == *name)?;
    replicas[index].is("leading").await.then_some(index)
}

async fn transitions(fixture: &Fixture<'_>) -> u64 {
    let read = async || lease_spec(fixture).await?["leaseTransitions"].as_u64();
    until_some("the Lease can be read", read).await
}

/// `None` while the apiserver is away.
async fn lease_spec(fixture: &Fixture<'_>) -> Option<Value> {
    let reply = fixture.api.try_call("GET", &fixture.lease_path(), &Value::Null).await.ok()?;
    Some(reply.json()["spec"].take())
}

/// Each write changes the object, so each one that commits gets a revision of its own.
async fn write(api: Api, path: String) {
    let attempt = || async {
        let change = json!({"data": {"nonce": fastrand::u64(..).to_string()}});
        if !api.try_call("PATCH", &path, &change).await.is_ok_and(|reply| reply.status == 200) {
            sleep(Duration::from_millis(50)).await;
        }
    };
    let mut unanswered = FuturesUnordered::new();
    loop {
        let is_overdue = timeout(PATIENCE, unanswered.next()).await.is_err();
        if unanswered.is_empty() || (is_overdue && unanswered.len() < MAX_UNANSWERED) {
            unanswered.push(attempt());
        }
    }
}
