//! How long the commands take on small and large inputs, each beside a `kubectl` that reads the same.
//!
//! `cargo bench --bench commands`. The apiserver is 20 ms away, as from a user's own machine. No pod
//! runs, so no sidecar is asked for its state, and no log is read.

use std::{
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use lab::{Balancer, Cluster, binaries, http::Api, median};
use serde_json::{Value, json};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const ROUNDS: usize = 3;
/// One pod in this many is a controller's, and holds a Lease.
const PODS_PER_CONTROLLER: usize = 10;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let cluster = Cluster::start().await;
    let network = Balancer::to(cluster.address());
    network.set_round_trip(ROUND_TRIP);
    let kubeconfig = cluster.kubeconfig(&cluster.admin(), network.address());
    let account = json!({"metadata": {"name": "default"}});
    let api = cluster.api();
    api.post("/api/v1/namespaces/default/serviceaccounts", &account).await;
    let compare = async |input: &str, ours: &str, theirs: &str| {
        let seconds = time(&cluster, &kubeconfig, &lab::writegate(), ours).await;
        let peer = time(&cluster, &kubeconfig, &binaries::find("kubectl"), theirs).await;
        println!("| `{ours}` | {input} | {seconds:.2} | {peer:.2} | {:.2} |", seconds / peer);
    };

    println!("| Command | Input | Seconds | kubectl's | Ratio |\n|---|---|---|---|---|");
    for count in [1, 200] {
        let documents =
            (0..count).map(|index| serde_saphyr::to_string(&deployment(index)).unwrap());
        cluster.sandbox.write("FILE", Vec::from_iter(documents).join("---\n"));
        let input = format!("{count} Deployments");
        compare(&input, "inject --image=a FILE", "label --local -f FILE -o yaml a=b").await;
        compare(&input, "check FILE", "create --dry-run=server -f FILE").await;
    }
    for indices in [0..10, 10..5000] {
        let input = format!("{} pods", indices.end);
        stream::iter(indices).for_each_concurrent(8, |index| plant(&api, index)).await;
        for command in ["status -A", "check", "survey"] {
            compare(&input, command, "get pods -A -o name").await;
        }
    }
}

/// The median of the seconds that `program` takes.
async fn time(cluster: &Cluster, kubeconfig: &Path, program: &Path, args: &str) -> f64 {
    let mut seconds = Vec::new();
    for _ in 0..ROUNDS {
        let mut command = tokio::process::Command::from(cluster.sandbox.command(program));
        command.args(args.split(' ')).env("KUBECONFIG", kubeconfig).stdout(Stdio::piped());
        let began = Instant::now();
        let output = command.output().await.unwrap();
        seconds.push(began.elapsed().as_secs_f64());
        // `check` exits with 1 for the pods that have no sidecar, so its status shows nothing.
        assert!(!output.stdout.is_empty(), "{args}: {}", String::from_utf8_lossy(&output.stderr));
    }
    median(seconds)
}

fn deployment(index: usize) -> Value {
    let name = format!("app-{index}");
    let template = pod(&name, true);
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    })
}

fn pod(name: &str, is_controller: bool) -> Value {
    let labels = json!({"app": name, "writegate.io/inject": is_controller.to_string()});
    let variable = |index| json!({"name": format!("SETTING_{index}"), "value": "x".repeat(40)});
    let env = Vec::from_iter((0..20).map(variable));
    let container = json!({"name": "main", "image": "example/app:1", "env": env});
    json!({"metadata": {"name": name, "labels": labels}, "spec": {"containers": [container]}})
}

async fn plant(api: &Api, index: usize) {
    let name = format!("app-{index}");
    let is_controller = index.is_multiple_of(PODS_PER_CONTROLLER);
    api.post("/api/v1/namespaces/default/pods", &pod(&name, is_controller)).await.ok();
    if is_controller {
        let time = "2024-01-01T00:00:00.000001Z";
        let spec = json!({"holderIdentity": format!("{name}_1"), "leaseDurationSeconds": 15, "acquireTime": time, "renewTime": time});
        let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
        api.post(leases, &json!({"metadata": {"name": name}, "spec": spec})).await.ok();
    }
}
