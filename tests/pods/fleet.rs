//! `writegate survey`, `check`, `status -A` and `drill`, on a cluster with planted misconfigurations.

use lab::{controllers::go_build, until, until_some};
use serde_json::{Value, json};

use crate::{images, node::Node};

/// With these a sidecar warns of an idle controller after 8 s.
const TIMINGS: &str = "--leader-elect-lease-duration=4s --leader-elect-renew-deadline=2s \
                       --leader-elect-retry-period=1s";
const OLD_IMAGE: &str = "localhost/writegate:old";

/// Each object's name, and a part of the cause or remedy that `check` must give for it.
const PLANTED: [(&str, &str); 11] = [
    ("default/early", "has no sidecar"),
    ("default/old", "the injector's is"),
    ("default/idle", "no traffic has arrived"),
    ("default/no-election", "has not campaigned"),
    ("default/wrong-lease", "--controller-lease default/wrong-lease"),
    ("default/no-rights,", "get, create and update on leases"),
    ("default/no-rights-named", "needs these rules"),
    ("default/denied", "from that webhook or policy"),
    ("default/audit", "--audit is on"),
    ("default/misplaced", "spec.template.metadata.labels"),
    ("default/refused", "is unknown"),
];

#[tokio::test]
#[ignore = "needs root, containerd and Go"]
async fn each_misconfiguration_is_named_and_its_remedy_leaves_no_finding() {
    crate::node::require_supported_host();
    let programs = [go_build("tests/programs/leases")];
    let node = Node::start().await;
    let machine = &node.machine;
    machine.import(&images::toolbox(&machine.sandbox, "localhost/leases:1", &programs)).await;
    machine.run("ctr", &["images", "tag", images::WRITEGATE, OLD_IMAGE]).await;
    node.grant_everything("default").await;
    node.kubectl(&["create", "serviceaccount", "powerless"]).await;
    node.apply(&list(policy_against_lease("denied"))).await;
    node.apply(&pod("early", json!({})).to_string()).await;
    let old = node.inject(&pod("old", json!({})).to_string()).await.unwrap();
    node.apply(&old.replace(images::WRITEGATE, OLD_IMAGE)).await;
    node.kubectl(&["create", "namespace", "writegate"]).await;
    let values =
        "--set=injector.replicaCount=1,injector.port=9443,sidecar.args={--log-format=json}";
    node.helm("install", &[values]).await;

    node.apply(&list(objects(true))).await;
    until("each is named", async || {
        let findings = findings(&node).await;
        let is_named = |(object, text): &(&str, &str)| {
            findings.iter().any(|finding| finding.contains(object) && finding.contains(text))
        };
        PLANTED.iter().all(is_named)
    })
    .await;
    assert!(!findings(&node).await.iter().any(|finding| finding.contains("on-host")));
    // Of these, only `old` and `on-host` hold an election and have no warning.
    has_note(&node, "Sidecars checked: 9. Those whose controller would ride out an outage: 2.")
        .await;
    assert!(!machine.succeeds(lab::writegate().to_str().unwrap(), &["check"]).await);

    // Missing rights can be granted to a running pod. The other remedies create it again.
    let account = "--serviceaccount=default:powerless";
    node.kubectl(&["create", "role", "leases", "--resource=leases", "--verb=get,create,update"])
        .await;
    node.kubectl(&["create", "rolebinding", "leases", "--role=leases", account]).await;
    node.kubectl(&["delete", "validatingadmissionpolicybinding", "denied"]).await;
    let replaced = ["early", "old", "idle", "no-election", "wrong-lease", "audit", "denied"];
    node.kubectl(&[&["delete", "pods"], &replaced[..]].concat()).await;
    node.apply(&list(
        [objects(false), replaced[..2].iter().map(|name| pod(name, json!({}))).collect()].concat(),
    ))
    .await;
    until("nothing is found", async || findings(&node).await.is_empty()).await;

    let table = until_some("every controller leads", async || {
        let table = machine.run(lab::writegate().to_str().unwrap(), &["status", "-A"]).await;
        (table.lines().filter(|row| row.contains(" leading ")).count() == 12).then_some(table)
    });
    let table = table.await;
    let on_host = table.lines().find(|row| row.contains("default/on-host")).expect(&table);
    assert!(on_host.contains(" leading ") && table.lines().count() == 13, "{table}");
    has_note(&node, "would ride out an outage: 12.").await;
    assert!(node.kubectl(&["logs", "early", "-c=writegate"]).await.starts_with('{'));

    let drill = ["exec", "idle", "-c=writegate", "--", "writegate", "drill", "--duration=12s"];
    assert!(node.kubectl(&drill).await.contains("The drill has passed."));
    until("the pod has an Event for its recovery", async || {
        node.kubectl(&["describe", "pod", "idle"]).await.contains("LeaseRecovered")
    })
    .await;
    node.kubectl(&["patch", "lease", "idle", "-p", r#"{"spec": {"holderIdentity": "rival"}}"#])
        .await;
    has_note(
        &node,
        "default/idle, container writegate, the last term ended because the Lease changed hands",
    )
    .await;
    a_lost_election_is_found_in_the_log(&node).await;
    a_broken_injector_is_named(&node).await;
}

/// Without a sidecar, its elector loses the Lease as soon as it may no longer renew it.
async fn a_lost_election_is_found_in_the_log(node: &Node) {
    node.kubectl(&["create", "serviceaccount", "stock"]).await;
    node.kubectl(&[
        "create",
        "rolebinding",
        "stock",
        "--role=leases",
        "--serviceaccount=default:stock",
    ])
    .await;
    let changes = json!({"metadata": {"labels": null}, "spec": {"serviceAccountName": "stock"}});
    node.apply(&pod("stock", changes).to_string()).await;
    let surveyed = async || {
        let survey =
            node.machine.run(lab::writegate().to_str().unwrap(), &["survey", "-o=json"]).await;
        let survey: Value = serde_json::from_str(&survey).unwrap();
        survey["controllers"].as_array().unwrap().iter().find(|it| it["name"] == "stock").cloned()
    };
    assert_eq!(until_some("it leads", &surveyed).await["advice"], "label");
    node.kubectl(&["delete", "rolebinding", "stock"]).await;
    until("it has lost", async || surveyed().await.is_some_and(|it| it["lostElections"] == 1))
        .await;
}

async fn a_broken_injector_is_named(node: &Node) {
    let scale = ["-n=writegate", "scale", "deployment/writegate-injector"];
    node.kubectl(&[&scale[..], &["--replicas=0"]].concat()).await;
    let remove_ca = r#"[{"op": "add", "path": "/webhooks/0/clientConfig/caBundle", "value": ""}]"#;
    until("both faults are named", async || {
        let configuration = "mutatingwebhookconfiguration/writegate-injector";
        node.kubectl(&["patch", configuration, "--type=json", "-p", remove_ca]).await;
        let findings = findings(node).await.concat();
        findings.contains("caBundle has no certificate")
            && findings.contains("admitted with no sidecar")
    })
    .await;
    node.kubectl(&[&scale[..], &["--replicas=1"]].concat()).await;
    until("nothing is found", async || findings(node).await.is_empty()).await;
}

async fn has_note(node: &Node, text: &str) {
    until(text, async || check(node).await["notes"].to_string().contains(text)).await;
}

/// Each finding as JSON text.
async fn findings(node: &Node) -> Vec<String> {
    check(node).await["findings"].as_array().unwrap().iter().map(Value::to_string).collect()
}

async fn check(node: &Node) -> Value {
    // Each check asks every sidecar, so it must not be repeated at once.
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    let mut check = tokio::process::Command::from(node.machine.command(lab::writegate()));
    let output = check.args(["check", "-o=json"]).output().await.unwrap();
    let outcome: Value = serde_json::from_slice(&output.stdout).unwrap();
    // A failing test shows this.
    println!("{outcome}");
    outcome
}

/// A pod that elects on the Lease of its own name, with `changes` merged into it.
fn pod(name: &str, changes: Value) -> Value {
    let program = json!({"name": "program", "image": "localhost/leases:1", "command": ["leases", "elect", name]});
    let mut pod = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"writegate.io/inject": "true", "app": name}},
        "spec": {"containers": [program], "terminationGracePeriodSeconds": 1},
    });
    json_patch::merge(&mut pod, &changes);
    pod
}

/// The objects with their misconfigurations, or after the remedies.
fn objects(are_broken: bool) -> Vec<Value> {
    let annotated = |key: &str, value: &str| json!({"metadata": {"annotations": {format!("writegate.io/{key}"): value}}});
    let if_broken = |changes| if are_broken { changes } else { json!({}) };
    let running = |name, command: Value| {
        let mut pod = pod(name, if_broken(annotated("args", TIMINGS)));
        if are_broken {
            pod["spec"]["containers"][0]["command"] = command;
        }
        pod
    };
    let deployment = |name: &str, template: Value, labels: Value| {
        let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": {"metadata": template["metadata"], "spec": template["spec"]}});
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "labels": labels}, "spec": spec})
    };
    let unlabelled = json!({"metadata": {"labels": {"writegate.io/inject": null}}});
    let lease = if are_broken { "other" } else { "wrong-lease" };
    let mut objects = vec![
        running("idle", json!(["sleep", "600"])),
        running("no-election", json!(["leases", "none"])),
        pod("wrong-lease", annotated("controller-lease", lease)),
        pod("denied", json!({})),
        pod("audit", if_broken(annotated("args", "--audit"))),
        deployment(
            "misplaced",
            pod("misplaced", if_broken(unlabelled)),
            if_broken(json!({"writegate.io/inject": "true"})),
        ),
        deployment("refused", pod("refused", if_broken(annotated("leas", "a"))), json!({})),
    ];
    if are_broken {
        let powerless = json!({"spec": {"serviceAccountName": "powerless"}});
        let mut named = pod("no-rights-named", annotated("controller-lease", "no-rights-named"));
        json_patch::merge(&mut named, &powerless);
        objects.extend([
            pod("no-rights", powerless),
            named,
            pod("on-host", json!({"spec": {"hostNetwork": true}})),
        ]);
    }
    objects
}

fn policy_against_lease(name: &str) -> Vec<Value> {
    let object = |kind, spec| {
        let api_version = "admissionregistration.k8s.io/v1";
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
    };
    let rule = json!({
        "operations": ["CREATE"], "apiGroups": ["coordination.k8s.io"], "apiVersions": ["v1"],
        "resources": ["leases"], "resourceNames": [name],
    });
    let policy = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]});
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    vec![
        object("ValidatingAdmissionPolicy", policy),
        object("ValidatingAdmissionPolicyBinding", binding),
    ]
}

fn list(items: Vec<Value>) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}
