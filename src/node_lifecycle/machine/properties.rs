//! Property tests: random schedules of kubelets, detectors, lagging watches, failing requests and
//! a gate that opens and closes.
//!
//! [`FakeCluster`] checks at every write that no live node is marked Unknown, that no Ready node is
//! evicted, and that a pod is marked only on a node that is known to be down. These tests also check
//! the eviction rate, and that the cluster reaches the right state once the faults stop.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use super::{
    fake_cluster::{FakeCluster, GRACE, Resource, SOURCE_LABEL, config},
    request::Failure,
};
use crate::node_lifecycle::config::{Config, LivenessSource};

/// Each node with its source. The zones are `a`, `b` and `z`; nothing ever happens to `z`.
const NODES: [(&str, &str); 4] =
    [("a1", "kubelet"), ("a2", "kubelet"), ("a3", "external"), ("b1", "external")];

#[derive(Clone, Debug)]
enum Step {
    PostStatus(&'static str, &'static str),
    DetectorMarksUnknown(&'static str),
    ToggleKubelet(&'static str),
    ChangeLabel(&'static str),
    Advance(u64),
    Run(u64),
    RunUpToRequest,
    ToggleWatch(Resource),
    Deliver(Resource),
    Relist(Resource),
    Serve(Option<Failure>),
    Reply(Option<Failure>),
    ToggleGate,
    Restart,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let node = || select(&NODES).prop_map(|(name, _)| name);
    let resource = || select(&[Resource::Nodes, Resource::Pods, Resource::Leases]);
    let failure = select(&[Failure::Refused, Failure::GateClosed, Failure::Unanswered]);
    let step = prop_oneof![
        3 => (node(), select(&["True", "True", "False"])).prop_map(|(n, s)| Step::PostStatus(n, s)),
        2 => node().prop_map(Step::DetectorMarksUnknown),
        3 => node().prop_map(Step::ToggleKubelet),
        1 => node().prop_map(Step::ChangeLabel),
        2 => (1..GRACE).prop_map(Step::Advance),
        2 => (0..2 * GRACE).prop_map(Step::Run),
        4 => Just(Step::RunUpToRequest),
        2 => resource().prop_map(Step::ToggleWatch),
        2 => resource().prop_map(Step::Deliver),
        1 => resource().prop_map(Step::Relist),
        5 => prop::option::weighted(0.2, failure).prop_map(Step::Serve),
        5 => prop::option::weighted(0.2, Just(Failure::Unanswered)).prop_map(Step::Reply),
        2 => Just(Step::ToggleGate),
        1 => Just(Step::Restart),
    ];
    prop::collection::vec(step, 1..80)
}

fn toggle<T: PartialEq>(set: &mut Vec<T>, member: T) {
    match set.iter().position(|found| *found == member) {
        Some(index) => {
            set.remove(index);
        }
        None => set.push(member),
    }
}

fn run_steps(config: Config, steps: Vec<Step>) -> FakeCluster {
    let mut cluster = FakeCluster::new(config);
    cluster.add("z");
    for (name, source) in NODES {
        cluster.add(name);
        cluster.label(name, SOURCE_LABEL, source);
    }
    cluster.run_until_idle();
    for step in steps {
        match step {
            Step::PostStatus(node, status) => cluster.post_status(node, status),
            Step::DetectorMarksUnknown(node) => cluster.detector_marks_unknown(node),
            Step::ToggleKubelet(node) => toggle(&mut cluster.renewing, node.to_owned()),
            Step::ChangeLabel(node) => {
                cluster.label(node, "kubernetes.io/os", &cluster.seconds.to_string())
            }
            Step::Advance(seconds) => cluster.advance(seconds),
            Step::Run(seconds) => cluster.run(seconds),
            Step::RunUpToRequest => {
                cluster.run_up_to(GRACE + 10, |_| true);
            }
            Step::ToggleWatch(resource) => toggle(&mut cluster.stalled, resource),
            Step::Deliver(resource) => {
                cluster.deliver(resource);
            }
            Step::Relist(resource) => cluster.relist(resource),
            Step::Serve(failure) => {
                cluster.serve(failure);
            }
            Step::Reply(failure) => {
                cluster.reply(failure);
            }
            Step::ToggleGate if cluster.machine.is_running() => cluster.pause(),
            Step::ToggleGate => cluster.resume(),
            Step::Restart => cluster.restart(),
        }
        cluster.work();
    }
    cluster.stalled.clear();
    if !cluster.machine.is_running() {
        cluster.resume();
    }
    cluster.run(3 * GRACE);
    cluster
}

#[test]
fn a_failure_that_the_watch_shows_before_the_answer_to_an_older_read_marks_the_pods() {
    let steps = vec![
        Step::ToggleKubelet("a1"),
        Step::PostStatus("a1", "True"),
        Step::DetectorMarksUnknown("b1"),
        Step::Restart,
        Step::Serve(None),
        Step::PostStatus("b1", "True"),
        Step::ToggleWatch(Resource::Nodes),
        Step::Reply(None),
        Step::Serve(None),
        Step::DetectorMarksUnknown("b1"),
    ];
    assert_eq!(run_steps(config(LivenessSource::Kubelet), steps).marked_pods("b1"), 2);
}

#[test]
fn a_read_of_a_lease_whose_answer_takes_a_whole_grace_period_marks_no_node() {
    let steps = vec![
        Step::ToggleWatch(Resource::Leases),
        Step::RunUpToRequest,
        Step::RunUpToRequest,
        Step::RunUpToRequest,
        Step::Serve(None),
        Step::Relist(Resource::Leases),
        Step::Advance(GRACE + 1),
        Step::Run(0),
    ];
    assert_eq!(run_steps(config(LivenessSource::Kubelet), steps).readiness("a1"), "True");
}

proptest! {
    // Each run tries the same schedules. Set PROPTEST_CASES or PROPTEST_RNG_SEED for others.
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..ProptestConfig::with_cases(128)
    })]

    #[test]
    fn every_schedule_is_safe_and_converges(steps in steps()) {
        let mut cluster = run_steps(config(LivenessSource::Kubelet), steps);
        for (name, source) in NODES {
            let readiness = cluster.readiness(name);
            if source == "kubelet" && !cluster.renewing.iter().any(|alive| alive == name) {
                prop_assert_eq!(readiness, "Unknown", "{} is dead", name);
            }
            if source == "external" && readiness == "Unknown" {
                prop_assert_eq!(cluster.marked_pods(name), 2, "the pods of {}", name);
            }
            let expected: &[_] = match readiness {
                "True" => &[],
                "False" => &["not-ready"],
                _ => &["unreachable"],
            };
            prop_assert_eq!(cluster.taints(name, "NoSchedule"), expected);
            prop_assert_eq!(cluster.taints(name, "NoExecute"), expected);

            let node = cluster.get(Resource::Nodes, name);
            prop_assert_eq!(&node["spec"]["taints"][0]["future"], &json!(1));
            prop_assert_eq!(&node["status"]["conditions"][1]["future"], &json!(1));
        }
        prop_assert_eq!((cluster.readiness("z"), cluster.marked_pods("z")), ("True", 0));
        let requests = cluster.requests;
        cluster.run(GRACE + 10);
        prop_assert_eq!(cluster.requests, requests, "a settled cluster causes no request");
    }

    #[test]
    fn evictions_never_outrun_the_rate(mut steps in steps()) {
        // A new process starts with a full bucket.
        steps.retain(|step| !matches!(step, Step::Restart));
        let config = Config { eviction_rate: 0.004, ..config(LivenessSource::Kubelet) };
        let cluster = run_steps(config, steps);
        let in_zone = cluster.evictions.iter().filter(|name| name.starts_with('a')).count();
        // One token at the start, and then one in each 250 s, less a second for rounding.
        let allowed = 1 + cluster.seconds / 249;
        prop_assert!(in_zone as u64 <= allowed, "{in_zone} in {} s", cluster.seconds);
    }

    #[test]
    fn pods_only_marks_the_pods_of_unknown_nodes_and_writes_no_node(steps in steps()) {
        let config = Config { pods_only: true, ..config(LivenessSource::Kubelet) };
        let cluster = run_steps(config, steps);
        prop_assert_eq!(cluster.node_writes, 0);
        for (name, _) in NODES {
            if cluster.readiness(name) == "Unknown" {
                prop_assert_eq!(cluster.marked_pods(name), 2, "the pods of {}", name);
            }
        }
    }
}
