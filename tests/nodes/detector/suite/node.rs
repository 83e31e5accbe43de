//! A node: a simulated kubelet, on the detector's side a real proxy, and an address on loopback.

use std::{
    net::Ipv4Addr,
    path::Path,
    sync::{Arc, Mutex},
};

use lab::{Balancer, Cluster, Link, Sidecar, http::Api, netns::nft};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Judge, NODES, Timings,
    kubelet::{Kubelet, ready_condition},
};

pub(super) struct Node {
    pub(super) name: String,
    /// Its way to the apiserver.
    pub(super) link: Link,
    pub(super) proxy: Option<Sidecar>,
    address: Ipv4Addr,
    kubelet: Kubelet,
    running_kubelet: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Node {
    pub(super) async fn start(
        cluster: &Cluster,
        balancer: &Balancer,
        judge: Judge,
        timings: Timings,
        number: u8,
    ) -> Self {
        let name = format!("node-{number}");
        let address = Ipv4Addr::new(127, 1, judge as u8, number);
        let status = json!({
            "conditions": [ready_condition()],
            "addresses": [{"type": "InternalIP", "address": address}],
        });
        let object = json!({"metadata": {"name": name}, "status": status});
        cluster.api().post("/api/v1/nodes", &object).await.ok();

        let link = Link::to(balancer.address());
        let mut proxy = None;
        let mut server = link.address();
        let mut ca = cluster.ca.pem.cert.clone();
        let mut token = cluster.admin_token.clone();
        if judge == Judge::Detector {
            let kubeconfig = cluster.kubeconfig(&cluster.admin(), link.address());
            let started = start_proxy(cluster, &kubeconfig, &name, address).await;
            let generated = std::fs::read(started.kubeconfig()).unwrap();
            let generated: serde_json::Value = serde_json::from_slice(&generated).unwrap();
            server = started.address();
            ca = std::fs::read_to_string(started.state_dir.join("ca.crt")).unwrap();
            token = generated["users"][0]["user"]["token"].as_str().unwrap().to_owned();
            proxy = Some(started);
        }
        let kubelet = Kubelet {
            node: name.clone(),
            connect: Arc::new(move || Api::new(server, &ca, Some(&token))),
            period: timings.heartbeat,
            // Neighbouring nodes are far apart in the period.
            phase: timings.heartbeat * u32::from(number * 3 % NODES) / u32::from(NODES),
        };
        let node = Self { name, link, proxy, address, kubelet, running_kubelet: Mutex::default() };
        node.start_kubelet();
        node
    }

    pub(super) fn path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    pub(super) async fn is_settled(&self) -> bool {
        let Some(proxy) = &self.proxy else { return true };
        proxy.ready().await;
        proxy.metric("writegate_node_heartbeats_absorbing").await == 1.0
    }

    pub(super) fn stop_kubelet(&self) {
        *self.running_kubelet.lock().unwrap() = None;
    }

    /// Drops the packets that are sent to the node's address.
    pub(super) fn drop_probes(&self) {
        let (table, address) = (self.table(), self.address);
        nft(&format!(
            "add table ip {table}; add chain ip {table} input {{ type filter hook input priority 0; }}; \
             add rule ip {table} input ip daddr {address} drop"
        ));
    }

    /// Drops the first packet of each connection from or to the node, as a full conntrack table does.
    pub(super) fn drop_new_connections(&self) {
        self.drop_probes();
        let (table, port) = (self.table(), self.link.address().port());
        nft(&format!("add rule ip {table} input tcp dport {port} tcp flags == syn drop"));
    }

    pub(super) fn switch_off(&self) {
        self.drop_probes();
        self.stop_kubelet();
        self.proxy.iter().for_each(|proxy| proxy.process.kill());
    }

    /// Has a new node's proxy answer at the address of this node, which is switched off.
    pub(super) async fn reuse_address(&self, cluster: &Cluster) -> Sidecar {
        let kubeconfig = cluster.kubeconfig(&cluster.admin(), cluster.address());
        let proxy = start_proxy(cluster, &kubeconfig, "newcomer", self.address).await;
        self.pass_probes();
        proxy
    }

    pub(super) fn repair(&self) {
        self.link.heal();
        self.pass_probes();
        for proxy in self.proxy.iter().filter(|proxy| !proxy.process.is_running()) {
            proxy.process.restart();
        }
        self.start_kubelet();
    }

    fn start_kubelet(&self) {
        let start = || AbortOnDropHandle::new(tokio::spawn(self.kubelet.clone().run()));
        self.running_kubelet.lock().unwrap().get_or_insert_with(start);
    }

    fn pass_probes(&self) {
        let table = self.table();
        nft(&format!("add table ip {table}; delete table ip {table}"));
    }

    fn table(&self) -> String {
        format!("node{}", self.address.to_bits())
    }
}

async fn start_proxy(
    cluster: &Cluster,
    kubeconfig: &Path,
    node: &str,
    address: Ipv4Addr,
) -> Sidecar {
    let mut command = cluster.sandbox.command(lab::writegate());
    command.args(["kubelet-proxy", "--node-name", node, "--enable-node-lease=false"]);
    command.arg("--feature-gates=ExternalNodeLivenessDetection=true");
    command.arg(format!("--probe-listen={address}:16440"));
    command.arg("--kubeconfig").arg(kubeconfig);
    Sidecar::launch(&cluster.sandbox, command).await
}
