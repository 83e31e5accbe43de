//! Two kube-controller-managers in automatic mode, with all of their controllers, through one fault
//! after another. After each fault the leader gets new work.

use std::time::Duration;

use futures::future::join_all;
use lab::{
    Cluster, Fault, Fixture, Process, Replica,
    controllers::{TIMINGS, Work},
    env_number, until,
};
use tokio::time::{Instant, sleep, sleep_until};

const CYCLE: [Outage; 6] = [
    Outage::OfBothLinks(Fault::Partition),
    Outage::OfLeadersLink,
    Outage::OfBothLinks(Fault::Refuse),
    Outage::FrozenEtcd,
    Outage::OfBothLinks(Fault::LoseReplies),
    Outage::KilledApiserver,
];
const DEPLOYMENTS_PER_ROUND: usize = 20;
/// The limits on a sidecar's growth, from its peak in the first third of the rounds.
const MAX_GROWTH_KILOBYTES: u64 = 2048;
const MAX_GROWTH_DESCRIPTORS: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Outage {
    OfBothLinks(Fault),
    /// It lasts until the standby has taken over.
    OfLeadersLink,
    FrozenEtcd,
    KilledApiserver,
}

struct Candidate {
    user: String,
    sidecar: Replica,
    manager: Process,
}

/// The larger of the two sidecars' values at the end of a round.
#[derive(Debug)]
struct Sample {
    kilobytes: u64,
    descriptors: usize,
}

/// `SOAK_MINUTES=60` makes it sixty rounds, one a minute.
#[tokio::test]
#[ignore = "slow"]
async fn two_replicas_restart_only_after_a_takeover_and_their_sidecars_do_not_grow() {
    let minutes = env_number("SOAK_MINUTES");
    let rounds = minutes.unwrap_or(2) as u32;
    let round_time = if minutes.is_some() { Duration::from_secs(60) } else { Duration::ZERO };
    let cluster = Cluster::start().await;
    let fixture = Fixture::on(&cluster).await;
    let mut leader = Candidate::start(&fixture).await;
    fixture.reconciles(Work::Deployment).await;
    let mut standby = Candidate::start(&fixture).await;
    until("the standby has read the Lease", async || standby.sees_holder().await).await;

    let start = Instant::now();
    let mut samples = Vec::new();
    for (round, outage) in (1..=rounds).zip(CYCLE.into_iter().cycle()) {
        let standby_writes = if let Outage::OfLeadersLink = outage {
            let writes = replace(&fixture, &leader).await;
            std::mem::swap(&mut leader, &mut standby);
            writes
        } else {
            let writes = standby.writes(&cluster);
            let term = fixture.term().await;
            // A stock controller would exit within the first three seconds of this time.
            let closed_time = Duration::from_secs(3) + round_time / 4;
            interrupt(outage, &cluster, [&leader, &standby], closed_time).await;
            assert_eq!(fixture.term().await, term, "{outage:?} has ended the term");
            writes
        };
        reconcile_and_delete_deployments(&fixture).await;
        sleep_until(start + round_time * round).await;

        assert_eq!(standby.writes(&cluster), standby_writes, "the standby has written");
        for process in [&leader, &standby].map(Candidate::processes).concat() {
            assert!(process.is_running(), "it has exited in {outage:?}: {}", process.log());
        }
        let sidecars = [&leader.sidecar.process, &standby.sidecar.process];
        let sample = Sample {
            kilobytes: sidecars
                .map(|sidecar| sidecar.kilobytes("RssAnon"))
                .into_iter()
                .max()
                .unwrap(),
            descriptors: sidecars.map(Process::descriptors).into_iter().max().unwrap(),
        };
        println!("round {round}, {outage:?}: {sample:?}");
        samples.push(sample);
    }
    println!("{} writes", leader.writes(&cluster) + standby.writes(&cluster));
    assert_no_growth(&samples);
}

impl Candidate {
    async fn start(fixture: &Fixture<'_>) -> Self {
        let fixture = Fixture { user: fixture.cluster.superuser().await, ..fixture.clone() };
        let sidecar = fixture.automatic_sidecar(&["--pause-writes"]).await;
        let manager = fixture.controller_manager(&sidecar.kubeconfig(), &TIMINGS);
        Self { user: fixture.user.name, sidecar, manager }
    }

    fn processes(&self) -> [&Process; 2] {
        [&self.sidecar.process, &self.manager]
    }

    async fn sees_holder(&self) -> bool {
        self.sidecar.leader().await["holder"].is_string()
    }

    /// How many writes have reached the apiserver, other than those that a campaign makes.
    fn writes(&self, cluster: &Cluster) -> usize {
        let mut requests = cluster.audit(&self.user);
        requests.retain(|request| !["get", "list", "watch"].contains(&request.verb.as_str()));
        requests.retain(|request| !request.uri.contains("/leases"));
        requests.len()
    }
}

/// Cuts `leader` off until another leads, and then restarts its manager as a kubelet would. Returns
/// the number of its writes at the takeover.
async fn replace(fixture: &Fixture<'_>, leader: &Candidate) -> usize {
    let holder = fixture.holder().await;
    leader.sidecar.link.partition();
    until("the standby takes over", async || fixture.holder().await != holder).await;
    let writes = leader.writes(fixture.cluster);
    // The old leader's watches are about to bring it this work.
    let work = fixture.assign(Work::Deployment).await;
    leader.sidecar.link.heal();
    leader.manager.exited().await;
    leader.manager.restart();
    fixture.done(&work).await;
    leader.sidecar.reaches("standby").await;
    writes
}

/// The outage lasts until the leader's gate has been closed for `closed_time`.
async fn interrupt(
    outage: Outage,
    cluster: &Cluster,
    [leader, standby]: [&Candidate; 2],
    closed_time: Duration,
) {
    let links = [&leader.sidecar.link, &standby.sidecar.link];
    match outage {
        Outage::OfBothLinks(fault) => links.iter().for_each(|link| link.set(fault)),
        Outage::FrozenEtcd => cluster.etcd.freeze(),
        Outage::KilledApiserver => cluster.apiserver.kill(),
        Outage::OfLeadersLink => unreachable!(),
    }
    leader.sidecar.reaches("recovering").await;
    sleep(closed_time).await;
    match outage {
        Outage::FrozenEtcd => cluster.etcd.thaw(),
        Outage::KilledApiserver => cluster.apiserver.restart(),
        _ => links.iter().for_each(|link| link.heal()),
    }
    cluster.ready().await;
    leader.sidecar.reaches("leading").await;
}

async fn reconcile_and_delete_deployments(fixture: &Fixture<'_>) {
    join_all((0..DEPLOYMENTS_PER_ROUND).map(|_| fixture.reconciles(Work::Deployment))).await;
    let deployments = format!("/apis/apps/v1/namespaces/{}/deployments", fixture.namespace);
    fixture.api.delete(&deployments).await.ok();
}

fn assert_no_growth(samples: &[Sample]) {
    let (early, late) = samples.split_at(samples.len().div_ceil(3));
    let kilobytes = early.iter().map(|sample| sample.kilobytes).max().unwrap();
    let descriptors = early.iter().map(|sample| sample.descriptors).max().unwrap();
    for sample in late {
        assert!(sample.kilobytes <= kilobytes + MAX_GROWTH_KILOBYTES, "{samples:?}");
        assert!(sample.descriptors <= descriptors + MAX_GROWTH_DESCRIPTORS, "{samples:?}");
    }
}
