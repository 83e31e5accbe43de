//! Tells what the injection will do with a manifest, and what will go wrong in this cluster.

use std::{cell::RefCell, convert::Infallible, io::Read};

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    authorization::v1::ResourceAttributes,
    core::v1::{Pod, PodSpec, Volume},
};
use serde_json::{Value, json};

use super::{
    Outcome,
    Severity::{Fault, Warning},
    installation::{self, dry_run},
    rights,
};
use crate::{
    BoxError,
    fleet::{Cluster, cluster::describe, sidecars::sidecars},
    inject::{
        manifest::{self, TemplateEditor},
        pod::{self, Settings, Stage},
    },
    k8s::{flags, lease::LeaseName},
    support::telemetry::ErrorChain,
};

/// Each workload takes several requests, one after the other.
const CONCURRENT_WORKLOADS: usize = 16;

/// A labelled pod template, which the injection accepts.
struct Workload {
    title: String,
    namespace: String,
    original: Value,
    injected: Value,
    /// The names of a StatefulSet's `volumeClaimTemplates`.
    claims: Vec<String>,
}

/// `cluster` is the reason why there is none, if only the manifest itself can be checked.
pub(crate) async fn check_manifest(
    input: impl Read,
    settings: &Settings,
    cluster: Result<&Cluster, String>,
) -> Result<Outcome, BoxError> {
    let mut objects = Vec::new();
    let collect = |object: &mut Value| {
        match object["items"].as_array() {
            Some(items) => objects.extend(items.iter().cloned()),
            None => objects.push(object.clone()),
        }
        Ok::<_, Infallible>(())
    };
    manifest::edit(input, collect).map_err(|error| ErrorChain(&error).to_string())?;

    let mut outcome = Outcome::default();
    let namespace = cluster.as_ref().ok().and_then(|cluster| cluster.namespace.as_deref());
    let namespace = namespace.unwrap_or("default");
    let workloads: Vec<_> = objects
        .iter()
        .filter_map(|object| inject(object, namespace, settings, &mut outcome))
        .collect();
    if workloads.is_empty() && outcome.findings.is_empty() {
        let remedy = format!("put {}: \"true\" among a pod template's labels", pod::LABEL);
        outcome.add(Fault, "the manifest", "no pod in it would get a sidecar", remedy);
    }
    match cluster {
        Ok(cluster) => check_all_in_cluster(cluster, &workloads, &objects, &mut outcome).await,
        Err(reason) => workloads.iter().for_each(|it| add_unchecked(it, &reason, &mut outcome)),
    }
    Ok(outcome)
}

async fn check_all_in_cluster(
    cluster: &Cluster,
    workloads: &[Workload],
    objects: &[Value],
    outcome: &mut Outcome,
) {
    if workloads.is_empty() {
        return;
    }
    let has_injector = installation::find_webhook(cluster).await.ok().map(|it| it.is_some());
    let check_one = async |workload| {
        let mut outcome = Outcome::default();
        let checked = check_in_cluster(cluster, workload, objects, has_injector, &mut outcome);
        if let Err(reason) = checked.await {
            add_unchecked(workload, &reason, &mut outcome);
        }
        outcome
    };
    let mut outcomes = stream::iter(workloads).map(check_one).buffered(CONCURRENT_WORKLOADS);
    while let Some(Outcome { notes, findings }) = outcomes.next().await {
        outcome.notes.extend(notes);
        outcome.findings.extend(findings);
    }
}

fn add_unchecked(workload: &Workload, reason: &str, outcome: &mut Outcome) {
    let cause = format!("its rights, quotas and Pod Security were not all checked: {reason}");
    let remedy = "use a kubeconfig that may create its pods, and subjectaccessreviews";
    outcome.add(Warning, &workload.title, cause, remedy);
}

/// Notes what the injection does with one object, and why it refuses it.
fn inject(
    object: &Value,
    namespace: &str,
    settings: &Settings,
    outcome: &mut Outcome,
) -> Option<Workload> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or(namespace).to_owned();
    let kind = text(&object["kind"]).to_lowercase();
    let title = format!("{kind} {namespace}/{}", text(&object["metadata"]["name"]));

    let templates = RefCell::new(None);
    let editor = TemplateEditor::new(|template: &Value| {
        let injected = pod::inject(template, settings, Stage::Manifest)?;
        templates.replace(Some((template.clone(), injected.clone())));
        Ok(injected)
    });
    let mut editor = editor.refuse_misplaced_keys();
    if let Err(error) = editor.edit(&mut object.clone()) {
        outcome.add_message(Fault, &title, &error.to_string());
        return None;
    }
    if !editor.skipped.is_empty() {
        let remedy = "apply it, and run `writegate check` on the cluster";
        outcome.add(Warning, &title, "it is not a built-in kind, so it was not checked", remedy);
    }
    let (original, injected) = templates.take()?;
    let changes = pod::describe(&injected);
    outcome.notes.extend(changes.iter().map(|change| format!("{title}: {change}")));
    for warning in pod::warnings(&injected) {
        outcome.add_message(Warning, &title, &warning);
    }
    let claims = object["spec"]["volumeClaimTemplates"].as_array().into_iter().flatten();
    let claims = claims.map(|claim| text(&claim["metadata"]["name"])).collect();
    (!changes.is_empty()).then_some(Workload { title, namespace, original, injected, claims })
}

/// `has_injector` is `None` if the user may not find that out. An error says what could not be checked.
async fn check_in_cluster(
    cluster: &Cluster,
    workload: &Workload,
    objects: &[Value],
    has_injector: Option<bool>,
    outcome: &mut Outcome,
) -> Result<(), String> {
    let Workload { title, namespace, .. } = workload;
    let injected = as_pod(&workload.injected)?;
    let spec = injected.spec.clone().unwrap_or_default();
    let account = account_name(&spec).unwrap_or("default");
    let subject = rights::ServiceAccount { namespace, name: account };
    let leases = named_leases(&injected, namespace);
    if leases.is_empty() {
        outcome
            .notes
            .push(format!("{title}: its rights were not checked, since the sidecar needs only those that its election has"));
    }
    for lease in leases {
        let missing = rights::missing_verbs(cluster, subject, &lease, objects).await;
        let missing = missing.map_err(|error| describe(&error))?.join(", ");
        if !missing.is_empty() {
            let cause =
                format!("its service account {account} may not {missing} the Lease {lease}");
            let remedy = format!("bind it to a Role in {} that allows that", lease.namespace);
            outcome.add(Fault, title, cause, remedy);
        }
    }

    let create_pods = ResourceAttributes {
        namespace: Some(namespace.clone()),
        resource: Some("pods".to_owned()),
        verb: Some("create".to_owned()),
        ..ResourceAttributes::default()
    };
    if !rights::may_i(cluster, create_pods).await.map_err(|error| describe(&error))? {
        return Err(format!("you may not create pods in {namespace}"));
    }
    let original = as_pod(&workload.original)?;
    if has_injector == Some(false) && sidecars(&original).next().is_none() {
        let remedy = "install the chart, or apply the output of `writegate inject`";
        outcome.add(Warning, title, "no injector is installed to give it its sidecar", remedy);
    }
    let mut pod = if has_injector == Some(true) { original } else { injected };
    if let Some(spec) = &mut pod.spec {
        replace_what_does_not_exist_yet(spec, &workload.claims, objects);
    }
    match dry_run(cluster, namespace, &pod).await {
        Ok(admitted) if sidecars(&admitted).next().is_none() => {
            let remedy = "run `writegate check -n` on its namespace, which must match injector.namespaceSelector";
            outcome.add(Fault, title, "its pods would be admitted with no sidecar", remedy);
        }
        Ok(_) => {}
        Err(kube::Error::Api(status)) if status.code == 404 => {
            let cause = format!("its quotas and Pod Security were not checked: {}", status.message);
            outcome.add(Warning, title, cause, "create the namespace alone, and check again");
        }
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422 | 500) => {
            let cause = format!("its pods would be refused: {}", status.message);
            let remedy = match status.code {
                500 => "repair that webhook; `writegate check` with no file examines the injector",
                _ => "change the pod, or the namespace's quota or Pod Security level, as that says",
            };
            outcome.add(Fault, title, cause, remedy);
        }
        Err(error) => return Err(describe(&error)),
    }
    Ok(())
}

/// The apiserver refuses a pod that refers to what the manifest, or a StatefulSet, has yet to create.
fn replace_what_does_not_exist_yet(spec: &mut PodSpec, claims: &[String], objects: &[Value]) {
    let find = |kind: &str, name: Option<&str>| {
        let name = name?;
        objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    };
    if let Some(account) = find("ServiceAccount", account_name(spec)) {
        let mounts_token = account["automountServiceAccountToken"] != false;
        spec.automount_service_account_token.get_or_insert(mounts_token);
        spec.service_account_name = Some("default".to_owned());
        spec.service_account = None;
    }
    if find("PriorityClass", spec.priority_class_name.as_deref()).is_some() {
        spec.priority_class_name = None;
    }
    for name in claims {
        let empty_dir = Some(Default::default());
        let volumes = spec.volumes.get_or_insert_default();
        volumes.retain(|volume| volume.name != *name);
        volumes.push(Volume { name: name.clone(), empty_dir, ..Volume::default() });
    }
}

/// `serviceAccount` is the field's older name.
fn account_name(spec: &PodSpec) -> Option<&str> {
    let names = [&spec.service_account_name, &spec.service_account].into_iter().flatten();
    names.map(String::as_str).find(|name| !name.is_empty())
}

fn as_pod(template: &Value) -> Result<Pod, String> {
    let [labels, annotations] = ["labels", "annotations"].map(|key| &template["metadata"][key]);
    let metadata =
        json!({"generateName": "writegate-check-", "labels": labels, "annotations": annotations});
    let pod = serde_json::from_value(json!({"metadata": metadata, "spec": template["spec"]}));
    pod.map_err(|error| format!("its pod template is not valid: {error}"))
}

/// The Leases that sidecars use with the pod's service account.
fn named_leases(pod: &Pod, namespace: &str) -> Vec<LeaseName> {
    let mut leases = Vec::new();
    for sidecar in sidecars(pod) {
        let values = |flag| flags::values(sidecar.args.iter().flatten().map(String::as_str), flag);
        let has_variable =
            sidecar.env.iter().flatten().any(|variable| variable.name == "KUBECONFIG");
        if has_variable || !values("kubeconfig").is_empty() {
            continue;
        }
        for found in values("lease").into_iter().chain(values("controller-lease")) {
            let lease = found.value.replace("$(WRITEGATE_POD_NAMESPACE)", namespace);
            leases.extend(lease.parse::<LeaseName>());
        }
    }
    leases
}
