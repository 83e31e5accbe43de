//! The example detector, behind a sidecar.

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/detector.rs"]
mod example;

use std::time::{Duration, Instant};

use futures::future::join_all;
use lab::{Fixture, Port, Replica};
use serde_json::json;
use tokio::net::TcpListener;

use crate::{
    fault_proxy::{FaultProxy, RequestFault},
    simulation::{Heartbeat, Node, Simulation},
};

const INTERVAL: Duration = Duration::from_secs(4);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "slow"]
async fn the_example_detector_keeps_the_contract() {
    let simulation = Simulation::start().await;
    let fixture = Fixture::on(&simulation.cluster).await;
    // Use a long Lease: nothing here waits for a takeover, and a closed gate would delay patches.
    let timings = ["--leader-elect-lease-duration=60s", "--leader-elect-renew-deadline=40s"];
    let Replica { sidecar, .. } = &fixture.leader(&timings).await;
    let proxy = FaultProxy::over(&simulation.cluster, sidecar.api()).await;
    let ports = [(); 3].map(|()| Port::reserve());
    let nodes = ["dead", "alive-1", "alive-2"].into_iter().zip(&ports);
    let nodes = join_all(nodes.map(|(name, port)| node_at(&simulation, name, port))).await;
    let is_ready = |node: &Node<'_>| node.condition("Ready")["status"] == "True";

    let scenario = async {
        let all_ready = async || nodes.iter().all(is_ready);
        lab::holds_for(2 * INTERVAL, "no node is marked while most fail", all_ready).await;

        let hold = proxy.add(RequestFault::Hold, "/nodes/dead/status");
        let listen = async |port: &Port| TcpListener::bind(port.address()).await.unwrap();
        let _kubelets = join_all(ports[1..].iter().map(listen)).await;
        hold.wait_for_matches(1).await;
        let reported = Instant::now();
        nodes[0].post_condition("Ready", "True").await;
        let before = nodes[0].condition("Ready");
        drop(hold);
        nodes[0].wait_for_ready_status("Unknown").await;
        assert!(reported.elapsed() >= INTERVAL, "a newer Ready was overwritten");
        let after = nodes[0].condition("Ready");
        assert_eq!(after["lastHeartbeatTime"], before["lastHeartbeatTime"]);
        assert_ne!(after["lastTransitionTime"], before["lastTransitionTime"]);
        assert!(nodes[1..].iter().all(is_ready));
    };
    let gate_url = format!("http://{}", sidecar.admin());
    tokio::select! {
        result = example::run(proxy.kubeconfig.to_str().unwrap(), &gate_url, INTERVAL) => {
            panic!("the detector ended: {result:?}")
        }
        () = scenario => {}
    }
}

async fn node_at<'a>(simulation: &'a Simulation, name: &str, kubelet: &Port) -> Node<'a> {
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": kubelet.address().ip()}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.number()}},
    });
    simulation.node_with(name, Heartbeat::Silent, json!({"status": status})).await
}
