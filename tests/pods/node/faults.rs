//! Breaks a pod's network, and sends its processes signals.

use lab::until;
use serde_json::Value;

use super::{ADDRESS, Machine, Node};

impl Machine {
    /// Drops every packet from a pod to the apiserver. The node's own programs still reach it.
    pub(crate) async fn cut_pods_off(&self) {
        self.drop_packets("cut", "iifname cni0").await;
    }

    pub(crate) async fn reconnect_pods(&self) {
        self.run("nft", &["delete table ip cut"]).await;
    }

    pub(crate) async fn cut_off(&self, pod: &Value) {
        let address = pod["status"]["podIP"].as_str().unwrap();
        self.drop_packets(name(pod), &format!("ip saddr {address}")).await;
    }

    pub(crate) async fn reconnect(&self, pod: &Value) {
        self.run("nft", &[&format!("delete table ip {}", name(pod))]).await;
    }

    /// Sends a signal, such as `STOP`, to the first process of a container once that runs.
    pub(crate) async fn signal(&self, pod: &Value, container: &str, signal: &str) {
        let filter = format!(
            r#"labels."io.kubernetes.pod.uid"=={},labels."io.kubernetes.container.name"=={container}"#,
            pod["metadata"]["uid"],
        );
        until(&format!("{container} takes SIG{signal}"), async || {
            // The list includes the container's earlier runs.
            for id in self.run("ctr", &["containers", "list", "--quiet", &filter]).await.lines() {
                if self.succeeds("ctr", &["tasks", "kill", "--signal", signal, id]).await {
                    return true;
                }
            }
            false
        })
        .await;
    }

    async fn drop_packets(&self, table: &str, source: &str) {
        let rule = format!("{source} ip daddr {ADDRESS} tcp dport 6443 drop");
        let table = format!(
            "table ip {table} {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
        );
        self.run("nft", &[&table]).await;
    }
}

impl Node {
    /// Kills the freezer of one container, if it has one at this moment.
    pub(crate) async fn kill_freezer(&self, pod: &Value, container: &str) {
        let script = r#"for process in /proc/[0-9]*; do
            busybox cmp -s $process/cgroup /proc/self/cgroup &&
                busybox grep -q 'hold-deadlin[e]' $process/cmdline && kill -KILL ${process#/proc/}
            done"#;
        // The command fails when it succeeds, since the whole container is killed.
        let args = ["exec", name(pod), "-c", container, "--", "sh", "-c", script];
        let _ = self.machine.try_run("kubectl", &args).await;
    }
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}
