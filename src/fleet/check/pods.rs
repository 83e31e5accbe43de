//! Checks the workloads and pods that are meant to have a sidecar, and asks each sidecar.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    core::v1::{Pod, PodTemplateSpec},
};
use kube::ResourceExt;

use super::{
    Outcome,
    Severity::{Fault, Warning},
};
use crate::{
    BoxError,
    fleet::{Cluster, SidecarReport, sidecars},
    inject::pod::LABEL,
    sidecar::LeaderStatus,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) async fn check(
    cluster: &Cluster,
    injector_image: Option<&str>,
    outcome: &mut Outcome,
) -> Result<(), BoxError> {
    let has_label = |deployment: &Deployment| {
        is_labelled(deployment.labels()) || template_labels(deployment).is_some_and(is_labelled)
    };
    for deployment in cluster.list(has_label).await? {
        check_deployment(&deployment, outcome);
    }

    for set in cluster.list(|set: &StatefulSet| is_labelled(set.labels())).await? {
        check_label_place(&title("statefulset", &set), set.spec.map(|spec| spec.template), outcome);
    }
    for set in cluster.list(|set: &DaemonSet| is_labelled(set.labels())).await? {
        check_label_place(&title("daemonset", &set), set.spec.map(|spec| spec.template), outcome);
    }

    let has_sidecar = |pod: &Pod| sidecars::sidecars(pod).next().is_some();
    let is_wanted = |pod: &Pod| {
        let is_staying = sidecars::is_active(pod) && pod.metadata.deletion_timestamp.is_none();
        is_staying && (is_labelled(pod.labels()) || has_sidecar(pod))
    };
    let pods = cluster.list(is_wanted).await?;
    for pod in pods.iter().filter(|pod| !has_sidecar(pod)) {
        let is_static = pod.annotations().contains_key("kubernetes.io/config.mirror");
        let remedy = match injector_image {
            _ if is_static => {
                "no webhook sees a static pod, so run `writegate inject` on its manifest"
            }
            Some(_) => {
                "create it again, as by `kubectl rollout restart`; its namespace must match the chart's injector.namespaceSelector"
            }
            None => "install or repair the injector, and create the pod again",
        };
        let cause = format!("it is labelled {LABEL}, but has no sidecar");
        outcome.add(Fault, &title("pod", pod), cause, remedy);
    }
    let reports = sidecars::ask_all(&cluster.client, &pods).await;
    let statuses = reports.iter().filter_map(|report| report.status.as_ref());
    outcome.notes.push(format!(
        "Sidecars checked: {}. Those whose controller would ride out an outage: {}.",
        reports.len(),
        statuses.filter(|status| would_ride_out_outage(status)).count()
    ));
    for report in &reports {
        check_sidecar(report, injector_image, outcome);
    }
    Ok(())
}

fn would_ride_out_outage(status: &LeaderStatus) -> bool {
    let is_recovery_on = status.recovery.as_ref().is_some_and(|recovery| recovery.enabled);
    is_recovery_on && !status.leases.is_empty() && status.all_warnings().is_empty()
}

fn is_labelled(labels: &BTreeMap<String, String>) -> bool {
    labels.get(LABEL).is_some_and(|value| value != "false")
}

fn template_labels(deployment: &Deployment) -> Option<&BTreeMap<String, String>> {
    deployment.spec.as_ref()?.template.metadata.as_ref()?.labels.as_ref()
}

fn title(kind: &str, object: &impl ResourceExt) -> String {
    format!("{kind} {}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

/// For a workload that has the label somewhere.
fn check_label_place(object: &str, template: Option<PodTemplateSpec>, outcome: &mut Outcome) {
    let labels = template.and_then(|template| template.metadata?.labels);
    if !labels.is_some_and(|labels| labels.contains_key(LABEL)) {
        let cause = format!("the label {LABEL} is on the workload, where it has no effect");
        outcome.add(Fault, object, cause, "move it to spec.template.metadata.labels");
    }
}

fn check_deployment(deployment: &Deployment, outcome: &mut Outcome) {
    let object = title("deployment", deployment);
    check_label_place(&object, deployment.spec.clone().map(|spec| spec.template), outcome);
    let mut conditions =
        deployment.status.iter().flat_map(|status| status.conditions.iter().flatten());
    if let Some(failure) = conditions.find(|it| it.type_ == "ReplicaFailure" && it.status == "True")
    {
        let cause =
            format!("its pods are refused: {}", failure.message.as_deref().unwrap_or_default());
        outcome.add(
            Fault,
            &object,
            cause,
            "correct its pod template; `writegate check FILE` tries one out",
        );
    }
}

fn check_sidecar(report: &SidecarReport, injector_image: Option<&str>, outcome: &mut Outcome) {
    let SidecarReport { namespace, pod, container, image, .. } = report;
    let object = format!("pod {namespace}/{pod}, container {container}");
    let Some(status) = &report.status else {
        let cause =
            format!("the sidecar cannot be asked: {}", report.error.as_deref().unwrap_or_default());
        let remedy = format!(
            "see `kubectl -n {namespace} describe pod {pod}`, and the log of {container}; if it \
             runs, you need get on pods/proxy and pods/portforward, and the apiserver must reach \
             its admin port"
        );
        return outcome.add(Fault, &object, cause, remedy);
    };
    let mut leases = [&status.main].into_iter().chain(&status.leases);
    if let Some(reason) = leases.find_map(|lease| lease.last_term_ended.as_ref()) {
        outcome.notes.push(format!("In {object}, the last term ended because {reason}."));
    }
    for warning in status.all_warnings() {
        outcome.add_message(Fault, &object, &warning);
    }
    // A container that holds no election has no restart to be saved from.
    if let Some(warning) = status.recovery_warning().filter(|_| !status.leases.is_empty()) {
        outcome.add_message(Warning, &object, &warning);
    }
    let recreate = "create the pod again, as by `kubectl rollout restart`, or run `writegate inject` with the new image";
    if let Some(current) = injector_image.filter(|&current| current != image) {
        let cause = format!("its image is {image}, and the injector's is {current}");
        outcome.add(Warning, &object, cause, recreate);
    } else if status.version.as_deref() != Some(VERSION) {
        let version = status.version.as_deref().unwrap_or("0.1.0");
        let cause = format!("it has version {version}, and this command has {VERSION}");
        outcome.add(Warning, &object, cause, "upgrade whichever is older");
    }
}
