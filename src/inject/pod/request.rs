//! Works out from a pod's annotations which containers get a sidecar, and with what settings.

use serde_json::Value;

use super::{
    annotations::{
        ARGS, Annotation, Annotations, AnnotationsByName, CONTAINER, CONTROLLER_LEASE, DOMAIN,
        LEASE, PORT, TRUST_CLUSTER_CA,
    },
    error::Error,
    json::{list, name},
    record::Record,
    settings::CheckProxyArgs,
};

/// The annotation that tells kubectl which of a pod's containers is the main one.
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Bounds the work that one pod can cause. Real pods have far fewer controllers.
const MAX_SIDECARS: usize = 32;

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
    pub(super) lease: LeaseFlag,
    /// Further arguments for `writegate proxy`.
    pub(super) args: Vec<String>,
    pub(super) port: Option<Annotation<u16>>,
    pub(super) trust_cluster_ca: Option<Annotation<bool>>,
}

/// The sidecar's `--lease` or `--controller-lease`.
#[derive(Debug)]
pub(super) struct LeaseFlag {
    /// `lease` or `controller-lease`: the annotation and the flag have the same name.
    name: &'static str,
    /// `NAMESPACE/NAME`, or `NAME` in the pod's own namespace.
    pub(super) reference: String,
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
    check_args: CheckProxyArgs,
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
    if by_container.is_empty() {
        return Err(Error::NoLease);
    }

    let mut requests = Vec::new();
    for container in containers {
        let Some(own) = by_container.remove(container) else { continue };
        requests.push(sidecar_request(container, &own, &pod_wide, check_args)?);
        if requests.len() > MAX_SIDECARS {
            let problem = format!("is past the limit of {MAX_SIDECARS} gates a pod; split the pod");
            return Err(Error::Container { name: container.to_owned(), problem });
        }
    }
    if let Some(chosen) = chosen
        && !requests.iter().any(|request| request.container == chosen.value)
    {
        let problem = "names a container that has no Lease; add writegate.io/controller-lease";
        return Err(chosen.error(problem));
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
    match earlier?.containers.as_slice() {
        [only] => find(&only.container),
        _ => None,
    }
}

fn sidecar_request(
    container: &str,
    own: &AnnotationsByName,
    pod_wide: &AnnotationsByName,
    check_args: CheckProxyArgs,
) -> Result<SidecarRequest, Error> {
    let (flag, lease_annotation) = lease_annotation(container, own)?;
    let lease = LeaseFlag { name: flag, reference: lease_annotation.value.clone() };
    let get = |name| own.get(name).or_else(|| pod_wide.get(name));

    // The Lease is checked alone first, so that an error names the annotation that caused it.
    // The pod's namespace may not be known yet, and any will do for the check.
    let mut command_line = vec![lease.argument("default")];
    let check = |command_line: &[String], source: &Annotation| {
        check_args(command_line).map_err(|reason| source.error(format!("is not valid: {reason}")))
    };
    check(&command_line, lease_annotation)?;
    let mut args = Vec::new();
    if let Some(annotation) = get(ARGS) {
        args = split_args(annotation)?;
        command_line.extend_from_slice(&args);
        check(&command_line, annotation)?;
    }

    // By default a sidecar with --lease exits when it loses the Lease. In a pod that would restart
    // only the sidecar, and interrupt the program's reads for nothing.
    if flag == LEASE && !args.iter().any(|arg| arg.starts_with("--on-loss")) {
        args.push("--on-loss=standby".to_owned());
    }
    let port = get(PORT).map(|port| port.parse("a port number"));
    let trust_cluster_ca = get(TRUST_CLUSTER_CA).map(|trust| trust.parse(r#""true" or "false""#));
    Ok(SidecarRequest {
        container: container.to_owned(),
        lease,
        args,
        port: port.transpose()?,
        trust_cluster_ca: trust_cluster_ca.transpose()?,
    })
}

/// The one annotation that gives a container its Lease, and which of the two kinds it is.
fn lease_annotation<'a>(
    container: &str,
    own: &'a AnnotationsByName,
) -> Result<(&'static str, &'a Annotation), Error> {
    match (own.get(CONTROLLER_LEASE), own.get(LEASE)) {
        (Some(annotation), None) => Ok((CONTROLLER_LEASE, annotation)),
        (None, Some(annotation)) => Ok((LEASE, annotation)),
        (Some(controller_lease), Some(lease)) => Err(contradiction(lease, controller_lease)),
        (None, None) => {
            let Some(other) = own.values().next() else { return Err(Error::NoLease) };
            Err(other.error(format!(
                "has no Lease to go with it; add {container}.{DOMAIN}/{CONTROLLER_LEASE}"
            )))
        }
    }
}

/// Splits the `args` annotation at white space, and refuses reserved flags.
fn split_args(annotation: &Annotation) -> Result<Vec<String>, Error> {
    let mut args = Vec::new();
    for arg in annotation.value.split_whitespace() {
        let flag = arg.split('=').next().unwrap_or(arg);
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
