//! `writegate inject` and `uninject`.

use std::{fs::File, process::Command, sync::Arc};

use lab::{Cluster, Sandbox};
use serde_json::{Value, json};

use crate::{objects, succeeded};

const OPERATOR: &str = include_str!("fixtures/operator.yaml");

/// A command that reads `input` from standard input.
fn command(sandbox: &Arc<Sandbox>, verb: &str, input: impl AsRef<[u8]>) -> Command {
    let mut command = sandbox.command(lab::writegate());
    command.args([verb, "-"]).env("WRITEGATE_IMAGE", "writegate:test");
    command.stdin(File::open(sandbox.write(lab::unique("input"), input)).unwrap());
    command
}

pub(crate) fn inject(input: impl AsRef<[u8]>) -> String {
    succeeded(&mut command(&Sandbox::new(), "inject", input))
}

fn uninject(input: &str) -> String {
    succeeded(&mut command(&Sandbox::new(), "uninject", input))
}

#[track_caller]
pub(crate) fn assert_refused(input: impl AsRef<[u8]>, reason: &str) {
    let output = command(&Sandbox::new(), "inject", input).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(output.stdout.is_empty(), "part of a refused manifest was printed");
    assert!(message.contains(reason), "{message:?} does not say {reason:?}");
}

fn template() -> Value {
    json!({
        "metadata": {
            "labels": {"app": "a", "writegate.io/inject": "true"},
            "annotations": {"writegate.io/controller-lease": "lock"},
        },
        "spec": {"containers": [{"name": "app", "image": "app"}]},
    })
}

fn count_sidecars(manifest: &str) -> usize {
    manifest.matches("--shared-state").count()
}

#[tokio::test]
async fn kubectl_reads_a_rewritten_manifest_as_it_read_the_original() {
    let cluster = Cluster::shared().await;
    let kubeconfig = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let as_read = |manifest: &str| {
        let file = cluster.sandbox.write(lab::unique("manifest"), manifest);
        let mut kubectl = cluster.program("kubectl", &kubeconfig);
        succeeded(kubectl.args(["create", "--dry-run=client", "-o=json", "-f"]).arg(file))
    };
    let injected = inject(OPERATOR);
    assert_eq!(count_sidecars(&injected), 1);
    assert_eq!(as_read(&uninject(&injected)), as_read(OPERATOR));
    assert_eq!(inject(&injected), injected);
    let (untouched, _) = OPERATOR.split_once("apiVersion: apps/v1").unwrap();
    assert!(injected.starts_with(&format!("{untouched}apiVersion: apps/v1\n")), "{injected}");
}

#[test]
fn the_way_a_file_was_saved_makes_no_difference() {
    let expected = inject(OPERATOR);
    let utf16: Vec<_> =
        format!("\u{feff}{OPERATOR}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(inject(utf16), expected);
    assert_eq!(inject(format!("\u{feff}{OPERATOR}")), expected);
    assert_eq!(inject(OPERATOR.trim_end()), expected);
    assert_eq!(inject(OPERATOR.replace("\"true\"", "true")), expected);
    assert_eq!(inject(OPERATOR.replace('\n', "\r\n")), expected.replace('\n', "\r\n"));
    assert_eq!(inject(OPERATOR.replace('\n', "\r")), expected);
    assert_eq!(inject(""), "");
}

#[tokio::test]
async fn every_kind_of_workload_is_injected_and_accepted() {
    let selector = json!({"matchLabels": {"app": "a"}});
    let mut job_template = template();
    job_template["spec"]["restartPolicy"] = "Never".into();
    // The lab's apiserver does not default a pod's serviceAccountName.
    let mut pod = template();
    pod["spec"]["serviceAccountName"] = "default".into();
    let replicated = json!({"spec": {"selector": selector, "template": template()}});
    let workloads = [
        ("v1", "Pod", pod),
        ("v1", "PodTemplate", json!({"template": template()})),
        ("v1", "ReplicationController", json!({"spec": {"template": template()}})),
        ("apps/v1", "Deployment", replicated.clone()),
        ("apps/v1", "ReplicaSet", replicated.clone()),
        ("apps/v1", "StatefulSet", replicated.clone()),
        ("apps/v1", "DaemonSet", replicated),
        ("batch/v1", "Job", json!({"spec": {"template": job_template}})),
        (
            "batch/v1",
            "CronJob",
            json!({"spec": {"schedule": "@daily", "jobTemplate": {"spec": {"template": job_template}}}}),
        ),
    ]
    .map(|(version, kind, mut object)| {
        json_patch::merge(
            &mut object,
            &json!({"apiVersion": version, "kind": kind, "metadata": {"name": "a"}}),
        );
        object
    });

    let cluster = Cluster::shared().await;
    let kubeconfig = cluster.kubeconfig(&cluster.admin(), cluster.address());
    let lines = workloads.each_ref().map(Value::to_string);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": workloads});
    let yaml = serde_saphyr::to_string(&list).unwrap();
    for manifest in
        [lines.join("\n"), format!("---\n{}", lines.join("\n---\n")), list.to_string(), yaml]
    {
        let injected = inject(&manifest);
        let file = cluster.sandbox.write(lab::unique("manifest"), &injected);
        let mut kubectl = cluster.program("kubectl", &kubeconfig);
        let created =
            succeeded(kubectl.args(["create", "--dry-run=server", "-o=json", "-f"]).arg(file));
        assert_eq!(count_sidecars(&created), workloads.len(), "{injected}");
    }
    assert_eq!(objects(&uninject(&inject(list.to_string()))), [list]);
}

#[test]
fn the_items_of_a_typed_list_need_no_kind() {
    let items = json!([{"spec": {"template": template()}}]);
    let list = json!({"apiVersion": "apps/v1", "kind": "DeploymentList", "items": items});
    assert_eq!(count_sidecars(&inject(list.to_string())), 1);
}

#[test]
fn a_custom_resource_passes_unchanged_with_a_warning() {
    let job =
        json!({"apiVersion": "example.com/v1", "kind": "Job", "spec": {"template": template()}});
    let output = command(&Sandbox::new(), "inject", job.to_string()).output().unwrap();
    assert_eq!(output.stdout, job.to_string().as_bytes());
    assert!(String::from_utf8_lossy(&output.stderr).contains("only the webhook"));
}

#[test]
fn an_error_names_its_line_and_nothing_is_printed() {
    let misspelt = OPERATOR.replace("controller-lease", "controler-lease");
    let reason = r#"line 13: Deployment "operator": the annotation "writegate.io/controler-lease""#;
    assert_refused(misspelt, reason);
    assert_refused(OPERATOR.replace("writegate.io/inject", "other"), "would start ungated");
    assert_refused(OPERATOR.replace("*labels", "*missing"), "line 24");
    assert_refused("a: 1\n---\njust words\n", "line 3: this is not a Kubernetes object");
    assert_refused(b"kind: \xe9", "UTF-8");
}
