//! Reads what a pod asks for from its annotations.
//!
//! `writegate.io/NAME` speaks for the pod, and `CONTAINER.writegate.io/NAME` for one container.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    error::Error,
    json::{list, name, scalar},
    names::LABEL,
    record::{self, Record},
    settings::CheckProxyArgs,
};

const DOMAIN: &str = "writegate.io";
const CONTAINER: &str = "container";
const CONTROLLER_LEASE: &str = "controller-lease";
const LEASE: &str = "lease";
const ARGS: &str = "args";
const PORT: &str = "port";
const TRUST_CLUSTER_CA: &str = "trust-cluster-ca";
const NAMES: [&str; 6] = [CONTROLLER_LEASE, LEASE, CONTAINER, ARGS, PORT, TRUST_CLUSTER_CA];

/// How kubectl is told which of several containers matters.
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Far more than any pod has controllers.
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

/// One container's wish for a sidecar.
#[derive(Debug)]
pub(super) struct SidecarRequest {
    pub(super) container: String,
    pub(super) lease: Lease,
    pub(super) args: Vec<String>,
    pub(super) port: Option<Annotation<u16>>,
    pub(super) trust_cluster_ca: Option<Annotation<bool>>,
}

#[derive(Debug)]
pub(super) struct Lease {
    /// `lease` or `controller-lease`, which is the name of both annotation and flag.
    flag: &'static str,
    /// `NAMESPACE/NAME`, or `NAME` in the pod's own namespace.
    pub(super) reference: String,
}

impl Lease {
    /// The proxy's flag, for a pod in `own_namespace`.
    pub(super) fn argument(&self, own_namespace: &str) -> String {
        let Self { flag, reference } = self;
        if reference.contains('/') {
            format!("--{flag}={reference}")
        } else {
            format!("--{flag}={own_namespace}/{reference}")
        }
    }
}

/// A value, and the annotation to blame for it.
#[derive(Clone, Debug)]
pub(super) struct Annotation<T> {
    key: String,
    pub(super) value: T,
}

impl<T> Annotation<T> {
    pub(super) fn refuse(&self, problem: impl Into<String>) -> Error {
        Error::Annotation { key: self.key.clone(), problem: problem.into() }
    }
}

impl Annotation<String> {
    fn parse<T: std::str::FromStr>(&self, hint: &str) -> Result<Annotation<T>, Error> {
        let refuse = |_| self.refuse(format!("is {:?}; write {hint}", self.value));
        Ok(Annotation { key: self.key.clone(), value: self.value.parse().map_err(refuse)? })
    }
}

/// The annotations of the pod, or those of one container, by name.
type AnnotationsByName = BTreeMap<&'static str, Annotation<String>>;

/// Whether a key is ours, or was evidently meant to be.
pub(crate) fn is_writegate_key(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    key.split_once('/').is_some_and(|(prefix, _)| {
        prefix.ends_with(DOMAIN) || prefix == "writegate" || prefix.starts_with("writegate.")
    })
}

/// Turns an unquoted `true` or `17000` of ours into the string that the apiserver insists on.
/// Not so a name, whose spelling is lost once YAML has read `no` as false or `010` as 8.
pub(super) fn quote_scalars(pod: &mut Value) {
    let is_scalar = |key: &str| {
        key == LABEL
            || (is_writegate_key(key) && (key.ends_with(PORT) || key.ends_with(TRUST_CLUSTER_CA)))
    };
    for path in ["/metadata/labels", "/metadata/annotations"] {
        let entries = pod.pointer_mut(path).and_then(Value::as_object_mut).into_iter().flatten();
        for (_, value) in entries.filter(|(key, _)| is_scalar(key)) {
            if let Some(text) = scalar(value) {
                *value = text.into();
            }
        }
    }
}

/// The gates that a pod asks for, in the order of its containers.
pub(super) fn sidecar_requests(
    pod: &Value,
    earlier: Option<&Record>,
    check_args: CheckProxyArgs,
) -> Result<Vec<SidecarRequest>, Error> {
    let containers: Vec<_> = list(&pod["spec"], "containers").iter().map(name).collect();
    let (mut shared, mut scopes) = read(pod, &containers)?;

    // The pod's own Lease goes to one container. Its other settings are defaults for all.
    let choice = shared.remove(CONTAINER);
    for flag in [CONTROLLER_LEASE, LEASE] {
        let Some(lease) = shared.remove(flag) else { continue };
        let container = choose(pod, &containers, choice.as_ref(), earlier, &lease)?;
        if let Some(own) = scopes.entry(container).or_default().insert(flag, lease.clone()) {
            return Err(own.refuse(format!("contradicts {}; remove one of them", lease.key)));
        }
    }
    if scopes.is_empty() {
        return Err(Error::NoLease);
    }

    let mut requests = Vec::new();
    for container in containers {
        let Some(own) = scopes.remove(container) else { continue };
        requests.push(sidecar_request(container, &own, &shared, check_args)?);
        if requests.len() > MAX_SIDECARS {
            let problem = format!("is past the limit of {MAX_SIDECARS} gates a pod; split the pod");
            return Err(Error::Container { name: container.to_owned(), problem });
        }
    }
    match choice {
        Some(choice) if !requests.iter().any(|request| request.container == choice.value) => {
            Err(choice
                .refuse("names a container that has no Lease; add writegate.io/controller-lease"))
        }
        _ => Ok(requests),
    }
}

/// Sorts our annotations into those of the pod and those of each container.
fn read<'a>(
    pod: &Value,
    containers: &[&'a str],
) -> Result<(AnnotationsByName, BTreeMap<&'a str, AnnotationsByName>), Error> {
    let (mut shared, mut scopes) =
        (AnnotationsByName::new(), BTreeMap::<_, AnnotationsByName>::new());
    let annotations = pod["metadata"]["annotations"].as_object().into_iter().flatten();
    for (key, value) in annotations.filter(|(key, _)| is_writegate_key(key) && *key != record::KEY)
    {
        let value = value.as_str().map(str::trim);
        let setting = Annotation { key: key.clone(), value: value.unwrap_or_default().to_owned() };
        if key == LABEL {
            return Err(setting.refuse("is a label; remove it from the annotations"));
        }
        let (prefix, suffix) = key.split_once('/').unwrap_or_default();
        let container = prefix.strip_suffix(DOMAIN).and_then(|rest| rest.strip_suffix('.'));
        let known = NAMES
            .into_iter()
            .find(|&name| name == suffix)
            .filter(|&name| prefix == DOMAIN || (container.is_some() && name != CONTAINER));
        let Some(name) = known else {
            let names = NAMES.join(", ");
            return Err(setting.refuse(format!("is unknown; those under {DOMAIN}/ are {names}")));
        };
        if value.is_none() {
            return Err(setting.refuse("is not text; write its value as one quoted string"));
        }
        match container {
            Some(container) => scopes.entry(find(containers, container, &setting)?).or_default(),
            None => &mut shared,
        }
        .insert(name, setting);
    }
    Ok((shared, scopes))
}

fn choose<'a>(
    pod: &Value,
    containers: &[&'a str],
    choice: Option<&Annotation<String>>,
    earlier: Option<&Record>,
    lease: &Annotation<String>,
) -> Result<&'a str, Error> {
    if let Some(choice) = choice {
        return find(containers, &choice.value, choice);
    }
    let default = &pod["metadata"]["annotations"][DEFAULT_CONTAINER];
    let found = containers.iter().find(|&&name| containers.len() == 1 || default == name);
    // A later webhook may have added a container to a pod that had only one.
    let gated_alone = |name: &&&str| {
        earlier.is_some_and(
            |record| matches!(&record.containers[..], [only] if only.container == **name),
        )
    };
    found.or_else(|| containers.iter().find(gated_alone)).copied().ok_or_else(|| {
        lease.refuse(format!(
            "could be meant for any of the containers {containers:?}; name the controller in \
             {DOMAIN}/{CONTAINER}"
        ))
    })
}

fn find<'a>(containers: &[&'a str], name: &str, by: &Annotation<String>) -> Result<&'a str, Error> {
    (containers.iter().copied().find(|&container| container == name)).ok_or_else(|| {
        by.refuse(format!("names {name:?}; choose among the containers {containers:?}"))
    })
}

fn sidecar_request(
    container: &str,
    own: &AnnotationsByName,
    shared: &AnnotationsByName,
    check_args: CheckProxyArgs,
) -> Result<SidecarRequest, Error> {
    let (flag, setting) = match (own.get(CONTROLLER_LEASE), own.get(LEASE)) {
        (Some(setting), None) => (CONTROLLER_LEASE, setting),
        (None, Some(setting)) => (LEASE, setting),
        (Some(one), Some(other)) => {
            return Err(other.refuse(format!("contradicts {}; remove one of them", one.key)));
        }
        (None, None) => {
            let problem =
                format!("has no Lease to go with it; add {container}.{DOMAIN}/{CONTROLLER_LEASE}");
            return Err(own.values().next().map_or(Error::NoLease, |stray| stray.refuse(problem)));
        }
    };
    let lease = Lease { flag, reference: setting.value.clone() };
    let check = |args: &[String], source: &Annotation<String>| {
        let all = [&[lease.argument("default")], args].concat();
        check_args(&all).map_err(|why| source.refuse(format!("is not valid: {why}")))
    };
    check(&[], setting)?;

    let get = |name| own.get(name).or_else(|| shared.get(name));
    let mut args = Vec::new();
    if let Some(setting) = get(ARGS) {
        args.extend(setting.value.split_whitespace().map(str::to_owned));
        let mut flags = args.iter().filter_map(|arg| arg.split('=').next());
        if let Some(flag) = flags.find(|flag| RESERVED_FLAGS.contains(flag)) {
            return Err(
                setting.refuse(format!("may not set {flag} on an injected sidecar; remove it"))
            );
        }
        check(&args, setting)?;
    }
    // Exiting would restart only the sidecar, and cost the program its reads meanwhile.
    if flag == LEASE && !args.iter().any(|arg| arg.starts_with("--on-loss")) {
        args.push("--on-loss=standby".to_owned());
    }
    Ok(SidecarRequest {
        container: container.to_owned(),
        port: get(PORT).map(|port| port.parse("a port number")).transpose()?,
        trust_cluster_ca: (get(TRUST_CLUSTER_CA).map(|trust| trust.parse("\"true\" or \"false\"")))
            .transpose()?,
        lease,
        args,
    })
}
