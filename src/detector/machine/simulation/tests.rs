//! Each test runs with many seeds, which vary the phases of heartbeats and probes.
//! `SIMULATED_SCHEDULES` sets how many random schedules of faults are run.

use std::time::Duration;

use super::{GRACE, Marking, NodeFaults, PERIOD, ReplicaFaults, SECOND, World};
use crate::detector::machine::NodeState;

const NODES: usize = 6;
const QUICK: &str = "NodeSilent";
const SLOW: &str = "GracePeriodExpired";

fn worlds() -> impl Iterator<Item = World> {
    (0..20).map(|seed| World::new(NODES, seed))
}

/// Runs for `time`, and returns each marking's node, reason and delay.
fn markings_within(world: &mut World, time: Duration) -> Vec<(usize, String, Duration)> {
    let began = world.now;
    world.run(time);
    let describe = |Marking { node, at, reason }| (node, reason, at - began);
    let mut markings: Vec<_> = world.markings.drain(..).map(describe).collect();
    markings.sort();
    markings
}

#[track_caller]
fn assert_marked(world: &mut World, nodes: &[usize], reason: &str, seconds: (u32, u32)) {
    let markings = markings_within(world, 2 * GRACE);
    assert!(markings.iter().map(|(node, ..)| node).eq(nodes), "{markings:?}");
    for (_, found, delay) in &markings {
        assert_eq!(found, reason, "{markings:?}");
        assert!((seconds.0 * SECOND..=seconds.1 * SECOND).contains(delay), "{markings:?}");
    }
}

fn count(world: &World, state: NodeState) -> usize {
    world.replicas[0].machine.count_nodes(state)
}

#[test]
fn a_healthy_node_writes_its_lease_once_in_ten_minutes() {
    let mut world = World::new(NODES, 0);
    world.lease_writes = 0;
    assert_eq!(markings_within(&mut world, 1200 * SECOND), []);
    assert_eq!(world.lease_writes, 2 * NODES);
    assert_eq!(count(&world, NodeState::Absorbing), NODES);
}

#[test]
fn a_dead_machine_is_marked_after_four_periods_and_again_after_it_came_back() {
    for mut world in worlds() {
        for _ in 0..3 {
            world.nodes[0].faults.machine_off = true;
            assert_marked(&mut world, &[0], QUICK, (15, 21));
            world.nodes[0].faults.machine_off = false;
            world.restart_proxy(0);
            world.run(GRACE);
        }
    }
}

#[test]
fn every_other_failure_is_marked_after_the_grace_period() {
    let healthy = NodeFaults::default();
    let failures = [
        NodeFaults { kubelet_stopped: true, ..healthy },
        NodeFaults { proxy_stopped: true, ..healthy },
        NodeFaults { cut_from_apiserver: true, ..healthy },
        NodeFaults { machine_off: true, address_reused: true, ..healthy },
    ];
    for mut world in worlds() {
        for (node, faults) in world.nodes.iter_mut().zip(failures) {
            node.faults = faults;
        }
        assert_marked(&mut world, &[0, 1, 2, 3], SLOW, (39, 51));
    }
}

#[test]
fn a_node_whose_requests_are_refused_is_marked() {
    for mut world in worlds() {
        world.nodes[0].faults.credentials_expired = true;
        assert_marked(&mut world, &[0], SLOW, (40, 61));
    }
}

#[test]
fn nodes_that_die_together_are_all_marked_after_the_grace_period() {
    for (mut world, dead) in worlds().zip((3..=NODES).cycle()) {
        world.nodes[..dead].iter_mut().for_each(|node| node.faults.machine_off = true);
        assert_marked(&mut world, &Vec::from_iter(0..dead), SLOW, (39, 51));
    }
}

#[test]
fn other_writes_to_a_dead_node_change_nothing() {
    let mut world = World::new(NODES, 0);
    world.nodes[0].faults.machine_off = true;
    for _ in 0..21 {
        world.publish_node(0);
        world.run(SECOND);
    }
    assert_eq!(world.markings.len(), 1);
}

#[test]
fn a_standby_goes_on_with_its_own_timers_even_if_it_has_led_before() {
    for mut world in worlds() {
        for leader in [1, 0] {
            world.leader = Some(leader);
            world.run(GRACE);
        }
        world.nodes[0].faults.cut_from_apiserver = true;
        world.run(15 * SECOND);
        world.leader = None;
        world.run(10 * SECOND);
        world.leader = Some(1);
        assert_marked(&mut world, &[0], SLOW, (20, 26));
    }
}

#[test]
fn time_behind_a_closed_gate_does_not_count() {
    let mut world = World::new(NODES, 0);
    world.leader = None;
    world.nodes[0].faults.cut_from_apiserver = true;
    world.run(2 * GRACE);
    world.leader = Some(0);
    assert_marked(&mut world, &[0], SLOW, (50, 51));
}

#[test]
fn a_node_that_died_while_no_detector_ran_is_marked() {
    let mut world = World::new(NODES, 0);
    world.nodes[0].faults.machine_off = true;
    world.restart_replica(0);
    assert_marked(&mut world, &[0], SLOW, (50, 51));
}

#[test]
fn a_ready_condition_that_the_watch_has_not_delivered_is_not_overwritten() {
    let mut world = World::new(NODES, 0);
    world.replicas[0].faults.watches_stalled = true;
    world.report_ready(0);
    world.nodes[0].faults.machine_off = true;
    assert_eq!(markings_within(&mut world, 2 * GRACE), []);
    world.replicas[0].faults.watches_stalled = false;
    assert_marked(&mut world, &[0], SLOW, (50, 51));
}

#[test]
fn a_node_that_lives_without_heartbeats_is_marked_twice_at_most() {
    let mut world = World::new(NODES, 0);
    world.nodes[0].faults.has_old_proxy = true;
    assert_eq!(markings_within(&mut world, 10 * GRACE).len(), 2);
    assert_eq!(count(&world, NodeState::Unjudged), 1);

    world.nodes[0].lease = None;
    world.restart_replica(0);
    assert_eq!(markings_within(&mut world, 10 * GRACE), []);
    world.nodes[0].faults.has_old_proxy = false;
    world.run(GRACE);
    assert_eq!(count(&world, NodeState::Absorbing), NODES);
}

/// One fault follows another, each from a random moment and for a random time. A machine that dies
/// after them all must still be marked.
#[test]
fn no_single_fault_condemns_a_healthy_node() {
    let schedules = std::env::var("SIMULATED_SCHEDULES").map_or(100, |text| text.parse().unwrap());
    for seed in 0..schedules {
        let mut world = World::new(NODES, seed);
        for _ in 0..6 {
            let fault = world.random.u8(..FAULTS);
            run_fault(&mut world, fault);
            let pause = GRACE + world.random_time(GRACE);
            assert_eq!(markings_within(&mut world, pause), [], "seed {seed}, fault {fault}");
            let is_absorbing = world.nodes.iter().all(|node| node.proxy.is_absorbing(world.now));
            assert!(is_absorbing, "seed {seed}, fault {fault}");
        }
        world.nodes[0].faults.machine_off = true;
        assert_eq!(markings_within(&mut world, GRACE + PERIOD).len(), 1, "seed {seed}");
    }
}

const FAULTS: u8 = 10;

fn run_fault(world: &mut World, fault: u8) {
    let leader = world.leader.unwrap();
    let standby = 1 - leader;
    let mut duration = world.random_time(3 * GRACE);
    let affected = [1, 2, NODES][world.random.usize(..3)];
    let loss = [0.3, 0.7, 1.0][world.random.usize(..3)];
    let mut change_nodes = |change: &dyn Fn(&mut NodeFaults)| {
        world.nodes[..affected].iter_mut().for_each(|node| change(&mut node.faults));
    };
    match fault {
        0 => change_nodes(&|faults| faults.probe_loss = [loss; 2]),
        1 => change_nodes(&|faults| faults.answer_loss = [loss; 2]),
        // The standby cannot probe, and takes over.
        2 => {
            change_nodes(&|faults| faults.probe_loss[standby] = 1.0);
            world.run(duration);
            world.leader = Some(standby);
        }
        // The leader cannot probe, and neither its watches nor the nodes' old connections work.
        3 => {
            change_nodes(&|faults| faults.probe_loss[leader] = 1.0);
            change_nodes(&|faults| faults.on_broken_apiserver = true);
            world.replicas[leader].faults.watches_stalled = true;
        }
        // A stock kubelet would survive this long a restart too.
        4 => {
            change_nodes(&|faults| faults.proxy_stopped = true);
            (0..affected).for_each(|node| world.restart_proxy(node));
            duration = world.random_time(20 * SECOND);
        }
        5 => world.apiserver_is_down = true,
        6 => world.replicas[leader].faults.cut_from_apiserver = true,
        7 => world.replicas[leader].faults.frozen = true,
        8 => world.restart_replica(leader),
        _ => world.leader = None,
    }
    world.run(duration);
    world.apiserver_is_down = false;
    world.leader = world.leader.or(Some(world.random.usize(..2)));
    world.nodes.iter_mut().for_each(|node| node.faults = NodeFaults::default());
    world.replicas.iter_mut().for_each(|replica| replica.faults = ReplicaFaults::default());
}
