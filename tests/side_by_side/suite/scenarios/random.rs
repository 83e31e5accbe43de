//! Combinations of faults, drawn from a seed.

use std::time::Duration;

use lab::{ExtraApiserver, Kubelets};
use tokio::time::sleep;

use crate::suite::{
    Form,
    trial::{NODE_LIFECYCLE, Trial},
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
pub(crate) async fn random_faults(trial: &Trial<'_>) {
    let seed = match (std::env::var(SEED_VARIABLE), trial.form) {
        (Ok(seed), _) => seed.parse().unwrap_or_else(|_| panic!("{SEED_VARIABLE} is no number")),
        (Err(_), Form::Short) => SHORT_FORM_SEED,
        (Err(_), Form::Long) => fastrand::u64(..1_000_000),
    };
    eprintln!("{SEED_VARIABLE}={seed}");
    trial.note(format!("{SEED_VARIABLE}={seed}"));
    let mut random = fastrand::Rng::with_seed(seed);

    let backend = trial.cluster.add_apiserver(&[]).await;
    trial.route_to(backend.address());
    let _kubelets = Kubelets::start(&trial.cluster.api(), 3).await;
    trial.start_and_warm_up(&[NODE_LIFECYCLE]).await;
    let brief = trial.timings.renew_deadline / 5;
    let long = trial.timings.long_outage();
    for length in [brief, long, brief, long] {
        let count = random.usize(2..=3);
        let faults = random.choose_multiple(FAULTS, count);
        eprintln!("{faults:?} for {length:?}");
        faults.iter().for_each(|fault| fault.begin(trial, &backend));
        sleep(length).await;
        heal(trial, &backend);
        trial.time_reconcile().await;
        // Let each side renew, so that two short faults do not add up to a long one.
        sleep(2 * trial.timings.retry_period).await;
    }
}

impl Fault {
    fn begin(self, trial: &Trial<'_>, backend: &ExtraApiserver) {
        let sides = trial.sides().into_iter();
        match self {
            Self::Partition => sides.for_each(|side| side.packets.partition()),
            Self::RefusedConnections => sides.for_each(|side| side.refuse()),
            Self::ResetConnections => sides.for_each(|side| side.balancer.reset_connections()),
            Self::PacketLoss => sides.for_each(|side| side.packets.lose(5)),
            Self::SlowLink => {
                sides.for_each(|side| side.balancer.set_round_trip(Duration::from_millis(300)));
            }
            Self::SlowDns => trial.dns.delay_answers(Duration::from_secs(1)),
            Self::DnsAway => trial.dns.stop_answering(),
            Self::FrozenEtcd => trial.cluster.etcd.freeze(),
            Self::BackendLosesEtcd => {
                backend.etcd_link.partition();
                trial.route_to(trial.cluster.address());
            }
        }
    }
}

fn heal(trial: &Trial<'_>, backend: &ExtraApiserver) {
    trial.cluster.etcd.thaw();
    backend.etcd_link.heal();
    trial.route_to(backend.address());
    trial.dns.heal();
    trial.sides().iter().for_each(|side| side.balancer.set_round_trip(Duration::ZERO));
    trial.clear_packet_filters();
}
