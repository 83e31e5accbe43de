//! What a user should know about an injected pod, and could not learn from its sidecar's log.

use serde_json::Value;

use super::{
    command_line::{self, ELECTION_FLAGS, switches_election_on},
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
/// `--kubeconfig` is redirected. The others are for reviews, which standbys need too.
const HARMLESS_FLAGS: [&str; 3] =
    ["kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"];

/// Empty for a pod that has no sidecar.
pub(crate) fn warnings(pod: &Value) -> Vec<String> {
    let mut warnings = Vec::new();
    for (container, sidecar) in containers_with_sidecars(pod) {
        let problems = [problems(container, sidecar), signs_of_no_election(container, sidecar)];
        warnings.extend(problems.iter().flatten().map(|problem| sentence(container, problem)));
    }
    warnings
}

/// The warnings about one container, which is known to hold an election.
pub(crate) fn warnings_for_lease_holder(pod: &Value, container_name: &str) -> Vec<String> {
    let mut pairs = containers_with_sidecars(pod).into_iter();
    let Some((container, sidecar)) = pairs.find(|pair| name(pair.0) == container_name) else {
        return Vec::new();
    };
    problems(container, sidecar).iter().map(|problem| sentence(container, problem)).collect()
}

fn containers_with_sidecars(pod: &Value) -> Vec<(&Value, &Value)> {
    let find = |key, wanted: &str| list(&pod["spec"], key).iter().find(|item| name(item) == wanted);
    let pair = |changes: &ContainerChanges| {
        find("containers", &changes.container).zip(find("initContainers", &changes.sidecar))
    };
    Record::read(pod).iter().flat_map(|record| &record.containers).filter_map(pair).collect()
}

fn sentence(container: &Value, problem: &str) -> String {
    format!("the container {:?} {problem}", name(container))
}

fn problems(container: &Value, sidecar: &Value) -> Vec<String> {
    let mut problems = ways_round_the_sidecar(container);
    if let Some(program) = known_programs::find(container) {
        problems.extend(known_problems(program, sidecar));
    }
    if is_frozen(sidecar) && sidecar_campaigns(sidecar) {
        problems.push(
            "has no election of its own, and is frozen only in a term; as a standby it runs, so it \
             must ask /leader before it acts, or be started by `writegate run --lease`"
                .to_owned(),
        );
    }
    problems
}

/// Empty if the sidecar runs an election for the container.
fn signs_of_no_election(container: &Value, sidecar: &Value) -> Vec<String> {
    if sidecar_campaigns(sidecar) {
        return Vec::new();
    }
    let flags = command_line::flags(container);
    if let Some(flag) = ELECTION_FLAGS.iter().find(|&flag| flags.get(flag) == Some(&"false")) {
        return vec![format!(
            "has --{flag}=false, so it gains nothing from the sidecar; switch its leader election \
             on, or set writegate.io/lease"
        )];
    }
    match known_programs::find(container) {
        Some(KnownProgram { name, gains_nothing: Some(reason), .. })
            if !switches_election_on(container) =>
        {
            vec![format!(
                "runs {name}, which gains nothing from the sidecar: {reason}; remove the label"
            )]
        }
        _ => Vec::new(),
    }
}

/// What the injection has done to a pod, in one line for each sidecar.
pub(crate) fn describe(pod: &Value) -> Vec<String> {
    let describe = |(container, sidecar): (&Value, &Value)| {
        let lease = |flag| command_line::flag(sidecar, flag).and_then(|it| it.rsplit('/').next());
        let mode = match (lease("controller-lease"), lease("lease")) {
            (Some(lease), _) => format!("runs its election on the Lease {lease}"),
            (None, Some(lease)) => format!("campaigns for the Lease {lease}"),
            (None, None) => "finds its elections in its traffic".to_owned(),
        };
        let freezing = if is_frozen(sidecar) { ", and freezes it while it is cut off" } else { "" };
        let recovery = describe_recovery(sidecar);
        sentence(container, &format!("gets a sidecar that {mode}{freezing}. {recovery}."))
    };
    containers_with_sidecars(pod).into_iter().map(describe).collect()
}

fn describe_recovery(sidecar: &Value) -> &'static str {
    if has_arg(sidecar, RECOVERY_OFF) {
        "Recovery is off"
    } else if is_frozen(sidecar)
        || sidecar_campaigns(sidecar)
        || has_arg(sidecar, NO_OUTSIDE_EFFECTS)
    {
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

fn names_kubeconfig(setting: &str) -> bool {
    setting.to_ascii_lowercase().replace(['-', '_'], "").contains("kubeconfig")
}

fn sidecar_campaigns(sidecar: &Value) -> bool {
    command_line::flag(sidecar, "lease").is_some()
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
    if program.serves_traffic && is_frozen(sidecar) {
        problems.push(format!("runs {name}, which serves requests, and serves none while frozen; do not freeze it if it must"));
    }
    if let Some(target) = program.acts_on.as_ref().filter(|_| !is_frozen(sidecar)) {
        let goes_on = sidecar_campaigns(sidecar) || has_arg(sidecar, NO_OUTSIDE_EFFECTS);
        let consequence = if goes_on {
            "and a leader that is cut off goes on doing so beside its successor"
        } else if has_arg(sidecar, RECOVERY_OFF) {
            "so recovery is off, and it exits in an outage as it does without the sidecar"
        } else {
            "and recovery stays on until it is seen to connect there"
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
            "runs {name}, which needs its restart after an outage: {reason}; leave its recovery \
             off, and do not freeze it"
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
