//! Exact timings and orders of events, which a real cluster cannot be held to.

use kube::runtime::watcher::Event as Change;
use serde_json::json;

use super::{
    event::What,
    fake_cluster::{GRACE, PERIOD, SOURCE_LABEL, STARTUP_GRACE, Store, World, config},
    request::Failure,
};
use crate::node_lifecycle::{
    config::{
        Config,
        Source::{self, External, Kubelet},
    },
    now::Now,
};

/// `a1` is the subject, and `z` keeps the cluster out of total outage.
fn world(source: Source) -> World {
    world_of(config(source), &["a1", "z"])
}

fn world_of(config: Config, nodes: &[&str]) -> World {
    let mut world = World::new(config);
    nodes.iter().for_each(|name| world.add(name));
    world.run(2 * PERIOD);
    world
}

fn silence(world: &mut World, zone: char) {
    world.renewing.retain(|name| !name.starts_with(zone));
}

fn evicted(world: &World) -> usize {
    let nodes = world.objects.keys().filter(|(store, _)| *store == Store::Nodes);
    nodes.filter(|(_, name)| !world.taints(name, "NoExecute").is_empty()).count()
}

#[test]
fn the_pass_that_condemns_a_node_also_taints_it() {
    let mut world = world(Kubelet);
    silence(&mut world, 'a');
    world.run(GRACE + PERIOD - 1);
    assert_eq!(world.readiness("a1"), "True");
    world.run(1);
    assert_eq!(world.readiness("a1"), "Unknown");
    assert_eq!(world.taints("a1", "NoExecute"), ["unreachable"]);
    assert_eq!((world.marked("a1"), world.count(&What::NodeNotReady)), (2, 1));
}

#[test]
fn an_external_verdict_takes_full_effect_within_one_period() {
    for before in ["True", "False"] {
        for new_heartbeat in [false, true] {
            let mut world = world(External);
            world.post("a1", before);
            world.run(PERIOD);
            assert_eq!(world.marked("a1"), 0);
            if new_heartbeat {
                world.post("a1", "Unknown")
            } else {
                world.detect("a1")
            }
            world.run(PERIOD);
            assert_eq!(world.taints("a1", "NoExecute"), ["unreachable"]);
            assert_eq!((world.marked("a1"), world.marked("z")), (2, 0));
            world.run(GRACE);
            assert_eq!(world.count(&What::NodeNotReady), 1);
        }
    }
}

#[test]
fn a_recovery_between_two_passes_is_not_missed() {
    for seen in [true, false] {
        let mut world = world(External);
        world.detect("a1");
        world.run(PERIOD);
        world.post("a1", "True");
        world.detect("a1");
        if !seen {
            world.relist(Store::Nodes);
        }
        world.run(PERIOD);
        assert_eq!((world.marked("a1"), world.count(&What::NodeNotReady)), (2, 2));
    }
}

#[test]
fn a_pod_whose_readiness_is_reported_late_is_still_marked() {
    let mut world = world(External);
    world.detect("a1");
    world.run(PERIOD);
    world.stalled.push(Store::Pods);
    world.post("a1", "True");
    world.detect("a1");
    world.run(PERIOD);
    world.stalled.clear();
    world.run(PERIOD);
    assert_eq!(world.marked("a1"), 2);
}

#[test]
fn a_pod_that_turns_ready_after_the_verdict_is_left_to_its_kubelet() {
    let mut world = world(External);
    world.detect("a1");
    world.run(PERIOD);
    world.change(Store::Pods, "a1-1", |pod| {
        pod["status"]["conditions"][0]["status"] = json!("True")
    });
    world.run(GRACE);
    assert_eq!(world.marked("a1"), 1);
}

#[test]
fn a_verdict_whose_reply_is_lost_to_a_closing_gate_is_still_followed_up() {
    let mut world = world(Kubelet);
    silence(&mut world, 'a');
    world.run_until("patch_node_status");
    world.serve(None);
    world.pause();
    world.run(GRACE);
    assert_eq!((world.readiness("a1"), world.marked("a1")), ("Unknown", 0));
    world.resume();
    world.settle();
    assert_eq!((world.marked("a1"), world.count(&What::NodeNotReady)), (2, 1));
}

#[test]
fn a_heartbeat_just_before_the_verdict_defeats_it() {
    let mut world = world(Kubelet);
    silence(&mut world, 'a');
    world.run_until("patch_node_status");
    world.stalled.push(Store::Nodes);
    world.post("a1", "True");
    world.run(GRACE);
    assert_eq!(world.readiness("a1"), "True");
}

#[test]
fn a_pod_that_its_kubelet_reports_just_before_our_write_stays_ready() {
    let mut world = world(External);
    world.detect("a1");
    world.run_until("patch_pod_status");
    world.post("a1", "True");
    world.run(GRACE);
    assert_eq!(world.marked("a1"), 0);
}

#[test]
fn a_kubelet_that_reports_false_overturns_the_verdict_too() {
    for source in [Kubelet, External] {
        let mut world = world(source);
        silence(&mut world, 'a');
        if source == External {
            world.detect("a1");
        }
        world.run_until("get_node");
        world.post("a1", "False");
        world.run(GRACE);
        assert_eq!((world.readiness("a1"), world.marked("a1")), ("False", 0));
    }
}

#[test]
fn a_node_whose_clock_steps_back_is_still_alive() {
    let mut world = world(Kubelet);
    silence(&mut world, 'a');
    let tomorrow = json!("1970-01-02T00:00:00.000000Z");
    world.change(Store::Leases, "a1", |lease| lease["spec"]["renewTime"] = tomorrow);
    world.renewing.push("a1".to_owned());
    world.run(3 * GRACE);
    assert_eq!(world.readiness("a1"), "True");
}

#[test]
fn a_ready_condition_that_is_removed_starts_the_startup_grace_period() {
    let mut world = world(External);
    world.run(3 * STARTUP_GRACE);
    world.change(Store::Nodes, "a1", |node| node["status"]["conditions"] = json!([]));
    world.run(STARTUP_GRACE);
    assert_eq!(world.readiness("a1"), "");
    world.run(PERIOD);
    assert_eq!(world.readiness("a1"), "Unknown");
}

#[test]
fn silence_proves_nothing_while_the_gate_is_closed() {
    let mut world = world(Kubelet);
    silence(&mut world, 'a');
    world.pause();
    world.run(600);
    world.resume();
    world.run(GRACE);
    assert_eq!((world.readiness("a1"), world.requests), ("True", 0));
    world.run(PERIOD);
    assert_eq!(world.readiness("a1"), "Unknown");
}

#[test]
fn silence_proves_nothing_while_the_apiserver_does_not_answer() {
    let mut world = world(Kubelet);
    world.renewing.clear();
    world.run_until("get_lease");
    while world.serve(Some(Failure::Unanswered)) {}
    world.run(GRACE);
    assert_eq!((world.readiness("a1"), world.readiness("z")), ("True", "True"));
    world.run(3 * PERIOD);
    assert_eq!(world.readiness("a1"), "Unknown");
}

#[test]
fn silence_proves_nothing_while_the_process_stands_still() {
    let mut world = world(Kubelet);
    silence(&mut world, 'a');
    world.advance(2 * GRACE);
    world.run(GRACE);
    assert_eq!(world.readiness("a1"), "True");
}

#[test]
fn the_startup_grace_counts_from_creation_and_ignores_leases_in_external_mode() {
    for (source, expected) in [(Kubelet, ""), (External, "Unknown")] {
        let mut world = world(source);
        let blank = json!({"metadata": {"creationTimestamp": world.time()}, "status": {}});
        world.change(Store::Nodes, "new", |node| *node = blank);
        world.renewing.push("new".to_owned());
        world.run(STARTUP_GRACE - PERIOD);
        world.restart();
        world.run(PERIOD);
        assert_eq!(world.readiness("new"), "");
        world.run(PERIOD);
        assert_eq!(world.readiness("new"), expected);
        assert_eq!(world.count(&What::NodeNotReady), 0);
    }
}

#[test]
fn a_node_that_goes_back_to_heartbeats_gets_a_fresh_grace_period() {
    let mut world = world(External);
    silence(&mut world, 'a');
    world.run(10 * GRACE);
    world.label("a1", SOURCE_LABEL, "kubelet");
    world.run(GRACE);
    assert_eq!(world.readiness("a1"), "True");
    world.run(PERIOD);
    assert_eq!(world.readiness("a1"), "Unknown");
}

#[test]
fn the_label_cannot_get_around_the_feature_gate() {
    let mut world = world_of(Config { external_allowed: false, ..config(Kubelet) }, &["a1", "z"]);
    world.label("a1", SOURCE_LABEL, "external");
    world.detect("a1");
    world.run(GRACE);
    assert_eq!(world.marked("a1"), 0);
}

#[test]
fn no_taint_slips_past_a_stop() {
    for nodes in [&["a1", "a2", "a3"][..], &["a1", "a2", "a3", "a4", "z"]] {
        let mut world = world_of(config(Kubelet), nodes);
        world.renewing.retain(|name| name == "a4" || name == "z");
        for _ in 0..3 * GRACE {
            world.run(1);
            assert_eq!(evicted(&world), 0);
        }
        assert_eq!(world.marked("a1"), 2);
    }
}

#[test]
fn evictions_resume_one_interval_after_a_stop_even_at_a_rate_of_one() {
    let mut world = world_of(Config { eviction_rate: 1.0, ..config(External) }, &["a1", "a2", "z"]);
    ["a1", "a2", "z"].into_iter().for_each(|name| world.detect(name));
    world.run(GRACE);
    world.post("z", "True");
    world.run(PERIOD);
    for expected in 0..=2 {
        assert_eq!(evicted(&world), expected);
        world.run(1);
    }
}

#[test]
fn a_dead_zone_is_evicted_at_the_full_rate() {
    let names = ["a1", "a2", "a3", "a4", "a5", "a6", "z"];
    let mut world = world_of(config(External), &names);
    names[..6].iter().for_each(|name| world.detect(name));
    world.run(PERIOD + 5 * 8);
    assert_eq!(evicted(&world), 6);
}

#[test]
fn a_zone_of_excluded_nodes_keeps_to_the_rate() {
    let mut world = world_of(config(External), &["a1", "a2", "a3", "z"]);
    for name in ["a1", "a2", "a3"] {
        world.label(name, "node.kubernetes.io/exclude-disruption", "");
        world.detect(name);
    }
    world.run(PERIOD + 7);
    assert_eq!(evicted(&world), 1);
    world.run(1);
    assert_eq!(evicted(&world), 2);
}

#[test]
fn eleven_of_twenty_is_a_disruption_and_ten_is_not() {
    let names: Vec<_> = (0..20).map(|number| format!("a{number}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    for (failed, expected) in [(10, 6), (11, 1)] {
        let mut world = world_of(config(External), &names);
        names[..failed].iter().for_each(|name| world.detect(name));
        world.run(GRACE);
        assert_eq!(evicted(&world), expected);
    }
}

#[test]
fn a_node_that_reuses_a_name_inherits_nothing() {
    let mut world = world(Kubelet);
    silence(&mut world, 'a');
    world.run(GRACE);
    let mut twin = world.get(Store::Nodes, "a1").clone();
    json_patch::merge(&mut twin, &json!({"metadata": {"uid": "other", "resourceVersion": "999"}}));
    let now = Now { instant: world.machine.next_tick().unwrap(), ..Now::read() };
    world.machine.observe_node(Change::Apply(serde_json::from_value(twin).unwrap()), now);
    let requests = world.requests;
    world.run(GRACE);
    assert_eq!(world.requests, requests);
    assert_eq!((world.count(&What::Removing), world.count(&What::Registered)), (1, 3));
}

#[test]
fn a_list_drops_what_was_deleted_unseen() {
    let mut world = world(External);
    world.objects.remove(&(Store::Nodes, "z".to_owned()));
    world.objects.remove(&(Store::Pods, "a1-1".to_owned()));
    world.relist(Store::Nodes);
    world.relist(Store::Pods);
    world.detect("a1");
    world.run(PERIOD);
    assert_eq!(world.count(&What::Removing), 1);
    assert_eq!(world.count(&What::PodNotReady { namespace: "n".into() }), 1);
}

#[test]
fn a_failed_write_waits_for_the_next_pass() {
    let mut world = world(Kubelet);
    world.label("a1", "kubernetes.io/os", "linux");
    world.run_until("patch_node");
    world.serve(Some(Failure::Refused));
    world.run(PERIOD - 1);
    assert_eq!(world.requests, 1);
    world.run(1);
    assert_eq!(
        world.get(Store::Nodes, "a1")["metadata"]["labels"]["beta.kubernetes.io/os"],
        "linux"
    );
}

#[test]
fn a_ready_condition_that_nobody_writes_counts_as_stale() {
    let mut world = world(External);
    let stale = |world: &World| world.summary.as_ref().unwrap().stale;
    world.run(900 - 2 * PERIOD);
    assert_eq!(stale(&world), [(Kubelet, 0), (External, 0)]);
    world.post("z", "True");
    world.run(PERIOD);
    assert_eq!(stale(&world), [(Kubelet, 0), (External, 1)]);
    world.detect("a1");
    world.run(1000);
    assert_eq!(stale(&world), [(Kubelet, 0), (External, 1)], "only z, since a1 is Unknown");
}
