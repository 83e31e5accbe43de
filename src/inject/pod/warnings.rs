//! What a user should know about an injected pod, and could not learn from its sidecar's log.

use serde_json::Value;

use super::{
    command_line,
    credentials::runs,
    json::{list, name, text},
    known_programs::{self, KnownProgram},
    names::{GENERATED_KUBECONFIG, KUBECONFIG_VARIABLE},
    proxy_args::{FREEZE_FLAG, NO_OUTSIDE_EFFECTS, RECOVERY_OFF},
    record::{ContainerChanges, Record},
};

/// Flags that give the apiserver's address, and so override the sidecar's.
const ADDRESS_FLAGS: [&str; 11] = [
    "api-server",
    "apiserver",
    "apiserver-host",
    "apiserver-url",
    "k8s-api-server",
    "k8s-api-server-urls",
    "kube-api-server",
    "kube-apiserver",
    "kube-master",
    "master",
    "master-url",
];
const ELECTION_FLAGS: [&str; 3] = ["leader-elect", "leader-election", "enable-leader-election"];
/// `--kubeconfig` is redirected. The others are for reviews, which standbys need too.
const HARMLESS_FLAGS: [&str; 3] =
    ["kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"];

/// Empty for a pod that has no sidecar.
pub(crate) fn warnings(pod: &Value) -> Vec<String> {
    let Some(record) = Record::read(pod) else { return Vec::new() };
    let find = |key, wanted: &str| list(&pod["spec"], key).iter().find(|item| name(item) == wanted);
    let mut warnings = Vec::new();
    for changes in &record.containers {
        let container = find("containers", &changes.container);
        let Some((container, sidecar)) = container.zip(find("initContainers", &changes.sidecar))
        else {
            continue;
        };
        let mut problems = ways_round_the_sidecar(container);
        if let Some(program) = known_programs::find(container) {
            problems.extend(known_problems(program, sidecar));
        }
        let has_no_election = command_line::flag(sidecar, "lease").is_some();
        if let Some(flag) = flag_against_election(container).filter(|_| !has_no_election) {
            problems.push(format!(
                "has --{flag}=false, so it gains nothing from the sidecar; switch its leader \
                 election on, or set writegate.io/lease"
            ));
        }
        if is_frozen(sidecar) && has_no_election {
            problems.push(
                "has no election of its own, and is frozen only in a term; as a standby it runs, so \
                 it must ask /leader before it acts, or be started by `writegate run --lease`"
                    .to_owned(),
            );
        }
        let describe = |problem| format!("the container {:?} {problem}", changes.container);
        warnings.extend(problems.iter().map(describe));
    }
    warnings
}

/// What the injection has done to a pod, in one line for each sidecar.
pub(crate) fn describe(pod: &Value) -> Vec<String> {
    let changes = Record::read(pod).map_or_else(Vec::new, |record| record.containers);
    let describe = |changes: &ContainerChanges| {
        let mut sidecars = list(&pod["spec"], "initContainers").iter();
        let sidecar = sidecars.find(|found| name(found) == changes.sidecar)?;
        let lease = |flag| command_line::flag(sidecar, flag).and_then(|it| it.rsplit('/').next());
        let mode = match (lease("controller-lease"), lease("lease")) {
            (Some(lease), _) => format!("runs its election on the Lease {lease}"),
            (None, Some(lease)) => format!("campaigns for the Lease {lease}"),
            (None, None) => "finds its elections in its traffic".to_owned(),
        };
        let freezing = if is_frozen(sidecar) { ", and freezes it while it is cut off" } else { "" };
        let (container, recovery) = (&changes.container, describe_recovery(sidecar));
        Some(format!(
            "the container {container:?} gets a sidecar that {mode}{freezing}. {recovery}."
        ))
    };
    changes.iter().filter_map(describe).collect()
}

fn describe_recovery(sidecar: &Value) -> &'static str {
    let has_own_election = command_line::flag(sidecar, "lease").is_some();
    if has_arg(sidecar, RECOVERY_OFF) {
        "Recovery is off"
    } else if is_frozen(sidecar) || has_own_election || has_arg(sidecar, NO_OUTSIDE_EFFECTS) {
        "It will ride out outages"
    } else {
        "It will ride out outages unless it connects to anything but the sidecar, which `writegate \
         check` shows once it runs"
    }
}

fn ways_round_the_sidecar(container: &Value) -> Vec<String> {
    let not_gated = |setting: String| {
        format!(
            "has {setting}, and requests that use it are not gated; if it is for the cluster of \
             the Lease, name {GENERATED_KUBECONFIG} there, and the real file in KUBECONFIG"
        )
    };
    let mut problems = Vec::new();
    for (flag, value) in command_line::flags(container) {
        if value == GENERATED_KUBECONFIG {
            continue;
        }
        if ADDRESS_FLAGS.contains(&flag) {
            problems.push(format!(
                "has --{flag}, which goes round the sidecar; remove it, and give the address in a \
                 kubeconfig or in KUBERNETES_SERVICE_HOST"
            ));
        } else if names_kubeconfig(flag) && !HARMLESS_FLAGS.contains(&flag) {
            problems.push(not_gated(format!("--{flag}")));
        } else if flag == "config" && runs(container, "kube-scheduler") {
            problems.push(not_gated("--config, which may set clientConnection.kubeconfig".into()));
        }
    }
    for variable in list(container, "env") {
        let is_redirected = name(variable) == KUBECONFIG_VARIABLE
            || text(variable, "value") == GENERATED_KUBECONFIG;
        if names_kubeconfig(name(variable)) && !is_redirected {
            problems.push(not_gated(format!("the variable {:?}", name(variable))));
        }
    }
    problems
}

fn flag_against_election(container: &Value) -> Option<&'static str> {
    let flags = command_line::flags(container);
    ELECTION_FLAGS.into_iter().find(|flag| flags.get(flag) == Some(&"false"))
}

fn names_kubeconfig(setting: &str) -> bool {
    setting.to_ascii_lowercase().replace(['-', '_'], "").contains("kubeconfig")
}

fn is_frozen(sidecar: &Value) -> bool {
    has_arg(sidecar, FREEZE_FLAG)
}

fn has_arg(sidecar: &Value, arg: &str) -> bool {
    command_line::words(sidecar).any(|word| word == arg)
}

fn known_problems(program: &KnownProgram, sidecar: &Value) -> Vec<String> {
    let name = &program.name;
    let mut problems = Vec::new();
    if let Some(reason) = &program.gains_nothing {
        problems.push(format!(
            "runs {name}, which gains nothing from the sidecar: {reason}; remove the label"
        ));
    }
    if program.serves_traffic && is_frozen(sidecar) {
        problems.push(format!("runs {name}, which serves requests, and serves none while frozen; do not freeze it if it must"));
    }
    if let Some(target) = program.acts_on.as_ref().filter(|_| !is_frozen(sidecar)) {
        let goes_on =
            command_line::flag(sidecar, "lease").is_some() || has_arg(sidecar, NO_OUTSIDE_EFFECTS);
        let consequence = if goes_on {
            "and a leader that is cut off goes on doing so beside its successor"
        } else {
            "so recovery is off, and it exits in an outage as it does without the sidecar"
        };
        problems.push(format!(
            "runs {name}, which acts on {target}, {consequence}; see writegate.io/freeze"
        ));
    }
    if program.never_exits && has_arg(sidecar, RECOVERY_OFF) {
        problems.push(format!(
            "runs {name}, which never exits in an outage, so recovery is off and it gains nothing \
             from the sidecar; remove the label"
        ));
    }
    if let Some(reason) = &program.needs_restart {
        problems.push(format!(
            "runs {name}, which needs its restart after an outage: {reason}; remove the label"
        ));
    }
    if let Some(setting) = &program.copies_ca {
        problems.push(format!(
            "runs {name}, which gives its client's CA to new nodes; set {setting}, or they will \
             trust the sidecar's CA too"
        ));
    }
    problems
}
