//! Whether a controller should get the label, why, and the command that adds it.

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    holdings::{Holding, WorkloadHoldings},
    workload::Workload,
};
use crate::{
    fleet::sidecars::sidecars,
    inject::pod::{self, LABEL, Outlook, Settings, Stage},
};

/// Distributions give these containers images of their own, and keep their names.
const CONTROL_PLANE: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];

#[derive(Debug, Serialize)]
pub(super) struct Advice {
    #[serde(rename = "advice")]
    pub(super) verdict: Verdict,
    /// It continues a sentence after "since".
    pub(super) reason: String,
    pub(super) command: Option<String>,
    /// The problems that the container would have once the command has been run.
    pub(super) warnings: Vec<String>,
}

/// What the advice for every controller depends on.
pub(crate) struct Circumstances {
    pub(crate) injection: Settings,
    /// `kubectl`, with the flags that choose the surveyed cluster, quoted for a shell.
    pub(crate) kubectl: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "camelCase")]
pub(super) enum Verdict {
    #[strum(to_string = "label it")]
    Label,
    #[strum(to_string = "label and freeze it")]
    LabelAndFreeze,
    #[strum(to_string = "nothing to gain")]
    NothingToGain,
    #[strum(to_string = "do not label it")]
    DoNotLabel,
    #[strum(to_string = "has a sidecar")]
    HasSidecar,
}

impl Verdict {
    pub(super) fn is_to_label(self) -> bool {
        matches!(self, Self::Label | Self::LabelAndFreeze)
    }

    fn since(self, reason: impl Into<String>) -> Advice {
        Advice { verdict: self, reason: reason.into(), command: None, warnings: Vec::new() }
    }
}

/// Returns the advice for each of `holdings`. They share one command, since the label is the pod's.
pub(super) fn advise(
    workload: &Workload,
    holdings: &WorkloadHoldings<'_>,
    circumstances: &Circumstances,
) -> Vec<Advice> {
    let mut metadata = json!({"labels": {LABEL: "true"}});
    let mut all = Vec::new();
    for (container, holding) in holdings {
        let advice = judge(workload, container, holding);
        if advice.verdict == Verdict::LabelAndFreeze {
            metadata["annotations"][freeze_annotation(holding.pod, container)] = "true".into();
        }
        all.push(advice);
    }
    for (advice, (container, holding)) in all.iter_mut().zip(holdings) {
        if !advice.verdict.is_to_label() {
            continue;
        }
        let mut pod = json!(holding.pod);
        json_patch::merge(&mut pod["metadata"], &metadata);
        match pod::inject(&pod, &circumstances.injection, Stage::Admission) {
            Ok(injected) => {
                advice.warnings = pod::warnings_for_lease_holder(&injected, container);
                advice.command = Some(command(&circumstances.kubectl, workload, &metadata));
            }
            Err(refusal) => {
                *advice =
                    Verdict::DoNotLabel.since(format!("its pods would be refused: {refusal}"));
            }
        }
    }
    all
}

/// The advice for one container, without a command or warnings.
fn judge(workload: &Workload, container: &str, holding: &Holding<'_>) -> Advice {
    if sidecars(holding.pod).next().is_some() {
        return Verdict::HasSidecar.since("it has been injected");
    }
    if holding.leases.iter().any(|lease| is_coordinated(lease)) {
        return Verdict::DoNotLabel.since("coordinated leader election is not supported");
    }
    // A controller may use Knative's library only for its webhooks, and have an election of its own.
    if !holding.leases.is_empty() && holding.leases.iter().all(|lease| is_knative_lease(lease)) {
        return Verdict::NothingToGain
            .since("it has Knative's elector, which does not exit when it loses a Lease");
    }
    let pod = json!(holding.pod);
    let is_like_node_agent = (workload.kind == "daemonset" || workload.is_static())
        && pod["spec"]["hostNetwork"] == true
        && !CONTROL_PLANE.contains(&container);
    match pod::outlook(&pod, container) {
        Outlook::GainsNothing(reason) => Verdict::NothingToGain.since(reason),
        Outlook::Unknown | Outlook::SeemsToActOutside(_) if is_like_node_agent => {
            Verdict::DoNotLabel.since(
                "it looks like a node's agent, whose Leases may guard only an address or a minor task",
            )
        }
        Outlook::ActsOutside(reason) | Outlook::SeemsToActOutside(reason) => {
            Verdict::LabelAndFreeze.since(format!("{reason}, where the gate does not reach"))
        }
        Outlook::RidesOutOutages => Verdict::Label.since("it exits in an outage, and need not"),
        Outlook::Unknown => Verdict::Label.since(
            "it probably exits in an outage, and shows no sign of acting outside the cluster",
        ),
    }
}

/// It is for `container` alone, since the pod's others, such as a CSI driver, need not be frozen.
fn freeze_annotation(pod: &Pod, container: &str) -> String {
    let has_others = pod.spec.as_ref().is_some_and(|spec| spec.containers.len() > 1);
    let prefix = if has_others { format!("{container}.") } else { String::new() };
    format!("{prefix}writegate.io/freeze")
}

/// Knative's elector, which Tekton uses too, gives its Leases names that end like `00-of-01`.
fn is_knative_lease(lease: &Lease) -> bool {
    let name = lease.name_any().replace(|it: char| it.is_ascii_digit(), "0");
    name.ends_with("00-of-00")
}

fn is_coordinated(lease: &Lease) -> bool {
    lease.spec.as_ref().is_some_and(|it| it.strategy.is_some() || it.preferred_holder.is_some())
}

/// Where no command can do it, this is a shell comment that says what to do.
fn command(kubectl: &str, workload: &Workload, metadata: &Value) -> String {
    if workload.can_be_patched() {
        let patch = json!({"spec": {"template": {"metadata": metadata}}});
        format!("{kubectl} -n {} patch {workload} -p '{patch}'", workload.namespace)
    } else if workload.is_static() {
        format!("# Add {metadata} to the metadata in its file, and run `writegate inject` on that")
    } else {
        format!("# Add {metadata} to its pods' metadata, and create them again")
    }
}
