//! The fault run of freezing. Each process appends its name to a file on the node, without pause from
//! its election on. No process may do so after its successor has.

use std::{
    fs::{File, Permissions},
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    time::Duration,
};

use lab::{controllers::go_build, until};
use serde_json::{Value, json};

use crate::{images, node::Node};

/// How long a fault goes on after the takeover, so that an old leader has time to show itself.
const OVERLAP_TIME: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Partition,
    SidecarStalled,
    PartitionAndSidecarKilled,
    PartitionAndFreezerKilled,
    PartitionAndSidecarStalled,
}

#[tokio::test]
#[ignore = "needs root, containerd and Go"]
async fn no_frozen_leader_acts_after_its_successor_and_unfrozen_ones_do() {
    let takeovers = lab::env_number("FAULT_TAKEOVERS").unwrap_or(5) as usize;
    crate::node::require_supported_host();
    let programs = [go_build("tests/programs/leases")];
    let node = Node::start().await;
    node.machine
        .import(&images::toolbox(&node.machine.sandbox, "localhost/leases:1", &programs))
        .await;
    node.grant_everything("default").await;

    let (frozen, unfrozen) = tokio::join!(
        run(&node, "frozen", takeovers),
        run(&node, "unfrozen", (takeovers / 10).max(1)),
    );
    assert_eq!(frozen.late_entries, 0, "an old leader acted after its successor");
    assert!(unfrozen.late_entries > 0, "the run cannot show an overlap");
}

async fn run(node: &Node, name: &str, takeovers: usize) -> Ledger {
    let path = node.machine.sandbox.write(name, "");
    std::fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
    for mode in ["automatic", "controller-lease", "lease"] {
        let pod = pod(name, mode, path.to_str().unwrap());
        node.apply(&node.inject(&pod.to_string()).await.unwrap()).await;
    }
    let mut ledger = Ledger::new(File::open(&path).unwrap());
    until("somebody leads", async || ledger.read().is_some()).await;

    let mut faults = vec![
        Fault::Partition,
        Fault::SidecarStalled,
        Fault::PartitionAndSidecarKilled,
        Fault::PartitionAndSidecarStalled,
    ];
    faults.extend((name == "frozen").then_some(Fault::PartitionAndFreezerKilled));
    for &fault in faults.iter().cycle().take(takeovers) {
        let leader = ledger.read().unwrap();
        let pod = node.ready_pod("default", leader.split_once('_').unwrap().0).await;
        begin(node, &pod, fault).await;
        let what = format!("{leader} is replaced after {fault:?}");
        until(&what, async || ledger.read().unwrap() != leader).await;
        tokio::time::sleep(OVERLAP_TIME).await;
        end(node, &pod, fault).await;
    }
    ledger.read();
    let Ledger { authors, entries, late_entries, .. } = &ledger;
    let in_mode =
        |mode| authors.iter().filter(|a| a.starts_with(&format!("{name}-{mode}_"))).count();
    println!(
        "{name}: {} takeovers, {entries} entries, {late_entries} by an old leader; terms by mode: {:?}",
        authors.len() - 1,
        ["automatic", "controller-lease", "lease"].map(|mode| (mode, in_mode(mode))),
    );
    node.kubectl(&["delete", "pods", &format!("-l=run={name}"), "--wait=false"]).await;
    ledger
}

fn pod(run: &str, mode: &str, ledger: &str) -> Value {
    let is_frozen = run == "frozen";
    let mut annotations = json!({"writegate.io/freeze": is_frozen.to_string()});
    let mut command = json!(["leases", "ledger", run]);
    // Unless it is killed, a program with no election never stops, so it could lead only once.
    match mode {
        "lease" if is_frozen => {
            annotations["writegate.io/lease"] = run.into();
            annotations["writegate.io/args"] = "--leader-elect-lease-duration=4s \
                --leader-elect-renew-deadline=2500ms --leader-elect-retry-period=500ms"
                .into();
            command = json!(["leases", "ledger-once-open"]);
        }
        "automatic" => {}
        _ => annotations["writegate.io/controller-lease"] = run.into(),
    }
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": format!("{run}-{mode}"), "annotations": annotations,
            "labels": {"writegate.io/inject": "true", "run": run},
        },
        "spec": {
            "containers": [{
                "name": "program", "image": "localhost/leases:1", "command": command,
                "volumeMounts": [{"name": "ledger", "mountPath": "/ledger"}],
            }],
            "volumes": [{"name": "ledger", "hostPath": {"path": ledger, "type": "File"}}],
        },
    })
}

async fn begin(node: &Node, pod: &Value, fault: Fault) {
    if !matches!(fault, Fault::SidecarStalled) {
        node.machine.cut_off(pod).await;
    }
    // The second fault comes at any time up to a little after the deadline.
    let pause = || tokio::time::sleep(Duration::from_millis(fastrand::u64(..3000)));
    match fault {
        Fault::Partition => {}
        Fault::SidecarStalled => node.machine.signal(pod, "writegate", "STOP").await,
        Fault::PartitionAndSidecarStalled => {
            pause().await;
            node.machine.signal(pod, "writegate", "STOP").await;
        }
        Fault::PartitionAndSidecarKilled => {
            pause().await;
            node.machine.signal(pod, "writegate", "KILL").await;
        }
        Fault::PartitionAndFreezerKilled => {
            pause().await;
            node.machine.kill_freezer(pod, "program").await;
        }
    }
}

async fn end(node: &Node, pod: &Value, fault: Fault) {
    if matches!(fault, Fault::SidecarStalled | Fault::PartitionAndSidecarStalled) {
        node.machine.signal(pod, "writegate", "CONT").await;
    }
    if !matches!(fault, Fault::SidecarStalled) {
        node.machine.reconnect(pod).await;
    }
}

/// Reads the file as it grows. Each line is the name of a process.
struct Ledger {
    file: BufReader<File>,
    line: String,
    /// In the order of their first entries.
    authors: Vec<String>,
    entries: usize,
    late_entries: usize,
}

impl Ledger {
    fn new(file: File) -> Self {
        let file = BufReader::new(file);
        Self { file, line: String::new(), authors: Vec::new(), entries: 0, late_entries: 0 }
    }

    /// Returns the process that has begun to write last.
    fn read(&mut self) -> Option<String> {
        while self.file.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            let author = std::mem::take(&mut self.line).trim().to_owned();
            self.entries += 1;
            match self.authors.iter().rev().position(|known| *known == author) {
                Some(0) => {}
                Some(_) => self.late_entries += 1,
                None => self.authors.push(author),
            }
        }
        self.authors.last().cloned()
    }
}
