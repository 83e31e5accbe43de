//! What the command line refuses, and how the process behaves without a cluster.

use lab::{Port, Sandbox};
use serde_json::json;

use crate::controller::{FEATURE_GATE, PROGRAM};

fn kubeconfig(server: &str) -> String {
    let config = json!({
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
        "clusters": [{"name": "lab", "cluster": {"server": server}}],
    });
    config.to_string()
}

#[tokio::test]
async fn bad_settings_are_refused_with_a_remedy() {
    let (sandbox, port) = (Sandbox::new(), Port::reserve());
    sandbox.write("local", kubeconfig(&format!("http://{}", port.address())));
    // 0.0.0.0 does not count as loopback, yet a connection to it could only reach our own port.
    sandbox.write("remote", kubeconfig(&format!("http://0.0.0.0:{}", port.number())));
    let gate = format!("--gate-url=http://{}", port.address());
    let external = "--node-liveness-source=external";
    for (args, remedy) in [
        (&[][..], "--no-gate"),
        (&["--no-gate", &gate], "cannot be used with"),
        (&["--gate-url=16444"], "http://127.0.0.1:16444"),
        (&[&gate, "--kubeconfig=remote"], "around the sidecar's gate"),
        (&["--no-gate", "--kubeconfig=missing"], "check --kubeconfig"),
        (&["--no-gate", external], FEATURE_GATE),
        (&["--no-gate", external, FEATURE_GATE, "--pods-only"], "drop either"),
        (&["--no-gate", "--node-liveness-source=cloud"], "kubelet, external"),
        (&["--no-gate", "--node-monitor-period=0s"], "above zero"),
        (&["--no-gate", "--node-monitor-grace-period=40"], "15s"),
        (&["--no-gate", "--node-eviction-rate=NaN"], "zero or more"),
        (&["--no-gate", "--node-eviction-rate=-1"], "zero or more"),
        (&["--no-gate", "--kube-api-qps=0"], "above zero"),
    ] {
        let mut command = sandbox.command(PROGRAM);
        command.args(["--kubeconfig=local", "--admin-listen=127.0.0.1:0"]).args(args);
        let process = sandbox.spawn("node-lifecycle", command);
        assert!(!process.exited().await.success(), "{args:?}");
        assert!(process.log().contains(remedy), "{args:?}: {}", process.log());
    }
}

#[tokio::test]
async fn without_an_apiserver_it_is_live_but_not_ready_and_stops_on_request() {
    let (sandbox, absent, admin) = (Sandbox::new(), Port::reserve(), Port::reserve());
    sandbox.write("local", kubeconfig(&format!("http://{}", absent.address())));
    let mut command = sandbox.command(PROGRAM);
    command.args(["--kubeconfig=local", "--no-gate", "--node-liveness-source="]);
    command.arg(format!("--admin-listen={}", admin.address()));
    let process = sandbox.spawn("node-lifecycle", command);
    process.logged("a watch failed").await;

    let get = async |path| lab::http::get(admin.address(), path).await.unwrap();
    assert_eq!((get("/livez").await.status, get("/readyz").await.status), (200, 503));
    let page = get("/metrics").await.text();
    assert_eq!(lab::metric(&page, r#"node_collector_liveness_source{source="kubelet"}"#), 1.0);
    assert_eq!(lab::metric(&page, "writegate_node_lifecycle_paused"), 1.0);
    process.terminate();
    assert!(process.exited().await.success());
}
