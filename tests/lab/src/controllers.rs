//! Real controllers, and work for them to do.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, PoisonError},
};

use serde_json::{Value, json};

use super::{Fixture, Process, binaries, unique, until};

/// Short timings for a controller's own election, so that a short outage would make it exit.
pub const TIMINGS: [&str; 3] = [
    "--leader-elect-lease-duration=8s",
    "--leader-elect-renew-deadline=6s",
    "--leader-elect-retry-period=500ms",
];

/// A path in this repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// Builds one of this repository's Go modules, and returns the program. Only the first call for a
/// module runs Go, which blocks the thread for seconds.
pub fn go_build(module: &str) -> PathBuf {
    static BUILT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    let program = source("target/go").join(module);
    if built.contains(&program) {
        return program;
    }
    let mut go = Command::new("go");
    go.args(["build", "-buildvcs=false", "-o"]).arg(&program).env("CGO_ENABLED", "0");
    // One module needs a later Go than the others, which its go.mod names.
    go.env("GOTOOLCHAIN", "auto");
    binaries::run(go.current_dir(source(module))).unwrap();
    built.insert(program.clone());
    program
}

/// A kind of object that a test creates for a controller to reconcile.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Deployment,
    ReplicaSet,
    ReplicationController,
    StatefulSet,
    /// For the scheduler.
    Pod,
    /// For the example operators.
    Echo,
}

impl Fixture<'_> {
    /// kube-controller-manager, electing on this fixture's Lease.
    pub fn controller_manager(&self, kubeconfig: &Path, args: &[&str]) -> Process {
        let lease = [
            "--leader-elect-resource-name",
            self.name,
            "--leader-elect-resource-namespace",
            &self.namespace,
        ];
        self.cluster.controller_manager(kubeconfig, &[&lease, args].concat())
    }

    /// kube-scheduler, electing on this fixture's Lease.
    pub fn scheduler(&self, kubeconfig: &Path) -> Process {
        let mut command = self.cluster.program("kube-scheduler", kubeconfig);
        command.args(["--secure-port=0", "--leader-elect-resource-name", self.name]).args(TIMINGS);
        command.args(["--leader-elect-resource-namespace", &self.namespace]);
        self.cluster.sandbox.spawn("kube-scheduler", command)
    }

    /// The controller-runtime example, as built by [`go_build`], in this fixture's namespace.
    pub fn operator(&self, program: &Path, kubeconfig: &Path, args: &[&str]) -> Process {
        let mut command = self.cluster.sandbox.command(program);
        command.env("KUBECONFIG", kubeconfig).arg("--health-probe-bind-address=0").args(TIMINGS);
        command.args(["--leader-election-namespace", &self.namespace]);
        command.args(["--watch-namespace", &self.namespace]).args(args);
        self.cluster.sandbox.spawn("operator", command)
    }

    /// Creates a piece of work, and returns its path.
    pub async fn assign(&self, work: Work) -> String {
        let name = unique("work");
        let namespace = &self.namespace;
        let labels = json!({"work": name, "example.writegate.io/echo": "true"});
        let pod = json!({"containers": [{"name": "c", "image": "i"}], "tolerations": [{"operator": "Exists"}]});
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let set =
            |selector| json!({"spec": {"replicas": 0, "selector": selector, "template": template}});
        let (group, resource, mut object) = match work {
            Work::Deployment => {
                ("apis/apps/v1", "deployments", set(json!({"matchLabels": labels})))
            }
            Work::ReplicaSet => {
                ("apis/apps/v1", "replicasets", set(json!({"matchLabels": labels})))
            }
            Work::StatefulSet => {
                ("apis/apps/v1", "statefulsets", set(json!({"matchLabels": labels})))
            }
            Work::ReplicationController => {
                ("api/v1", "replicationcontrollers", set(labels.clone()))
            }
            Work::Pod => ("api/v1", "pods", json!({"spec": pod})),
            Work::Echo => ("api/v1", "configmaps", json!({"data": {"ping": "hello"}})),
        };
        object["metadata"] = json!({"name": name, "labels": labels});
        let collection = format!("/{group}/namespaces/{namespace}/{resource}");
        self.api.post(&collection, &object).await.ok();
        format!("{collection}/{name}")
    }

    pub async fn is_done(&self, path: &str) -> bool {
        let object: Value = self.api.get(path).await.ok();
        match object["kind"].as_str() {
            Some("Pod") => object["spec"]["nodeName"].is_string(),
            Some("ConfigMap") => object["data"]["pong"] == "hello",
            _ => object["status"]["observedGeneration"] == 1,
        }
    }

    pub async fn done(&self, path: &str) {
        until(&format!("{path} is reconciled"), async || self.is_done(path).await).await;
    }

    /// Creates a piece of work, and waits until it is done.
    pub async fn reconciles(&self, work: Work) {
        self.done(&self.assign(work).await).await;
    }
}
