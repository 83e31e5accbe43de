//! Works out from a pod's annotations which containers get a sidecar, and with what settings.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    annotations::{
        ARGS, Annotation, Annotations, AnnotationsByName, CONTAINER, CONTROLLER_LEASE, DOMAIN,
        FREEZE, LEASE, PORT, QUANTITIES, TRUST_CLUSTER_CA,
    },
    credentials,
    error::Error,
    json::{list, name},
    known_programs::{self, Role},
    record::Record,
    settings::Settings,
};
use crate::k8s::quantity::Quantity;

/// The annotation that tells kubectl which of a pod's containers is the main one.
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Bounds the work that one pod can cause. Real pods have far fewer controllers.
const MAX_SIDECARS: usize = 32;

/// In automatic mode, this leaves a controller to exit in an outage as it would without the sidecar.
pub(super) const RECOVERY_OFF: &str = "--feature-gates=LeaderElectionRecovery=false";

pub(super) const FREEZE_FLAG: &str = "--freeze";
const BOOLEAN: &str = r#""true" or "false""#;

/// Flags that the injection sets, or that would be wrong with one value for all replicas.
const RESERVED_FLAGS: [&str; 9] = [
    "--admin-listen",
    "--controller-lease",
    "--extra-ca-file",
    "--identity",
    "--kubeconfig",
    "--lease",
    "--listen",
    "--shared-state",
    "--state-dir",
];

/// The sidecar that the annotations ask for on behalf of one container.
#[derive(Debug)]
pub(super) struct SidecarRequest {
    pub(super) container: String,
    /// `None` for automatic mode.
    pub(super) lease: Option<LeaseFlag>,
    /// Further arguments for `writegate proxy`.
    pub(super) args: Vec<String>,
    pub(super) freeze: bool,
    pub(super) port: Option<Annotation<u16>>,
    pub(super) trust_cluster_ca: Option<Annotation<bool>>,
    /// By the annotation's name.
    pub(super) resources: BTreeMap<&'static str, Quantity>,
}

/// The sidecar's `--lease` or `--controller-lease`.
#[derive(Debug)]
pub(super) struct LeaseFlag {
    /// `lease` or `controller-lease`: the annotation and the flag have the same name.
    name: &'static str,
    /// `NAMESPACE/NAME`, or `NAME` in the pod's own namespace.
    pub(super) reference: String,
}

impl SidecarRequest {
    /// Whether the program has no election, so that only the gate keeps a standby from writing.
    pub(super) fn relies_on_gate_alone(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.name == LEASE)
    }
}

impl LeaseFlag {
    /// The flag with its value, for a pod in `pod_namespace`.
    pub(super) fn argument(&self, pod_namespace: &str) -> String {
        let Self { name, reference } = self;
        if reference.contains('/') {
            format!("--{name}={reference}")
        } else {
            format!("--{name}={pod_namespace}/{reference}")
        }
    }
}

/// The sidecars that a pod asks for, in the order of its containers.
pub(super) fn sidecar_requests(
    pod: &Value,
    earlier: Option<&Record>,
    may_add_token: bool,
    settings: &Settings,
) -> Result<Vec<SidecarRequest>, Error> {
    let containers: Vec<_> = list(&pod["spec"], "containers").iter().map(name).collect();
    let Annotations { mut pod_wide, mut by_container } = Annotations::read(pod, &containers)?;

    // A pod-wide Lease belongs to one container. The other pod-wide annotations are defaults for all.
    let chosen = pod_wide.remove(CONTAINER);
    for flag in [CONTROLLER_LEASE, LEASE] {
        let Some(lease) = pod_wide.remove(flag) else { continue };
        let container = match &chosen {
            Some(chosen) => chosen.find_container(&chosen.value, &containers)?,
            None => default_container(pod, &containers, earlier).ok_or_else(|| {
                lease.error(format!(
                    "could be meant for any of the containers {containers:?}; name the controller \
                     in {DOMAIN}/{CONTAINER}"
                ))
            })?,
        };
        let own = by_container.entry(container).or_default();
        if let Some(own_lease) = own.get(flag) {
            return Err(contradiction(own_lease, &lease));
        }
        own.insert(flag, lease);
    }

    // Unless the annotations choose, every container that could be a controller gets a sidecar.
    let names_lease =
        |own: &AnnotationsByName| own.contains_key(CONTROLLER_LEASE) || own.contains_key(LEASE);
    if let Some(chosen) = &chosen {
        by_container.entry(chosen.find_container(&chosen.value, &containers)?).or_default();
    } else if !by_container.values().any(names_lease) {
        for container in possible_controllers(pod) {
            if credentials::can_reach_a_cluster(&pod["spec"], container, may_add_token) {
                by_container.entry(name(container)).or_default();
            }
        }
    }
    if by_container.is_empty() {
        return Err(Error::NoController);
    }

    let mut requests = Vec::new();
    for container in list(&pod["spec"], "containers") {
        let Some(own) = by_container.remove(name(container)) else { continue };
        requests.push(sidecar_request(container, &own, &pod_wide, settings)?);
        if requests.len() > MAX_SIDECARS {
            let problem =
                format!("is past the limit of {MAX_SIDECARS} sidecars a pod; split the pod");
            return Err(Error::Container { name: name(container).to_owned(), problem });
        }
    }
    Ok(requests)
}

/// The container that a pod-wide Lease is for, when no annotation of ours names one.
fn default_container<'a>(
    pod: &Value,
    containers: &[&'a str],
    earlier: Option<&Record>,
) -> Option<&'a str> {
    if let [only] = containers {
        return Some(only);
    }
    let find = |wanted: &str| containers.iter().copied().find(|&name| name == wanted);
    let kubectl_default = pod["metadata"]["annotations"][DEFAULT_CONTAINER].as_str();
    if let Some(container) = kubectl_default.and_then(find) {
        return Some(container);
    }
    // The pod may have had one container when it was injected, and been given another since.
    if let Some([only]) = earlier.map(|record| record.containers.as_slice())
        && let Some(container) = find(&only.container)
    {
        return Some(container);
    }
    let controllers: Vec<_> = possible_controllers(pod).collect();
    let [only] = controllers[..] else { return None };
    find(name(only))
}

fn possible_controllers(pod: &Value) -> impl Iterator<Item = &Value> {
    let containers = list(&pod["spec"], "containers").iter();
    containers.filter(|container| known_programs::role(container) == Role::Controller)
}

fn sidecar_request(
    container: &Value,
    own: &AnnotationsByName,
    pod_wide: &AnnotationsByName,
    settings: &Settings,
) -> Result<SidecarRequest, Error> {
    let check_args = settings.check_proxy_args;
    let get = |name| own.get(name).or_else(|| pod_wide.get(name));
    let check = |command_line: &[String], source: &Annotation| {
        check_args(command_line).map_err(|reason| source.error(format!("is not valid: {reason}")))
    };

    // The Lease is checked alone first, so that an error names the annotation that caused it.
    let mut command_line = Vec::new();
    let mut lease = None;
    if let Some((name, annotation)) = lease_annotation(own)? {
        let flag = LeaseFlag { name, reference: annotation.value.clone() };
        // The pod's namespace may not be known yet, and any will do for the check.
        command_line.push(flag.argument("default"));
        check(&command_line, annotation)?;
        lease = Some(flag);
    }
    let mut args = Vec::new();
    if let Some(annotation) = get(ARGS) {
        args = split_args(annotation)?;
        command_line.extend_from_slice(&args);
        check(&command_line, annotation)?;
    }
    let freeze = get(FREEZE).map(|freeze| freeze.parse::<bool>(BOOLEAN)).transpose()?;
    if let Some(annotation) = get(FREEZE).filter(|_| freeze.as_ref().is_some_and(|on| on.value)) {
        args.push(FREEZE_FLAG.to_owned());
        command_line.push(FREEZE_FLAG.to_owned());
        check(&command_line, annotation)?;
    }
    args.extend(default_arg(container, lease.as_ref(), &args).map(str::to_owned));
    let common_args = common_args(settings, lease.is_some(), &args);
    if !common_args.is_empty() {
        command_line.extend_from_slice(&common_args);
        check_args(&command_line).map_err(|reason| Error::Container {
            name: name(container).to_owned(),
            problem: format!("cannot have the chart's sidecar.args: {reason}"),
        })?;
        args.extend(common_args);
    }

    let mut resources = BTreeMap::new();
    for name in QUANTITIES {
        let Some(annotation) = get(name) else { continue };
        let Some(quantity) = Quantity::parse(&annotation.value) else {
            let value = &annotation.value;
            return Err(
                annotation.error(format!("is {value:?}; write a quantity, such as 100m or 64Mi"))
            );
        };
        resources.insert(name, quantity);
    }
    let port = get(PORT).map(|port| port.parse("a port number"));
    let trust_cluster_ca = get(TRUST_CLUSTER_CA).map(|trust| trust.parse(BOOLEAN));
    Ok(SidecarRequest {
        container: name(container).to_owned(),
        lease,
        args,
        freeze: freeze.is_some_and(|freeze| freeze.value),
        port: port.transpose()?,
        trust_cluster_ca: trust_cluster_ca.transpose()?,
        resources,
    })
}

/// The flags for all sidecars, without those that this one has already or has no use for.
fn common_args(settings: &Settings, names_lease: bool, own_args: &[String]) -> Vec<String> {
    let applies = |arg: &&String| match flag_name(arg) {
        "--allow" => true,
        "--ignore-lease" => !names_lease,
        flag => own_args.iter().all(|own| flag_name(own) != flag),
    };
    settings.args.iter().filter(applies).cloned().collect()
}

fn flag_name(arg: &str) -> &str {
    arg.split('=').next().unwrap_or(arg)
}

/// Whether `arg` is a flag that only the injection may set.
pub(crate) fn is_reserved_flag(arg: &str) -> bool {
    RESERVED_FLAGS.contains(&flag_name(arg)) || flag_name(arg) == FREEZE_FLAG
}

/// The argument that a sidecar gets unless its `args` decide the same thing.
fn default_arg(
    container: &Value,
    lease: Option<&LeaseFlag>,
    args: &[String],
) -> Option<&'static str> {
    let is_set = |flag| args.iter().any(|arg| arg.starts_with(flag));
    match lease {
        // By default a sidecar with --lease exits when it loses the Lease. In a pod that would restart
        // only the sidecar, and interrupt the program's reads for nothing.
        Some(lease) => (lease.name == LEASE && !is_set("--on-loss")).then_some("--on-loss=standby"),
        // Recovery would let a leader that is cut off go on acting outside the cluster.
        None => {
            let acts_outside = known_programs::find(container)?.acts_on.is_some();
            let is_decided =
                is_set("--feature-gates") || is_set("--leader-elect-recovery-deadline");
            (acts_outside && !is_decided && !is_set(FREEZE_FLAG)).then_some(RECOVERY_OFF)
        }
    }
}

/// The annotation that gives a container its Lease, and which of the two kinds it is.
fn lease_annotation(own: &AnnotationsByName) -> Result<Option<(&'static str, &Annotation)>, Error> {
    match (own.get(CONTROLLER_LEASE), own.get(LEASE)) {
        (Some(annotation), None) => Ok(Some((CONTROLLER_LEASE, annotation))),
        (None, Some(annotation)) => Ok(Some((LEASE, annotation))),
        (Some(controller_lease), Some(lease)) => Err(contradiction(lease, controller_lease)),
        (None, None) => Ok(None),
    }
}

/// Splits the `args` annotation at white space, and refuses reserved flags.
fn split_args(annotation: &Annotation) -> Result<Vec<String>, Error> {
    let mut args = Vec::new();
    for arg in annotation.value.split_whitespace() {
        let flag = flag_name(arg);
        if flag == FREEZE_FLAG {
            return Err(annotation.error(format!("may not set {flag}; use {DOMAIN}/{FREEZE}")));
        }
        if RESERVED_FLAGS.contains(&flag) {
            let problem = format!("may not set {flag} on an injected sidecar; remove it");
            return Err(annotation.error(problem));
        }
        args.push(arg.to_owned());
    }
    Ok(args)
}

fn contradiction(one: &Annotation, other: &Annotation) -> Error {
    one.error(format!("contradicts {}; remove one of them", other.key))
}
