//! Whether a controller should get the label, why, and the command that adds it.

use k8s_openapi::api::coordination::v1::Lease;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Holding, workload::Workload};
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

pub(super) fn advise(
    workload: &Workload,
    container: &str,
    holding: &Holding<'_>,
    circumstances: &Circumstances,
) -> Advice {
    if sidecars(holding.pod).next().is_some() {
        return Verdict::HasSidecar.since("it has been injected");
    }
    if holding.leases.iter().any(|lease| is_coordinated(lease)) {
        return Verdict::DoNotLabel.since("coordinated leader election is not supported");
    }
    let mut pod = json!(holding.pod);
    let is_like_node_agent = (workload.kind == "daemonset" || workload.is_static())
        && pod["spec"]["hostNetwork"] == true
        && !CONTROL_PLANE.contains(&container);
    let mut metadata = json!({"labels": {LABEL: "true"}});
    let mut advice = match pod::outlook(&pod, container) {
        Outlook::GainsNothing(reason) => return Verdict::NothingToGain.since(reason),
        Outlook::Unknown | Outlook::SeemsToActOutside(_) if is_like_node_agent => {
            return Verdict::DoNotLabel.since(
                "it looks like a node's agent, whose Leases may guard only an address or a minor task",
            );
        }
        Outlook::ActsOutside(reason) | Outlook::SeemsToActOutside(reason) => {
            // The pod's other containers, such as a CSI driver, need not be frozen.
            let has_others = pod["spec"]["containers"].get(1).is_some();
            let prefix = if has_others { format!("{container}.") } else { String::new() };
            metadata["annotations"] = json!({format!("{prefix}writegate.io/freeze"): "true"});
            Verdict::LabelAndFreeze.since(format!("{reason}, where the gate does not reach"))
        }
        Outlook::RidesOutOutages => Verdict::Label.since("it exits in an outage, and need not"),
        Outlook::Unknown => Verdict::Label.since(
            "it probably exits in an outage, and shows no sign of acting outside the cluster",
        ),
    };
    json_patch::merge(&mut pod["metadata"], &metadata);
    match pod::inject(&pod, &circumstances.injection, Stage::Admission) {
        Ok(injected) => advice.warnings = pod::warnings_for_lease_holder(&injected, container),
        Err(refusal) => {
            return Verdict::DoNotLabel.since(format!("its pods would be refused: {refusal}"));
        }
    }
    advice.command = Some(command(&circumstances.kubectl, workload, &metadata));
    advice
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
