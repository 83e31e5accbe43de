//! The table of scenarios, shared by the test and the benchmark. Each scenario puts one controller
//! without the sidecar, and one with it, through the same fault.

mod client_log;
mod crowd;
pub(crate) mod outcome;
mod run;
mod scenarios;
mod side;

use std::path::{Path, PathBuf};

use futures::future::LocalBoxFuture;
use lab::{Cluster, controllers::go_build};

use self::{
    outcome::Outcome,
    run::{ScenarioRun, Timings},
    scenarios::{apiservers, brown_outs, crowds, elections, networks, outages, random, streams},
};

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    /// The timings of the short form. The long form always has the defaults.
    short_timings: Timings,
    script: for<'a> fn(&'a ScenarioRun<'a>) -> LocalBoxFuture<'a, ()>,
}

#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "the test runs one form, and the benchmark the other")]
pub(crate) enum Form {
    Short,
    Long,
}

/// How the sidecar is set up.
#[derive(Clone, Copy)]
pub(crate) struct Mode {
    pub(crate) name: &'static str,
    names_lease: bool,
    has_recovery: bool,
}

/// Defines [`SCENARIOS`], and a test for each in each mode.
macro_rules! scenarios {
    ($($module:ident::$name:ident, $timings:ident;)*) => {
        pub(crate) const SCENARIOS: &[Scenario] = &[$(Scenario {
            name: stringify!($name),
            short_timings: Timings::$timings,
            script: |run| Box::pin($module::$name(run)),
        }),*];

        #[allow(dead_code, reason = "only the benchmark lists them")]
        pub(crate) const MODES: [Mode; 4] =
            [named::MODE, automatic::MODE, named_without_recovery::MODE, automatic_without_recovery::MODE];

        mode!(named, names_lease: true, has_recovery: true, $($name)*);
        mode!(automatic, names_lease: false, has_recovery: true, $($name)*);
        mode!(named_without_recovery, names_lease: true, has_recovery: false, $($name)*);
        mode!(automatic_without_recovery, names_lease: false, has_recovery: false, $($name)*);
    };
}

macro_rules! mode {
    ($mode:ident, names_lease: $names_lease:literal, has_recovery: $has_recovery:literal, $($name:ident)*) => {
        mod $mode {
            pub(super) const MODE: super::Mode =
                super::Mode { name: stringify!($mode), names_lease: $names_lease, has_recovery: $has_recovery };
            $(
                #[tokio::test]
                #[ignore = "needs root, nftables and Go"]
                async fn $name() {
                    super::check(stringify!($name), MODE).await;
                }
            )*
        }
    };
}

scenarios! {
    outages::partition, SHORT;
    outages::refused_connections, SHORT;
    outages::kubelets_reconnect_slowly, SHORT;
    outages::etcd_restored, SHORT;
    outages::dead_leader_and_flapping_standby, SHORT;
    apiservers::backend_loses_etcd, SHORT;
    apiservers::backend_answers_503, SHORT;
    apiservers::connection_for_watches_stalls, SHORT;
    apiservers::connection_for_writes_stalls, SHORT;
    apiservers::connection_for_writes_gets_503, SHORT;
    apiservers::goaway_chance, DEFAULT;
    apiservers::another_callers_401s, DEFAULT;
    apiservers::low_stream_limit, DEFAULT;
    brown_outs::slow_lease_writes, SHORT;
    brown_outs::some_requests_get_429, DEFAULT;
    brown_outs::all_requests_get_429, SHORT;
    brown_outs::all_requests_get_503, SHORT;
    crowds::idle_leaders, SHORT;
    crowds::crowd_in_a_queue, DEFAULT;
    crowds::crowd_meets_slow_handshakes, SHORT;
    crowds::crowd_in_a_partition, SHORT;
    networks::slow_name_lookup, DEFAULT;
    networks::dns_away, DEFAULT;
    networks::long_round_trip, DEFAULT;
    networks::packet_loss_during_a_write, DEFAULT;
    streams::large_list, DEFAULT;
    streams::idle_tunnels, DEFAULT;
    streams::watch_cut_in_mid_event, DEFAULT;
    streams::watch_stalls_in_mid_event, DEFAULT;
    elections::lease_deleted, SHORT;
    elections::pod_stopped, SHORT;
    elections::long_declared_duration, DEFAULT;
    random::random_faults, SHORT;
}

impl Scenario {
    /// Runs the scenario on a cluster of its own. The process must be in the lab's namespaces.
    pub(crate) async fn run(&self, form: Form, mode: Mode) -> Outcome {
        let timings = match form {
            Form::Short => self.short_timings,
            Form::Long => Timings::DEFAULT,
        };
        let cluster = Cluster::start().await;
        let run = ScenarioRun::new(&cluster, form, mode, timings).await;
        tokio::select! {
            never = run.restart_whatever_exits() => match never {},
            () = (self.script)(&run) => {}
        }
        let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("side_by_side");
        run.save_logs(&logs.join(mode.name).join(self.name));
        run.outcome().await
    }
}

/// Call this once before entering the namespaces, where Go cannot download.
pub(crate) fn build_go_programs() {
    build_informer();
    go_build(crowd::GO_MODULE);
}

fn build_informer() -> PathBuf {
    go_build("tests/side_by_side/informer")
}

#[allow(dead_code, reason = "the benchmark has no tests")]
async fn check(name: &str, mode: Mode) {
    if !lab::netns::is_inside() {
        build_go_programs();
    }
    if !lab::netns::in_namespace(&format!("suite::{}::{name}", mode.name)) {
        return;
    }
    let scenario = SCENARIOS.iter().find(|scenario| scenario.name == name).unwrap();
    let outcome = scenario.run(Form::Short, mode).await;
    println!("{}\n{}", Outcome::HEADER, outcome.row(name));
    let shortfalls = outcome.shortfalls();
    assert!(shortfalls.is_empty(), "{name}: {}", shortfalls.join("; "));
}
