//! Runs the shipped machines of the detector and of `kubelet-proxy` against each other, at the
//! default timings, on a simulated network and apiserver.

mod tests;

use std::{collections::VecDeque, net::Ipv4Addr, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::Event as WatchEvent;
use serde_json::{Value, json};

use super::{Action, Config, Machine, NodeIdentity, Probe, ProbeOutcome};
use crate::{
    kubelet_proxy::heartbeats::{Heartbeats, LeaseWrite},
    nodes::objects::{Lease, Node},
    support::clock::{Instant, Now},
};

const STEP: Duration = Duration::from_millis(100);
const SECOND: Duration = Duration::from_secs(1);
const PERIOD: Duration = Duration::from_secs(5);
const GRACE: Duration = Duration::from_secs(50);
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(10);
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// What can be wrong with one node.
#[derive(Clone, Copy, Debug, Default)]
struct NodeFaults {
    machine_off: bool,
    kubelet_stopped: bool,
    proxy_stopped: bool,
    /// Another node's proxy answers at its address.
    address_reused: bool,
    cut_from_apiserver: bool,
    credentials_expired: bool,
    /// The connections that it has lead to an apiserver that answers only pings. New ones work.
    on_broken_apiserver: bool,
    /// The share of probes that are lost on the way to it, for each replica.
    probe_loss: [f64; 2],
    /// The same for answers.
    answer_loss: [f64; 2],
    /// An old proxy absorbs all heartbeats, and has no probe port.
    has_old_proxy: bool,
}

struct SimulatedNode {
    faults: NodeFaults,
    proxy: Heartbeats,
    next_heartbeat_at: Instant,
    next_ping_at: Instant,
    /// When the write in flight ends, and whether it succeeds.
    write: Option<(LeaseWrite, Instant, bool)>,
    /// The objects as the apiserver stores them.
    object: Value,
    lease: Option<Value>,
}

#[derive(Default)]
struct ReplicaFaults {
    cut_from_apiserver: bool,
    watches_stalled: bool,
    frozen: bool,
}

struct Replica {
    faults: ReplicaFaults,
    machine: Machine,
    next_check_at: Instant,
    undelivered: VecDeque<Change>,
    probes: Vec<(Instant, Probe, ProbeOutcome)>,
}

#[derive(Clone)]
enum Change {
    Node(Box<Node>),
    Lease(Lease),
}

#[derive(Clone, Debug)]
struct Marking {
    node: usize,
    at: Instant,
    reason: String,
}

struct World {
    now: Instant,
    random: fastrand::Rng,
    nodes: Vec<SimulatedNode>,
    replicas: [Replica; 2],
    /// The replica that holds the Lease. Its gate is open while it reaches the apiserver.
    leader: Option<usize>,
    apiserver_is_down: bool,
    lease_writes: usize,
    markings: Vec<Marking>,
}

impl World {
    /// Healthy nodes that have run until their heartbeats are absorbed.
    fn new(nodes: usize, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let now = Instant::ZERO + 1000 * SECOND;
        let mut world = Self {
            now,
            nodes: (0..nodes).map(|node| SimulatedNode::new(node, now, &mut random)).collect(),
            replicas: [(); 2].map(|()| Replica::new(random.fork())),
            leader: Some(0),
            apiserver_is_down: false,
            lease_writes: 0,
            markings: Vec::new(),
            random,
        };
        world.restart_replica(0);
        world.restart_replica(1);
        let settling = 40 * SECOND + world.random_time(HEARTBEAT_PERIOD);
        world.run(settling);
        assert!(world.nodes.iter().all(|node| node.proxy.is_absorbing(world.now)));
        world
    }

    fn random_time(&mut self, limit: Duration) -> Duration {
        limit.mul_f64(self.random.f64())
    }

    fn restart_replica(&mut self, index: usize) {
        let mut replica = Replica::new(self.random.fork());
        for node in &self.nodes {
            let event = WatchEvent::InitApply(parse(&node.object));
            replica.machine.observe_node(event, self.now);
            if let Some(lease) = &node.lease {
                replica.machine.observe_lease(WatchEvent::InitApply(parse(lease)), self.now);
            }
        }
        self.replicas[index] = replica;
    }

    fn restart_proxy(&mut self, index: usize) {
        self.nodes[index].proxy = new_proxy(index, &mut self.random);
        self.nodes[index].write = None;
    }

    fn run(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now = self.now + STEP;
            for index in 0..self.nodes.len() {
                self.step_node(index);
            }
            for index in 0..self.replicas.len() {
                self.step_replica(index);
            }
        }
    }

    fn step_node(&mut self, index: usize) {
        let now = self.now;
        let node = &mut self.nodes[index];
        let faults = node.faults;
        let is_heartbeat_due = now >= node.next_heartbeat_at;
        if is_heartbeat_due {
            node.next_heartbeat_at = node.next_heartbeat_at + HEARTBEAT_PERIOD;
        }
        if faults.machine_off || faults.proxy_stopped {
            return;
        }
        let reaches_apiserver = !self.apiserver_is_down && !faults.cut_from_apiserver;
        // Only the connection of the kubelet's watches is pinged.
        if now >= node.next_ping_at {
            node.next_ping_at = node.next_ping_at + HEARTBEAT_PERIOD;
            if reaches_apiserver && !faults.kubelet_stopped {
                node.proxy.note_contact(now);
            }
        }
        if is_heartbeat_due && !faults.kubelet_stopped {
            if faults.credentials_expired {
                node.proxy.note_error(now);
            }
            if !faults.has_old_proxy {
                node.proxy.note_heartbeat(now);
            }
            if reaches_apiserver
                && !faults.credentials_expired
                && node.object["status"]["conditions"][0]["status"] != "True"
            {
                self.report_ready(index);
            }
        }

        let node = &mut self.nodes[index];
        if let Some(write) = node.proxy.start_write(now) {
            node.faults.on_broken_apiserver &= !write.may_need_new_connection;
            let succeeds = reaches_apiserver
                && !node.faults.on_broken_apiserver
                && !faults.credentials_expired;
            let time = if succeeds {
                (PERIOD / 2).mul_f64(self.random.f64().powi(4))
            } else {
                WRITE_TIMEOUT
            };
            node.write = Some((write, now + time, succeeds));
        }
        if let Some((write, _, succeeds)) = node.write.take_if(|(_, end, _)| now >= *end) {
            let has_succeeded = succeeds && reaches_apiserver;
            node.proxy.finish_write(has_succeeded, now);
            if has_succeeded {
                self.renew_lease(index, write.is_annotated);
            }
        }
    }

    fn report_ready(&mut self, index: usize) {
        let heartbeat = format!("{:.0}", self.time().wall);
        self.nodes[index].object["status"]["conditions"][0] =
            json!({"type": "Ready", "status": "True", "lastHeartbeatTime": heartbeat});
        self.publish_node(index);
    }

    fn renew_lease(&mut self, index: usize, is_annotated: bool) {
        let time = self.time().wall.to_string();
        let annotations = json!({"writegate.io/renewed-by-proxy": is_annotated.then_some(&time)});
        let lease = json!({
            "metadata": {"name": name(index), "resourceVersion": "1", "annotations": annotations},
            "spec": {"renewTime": time},
        });
        self.publish(Change::Lease(parse(&lease)));
        self.nodes[index].lease = Some(lease);
        self.lease_writes += 1;
    }

    fn publish_node(&mut self, index: usize) {
        self.publish(Change::Node(parse(&self.nodes[index].object)));
    }

    fn publish(&mut self, change: Change) {
        for replica in &mut self.replicas {
            replica.undelivered.push_back(change.clone());
        }
    }

    fn step_replica(&mut self, index: usize) {
        let now = self.now;
        let replica = &mut self.replicas[index];
        if replica.faults.frozen {
            return;
        }
        let reaches_apiserver = !self.apiserver_is_down && !replica.faults.cut_from_apiserver;
        if reaches_apiserver && now >= replica.next_check_at {
            replica.machine.note_apiserver_works(now);
            replica.next_check_at = now + PERIOD / 2;
        }
        if reaches_apiserver && !replica.faults.watches_stalled {
            for change in replica.undelivered.drain(..) {
                match change {
                    Change::Node(node) => {
                        replica.machine.observe_node(WatchEvent::Apply(*node), now)
                    }
                    Change::Lease(lease) => {
                        replica.machine.observe_lease(WatchEvent::Apply(lease), now);
                    }
                }
            }
        }
        for (_, probe, outcome) in replica.probes.extract_if(.., |(end, ..)| now >= *end) {
            replica.machine.finish_probe(&probe, &outcome, now);
        }
        // The gate is left open through an outage, so that the machine's own check is what counts.
        replica.machine.set_leading(self.leader == Some(index), now);
        for action in replica.machine.tick(now) {
            match action {
                Action::Probe(probe) => self.send_probe(index, probe),
                Action::ReadLease(node) => self.give_verdict(index, &node, reaches_apiserver),
            }
        }
    }

    fn send_probe(&mut self, replica: usize, probe: Probe) {
        let index = index_of(&probe.node);
        let faults = self.nodes[index].faults;
        let outcome = if faults.address_reused {
            let answer = new_proxy(usize::MAX, &mut self.random).answer_probe(probe.echo, self.now);
            ProbeOutcome::of_answer(answer, &probe)
        } else if faults.machine_off || self.random.f64() < faults.probe_loss[replica] {
            ProbeOutcome::Silent
        } else if faults.proxy_stopped || faults.has_old_proxy {
            ProbeOutcome::Failed
        } else {
            let answer = self.nodes[index].proxy.answer_probe(probe.echo, self.now);
            // A lost answer counts as silence, which is the worse of the two possibilities.
            let is_lost = self.random.f64() < faults.answer_loss[replica];
            if is_lost { ProbeOutcome::Silent } else { ProbeOutcome::of_answer(answer, &probe) }
        };
        let is_lossy = faults.answer_loss[replica] > 0.0;
        let time = match outcome {
            ProbeOutcome::Silent => PROBE_TIMEOUT,
            _ if is_lossy => self.random_time(PROBE_TIMEOUT),
            _ => Duration::ZERO,
        };
        self.replicas[replica].probes.push((self.now + time, probe, outcome));
    }

    fn give_verdict(&mut self, replica: usize, node: &NodeIdentity, reaches_apiserver: bool) {
        let index = index_of(node);
        let now = self.time();
        let machine = &mut self.replicas[replica].machine;
        let lease = reaches_apiserver.then(|| self.nodes[index].lease.as_ref().map(parse));
        let Some(verdict) = machine.finish_lease_read(node, lease.ok_or(()), now) else { return };
        let object = &mut self.nodes[index].object;
        let patch: json_patch::Patch = parse(&verdict.patch);
        let was_written = json_patch::patch(object, &patch).is_ok();
        machine.finish_verdict(node, was_written, now.instant);
        if was_written {
            let reason = object["status"]["conditions"][0]["reason"].as_str().unwrap().to_owned();
            self.markings.push(Marking { node: index, at: self.now, reason });
            self.publish_node(index);
        }
    }

    fn time(&self) -> Now {
        Now { instant: self.now, wall: Timestamp::UNIX_EPOCH + (self.now - Instant::ZERO) }
    }
}

impl SimulatedNode {
    fn new(index: usize, now: Instant, random: &mut fastrand::Rng) -> Self {
        let ready =
            json!({"type": "Ready", "status": "True", "lastHeartbeatTime": "1970-01-01T00:00:00Z"});
        let address = json!({"type": "InternalIP", "address": Ipv4Addr::LOCALHOST});
        Self {
            faults: NodeFaults::default(),
            proxy: new_proxy(index, random),
            next_heartbeat_at: now + STEP * random.u32(..100),
            next_ping_at: now + STEP * random.u32(..100),
            write: None,
            object: json!({
                "metadata": {"name": name(index), "uid": name(index), "resourceVersion": "1"},
                "status": {"conditions": [ready], "addresses": [address]},
            }),
            lease: None,
        }
    }
}

impl Replica {
    fn new(random: fastrand::Rng) -> Self {
        let config = Config { probe_period: PERIOD, grace_period: GRACE, dry_run: false };
        Self {
            faults: ReplicaFaults::default(),
            machine: Machine::new(config, random),
            next_check_at: Instant::ZERO,
            undelivered: VecDeque::new(),
            probes: Vec::new(),
        }
    }
}

fn new_proxy(index: usize, random: &mut fastrand::Rng) -> Heartbeats {
    Heartbeats::new(name(index), true, random.u64(..))
}

fn name(index: usize) -> String {
    index.to_string()
}

fn index_of(node: &NodeIdentity) -> usize {
    node.name.parse().unwrap()
}

fn parse<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}
