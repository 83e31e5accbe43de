//! Finds the pod and the container behind a Lease. Most electors begin their identity with their host
//! name, which is the pod's name, or on the host's network the node's.

use std::collections::HashMap;

use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Container, Pod},
    },
    jiff::{SignedDuration, Timestamp},
};
use kube::ResourceExt;
use serde_json::json;

use crate::inject::pod::{could_be_controller, switches_election_on};

const MAX_HOST_NAME: usize = 63;
/// Twice the longest time that the kubelet lets a crashed container wait for its restart.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_mins(10);

/// The pods, by each host name that they may have.
pub(super) struct Holders<'a>(HashMap<&'a str, Vec<&'a Pod>>);

impl<'a> Holders<'a> {
    pub(super) fn new(pods: &'a [Pod]) -> Self {
        let mut by_host_name: HashMap<_, Vec<_>> = HashMap::new();
        for pod in pods {
            let mut names = Vec::from_iter(host_names(pod).into_iter().flatten());
            names.sort_unstable();
            names.dedup();
            names.into_iter().for_each(|name| by_host_name.entry(name).or_default().push(pod));
        }
        Self(by_host_name)
    }

    /// `None` unless one pod fits better than all others.
    pub(super) fn find(&self, lease: &Lease) -> Option<(&'a Pod, &'a str)> {
        let identity = identity(lease);
        let ends = identity.rmatch_indices(['_', '-', '.', '/', ':']).map(|(end, _)| end);
        let mut prefixes = [identity.len()].into_iter().chain(ends).map(|end| &identity[..end]);
        let (host_name, pods) = prefixes.find_map(|name| Some((name, self.0.get(name)?)))?;

        let programs = program_names(lease);
        let runs_program = |pod: &Pod| containers(pod).any(|it| is_one_of(it, &programs));
        let fit =
            |pod: &Pod| (runs_program(pod), pod.metadata.namespace == lease.metadata.namespace);
        let best = pods.iter().map(|pod| fit(pod)).max()?;
        let mut fitting = pods.iter().filter(|pod| fit(pod) == best);
        let (Some(&pod), None) = (fitting.next(), fitting.next()) else { return None };
        // A node's name alone says little, since the holder may be a process that is in no pod.
        if !pod.name_any().starts_with(host_name) && is_on_host(pod) && !runs_program(pod) {
            return None;
        }
        let container = containers(pod).find(|it| is_one_of(it, &programs));
        let container =
            container.or_else(|| containers(pod).find(|it| could_be_controller(&json!(it))));
        Some((pod, &container?.name))
    }
}

/// The containers in the Lease's namespace that run its program, and have their election switched on.
/// An abandoned Lease has none.
pub(super) fn candidates<'a>(lease: &Lease, pods: &'a [Pod]) -> Vec<(&'a Pod, &'a str)> {
    let renewed_at = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    if renewed_at.is_none_or(|time| Timestamp::now().duration_since(time.0) > ABANDONED_AFTER) {
        return Vec::new();
    }
    let programs = program_names(lease);
    let pods = pods.iter().filter(|pod| pod.metadata.namespace == lease.metadata.namespace);
    pods.flat_map(|pod| containers(pod).map(move |container| (pod, container)))
        .filter(|(_, it)| is_one_of(it, &programs) && switches_election_on(&json!(it)))
        .map(|(pod, container)| (pod, container.name.as_str()))
        .collect()
}

pub(super) fn identity(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

fn host_names(pod: &Pod) -> [Option<&str>; 5] {
    let (name, spec) = (pod.metadata.name.as_deref(), pod.spec.as_ref());
    let node = spec.filter(|_| is_on_host(pod)).and_then(|spec| spec.node_name.as_deref());
    [
        name,
        name.and_then(|name| name.get(..MAX_HOST_NAME))
            .map(|name| name.trim_end_matches(['-', '.'])),
        spec.and_then(|spec| spec.hostname.as_deref()),
        node,
        node.and_then(|node| node.split('.').next()),
    ]
}

fn is_on_host(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true))
}

fn containers(pod: &Pod) -> impl Iterator<Item = &Container> {
    pod.spec.iter().flat_map(|spec| &spec.containers)
}

/// The apiserver takes a field manager's name from the `User-Agent`, where a Go client puts that of its
/// binary. Many Leases are named after their program too.
fn program_names(lease: &Lease) -> Vec<&str> {
    let managers = lease.managed_fields().iter().filter_map(|entry| entry.manager.as_deref());
    managers.chain(lease.metadata.name.as_deref()).collect()
}

fn is_one_of(container: &Container, programs: &[&str]) -> bool {
    let command = container.command.iter().flatten().take(1);
    let paths = command.chain(&container.image).chain([&container.name]);
    let mut names = paths.filter_map(|path| path.rsplit('/').next()?.split([':', '@']).next());
    names.any(|name| programs.contains(&name))
}
