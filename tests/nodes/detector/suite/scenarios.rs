//! Each scenario begins and ends with healthy nodes.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use super::{Judge, Side, node::Node};

const QUICK: &str = "NodeSilent";
const SLOW: &str = "GracePeriodExpired";

/// Nodes fail, and must be marked.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    Various,
    MostOfAPool,
    AfterRefutedVerdict,
    WhileAnnotated,
}

pub(crate) const FAILURES: [Failure; 4] =
    [Failure::Various, Failure::MostOfAPool, Failure::AfterRefutedVerdict, Failure::WhileAnnotated];

/// Something else fails, and no node may be marked.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    DetectorCutOffFrom(usize),
    NewConnectionsDropped,
    ProxiesRestart,
    BrokenApiserver,
    ApiserverOutage,
}

pub(crate) const FAULTS: [Fault; 6] = [
    Fault::DetectorCutOffFrom(1),
    Fault::DetectorCutOffFrom(6),
    Fault::NewConnectionsDropped,
    Fault::ProxiesRestart,
    Fault::BrokenApiserver,
    Fault::ApiserverOutage,
];

pub(crate) struct Row {
    pub(crate) name: &'static str,
    /// The mean time from the failure until a node was marked.
    pub(crate) delay: Duration,
    pub(crate) reasons: Vec<String>,
    /// The reason that the detector should give.
    pub(crate) expected_reason: &'static str,
}

impl Row {
    pub(crate) fn should_be_quick(&self) -> bool {
        self.expected_reason == QUICK
    }
}

impl Failure {
    pub(crate) async fn run(self, side: &Side) -> Vec<Row> {
        let began = Instant::now();
        let row = |name, nodes, reason| marked(side, began, name, nodes, reason);
        let nodes = &side.nodes;
        let rows = match self {
            Self::Various => {
                nodes[0..2].iter().for_each(Node::switch_off);
                nodes[2..4].iter().for_each(|node| node.link.partition());
                nodes[4..6].iter().for_each(Node::stop_kubelet);
                nodes[6].switch_off();
                let _newcomer = nodes[6].reuse_address(&side.cluster).await;
                vec![
                    row("A machine dies", &nodes[0..2], QUICK).await,
                    row("A kubelet is cut off from the apiserver", &nodes[2..4], SLOW).await,
                    row("A kubelet stops", &nodes[4..6], SLOW).await,
                    row("A dead node's address is reused", &nodes[6..7], SLOW).await,
                ]
            }
            Self::MostOfAPool => {
                nodes[3..].iter().for_each(Node::switch_off);
                vec![row("Five of eight nodes die", &nodes[3..], SLOW).await]
            }
            // These two were marked in the first scenario, and their kubelets have refuted that.
            Self::AfterRefutedVerdict => {
                nodes[..2].iter().for_each(Node::switch_off);
                vec![row("A machine dies after a refuted verdict", &nodes[..2], QUICK).await]
            }
            Self::WhileAnnotated => {
                nodes[2..4].iter().for_each(Node::switch_off);
                tokio::select! {
                    row = row("Something keeps annotating a dead Node", &nodes[2..4], QUICK) => vec![row],
                    () = keep_annotating(side, &nodes[2..4]) => unreachable!(),
                }
            }
        };
        let healthy = &nodes[self.healthy_node()].name;
        assert!(side.markings_since(began).iter().all(|marking| marking.node != *healthy));
        repair(side).await;
        rows
    }

    fn healthy_node(self) -> usize {
        if matches!(self, Self::MostOfAPool) { 0 } else { 7 }
    }
}

impl Fault {
    pub(crate) fn name(self) -> String {
        match self {
            Self::DetectorCutOffFrom(count) => {
                format!("The detector is cut off from {count} of eight nodes")
            }
            Self::NewConnectionsDropped => "A node's new connections are dropped".to_owned(),
            Self::ProxiesRestart => "Every `kubelet-proxy` restarts".to_owned(),
            Self::BrokenApiserver => "An apiserver behind the balancer loses etcd".to_owned(),
            Self::ApiserverOutage => "The apiserver is down".to_owned(),
        }
    }

    pub(crate) async fn count_condemned(self, side: &Side) -> usize {
        let began = Instant::now();
        let long_enough = side.timings.grace * 3 / 2;
        match self {
            Self::DetectorCutOffFrom(count) => {
                side.nodes[..count].iter().for_each(Node::drop_probes);
                sleep(long_enough).await;
            }
            Self::NewConnectionsDropped => {
                side.nodes[0].drop_new_connections();
                sleep(long_enough).await;
            }
            Self::ProxiesRestart => {
                let proxies = || side.nodes.iter().flat_map(|node| &node.proxy);
                proxies().for_each(|proxy| proxy.process.kill());
                sleep(side.timings.probe).await;
                proxies().for_each(|proxy| proxy.process.restart());
                sleep(long_enough).await;
            }
            Self::BrokenApiserver => {
                let second = side.cluster.add_apiserver(&[]).await;
                side.balancer.route_to(second.address());
                side.balancer.reset_connections();
                side.settle().await;
                second.etcd_link.partition();
                side.balancer.route_to(side.cluster.address());
                sleep(long_enough).await;
            }
            Self::ApiserverOutage => {
                side.cluster.apiserver.kill();
                sleep(long_enough).await;
                side.cluster.apiserver.restart();
                // With its election on, the stock controller would have exited.
                if side.judge == Judge::Stock {
                    side.process.restart();
                }
                side.cluster.ready().await;
                sleep(long_enough).await;
            }
        }
        repair(side).await;
        side.markings_since(began).len()
    }
}

async fn marked(
    side: &Side,
    began: Instant,
    name: &'static str,
    nodes: &[Node],
    expected_reason: &'static str,
) -> Row {
    let mut total = Duration::ZERO;
    let mut reasons = Vec::new();
    for node in nodes {
        let find =
            async || side.markings_since(began).into_iter().find(|found| found.node == node.name);
        let marking = lab::until_some(name, find).await;
        total += marking.at - began;
        reasons.push(marking.reason);
    }
    reasons.dedup();
    Row { name, delay: total / nodes.len() as u32, reasons, expected_reason }
}

async fn keep_annotating(side: &Side, nodes: &[Node]) {
    let api = side.cluster.api();
    for (node, count) in nodes.iter().cycle().zip(0_u64..) {
        let annotations = json!({"count": count.to_string()});
        api.patch(&node.path(), &json!({"metadata": {"annotations": annotations}})).await.ok();
        sleep(Duration::from_millis(100)).await;
    }
}

async fn repair(side: &Side) {
    side.nodes.iter().for_each(Node::repair);
    side.settle().await;
}
