//! Finds each sidecar two ports that nothing else in the pod is known to use.

use std::{collections::HashSet, ops::RangeInclusive};

use serde_json::Value;

use super::{
    annotations::SidecarRequest,
    error::Error,
    json::{list, name, text},
    names::PORT_VARIABLE,
};

const DEFAULT: u16 = 16443;
/// On the host's network the first port is one of this many, all below the NodePort range.
const HOST_CHOICES: u32 = 2000;
/// The sidecar may not bind a privileged port, and needs the next one too.
const USABLE: RangeInclusive<u16> = 1024..=u16::MAX - 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ports {
    pub(super) proxy: u16,
    pub(super) admin: u16,
    /// Whether they are the node's ports, and not the pod's own.
    pub(super) host_network: bool,
}

pub(super) fn assign(pod: &Value, requests: &[SidecarRequest]) -> Result<Vec<Ports>, Error> {
    let host_network = pod["spec"]["hostNetwork"] == true;
    let mut taken = in_use(&pod["spec"], requests);
    let mut claim = |port: u16| {
        let free = USABLE.contains(&port) && !taken.contains(&port) && !taken.contains(&(port + 1));
        free.then(|| {
            taken.extend([port, port + 1]);
            Ports { proxy: port, admin: port + 1, host_network }
        })
    };

    // Those who named a port go first, so that no automatic choice gets in their way.
    let mut chosen = Vec::new();
    for request in requests {
        chosen.push(match &request.port {
            None => None,
            Some(port) => Some(claim(port.value).ok_or_else(|| {
                port.refuse(format!(
                    "is {}; choose a port in {USABLE:?} that, like the one after it, neither a \
                     container nor another sidecar uses",
                    port.value
                ))
            })?),
        });
    }
    let automatic = |(request, chosen): (&SidecarRequest, Option<Ports>)| {
        let first = if host_network { first_host_port(&request.lease.reference) } else { DEFAULT };
        chosen.or_else(|| (first..u16::MAX).step_by(2).find_map(&mut claim)).ok_or_else(|| {
            let problem =
                "leaves no port for its sidecar; name one in writegate.io/port".to_owned();
            Error::Container { name: request.container.clone(), problem }
        })
    };
    requests.iter().zip(chosen).map(automatic).collect()
}

/// Declared ports, and the apiserver's: on loopback, a sidecar there would be its own upstream.
fn in_use(spec: &Value, requests: &[SidecarRequest]) -> HashSet<u16> {
    let containers = || list(spec, "containers").iter().chain(list(spec, "initContainers"));
    let declared = (containers().flat_map(|container| list(container, "ports")))
        .filter_map(|port| u16::try_from(port["containerPort"].as_u64()?).ok());
    let gated = containers()
        .filter(|found| requests.iter().any(|request| request.container == name(found)));
    let upstream = (gated.flat_map(|container| list(container, "env")))
        .filter(|variable| name(variable) == PORT_VARIABLE)
        .filter_map(|variable| text(variable, "value").parse::<u16>().ok());
    declared.chain(upstream).collect()
}

/// Different controllers on one node need different ports, and each the same ones every time.
fn first_host_port(lease: &str) -> u16 {
    let digest = ring::digest::digest(&ring::digest::SHA256, lease.as_bytes());
    let choice =
        digest.as_ref().iter().fold(0, |rest, &byte| (rest * 256 + u32::from(byte)) % HOST_CHOICES);
    DEFAULT + 2 + 2 * choice as u16
}
