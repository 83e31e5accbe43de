//! The two loops of a kubelet that bear on its node's liveness.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Result, ensure};
use k8s_openapi::jiff::Timestamp;
use lab::http::{Api, lease_time};
use serde_json::{Value, json};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// Every kubelet counts its periods from here, so that a node has the same phase on both sides.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Clone)]
pub(super) struct Kubelet {
    pub(super) node: String,
    /// Makes a client with a connection of its own.
    pub(super) connect: Arc<dyn Fn() -> Api + Send + Sync>,
    pub(super) period: Duration,
    pub(super) phase: Duration,
}

impl Kubelet {
    pub(super) async fn run(self) {
        tokio::join!(
            self.repeat(|api| self.renew_lease(api)),
            self.repeat(|api| self.correct_ready(api)),
        );
    }

    /// Like a real kubelet, it gives up its connection when a call fails.
    async fn repeat<F: Future<Output = Result<()>>>(&self, call: impl Fn(Api) -> F) {
        let mut ticks = interval_at(*ORIGIN + self.phase, self.period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut api = (self.connect)();
        loop {
            ticks.tick().await;
            if !matches!(timeout(self.period, call(api.clone())).await, Ok(Ok(()))) {
                api = (self.connect)();
            }
        }
    }

    async fn renew_lease(&self, api: Api) -> Result<()> {
        let path = format!("{LEASES}/{}", self.node);
        let found = api.try_call("GET", &path, &Value::Null).await?;
        let written = if found.status == 200 {
            let mut lease = found.json();
            lease["spec"]["renewTime"] = lease_time();
            api.try_call("PUT", &path, &lease).await?
        } else {
            let lease =
                json!({"metadata": {"name": self.node}, "spec": {"renewTime": lease_time()}});
            api.try_call("POST", LEASES, &lease).await?
        };
        ensure!(written.status < 300);
        Ok(())
    }

    async fn correct_ready(&self, api: Api) -> Result<()> {
        let path = format!("/api/v1/nodes/{}", self.node);
        let found = api.try_call("GET", &path, &Value::Null).await?;
        ensure!(found.status == 200);
        if found.json()["status"]["conditions"][0]["status"] != "True" {
            let status = json!({"status": {"conditions": [ready_condition()]}});
            api.try_call("PATCH", &format!("{path}/status"), &status).await?;
        }
        Ok(())
    }
}

pub(super) fn ready_condition() -> Value {
    let now = format!("{:.0}", Timestamp::now());
    json!({"type": "Ready", "status": "True", "reason": "KubeletReady", "lastHeartbeatTime": now})
}
