//! `writegate survey` on planted pods and Leases. `tests/pods` has it read a real container's log.

use std::time::Instant;

use futures::{StreamExt, stream};
use lab::{Cluster, User, env_number};
use serde_json::{Value, json};

use crate::succeeded;

const TIME: &str = "2024-01-01T00:00:00.000001Z";

struct Site<'a> {
    cluster: &'a Cluster,
    namespace: String,
}

impl<'a> Site<'a> {
    async fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, namespace: cluster.namespace().await }
    }

    /// The first pod of the Deployment `name`, with `changes` merged into it. Returns the pod's name.
    async fn pod(&self, name: &str, image: &str, changes: Value) -> String {
        let mount =
            json!({"name": "token", "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
        let mut pod = json!({
            "metadata": {
                "name": format!("{name}-5d8f-abcde"), "labels": {"pod-template-hash": "5d8f"},
                "ownerReferences": owned_by("ReplicaSet", &format!("{name}-5d8f")),
            },
            "spec": {
                "containers": [{"name": "main", "image": image}],
                "volumes": [{"name": "token", "secret": {"secretName": "token"}}],
            },
        });
        json_patch::merge(&mut pod, &changes);
        for container in pod["spec"]["containers"].as_array_mut().unwrap() {
            container["volumeMounts"] = json!([mount]);
        }
        let created = self.cluster.api().post(&self.path("api/v1", "pods"), &pod).await.ok();
        created["metadata"]["name"].as_str().unwrap().to_owned()
    }

    async fn restarted(&self, pod: &str, count: u32, mut exit: Value) {
        exit["exitCode"] = 1.into();
        let status = json!({
            "name": "main", "image": "", "imageID": "", "ready": true, "restartCount": count,
            "state": {"running": {}}, "lastState": {"terminated": exit},
        });
        let path = self.path("api/v1", &format!("pods/{pod}/status"));
        self.cluster
            .api()
            .patch(&path, &json!({"status": {"containerStatuses": [status]}}))
            .await
            .ok();
    }

    /// `program` is the name of the holder's binary.
    async fn lease(&self, name: &str, holder: &str, program: &str, changes: Value) {
        let mut spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 15, "acquireTime": TIME, "renewTime": TIME});
        json_patch::merge(&mut spec, &changes);
        let path =
            self.path("apis/coordination.k8s.io/v1", &format!("leases?fieldManager={program}"));
        self.cluster
            .api()
            .post(&path, &json!({"metadata": {"name": name}, "spec": spec}))
            .await
            .ok();
    }

    async fn controller(&self, name: &str, image: &str, changes: Value) -> String {
        let pod = self.pod(name, image, changes).await;
        self.lease(name, &format!("{pod}_1b2c-3d"), "manager", json!({})).await;
        pod
    }

    fn path(&self, api: &str, rest: &str) -> String {
        format!("/{api}/namespaces/{}/{rest}", self.namespace)
    }

    /// Runs `command` in a shell that has kubectl, and a kubeconfig for this cluster.
    fn paste(&self, command: &str) {
        let cluster = self.cluster;
        let mut shell = cluster.sandbox.command("sh");
        shell
            .env("KUBECONFIG", cluster.kubeconfig(&cluster.admin(), cluster.address()))
            .env("PATH", lab::binaries::find("kubectl").parent().unwrap());
        succeeded(shell.args(["-c", command]));
    }

    async fn template_metadata(&self, deployment: &str) -> Value {
        let path = self.path("apis/apps/v1", &format!("deployments/{deployment}"));
        self.cluster.api().get(&path).await.ok()["spec"]["template"]["metadata"].clone()
    }

    /// The controllers that the survey finds, and its notes as one text.
    fn controllers_and_notes(&self) -> (Vec<Value>, String) {
        let survey: Value =
            serde_json::from_str(&self.survey(&self.cluster.admin(), "json")).unwrap();
        (survey["controllers"].as_array().unwrap().clone(), survey["notes"].to_string())
    }

    fn survey(&self, user: &User, format: &str) -> String {
        let mut command = self.cluster.sandbox.command(lab::writegate());
        command.args(["survey", "-n", &self.namespace, "-o", format, "--kubeconfig"]);
        succeeded(command.arg(self.cluster.kubeconfig(user, self.cluster.address())))
    }
}

fn owned_by(kind: &str, name: &str) -> Value {
    json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": true}])
}

async fn plant(site: &Site<'_>) {
    let none = || json!({});
    site.controller("quiet", "example/operator:1", none()).await;
    let pod = site.controller("loses", "example/operator:1", none()).await;
    site.restarted(&pod, 3, json!({"message": "problem running manager: Leader election lost"}))
        .await;
    let replica = json!({"metadata": {"name": "loses-5d8f-other"}});
    let replica = site.pod("loses", "example/operator:1", replica).await;
    site.restarted(&replica, 2, json!({"reason": "OOMKilled"})).await;

    let pod = site.pod("certs", "jetstack/cert-manager-controller:1", none()).await;
    site.lease("certs", &format!("{pod}-external-cert-manager-controller"), "a", none()).await;
    site.restarted(&pod, 9, json!({"reason": "OOMKilled"})).await;
    let env = json!([{"name": "AWS_ROLE_ARN", "value": "role"}]);
    let in_cloud = json!({"spec": {"containers": [{"name": "main", "image": "a", "env": env}]}});
    site.controller("cloud", "", in_cloud).await;
    let containers = json!([{"name": "driver", "image": "a"}, {"name": "attach", "image": "k8s/csi-attacher:4"}]);
    let metadata = json!({"name": "csi-0", "ownerReferences": owned_by("StatefulSet", "csi")});
    let pod = site
        .pod("csi", "", json!({"metadata": metadata, "spec": {"containers": containers}}))
        .await;
    site.lease("external-attacher-leader", &pod, "csi-attacher", none()).await;

    site.controller("resizer", "k8s/csi-resizer:2", none()).await;
    let pod = site.controller("tekton", "tektoncd/pipeline/cmd/controller:1", none()).await;
    site.lease("tekton-bucket", &format!("{pod}_2"), "controller", none()).await;
    for (name, image) in [("kube-vip", "kube-vip:1"), ("kube-scheduler", "kube-scheduler:1")] {
        let metadata =
            json!({"name": format!("{name}-node1"), "ownerReferences": owned_by("Node", "node1")});
        let spec = json!({"hostNetwork": true, "nodeName": "node1"});
        site.pod(name, image, json!({"metadata": metadata, "spec": spec})).await;
        site.lease(&format!("{name}-lock"), "node1_4e5f", name, none()).await;
    }
    let metadata = json!({"ownerReferences": owned_by("DaemonSet", "cni")});
    let spec = json!({"hostNetwork": true, "nodeName": "node1"});
    site.pod("cni", "example/agent:1", json!({"metadata": metadata, "spec": spec})).await;
    site.lease("announce", "node1", "agent", none()).await;
    let sidecar = json!([{"name": "writegate", "image": "a", "args": ["proxy"]}]);
    site.controller("done", "a", json!({"spec": {"initContainers": sidecar}})).await;
    let odd =
        json!({"metadata": {"ownerReferences": owned_by("StatefulSet", "a; reboot\u{1b}[2J")}});
    site.controller("odd", "a", odd).await;

    site.lease("managed", "node1_\u{1b}[2J", "kube-controller-manager", none()).await;
    site.lease("heartbeat", "quiet-5d8f-abcde", "a", json!({"acquireTime": null})).await;
}

#[tokio::test]
async fn each_kind_of_controller_gets_its_advice_and_its_command_works() {
    let cluster = Cluster::shared().await;
    let site = Site::new(cluster).await;
    plant(&site).await;

    let (controllers, notes) = site.controllers_and_notes();
    let row = |it: &Value| {
        let fields = ["kind", "name", "container", "restarts", "lostElections", "advice"];
        fields.map(|field| it[field].to_string().replace('"', "")).join(" ")
    };
    let expected = [
        "deployment loses main 5 1 label",
        "deployment certs main 9 0 labelAndFreeze",
        "deployment cloud main 0 0 labelAndFreeze",
        "deployment quiet main 0 0 label",
        r"statefulset a; reboot\u001b[2J main 0 0 label",
        "statefulset csi attach 0 0 labelAndFreeze",
        "static pod kube-scheduler main 0 0 label",
        "daemonset cni main 0 0 doNotLabel",
        "deployment done main 0 0 hasSidecar",
        "deployment resizer main 0 0 nothingToGain",
        "deployment tekton main 0 0 nothingToGain",
        "static pod kube-vip main 0 0 doNotLabel",
    ];
    assert_eq!(Vec::from_iter(controllers.iter().map(row)), expected);
    assert_eq!(controllers[10]["leases"].as_array().unwrap().len(), 2);
    assert_eq!(controllers[3]["leases"].as_array().unwrap().len(), 1);
    assert!(!controllers[4]["command"].to_string().contains("reboot"));
    assert!(controllers[5]["command"].to_string().contains("attach.writegate.io/freeze"));
    assert!(notes.contains("/managed"), "{notes}");
    let text = site.survey(&cluster.admin(), "text");
    assert!(text.contains("1 of 2") && !text.contains('\u{1b}'), "{text}");

    let kubeconfig = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let kubectl = || cluster.program("kubectl", &kubeconfig);
    succeeded(kubectl().args([
        "-n",
        &site.namespace,
        "create",
        "deployment",
        "certs",
        "--image=a",
    ]));
    site.paste(controllers[1]["command"].as_str().unwrap());
    let metadata = site.template_metadata("certs").await;
    assert_eq!(metadata["labels"]["writegate.io/inject"], "true");
    assert_eq!(metadata["annotations"]["writegate.io/freeze"], "true");
}

#[tokio::test]
async fn the_advice_agrees_with_the_injection_and_the_manual() {
    let cluster = Cluster::shared().await;
    let site = Site::new(cluster).await;
    let running = |image: &str, args: &[&str]| json!({"spec": {"containers": [{"name": "main", "image": image, "args": args}]}});
    for (name, image, args) in [
        ("balancer", "eks/aws-load-balancer-controller", &[][..]),
        ("direct", "example/operator", &["--master=https://cluster.example"]),
        ("flux", "ghcr.io/fluxcd/kustomize-controller", &[]),
        ("nginx", "registry.k8s.io/ingress-nginx/controller", &[]),
        ("manager", "kube-controller-manager", &["--root-ca-file=/ca", "--cloud-provider=aws"]),
        ("secrets", "external-secrets/external-secrets", &[]),
    ] {
        site.controller(name, "", running(image, args)).await;
    }
    for (name, image, args) in [
        ("vip", "example/floating-ip", &["--cloud-provider=aws"][..]),
        ("ingress", "envoyproxy/gateway", &[]),
        ("kube-scheduler", "example/kubernetes", &[]),
    ] {
        let containers = json!([{"name": name, "image": image, "args": args}]);
        let metadata =
            json!({"name": format!("{name}-node1"), "ownerReferences": owned_by("Node", "node1")});
        let spec = json!({"hostNetwork": true, "containers": containers});
        site.controller(name, "", json!({"metadata": metadata, "spec": spec})).await;
    }
    let pod = site.pod("webhook", "example/tekton-webhook", json!({})).await;
    site.lease("webhook.certificates.00-of-01", &format!("{pod}_1"), "webhook", json!({})).await;
    let pod = site.controller("karpenter", "karpenter/controller", json!({})).await;
    site.lease("webhook.defaults.00-of-01", &format!("{pod}_1"), "controller", json!({})).await;
    site.lease("released", "", "manager", json!({})).await;

    let (controllers, _) = site.controllers_and_notes();
    let row =
        |it: &Value| json!([it["name"], it["advice"], it["warnings"].as_array().unwrap().len()]);
    let expected = json!([
        ["direct", "label", 1],
        ["flux", "labelAndFreeze", 0],
        ["karpenter", "labelAndFreeze", 1],
        ["manager", "labelAndFreeze", 0],
        ["secrets", "labelAndFreeze", 0],
        ["kube-scheduler", "label", 0],
        ["balancer", "nothingToGain", 0],
        ["nginx", "nothingToGain", 0],
        ["webhook", "nothingToGain", 0],
        ["ingress", "doNotLabel", 0],
        ["vip", "doNotLabel", 0],
    ]);
    assert_eq!(Value::from_iter(controllers.iter().map(row)), expected);
    let text = site.survey(&cluster.admin(), "text");
    assert!(text.contains("# Warning: the container \"main\" has --master"), "{text}");
    assert!(text.contains(&format!("has been removed: {}/released", site.namespace)), "{text}");
}

/// A CSI driver's pod, with the images and the identities that it has on EKS.
async fn plant_csi_driver(site: &Site<'_>, driver: &str) {
    let container = |role: &str| {
        let image = format!("example/kubernetes-csi/external-{role}:1");
        json!({"name": role, "image": image, "command": [format!("/csi-{role}")], "args": ["--csi-address=/a", "--leader-election=true"]})
    };
    let containers = ["provisioner", "attacher", "resizer"].map(container);
    let pod = site.pod(driver, "", json!({"spec": {"containers": containers}})).await;
    let in_use = json!({"renewTime": lab::http::lease_time()});
    site.lease(driver, &format!("1700000000000-4821-{driver}"), "csi-provisioner", in_use).await;
    for program in ["csi-attacher", "csi-resizer"] {
        site.lease(&format!("{program}-{driver}"), &pod, program, json!({})).await;
    }
}

#[tokio::test]
async fn every_controller_of_a_csi_driver_is_found_and_they_share_one_command() {
    let site = Site::new(Cluster::shared().await).await;
    let row = |it: &Value| {
        json!([it["name"], it["container"], it["advice"], it["leases"].as_array().unwrap().len()])
    };
    plant_csi_driver(&site, "disks").await;
    site.lease("abandoned", "1600000000000-1-removed", "csi-provisioner", json!({})).await;
    let no_election = json!([{"name": "csi-provisioner", "image": "a"}]);
    site.pod("local", "", json!({"spec": {"containers": no_election}})).await;
    let (controllers, _) = site.controllers_and_notes();
    let expected = json!([
        ["disks", "attacher", "labelAndFreeze", 1],
        ["disks", "provisioner", "labelAndFreeze", 1],
        ["disks", "resizer", "nothingToGain", 1],
    ]);
    assert_eq!(Value::from_iter(controllers.iter().map(row)), expected);
    let command = controllers[0]["command"].as_str().unwrap();
    assert_eq!(controllers[1]["command"], command);
    let is_frozen = |container| command.contains(&format!("{container}.writegate.io/freeze"));
    assert_eq!(["attacher", "provisioner", "resizer"].map(is_frozen), [true, true, false]);
    let text = site.survey(&site.cluster.admin(), "text");
    assert!(text.contains("container resizer: nothing to gain"), "{text}");

    plant_csi_driver(&site, "files").await;
    let (controllers, notes) = site.controllers_and_notes();
    let provisioners = controllers.iter().filter(|it| it["container"] == "provisioner");
    let expected = ["disks", "files"].map(|name| json!([name, "provisioner", "labelAndFreeze", 0]));
    assert_eq!(Vec::from_iter(provisioners.map(row)), expected);
    assert!(notes.contains("holds it: deployment/disks, deployment/files"), "{notes}");
}

#[tokio::test]
async fn a_controller_with_its_lease_in_kube_system_is_found_in_its_own_namespace() {
    let cluster = Cluster::shared().await;
    let site = Site::new(cluster).await;
    let system = Site { cluster, namespace: "kube-system".to_owned() };
    let name = lab::unique("cainjector");
    let pod = site.pod(&name, "a", json!({})).await;
    system.lease(&name, &format!("{pod}_1"), "cainjector", json!({})).await;
    system.lease(&lab::unique("unrelated"), "another-pod_1", "a", json!({})).await;
    let on_host = json!({"spec": {"hostNetwork": true, "nodeName": "node2"}});
    site.pod("agent", "csi-attacher", on_host).await;
    system.lease(&lab::unique("unrelated"), "node2", "csi-attacher", json!({})).await;
    let (controllers, notes) = site.controllers_and_notes();
    assert_eq!(controllers.len(), 1);
    assert_eq!(controllers[0]["leases"], json!([format!("kube-system/{name}")]));
    assert!(notes.contains("and kube-system were read") && !notes.contains("unrelated"), "{notes}");
}

#[tokio::test]
async fn a_kubelet_that_does_not_answer_hides_only_its_own_logs() {
    let cluster = Cluster::shared().await;
    let site = Site::new(cluster).await;
    let kubelet = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.local_addr().unwrap().port()}},
    });
    let node = json!({"metadata": {"name": lab::unique("silent")}, "status": status});
    cluster.api().post("/api/v1/nodes", &node).await.ok();
    // The apiserver answers at once for a pod that has no node. There are more than are read at a time.
    let on_silent_node = json!({"spec": {"nodeName": node["metadata"]["name"]}});
    let changes = [on_silent_node].into_iter().chain(vec![json!({}); 40]);
    for (index, changes) in changes.enumerate() {
        let pod = site.controller(&format!("app-{index:02}"), "a", changes).await;
        site.restarted(&pod, 1, json!({})).await;
    }
    let (_, notes) = site.controllers_and_notes();
    assert!(notes.contains("could not be read: 1; for the first, it took more than"), "{notes}");
}

#[tokio::test]
async fn the_command_is_for_the_context_that_was_surveyed() {
    let cluster = Cluster::shared().await;
    let site = Site::new(cluster).await;
    site.controller("a", "a", json!({})).await;
    let kubeconfig = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let kubectl = |args: &[&str]| succeeded(cluster.program("kubectl", &kubeconfig).args(args));
    kubectl(&["-n", &site.namespace, "create", "deployment", "a", "--image=a"]);
    let context = "Ann's $cluster";
    kubectl(&["config", "rename-context", kubectl(&["config", "current-context"]).trim(), context]);
    kubectl(&["config", "unset", "current-context"]);

    let mut survey = cluster.sandbox.command(lab::writegate());
    survey.args(["survey", "-o=json", "-n", &site.namespace, "--context", context, "--kubeconfig"]);
    let output = survey.arg(&kubeconfig).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().starts_with("Listing Leases and pods..."));
    let survey: Value = serde_json::from_slice(&output.stdout).unwrap();
    let command = survey["controllers"][0]["command"].as_str().unwrap();
    // Without these flags, kubectl would go to its default address.
    assert!(command.contains(" --kubeconfig ") && command.contains(" --context "), "{command}");
    site.paste(command);
    assert_eq!(site.template_metadata("a").await["labels"]["writegate.io/inject"], "true");
}

#[tokio::test]
async fn missing_rights_are_noted() {
    let cluster = Cluster::shared().await;
    let site = Site::new(cluster).await;
    let pod = site.controller("a", "a", json!({})).await;
    site.restarted(&pod, 4, json!({})).await;
    let user = cluster.user(&lab::unique("viewer"));
    let grant = async |group, resource| {
        let rule = json!([{"apiGroups": [group], "resources": [resource], "verbs": ["list"]}]);
        cluster.grant(&user.name, rule).await;
    };
    grant("coordination.k8s.io", "leases").await;
    let text = site.survey(&user, "text");
    assert!(text.contains("Note: cannot list pods"), "{text}");
    assert!(text.contains(&format!("without that list: {}/a\n", site.namespace)), "{text}");
    grant("", "pods").await;
    let text = site.survey(&user, "text");
    assert!(text.contains("0 of 0") && text.contains("pods/log"), "{text}");
}

/// `SURVEY_PODS=5000` is the long form, which prints how long the survey takes.
#[tokio::test]
async fn a_large_cluster_is_surveyed_whole() {
    let count = env_number("SURVEY_PODS").unwrap_or(520);
    let cluster = Cluster::shared().await;
    let site = Site::new(cluster).await;
    let plant = async |index: u64| {
        let pod = site.pod(&format!("app-{index}"), "a", json!({})).await;
        if index.is_multiple_of(10) {
            site.lease(&pod, &format!("{pod}_1"), "a", json!({})).await;
            site.restarted(&pod, 1, json!({})).await;
        }
    };
    stream::iter(0..count).for_each_concurrent(8, plant).await;
    let began = Instant::now();
    let survey: Value = serde_json::from_str(&site.survey(&cluster.admin(), "json")).unwrap();
    println!("{count} pods in {:?}", began.elapsed());
    assert_eq!(survey["controllers"].as_array().unwrap().len() as u64, count.div_ceil(10));
}
