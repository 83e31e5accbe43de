//! The writes of a simulated kubelet.

use std::{
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering},
    },
    time::Duration,
};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use lab::http::Api;
use serde_json::{Value, json};
use tokio::sync::Mutex;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const HEARTBEAT_PERIOD: Duration = Duration::from_millis(1500);

/// What a kubelet does every [`HEARTBEAT_PERIOD`].
#[derive(Clone, Copy)]
pub(crate) enum Heartbeat {
    Silent,
    Lease,
    /// Renews by a clock that is this many hours off.
    SkewedLease(i64),
    /// Writes the Lease without renewing it.
    FrozenLease,
    Status,
}

pub(super) async fn run(api: Api, node: String, heartbeat: Arc<Mutex<Heartbeat>>) {
    loop {
        // Hold the lock while sending, so that no heartbeat of the old kind follows a change.
        let current = heartbeat.lock().await;
        send_heartbeat(&api, &node, *current).await;
        drop(current);
        tokio::time::sleep(HEARTBEAT_PERIOD).await;
    }
}

/// A condition as the kubelet words it.
pub(crate) fn kubelet_condition(kind: &str, status: &str) -> Value {
    let time = next_timestamp();
    json!({
        "type": kind, "status": status, "reason": "Reported", "message": "by the kubelet",
        "lastHeartbeatTime": time, "lastTransitionTime": time,
    })
}

/// Each call returns a time one second later, since conditions keep only whole seconds.
pub(super) fn next_timestamp() -> String {
    static SECONDS: AtomicI64 = AtomicI64::new(1_700_000_000);
    Timestamp::from_second(SECONDS.fetch_add(1, Ordering::Relaxed)).unwrap().to_string()
}

pub(super) async fn write_condition(api: &Api, node: &str, condition: Value) -> lab::http::Reply {
    let request = http::Request::patch(format!("/api/v1/nodes/{node}/status"))
        .header("content-type", "application/strategic-merge-patch+json")
        .body(json!({"status": {"conditions": [condition]}}).to_string().into());
    let response = lab::within("a status is written", api.send(request.unwrap())).await;
    lab::http::Reply::read(response.unwrap()).await.unwrap()
}

pub(super) async fn send_heartbeat(api: &Api, node: &str, heartbeat: Heartbeat) {
    let renewed = match heartbeat {
        Heartbeat::Silent => return,
        Heartbeat::Status => {
            write_condition(api, node, kubelet_condition("Ready", "True")).await;
            return;
        }
        Heartbeat::Lease => Timestamp::now(),
        Heartbeat::SkewedLease(hours) => Timestamp::now() + SignedDuration::from_hours(hours),
        Heartbeat::FrozenLease => Timestamp::UNIX_EPOCH,
    };
    // The annotation makes each write a change, even if `renewTime` stays the same.
    let lease = json!({
        "metadata": {"name": node, "annotations": {"heartbeat": lab::unique("heartbeat")}},
        "spec": {"holderIdentity": node, "renewTime": format!("{renewed:.6}")},
    });
    if api.patch(&format!("{LEASES}/{node}"), &lease).await.status == 404 {
        api.post(LEASES, &lease).await.ok();
    }
}
