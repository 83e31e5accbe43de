//! Faults of nodes and networks, and what the detector or the stock controller makes of them.
//! It must run in a network namespace of its own.

#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

mod kubelet;
mod node;
pub(crate) mod scenarios;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all};
use k8s_openapi::api::core::v1 as core;
use kube::{
    ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use lab::{Balancer, Cluster, Port, Process, Sidecar};
use tokio_util::task::AbortOnDropHandle;

use self::node::Node;
use crate::manifests::{deploy, portable_args};

const NODES: u8 = 8;

#[derive(Clone, Copy)]
pub(crate) struct Timings {
    pub(crate) heartbeat: Duration,
    pub(crate) probe: Duration,
    pub(crate) grace: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Judge {
    Stock,
    Detector,
}

/// A cluster whose nodes reach the apiserver through a load balancer.
pub(crate) struct Side {
    judge: Judge,
    timings: Timings,
    nodes: Vec<Node>,
    /// The stock controller, or the detector.
    process: Process,
    _sidecar: Option<(Sidecar, Port)>,
    balancer: Balancer,
    markings: Arc<Mutex<Vec<Marking>>>,
    _watch: AbortOnDropHandle<()>,
    cluster: Cluster,
}

/// A change of a node's Ready condition to Unknown.
#[derive(Clone)]
struct Marking {
    node: String,
    at: Instant,
    reason: String,
}

/// Nothing can be installed from inside the namespace.
pub(crate) fn install_programs() {
    lab::binaries::find("helm");
    lab::binaries::find("kubectl");
}

impl Side {
    pub(crate) async fn start(judge: Judge, timings: Timings) -> Self {
        let cluster = Cluster::start().await;
        let api = cluster.api();
        let exists = async || api.get("/api/v1/namespaces/kube-node-lease").await.status == 200;
        lab::until("the namespace for Leases exists", exists).await;
        let balancer = Balancer::to(cluster.address());
        let (process, _sidecar) = match judge {
            Judge::Stock => (start_stock_controller(&cluster, timings), None),
            Judge::Detector => {
                let (detector, sidecar, admin) = start_detector(&cluster, &balancer, timings).await;
                (detector, Some((sidecar, admin)))
            }
        };
        let start_node = |number| Node::start(&cluster, &balancer, judge, timings, number);
        let nodes = join_all((1..=NODES).map(start_node)).await;
        let markings = Arc::default();
        let watch = tokio::spawn(record_markings(cluster.client(), Arc::clone(&markings)));
        let _watch = AbortOnDropHandle::new(watch);
        let side =
            Self { judge, timings, nodes, process, _sidecar, balancer, markings, _watch, cluster };
        side.settle().await;
        side
    }

    /// Waits until every node is Ready, and has its heartbeats absorbed if it has a proxy.
    async fn settle(&self) {
        let api = self.cluster.api();
        for node in &self.nodes {
            let is_ready = async || {
                api.get(&node.path()).await.ok()["status"]["conditions"][0]["status"] == "True"
            };
            lab::until("the node is Ready", is_ready).await;
            lab::until("its heartbeats are absorbed", async || node.is_settled().await).await;
        }
        // A verdict is quick only from the answer that follows the last heartbeat.
        tokio::time::sleep(self.timings.heartbeat + 2 * self.timings.probe).await;
    }

    fn markings_since(&self, since: Instant) -> Vec<Marking> {
        let markings = self.markings.lock().unwrap();
        markings.iter().filter(|marking| marking.at >= since).cloned().collect()
    }
}

pub(crate) fn start_stock_controller(cluster: &Cluster, timings: Timings) -> Process {
    let grace = format!("--node-monitor-grace-period={:?}", timings.grace);
    let args = ["--controllers=node-lifecycle-controller", "--leader-elect=false", &grace];
    cluster.controller_manager(&cluster.kubeconfig(&cluster.admin(), cluster.address()), &args)
}

/// Runs the two containers of the chart's pod as processes, and waits until the detector judges.
/// Also returns the detector's admin port.
pub(crate) async fn start_detector(
    cluster: &Cluster,
    balancer: &Balancer,
    timings: Timings,
) -> (Process, Sidecar, Port) {
    let settings = "detector.enabled=true,detector.allNodes=true,nodeLifecycle.enabled=true,\
                    nodeLifecycle.livenessSource=external";
    let (user, pod) = deploy(cluster, "writegate", settings, "detector").await;
    let admin = Port::reserve();
    let mut command = cluster.sandbox.command(lab::writegate());
    command.arg("proxy").args(portable_args(&pod["initContainers"][0]));
    command.arg(format!("--app-health-url=http://{}/readyz", admin.address()));
    command.arg("--kubeconfig").arg(cluster.kubeconfig(&user, balancer.address()));
    let sidecar = Sidecar::launch(&cluster.sandbox, command).await;

    let mut command = cluster.sandbox.command(lab::writegate());
    command.arg("detector").args(portable_args(&pod["containers"][0]));
    command.arg("--kubeconfig").arg(sidecar.kubeconfig());
    command.args([
        format!("--gate-url=http://{}", sidecar.admin()),
        format!("--admin-listen={}", admin.address()),
        format!("--probe-period={:?}", timings.probe),
        format!("--grace-period={:?}", timings.grace),
    ]);
    let detector = cluster.sandbox.spawn("detector", command);
    lab::until("the detector judges", async || {
        let page = lab::http::get(admin.address(), "/metrics").await;
        page.is_ok_and(|page| page.text().contains("writegate_detector_judging 1"))
    })
    .await;
    (detector, sidecar, admin)
}

async fn record_markings(client: kube::Client, markings: Arc<Mutex<Vec<Marking>>>) {
    let events = watcher(kube::Api::<core::Node>::all(client), watcher::Config::default());
    let mut nodes = events.applied_objects().boxed();
    let mut unknown = std::collections::HashSet::new();
    while let Some(result) = nodes.next().await {
        let Ok(node) = result else {
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        let name = node.name_any();
        let ready = node.status.unwrap().conditions.unwrap().remove(0);
        if ready.status != "Unknown" {
            unknown.remove(&name);
        } else if unknown.insert(name.clone()) {
            let marking = Marking { node: name, at: Instant::now(), reason: ready.reason.unwrap() };
            markings.lock().unwrap().push(marking);
        }
    }
}
