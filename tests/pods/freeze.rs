//! Frozen pods ride out partitions, and the awkward moments in them.
//!
//! `FREEZES=20` is the long form. It has client-go's default timings and one partition of four
//! minutes, and it prints how soon each controller works again, beside a stock one.

use std::time::{Duration, Instant};

use futures::future::join_all;
use lab::{binaries, controllers::go_build, holds_for, until};
use serde_json::{Value, json};

use crate::{
    images,
    node::{Node, restarts},
};

/// The namespaces of the pods with sidecars, and of those without.
const FROZEN: &str = "default";
const STOCK: &str = "stock";
const PODS: [&str; 3] = ["operator", "manager", "servers"];
/// A frozen controller would have failed its liveness probe three times by then.
const FREEZE_TIME: Duration = Duration::from_secs(10);
const LONG_FREEZE_TIME: Duration = Duration::from_secs(240);

#[tokio::test]
#[ignore = "needs root, containerd and Go"]
async fn frozen_pods_neither_restart_nor_list_again_and_are_never_left_stopped() {
    let long_form: Option<usize> = std::env::var("FREEZES").ok().map(|text| text.parse().unwrap());
    let node = start(long_form.is_some()).await;
    let namespaces = if long_form.is_some() { &[FROZEN, STOCK][..] } else { &[FROZEN] };
    reconcile_after(&node, namespaces, 0, async {}).await;
    for pod in PODS {
        node.ready_pod(FROZEN, pod).await;
    }
    let lists = node.machine.lists_by(FROZEN);
    assert!(lists > 0);

    let mut times = Vec::new();
    for round in 1..=long_form.unwrap_or(1) {
        let time = if round == 10 { LONG_FREEZE_TIME } else { FREEZE_TIME };
        freeze_all(&node).await;
        holds_for(time, "it stays frozen", async || is_frozen(&node, "operator").await).await;
        if round == 1 {
            assert_eq!(ready_containers(&node, "operator").await, [""; 0]);
            assert_eq!(ready_containers(&node, "servers").await, ["bystander", "etcd"]);
        }
        let seconds =
            reconcile_after(&node, namespaces, round, node.machine.reconnect_pods()).await;
        println!("freeze {round}, of {time:?}: back at work after {seconds:.2?} s");
        times.push(seconds);
        until("all are continued", async || !is_frozen(&node, "servers").await).await;
    }
    for pod in PODS {
        assert_eq!(restarts(&node.ready_pod(FROZEN, pod).await), 0, "{pod}");
    }
    assert_eq!(node.machine.lists_by(FROZEN), lists);
    if long_form.is_some() {
        for (index, name) in PODS[..2].iter().enumerate() {
            let ratios: Vec<_> = times.iter().map(|row| row[index] / row[index + 2]).collect();
            let worst = ratios.iter().copied().fold(0.0, f64::max);
            println!(
                "{name}: median {:.3}x of stock's time, worst {worst:.3}x",
                lab::median(ratios)
            );
        }
    }

    a_probe_that_fails_still_restarts_its_container(&node).await;
    awkward_moments(&node).await;
    a_pod_that_cannot_be_frozen_says_so(&node).await;
}

async fn start(is_long_form: bool) -> Node {
    crate::node::require_supported_host();
    let tini = binaries::on_path("tini-static").expect("install tini");
    let programs = [
        go_build("examples/operator"),
        binaries::find("kube-controller-manager"),
        binaries::find("etcd"),
        tini,
    ];
    let node = Node::start().await;
    let machine = &node.machine;
    node.controller_manager.kill();
    let config = json!({"User": "1234", "Entrypoint": ["tini-static", "--", "operator"]});
    let image = images::toolbox_with(&machine.sandbox, "localhost/frozen:1", &programs, &config);
    machine.import(&image).await;
    let restricted = "pod-security.kubernetes.io/enforce=restricted";
    node.kubectl(&["label", "namespace", FROZEN, restricted]).await;
    node.grant_everything(FROZEN).await;
    for pod in pods(FROZEN, is_long_form) {
        node.apply(&node.inject(&pod.to_string()).await.unwrap()).await;
    }
    if is_long_form {
        let others =
            "--controllers=serviceaccount-controller,root-ca-certificate-publisher-controller";
        let _others = machine.controller_manager(&[others]);
        node.kubectl(&["create", "namespace", STOCK]).await;
        node.await_namespace(STOCK).await;
        node.grant_everything(STOCK).await;
        for pod in &pods(STOCK, true)[..2] {
            node.apply(&pod.to_string()).await;
        }
    }
    node
}

fn pods(namespace: &str, has_default_timings: bool) -> Vec<Value> {
    let mut pods: Vec<Value> =
        serde_saphyr::from_str(include_str!("fixtures/freeze.yaml")).unwrap();
    let security = json!({
        "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
    });
    for pod in &mut pods {
        let labels = json!({"writegate.io/inject": "true"});
        let metadata = json!({"namespace": namespace, "labels": labels});
        json_patch::merge(pod, &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}));
        for container in pod["spec"]["containers"].as_array_mut().unwrap() {
            container["image"] = "localhost/frozen:1".into();
            container["securityContext"] = security.clone();
            if let (Some(args), false) = (container.get_mut("args"), has_default_timings) {
                args.as_array_mut().unwrap().extend(lab::controllers::TIMINGS.map(Value::from));
            }
        }
    }
    let controller = format!("--controllers={}-controller", managed_kind(namespace).to_lowercase());
    pods[1]["spec"]["containers"][0]["args"].as_array_mut().unwrap().push(controller.into());
    pods
}

/// kube-controller-manager cannot be limited to a namespace, so each of the two has a kind to itself.
fn managed_kind(namespace: &str) -> &'static str {
    if namespace == FROZEN { "ReplicationController" } else { "ReplicaSet" }
}

/// Gives each controller work, and returns how many seconds after `event` each has done it.
async fn reconcile_after(
    node: &Node,
    namespaces: &[&str],
    round: usize,
    event: impl Future<Output = ()>,
) -> Vec<f64> {
    let name = format!("work-{round}");
    let labels = json!({"work": name, "example.writegate.io/echo": "true"});
    let mut waits = Vec::new();
    for &namespace in namespaces {
        let metadata = json!({"name": name, "namespace": namespace, "labels": labels});
        let echo = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ping": "1"}});
        let pod = json!({"containers": [{"name": "c", "image": "i"}]});
        let mut set = json!({
            "apiVersion": "v1", "kind": managed_kind(namespace), "metadata": metadata,
            "spec": {"replicas": 0, "template": {"metadata": {"labels": labels}, "spec": pod}},
        });
        if namespace == STOCK {
            set["apiVersion"] = "apps/v1".into();
            set["spec"]["selector"] = json!({"matchLabels": labels});
        }
        for (object, field) in [(echo, ".data.pong"), (set, ".status.observedGeneration")] {
            node.apply(&object.to_string()).await;
            let kind = object["kind"].as_str().unwrap();
            let output = format!("-o=jsonpath=done=[{{{field}}}] ");
            let watch = node
                .machine
                .spawn("kubectl", &["get", kind, &name, "-n", namespace, "-w", &output]);
            watch.logged("done=").await;
            waits.push(watch);
        }
    }
    let began = Instant::now();
    event.await;
    let seconds = join_all(waits.iter().map(async |watch| {
        watch.logged("done=[1]").await;
        began.elapsed().as_secs_f64()
    }));
    seconds.await
}

async fn is_frozen(node: &Node, pod: &str) -> bool {
    // Each look starts two programs, so it must not be repeated at once.
    tokio::time::sleep(Duration::from_millis(500)).await;
    let leader = node.try_leader(&node.get(&["pod", pod]).await).await;
    leader.is_some_and(|leader| leader["freeze"]["state"] == "frozen")
}

async fn freeze_all(node: &Node) {
    node.machine.cut_pods_off().await;
    for pod in PODS {
        until(&format!("{pod} is frozen"), async || is_frozen(node, pod).await).await;
    }
}

async fn statuses(node: &Node, pod: &str) -> Vec<Value> {
    let pod = node.get(&["pod", pod]).await;
    pod["status"]["containerStatuses"].as_array().unwrap().clone()
}

async fn ready_containers(node: &Node, pod: &str) -> Vec<String> {
    let ready = statuses(node, pod).await.into_iter().filter(|status| status["ready"] == true);
    ready.map(|status| status["name"].as_str().unwrap().to_owned()).collect()
}

async fn restart_count(node: &Node, pod: &str, container: &str) -> u64 {
    let statuses = statuses(node, pod).await;
    let status = statuses.iter().find(|status| status["name"] == container).unwrap();
    status["restartCount"].as_u64().unwrap()
}

async fn a_probe_that_fails_still_restarts_its_container(node: &Node) {
    let remove = ["exec", "servers", "-c=bystander", "--", "busybox", "rm", "/scratch/healthy"];
    node.kubectl(&remove).await;
    until("web restarts", async || restart_count(node, "servers", "web").await == 1).await;
    node.await_gate(&node.get(&["pod", "servers"]).await, "leading").await;
}

async fn awkward_moments(node: &Node) {
    let term = async || {
        let lease = node.get(&["lease", "kube-controller-manager"]).await;
        ["holderIdentity", "acquireTime"].map(|key| lease["spec"][key].clone())
    };
    let first_term = term().await;
    freeze_all(node).await;

    node.machine.signal(&node.get(&["pod", "manager"]).await, "writegate", "KILL").await;
    node.machine.kill_freezer(&node.get(&["pod", "servers"]).await, "etcd").await;
    node.kubectl(&["delete", "pod", "operator"]).await;
    until("etcd restarts", async || restart_count(node, "servers", "etcd").await == 1).await;
    until("the manager's sidecar has restarted, and finds it frozen", async || {
        restarts(&node.get(&["pod", "manager"]).await) == 1 && is_frozen(node, "manager").await
    })
    .await;

    node.machine.reconnect_pods().await;
    node.await_gate(&node.get(&["pod", "manager"]).await, "leading").await;
    let change = r#"{"spec": {"minReadySeconds": 1}}"#;
    node.kubectl(&["patch", "replicationcontroller/work-0", "-p", change]).await;
    until("the manager reconciles", async || {
        node.get(&["replicationcontroller/work-0"]).await["status"]["observedGeneration"] == 2
    })
    .await;
    assert_eq!(term().await, first_term);
    assert_eq!(restart_count(node, "manager", "manager").await, 0);
    assert_eq!(restart_count(node, "servers", "bystander").await, 0);
}

async fn a_pod_that_cannot_be_frozen_says_so(node: &Node) {
    node.kubectl(&["delete", "lease", "example-operator"]).await;
    let injected = node.inject(&pods(FROZEN, false)[0].to_string()).await.unwrap();
    let mut pod: Value = serde_json::from_str(&injected).unwrap();
    pod["spec"]["shareProcessNamespace"] = false.into();
    node.apply(&pod.to_string()).await;
    node.ready_pod(FROZEN, "operator").await;
    until("its claim is refused", async || {
        node.kubectl(&["logs", "operator", "-c=operator"]).await.contains("it is PID 1")
    })
    .await;
    let status =
        node.kubectl(&["exec", "operator", "-c=writegate", "--", "writegate", "status"]).await;
    assert!(
        status.contains("gate is closed") && status.contains("shareProcessNamespace"),
        "{status}"
    );
    assert_eq!(node.try_get(&["lease", "example-operator"]).await, None);
}
