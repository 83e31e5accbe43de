//! Random schedules of kubelets, detectors, lagging watches, failing requests and a moving gate.
//!
//! [`World`] checks throughout that no live node is condemned, that no Ready node is evicted and
//! that no pod is marked unless its node has just been read as down. These tests add that the
//! eviction rate holds, and that the cluster ends up right once the trouble stops.

use proptest::{prelude::*, sample::select};
use serde_json::json;

use super::{
    fake_cluster::{GRACE, SOURCE_LABEL, Store, World, config},
    request::Failure,
};
use crate::node_lifecycle::config::{Config, Source};

/// Each node with its source. The zones are `a`, `b` and `z`; nothing ever happens to `z`.
const NODES: [(&str, &str); 4] =
    [("a1", "kubelet"), ("a2", "kubelet"), ("a3", "external"), ("b1", "external")];

#[derive(Clone, Debug)]
enum Step {
    Post(&'static str, &'static str),
    Detect(&'static str),
    ToggleKubelet(&'static str),
    Touch(&'static str),
    Advance(u64),
    Run(u64),
    RunUpToRequest,
    ToggleWatch(Store),
    Deliver(Store),
    Relist(Store),
    Serve(Option<Failure>),
    Reply(Option<Failure>),
    ToggleGate,
    Restart,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let node = || select(&NODES).prop_map(|(name, _)| name);
    let store = || select(&[Store::Nodes, Store::Pods, Store::Leases]);
    let failure = select(&[Failure::Refused, Failure::GateClosed, Failure::Unanswered]);
    let step = prop_oneof![
        3 => (node(), select(&["True", "True", "False"])).prop_map(|(n, s)| Step::Post(n, s)),
        2 => node().prop_map(Step::Detect),
        3 => node().prop_map(Step::ToggleKubelet),
        1 => node().prop_map(Step::Touch),
        2 => (1..GRACE).prop_map(Step::Advance),
        2 => (0..2 * GRACE).prop_map(Step::Run),
        4 => Just(Step::RunUpToRequest),
        2 => store().prop_map(Step::ToggleWatch),
        2 => store().prop_map(Step::Deliver),
        1 => store().prop_map(Step::Relist),
        5 => prop::option::weighted(0.2, failure).prop_map(Step::Serve),
        5 => prop::option::weighted(0.2, Just(Failure::Unanswered)).prop_map(Step::Reply),
        2 => Just(Step::ToggleGate),
        1 => Just(Step::Restart),
    ];
    prop::collection::vec(step, 1..80)
}

fn toggle<T: PartialEq>(set: &mut Vec<T>, member: T) {
    match set.iter().position(|found| *found == member) {
        Some(index) => drop(set.remove(index)),
        None => set.push(member),
    }
}

fn play(config: Config, steps: Vec<Step>) -> World {
    let mut world = World::new(config);
    world.add("z");
    for (name, source) in NODES {
        world.add(name);
        world.label(name, SOURCE_LABEL, source);
    }
    world.settle();
    for step in steps {
        match step {
            Step::Post(node, status) => world.post(node, status),
            Step::Detect(node) => world.detect(node),
            Step::ToggleKubelet(node) => toggle(&mut world.renewing, node.to_owned()),
            Step::Touch(node) => world.label(node, "kubernetes.io/os", &world.seconds.to_string()),
            Step::Advance(seconds) => world.advance(seconds),
            Step::Run(seconds) => world.run(seconds),
            Step::RunUpToRequest => drop(world.run_up_to(GRACE + 10, |_| true)),
            Step::ToggleWatch(store) => toggle(&mut world.stalled, store),
            Step::Deliver(store) => drop(world.deliver(store)),
            Step::Relist(store) => world.relist(store),
            Step::Serve(failure) => drop(world.serve(failure)),
            Step::Reply(failure) => drop(world.reply(failure)),
            Step::ToggleGate if world.machine.is_running() => world.pause(),
            Step::ToggleGate => world.resume(),
            Step::Restart => world.restart(),
        }
        world.work();
    }
    world.stalled.clear();
    if !world.machine.is_running() {
        world.resume();
    }
    world.run(3 * GRACE);
    world
}

proptest! {
    // Set PROPTEST_CASES for a longer search.
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(128) })]

    #[test]
    fn every_schedule_is_safe_and_ends_well(steps in steps()) {
        let mut world = play(config(Source::Kubelet), steps);
        for (name, source) in NODES {
            let readiness = world.readiness(name);
            if source == "kubelet" && !world.renewing.iter().any(|alive| alive == name) {
                prop_assert_eq!(readiness, "Unknown", "{} is dead", name);
            }
            if source == "external" && readiness == "Unknown" {
                prop_assert_eq!(world.marked(name), 2, "the pods of {}", name);
            }
            let expected: &[_] = match readiness {
                "True" => &[],
                "False" => &["not-ready"],
                _ => &["unreachable"],
            };
            prop_assert_eq!(world.taints(name, "NoSchedule"), expected);
            prop_assert_eq!(world.taints(name, "NoExecute"), expected);

            let node = world.get(Store::Nodes, name);
            prop_assert_eq!(&node["spec"]["taints"][0]["future"], &json!(1));
            prop_assert_eq!(&node["status"]["conditions"][1]["future"], &json!(1));
        }
        prop_assert_eq!((world.readiness("z"), world.marked("z")), ("True", 0));
        let requests = world.requests;
        world.run(GRACE + 10);
        prop_assert_eq!(world.requests, requests, "a settled cluster causes no request");
    }

    #[test]
    fn evictions_never_outrun_the_rate(mut steps in steps()) {
        // A new process starts with a full bucket.
        steps.retain(|step| !matches!(step, Step::Restart));
        let world = play(Config { eviction_rate: 0.004, ..config(Source::Kubelet) }, steps);
        let in_zone = world.evictions.iter().filter(|name| name.starts_with('a')).count();
        prop_assert!(in_zone as u64 <= 1 + world.seconds / 249, "{in_zone} in {} s", world.seconds);
    }

    #[test]
    fn pods_only_marks_the_pods_of_unknown_nodes_and_writes_no_node(steps in steps()) {
        let world = play(Config { pods_only: true, ..config(Source::Kubelet) }, steps);
        prop_assert_eq!(world.node_writes, 0);
        for (name, _) in NODES.into_iter().filter(|(name, _)| world.readiness(name) == "Unknown") {
            prop_assert_eq!(world.marked(name), 2, "the pods of {}", name);
        }
    }
}
