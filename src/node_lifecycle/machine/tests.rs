//! Tests that need exact timings or an exact order of events, which a real cluster cannot give.

use kube::runtime::watcher::Event as WatchEvent;
use serde_json::json;

use super::{
    event::EventKind,
    fake_cluster::{FakeCluster, GRACE, PERIOD, Resource, SOURCE_LABEL, STARTUP_GRACE, config},
    request::Failure,
};
use crate::{
    node_lifecycle::config::{
        Config,
        LivenessSource::{self, External, Kubelet},
    },
    support::clock::Now,
};

/// `a1` is the node under test, and the healthy `z` keeps the cluster out of total outage.
fn cluster(source: LivenessSource) -> FakeCluster {
    cluster_of(config(source), &["a1", "z"])
}

fn cluster_of(config: Config, nodes: &[&str]) -> FakeCluster {
    let mut cluster = FakeCluster::new(config);
    for name in nodes {
        cluster.add(name);
    }
    cluster.run(2 * PERIOD);
    cluster
}

fn stop_renewals(cluster: &mut FakeCluster, zone: char) {
    cluster.renewing.retain(|name| !name.starts_with(zone));
}

fn evicted(cluster: &FakeCluster) -> usize {
    let nodes = cluster.objects.keys().filter(|(resource, _)| *resource == Resource::Nodes);
    nodes.filter(|(_, name)| !cluster.taints(name, "NoExecute").is_empty()).count()
}

#[test]
fn the_pass_that_marks_a_node_unknown_also_taints_it() {
    let mut cluster = cluster(Kubelet);
    stop_renewals(&mut cluster, 'a');
    cluster.run(GRACE + PERIOD - 1);
    assert_eq!(cluster.readiness("a1"), "True");
    cluster.run(1);
    assert_eq!(cluster.readiness("a1"), "Unknown");
    assert_eq!(cluster.taints("a1", "NoExecute"), ["unreachable"]);
    assert_eq!((cluster.marked_pods("a1"), cluster.event_count(&EventKind::NodeNotReady)), (2, 1));
}

#[test]
fn a_detectors_unknown_takes_full_effect_within_one_period() {
    for before in ["True", "False"] {
        for new_heartbeat in [false, true] {
            let mut cluster = cluster(External);
            cluster.post_status("a1", before);
            cluster.run(PERIOD);
            assert_eq!(cluster.marked_pods("a1"), 0);
            if new_heartbeat {
                cluster.post_status("a1", "Unknown")
            } else {
                cluster.detector_marks_unknown("a1")
            }
            cluster.run(PERIOD);
            assert_eq!(cluster.taints("a1", "NoExecute"), ["unreachable"]);
            assert_eq!((cluster.marked_pods("a1"), cluster.marked_pods("z")), (2, 0));
            cluster.run(GRACE);
            assert_eq!(cluster.event_count(&EventKind::NodeNotReady), 1);
        }
    }
}

#[test]
fn a_recovery_between_two_passes_is_not_missed() {
    for seen in [true, false] {
        let mut cluster = cluster(External);
        cluster.detector_marks_unknown("a1");
        cluster.run(PERIOD);
        cluster.post_status("a1", "True");
        cluster.detector_marks_unknown("a1");
        if !seen {
            cluster.relist(Resource::Nodes);
        }
        cluster.run(PERIOD);
        assert_eq!(
            (cluster.marked_pods("a1"), cluster.event_count(&EventKind::NodeNotReady)),
            (2, 2)
        );
    }
}

#[test]
fn a_pod_whose_readiness_is_reported_late_is_still_marked() {
    let mut cluster = cluster(External);
    cluster.detector_marks_unknown("a1");
    cluster.run(PERIOD);
    cluster.stalled.push(Resource::Pods);
    cluster.post_status("a1", "True");
    cluster.detector_marks_unknown("a1");
    cluster.run(PERIOD);
    cluster.stalled.clear();
    cluster.run(PERIOD);
    assert_eq!(cluster.marked_pods("a1"), 2);
}

#[test]
fn a_pod_that_turns_ready_after_its_node_failed_is_left_to_its_kubelet() {
    let mut cluster = cluster(External);
    cluster.detector_marks_unknown("a1");
    cluster.run(PERIOD);
    cluster.change(Resource::Pods, "a1-1", |pod| {
        pod["status"]["conditions"][0]["status"] = json!("True")
    });
    cluster.run(GRACE);
    assert_eq!(cluster.marked_pods("a1"), 1);
}

#[test]
fn a_status_patch_whose_reply_is_lost_to_a_closing_gate_is_still_followed_up() {
    let mut cluster = cluster(Kubelet);
    stop_renewals(&mut cluster, 'a');
    cluster.run_until("patch_node_status");
    cluster.serve(None);
    cluster.pause();
    cluster.run(GRACE);
    assert_eq!((cluster.readiness("a1"), cluster.marked_pods("a1")), ("Unknown", 0));
    cluster.resume();
    cluster.run_until_idle();
    assert_eq!((cluster.marked_pods("a1"), cluster.event_count(&EventKind::NodeNotReady)), (2, 1));
}

#[test]
fn a_heartbeat_just_before_the_status_patch_makes_it_conflict() {
    let mut cluster = cluster(Kubelet);
    stop_renewals(&mut cluster, 'a');
    cluster.run_until("patch_node_status");
    cluster.stalled.push(Resource::Nodes);
    cluster.post_status("a1", "True");
    cluster.run(GRACE);
    assert_eq!(cluster.readiness("a1"), "True");
}

#[test]
fn a_pod_that_its_kubelet_reports_just_before_our_write_stays_ready() {
    let mut cluster = cluster(External);
    cluster.detector_marks_unknown("a1");
    cluster.run_until("patch_pod_status");
    cluster.post_status("a1", "True");
    cluster.run(GRACE);
    assert_eq!(cluster.marked_pods("a1"), 0);
}

#[test]
fn a_kubelet_that_reports_false_also_stops_the_marking_of_pods() {
    for source in [Kubelet, External] {
        let mut cluster = cluster(source);
        stop_renewals(&mut cluster, 'a');
        if source == External {
            cluster.detector_marks_unknown("a1");
        }
        cluster.run_until("get_node");
        cluster.post_status("a1", "False");
        cluster.run(GRACE);
        assert_eq!((cluster.readiness("a1"), cluster.marked_pods("a1")), ("False", 0));
    }
}

#[test]
fn a_node_whose_clock_steps_back_is_still_alive() {
    let mut cluster = cluster(Kubelet);
    stop_renewals(&mut cluster, 'a');
    let tomorrow = json!("1970-01-02T00:00:00.000000Z");
    cluster.change(Resource::Leases, "a1", |lease| lease["spec"]["renewTime"] = tomorrow);
    cluster.renewing.push("a1".to_owned());
    cluster.run(3 * GRACE);
    assert_eq!(cluster.readiness("a1"), "True");
}

#[test]
fn a_ready_condition_that_is_removed_starts_the_startup_grace_period() {
    let mut cluster = cluster(External);
    cluster.run(3 * STARTUP_GRACE);
    cluster.change(Resource::Nodes, "a1", |node| node["status"]["conditions"] = json!([]));
    cluster.run(STARTUP_GRACE);
    assert_eq!(cluster.readiness("a1"), "");
    cluster.run(PERIOD);
    assert_eq!(cluster.readiness("a1"), "Unknown");
}

#[test]
fn no_grace_period_runs_out_while_the_gate_is_closed() {
    let mut cluster = cluster(Kubelet);
    stop_renewals(&mut cluster, 'a');
    cluster.pause();
    cluster.run(600);
    cluster.resume();
    cluster.run(GRACE);
    assert_eq!((cluster.readiness("a1"), cluster.requests), ("True", 0));
    cluster.run(PERIOD);
    assert_eq!(cluster.readiness("a1"), "Unknown");
}

#[test]
fn no_grace_period_runs_out_while_the_apiserver_does_not_answer() {
    let mut cluster = cluster(Kubelet);
    cluster.renewing.clear();
    cluster.run_until("get_lease");
    while cluster.serve(Some(Failure::Unanswered)) {}
    cluster.run(GRACE);
    assert_eq!((cluster.readiness("a1"), cluster.readiness("z")), ("True", "True"));
    cluster.run(3 * PERIOD);
    assert_eq!(cluster.readiness("a1"), "Unknown");
}

#[test]
fn no_grace_period_runs_out_while_the_process_is_stopped() {
    let mut cluster = cluster(Kubelet);
    stop_renewals(&mut cluster, 'a');
    cluster.advance(2 * GRACE);
    cluster.run(GRACE);
    assert_eq!(cluster.readiness("a1"), "True");
}

#[test]
fn the_startup_grace_counts_from_creation_and_ignores_leases_in_external_mode() {
    for (source, expected) in [(Kubelet, ""), (External, "Unknown")] {
        let mut cluster = cluster(source);
        let blank = json!({"metadata": {"creationTimestamp": cluster.time()}, "status": {}});
        cluster.change(Resource::Nodes, "new", |node| *node = blank);
        cluster.renewing.push("new".to_owned());
        cluster.run(STARTUP_GRACE - PERIOD);
        cluster.restart();
        cluster.run(PERIOD);
        assert_eq!(cluster.readiness("new"), "");
        cluster.run(PERIOD);
        assert_eq!(cluster.readiness("new"), expected);
        assert_eq!(cluster.event_count(&EventKind::NodeNotReady), 0);
    }
}

#[test]
fn a_node_that_goes_back_to_heartbeats_gets_a_fresh_grace_period() {
    let mut cluster = cluster(External);
    stop_renewals(&mut cluster, 'a');
    cluster.run(10 * GRACE);
    cluster.label("a1", SOURCE_LABEL, "kubelet");
    cluster.run(GRACE);
    assert_eq!(cluster.readiness("a1"), "True");
    cluster.run(PERIOD);
    assert_eq!(cluster.readiness("a1"), "Unknown");
}

#[test]
fn the_label_cannot_get_around_the_feature_gate() {
    let mut cluster =
        cluster_of(Config { external_allowed: false, ..config(Kubelet) }, &["a1", "z"]);
    cluster.label("a1", SOURCE_LABEL, "external");
    cluster.detector_marks_unknown("a1");
    cluster.run(GRACE);
    assert_eq!(cluster.marked_pods("a1"), 0);
}

#[test]
fn no_node_is_tainted_in_the_pass_that_stops_evictions() {
    for nodes in [&["a1", "a2", "a3"][..], &["a1", "a2", "a3", "a4", "z"]] {
        let mut cluster = cluster_of(config(Kubelet), nodes);
        cluster.renewing.retain(|name| name == "a4" || name == "z");
        for _ in 0..3 * GRACE {
            cluster.run(1);
            assert_eq!(evicted(&cluster), 0);
        }
        assert_eq!(cluster.marked_pods("a1"), 2);
    }
}

#[test]
fn evictions_resume_one_interval_after_a_stop_even_at_a_rate_of_one() {
    let mut cluster =
        cluster_of(Config { eviction_rate: 1.0, ..config(External) }, &["a1", "a2", "z"]);
    for name in ["a1", "a2", "z"] {
        cluster.detector_marks_unknown(name);
    }
    cluster.run(GRACE);
    cluster.post_status("z", "True");
    cluster.run(PERIOD);
    for expected in 0..=2 {
        assert_eq!(evicted(&cluster), expected);
        cluster.run(1);
    }
}

#[test]
fn a_dead_zone_is_evicted_at_the_full_rate() {
    let names = ["a1", "a2", "a3", "a4", "a5", "a6", "z"];
    let mut cluster = cluster_of(config(External), &names);
    for name in &names[..6] {
        cluster.detector_marks_unknown(name);
    }
    cluster.run(PERIOD + 5 * 8);
    assert_eq!(evicted(&cluster), 6);
}

#[test]
fn a_zone_of_excluded_nodes_keeps_to_the_rate() {
    let mut cluster = cluster_of(config(External), &["a1", "a2", "a3", "z"]);
    for name in ["a1", "a2", "a3"] {
        cluster.label(name, "node.kubernetes.io/exclude-disruption", "");
        cluster.detector_marks_unknown(name);
    }
    cluster.run(PERIOD + 7);
    assert_eq!(evicted(&cluster), 1);
    cluster.run(1);
    assert_eq!(evicted(&cluster), 2);
}

#[test]
fn eleven_of_twenty_is_a_disruption_and_ten_is_not() {
    let names: Vec<_> = (0..20).map(|number| format!("a{number}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    for (failed, expected) in [(10, 6), (11, 1)] {
        let mut cluster = cluster_of(config(External), &names);
        for name in &names[..failed] {
            cluster.detector_marks_unknown(name);
        }
        cluster.run(GRACE);
        assert_eq!(evicted(&cluster), expected);
    }
}

#[test]
fn a_node_that_reuses_a_name_inherits_nothing() {
    let mut cluster = cluster(Kubelet);
    stop_renewals(&mut cluster, 'a');
    cluster.run(GRACE);
    let mut namesake = cluster.get(Resource::Nodes, "a1").clone();
    json_patch::merge(
        &mut namesake,
        &json!({"metadata": {"uid": "other", "resourceVersion": "999"}}),
    );
    let now = Now { instant: cluster.machine.next_tick().unwrap(), ..Now::read() };
    cluster.machine.observe_node(WatchEvent::Apply(serde_json::from_value(namesake).unwrap()), now);
    let requests = cluster.requests;
    cluster.run(GRACE);
    assert_eq!(cluster.requests, requests);
    assert_eq!(
        (cluster.event_count(&EventKind::Removing), cluster.event_count(&EventKind::Registered)),
        (1, 3)
    );
}

#[test]
fn a_list_drops_what_was_deleted_unseen() {
    let mut cluster = cluster(External);
    cluster.objects.remove(&(Resource::Nodes, "z".to_owned()));
    cluster.objects.remove(&(Resource::Pods, "a1-1".to_owned()));
    cluster.relist(Resource::Nodes);
    cluster.relist(Resource::Pods);
    cluster.detector_marks_unknown("a1");
    cluster.run(PERIOD);
    assert_eq!(cluster.event_count(&EventKind::Removing), 1);
    assert_eq!(cluster.event_count(&EventKind::PodNotReady { namespace: "n".into() }), 1);
}

#[test]
fn a_failed_write_waits_for_the_next_pass() {
    let mut cluster = cluster(Kubelet);
    cluster.label("a1", "kubernetes.io/os", "linux");
    cluster.run_until("patch_node");
    cluster.serve(Some(Failure::Refused));
    cluster.run(PERIOD - 1);
    assert_eq!(cluster.requests, 1);
    cluster.run(1);
    assert_eq!(
        cluster.get(Resource::Nodes, "a1")["metadata"]["labels"]["beta.kubernetes.io/os"],
        "linux"
    );
}

#[test]
fn a_ready_condition_that_nobody_writes_counts_as_stale() {
    let mut cluster = cluster(External);
    let stale = |cluster: &FakeCluster| cluster.summary.as_ref().unwrap().stale;
    cluster.run(900 - 2 * PERIOD);
    assert_eq!(stale(&cluster), [(Kubelet, 0), (External, 0)]);
    cluster.post_status("z", "True");
    cluster.run(PERIOD);
    assert_eq!(stale(&cluster), [(Kubelet, 0), (External, 1)]);
    cluster.detector_marks_unknown("a1");
    cluster.run(1000);
    assert_eq!(stale(&cluster), [(Kubelet, 0), (External, 1)], "only z, since a1 is Unknown");
}

#[test]
fn the_count_of_stale_nodes_survives_a_pause_and_a_restart() {
    let mut cluster = cluster(External);
    let stale = |cluster: &FakeCluster| cluster.summary.as_ref().unwrap().stale;
    cluster.run(900);
    cluster.post_status("z", "True");
    cluster.pause();
    cluster.resume();
    cluster.run(PERIOD);
    assert_eq!(stale(&cluster), [(Kubelet, 0), (External, 1)]);
    cluster.restart();
    cluster.run(PERIOD);
    assert_eq!(stale(&cluster), [(Kubelet, 0), (External, 1)]);
}

#[test]
fn a_verdict_marks_pods_before_the_next_pass() {
    let mut cluster = cluster(External);
    cluster.detector_marks_unknown("a1");
    cluster.run_until_idle();
    assert!(cluster.marked_pods("a1") > 0);
    cluster.run(2 * PERIOD);
    assert_eq!(cluster.event_count(&EventKind::NodeNotReady), 1);
}

#[test]
fn a_zone_at_the_threshold_has_no_pods_marked_until_enough_nodes_are_back() {
    let config = Config { pod_marking_zone_threshold: Some(0.75), ..config(External) };
    let mut cluster = cluster_of(config, &["a1", "a2", "a3", "a4", "b1", "z"]);
    for name in ["a1", "a2", "a3", "b1"] {
        cluster.detector_marks_unknown(name);
    }
    while cluster.deliver(Resource::Nodes) {}
    cluster.run(3 * PERIOD);
    assert_eq!(["a1", "a2", "a3"].map(|name| cluster.marked_pods(name)), [0; 3]);
    assert!(cluster.marked_pods("b1") > 0, "another zone is held too");
    assert_eq!(cluster.summary.as_ref().unwrap().unmarked_zones, 1);

    cluster.post_status("a3", "True");
    cluster.run(PERIOD);
    assert_eq!(["a1", "a2", "a3"].map(|name| cluster.marked_pods(name) > 0), [true, true, false]);
    assert_eq!(cluster.summary.as_ref().unwrap().unmarked_zones, 0);
}
