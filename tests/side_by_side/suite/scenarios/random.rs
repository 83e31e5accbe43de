//! Combinations of faults, drawn from a seed.

use std::time::Duration;

use lab::{ExtraApiserver, Kubelets};
use tokio::time::sleep;

use crate::suite::{
    Form,
    run::{NODE_LIFECYCLE, ScenarioRun},
};

const SEED_VARIABLE: &str = "SIDE_BY_SIDE_SEED";
/// The short form must give the same answer each time, so only the long form draws a new seed.
const SHORT_FORM_SEED: u64 = 1;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Partition,
    RefusedConnections,
    ResetConnections,
    PacketLoss,
    SlowLink,
    SlowDns,
    DnsAway,
    FrozenEtcd,
    BackendLosesEtcd,
}

const FAULTS: [Fault; 9] = [
    Fault::Partition,
    Fault::RefusedConnections,
    Fault::ResetConnections,
    Fault::PacketLoss,
    Fault::SlowLink,
    Fault::SlowDns,
    Fault::DnsAway,
    Fault::FrozenEtcd,
    Fault::BackendLosesEtcd,
];

/// Each round holds two or three faults at once, heals them, and times a reconcile. A round lasts
/// either well under the renew deadline or well over it, so that chance does not decide a restart.
pub(crate) async fn random_faults(run: &ScenarioRun<'_>) {
    let seed = match (std::env::var(SEED_VARIABLE), run.form) {
        (Ok(seed), _) => seed.parse().unwrap_or_else(|_| panic!("{SEED_VARIABLE} is no number")),
        (Err(_), Form::Short) => SHORT_FORM_SEED,
        (Err(_), Form::Long) => fastrand::u64(..1_000_000),
    };
    eprintln!("{SEED_VARIABLE}={seed}");
    run.note(format!("{SEED_VARIABLE}={seed}"));
    let mut random = fastrand::Rng::with_seed(seed);

    let backend = run.cluster.add_apiserver(&[]).await;
    run.route_to(backend.address());
    let _kubelets = Kubelets::start(&run.cluster.api(), 3).await;
    run.start_and_warm_up(&[NODE_LIFECYCLE]).await;
    let brief = run.timings.renew_deadline / 5;
    let long = run.timings.long_outage();
    for length in [brief, long, brief, long] {
        let count = random.usize(2..=3);
        let faults = random.choose_multiple(FAULTS, count);
        eprintln!("{faults:?} for {length:?}");
        faults.iter().for_each(|fault| fault.begin(run, &backend));
        sleep(length).await;
        heal(run, &backend);
        run.time_reconcile().await;
        // Let each side renew, so that two short faults do not add up to a long one.
        sleep(2 * run.timings.retry_period).await;
    }
}

impl Fault {
    fn begin(self, run: &ScenarioRun<'_>, backend: &ExtraApiserver) {
        let sides = run.sides().into_iter();
        match self {
            Self::Partition => sides.for_each(|side| side.packets.partition()),
            Self::RefusedConnections => sides.for_each(|side| side.refuse()),
            Self::ResetConnections => sides.for_each(|side| side.balancer.reset_connections()),
            Self::PacketLoss => sides.for_each(|side| side.packets.lose(5)),
            Self::SlowLink => {
                sides.for_each(|side| side.balancer.set_round_trip(Duration::from_millis(300)));
            }
            Self::SlowDns => run.dns.delay_answers(Duration::from_secs(1)),
            Self::DnsAway => run.dns.stop_answering(),
            Self::FrozenEtcd => run.cluster.etcd.freeze(),
            Self::BackendLosesEtcd => {
                backend.etcd_link.partition();
                run.route_to(run.cluster.address());
            }
        }
    }
}

fn heal(run: &ScenarioRun<'_>, backend: &ExtraApiserver) {
    run.cluster.etcd.thaw();
    backend.etcd_link.heal();
    run.route_to(backend.address());
    run.dns.heal();
    run.sides().iter().for_each(|side| side.balancer.set_round_trip(Duration::ZERO));
    run.clear_packet_filters();
}
