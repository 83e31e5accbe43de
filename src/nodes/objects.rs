//! Nodes, Pods and Leases, cut down to the fields that decisions depend on.
//!
//! All other fields are skipped while parsing. The apiserver hardly validates a status, so these
//! types accept anything that it would store: one object that failed to parse would fail a whole
//! list.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::{Map, Value};

pub(crate) type Name = Arc<str>;

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Node {
    pub(crate) metadata: NodeMeta,
    #[serde(default)]
    pub(crate) spec: NodeSpec,
    #[serde(default)]
    pub(crate) status: NodeStatus,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeMeta {
    #[serde(deserialize_with = "name")]
    pub(crate) name: Name,
    pub(crate) uid: Box<str>,
    pub(crate) resource_version: Version,
    pub(crate) creation_timestamp: Option<Time>,
    #[serde(default)]
    pub(crate) labels: Labels,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Labels {
    #[serde(rename = "writegate.io/liveness-source")]
    pub(crate) liveness_source: Option<Box<str>>,
    #[serde(rename = "node.kubernetes.io/exclude-disruption")]
    pub(crate) exclude_disruption: Option<Box<str>>,
    #[serde(rename = "topology.kubernetes.io/region")]
    region: Option<Box<str>>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    zone: Option<Box<str>>,
    #[serde(rename = "failure-domain.beta.kubernetes.io/region")]
    beta_region: Option<Box<str>>,
    #[serde(rename = "failure-domain.beta.kubernetes.io/zone")]
    beta_zone: Option<Box<str>>,
    #[serde(rename = "kubernetes.io/os")]
    os: Option<Box<str>>,
    #[serde(rename = "kubernetes.io/arch")]
    arch: Option<Box<str>>,
    #[serde(rename = "beta.kubernetes.io/os")]
    beta_os: Option<Box<str>>,
    #[serde(rename = "beta.kubernetes.io/arch")]
    beta_arch: Option<Box<str>>,
}

impl Labels {
    /// The zone's key as the stock controller spells it in its metrics.
    pub(crate) fn zone(&self) -> Name {
        let region = self.beta_region.as_deref().or(self.region.as_deref()).unwrap_or_default();
        let zone = self.beta_zone.as_deref().or(self.zone.as_deref()).unwrap_or_default();
        match (region, zone) {
            ("", "") => "".into(),
            _ => format!("{region}:\0:{zone}").into(),
        }
    }

    /// The beta labels that differ from the stable labels, each with the value that it should have.
    pub(crate) fn corrections(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [
            ("beta.kubernetes.io/os", &self.beta_os, &self.os),
            ("beta.kubernetes.io/arch", &self.beta_arch, &self.arch),
        ]
        .into_iter()
        .filter_map(|(key, beta, stable)| match stable {
            Some(value) if beta != stable => Some((key, &**value)),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct NodeSpec {
    pub(crate) unschedulable: bool,
    pub(crate) taints: Box<[Taint]>,
}

/// Keeps all of its fields, because a patch can only replace the entire list of taints.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Taint {
    pub(crate) key: String,
    pub(crate) effect: String,
    #[serde(flatten)]
    pub(crate) rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct NodeStatus {
    pub(crate) conditions: Box<[Condition]>,
    /// The first address of the type `InternalIP`.
    #[serde(rename = "addresses", deserialize_with = "internal_ip")]
    pub(crate) internal_ip: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Condition {
    #[serde(rename = "type")]
    pub(crate) kind: ConditionType,
    pub(crate) status: Status,
    pub(crate) reason: Reason,
    pub(crate) last_heartbeat_time: Option<Time>,
    pub(crate) last_transition_time: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum ConditionType {
    Ready,
    MemoryPressure,
    DiskPressure,
    #[serde(rename = "PIDPressure")]
    PidPressure,
    NetworkUnavailable,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub(crate) enum Status {
    True,
    False,
    Unknown,
    #[default]
    #[serde(other)]
    Other,
}

/// The reasons that only a node-lifecycle controller gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Reason {
    NodeStatusUnknown,
    NodeStatusNeverUpdated,
    #[default]
    #[serde(other)]
    Other,
}

impl Node {
    /// The first condition of that type.
    pub(crate) fn condition(&self, kind: ConditionType) -> Option<Condition> {
        self.status.conditions.iter().copied().find(|condition| condition.kind == kind)
    }

    pub(crate) fn ready(&self) -> Option<Condition> {
        self.condition(ConditionType::Ready)
    }

    pub(crate) fn readiness(&self) -> Option<Status> {
        self.ready().map(|ready| ready.status)
    }

    pub(crate) fn version(&self) -> Version {
        self.metadata.resource_version
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Pod {
    pub(crate) metadata: PodMeta,
    #[serde(default)]
    pub(crate) spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodMeta {
    pub(crate) namespace: Box<str>,
    pub(crate) name: Box<str>,
    pub(crate) uid: Box<str>,
    pub(crate) resource_version: Version,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    pub(crate) node_name: Box<str>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    conditions: Vec<PodCondition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodCondition {
    #[serde(rename = "type")]
    kind: ConditionType,
    status: Status,
}

impl Pod {
    /// Whether the pod has a Ready condition that is not False already.
    pub(crate) fn can_be_marked(&self) -> bool {
        let ready = self.status.conditions.iter().find(|found| found.kind == ConditionType::Ready);
        ready.is_some_and(|ready| ready.status != Status::False)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Lease {
    pub(crate) metadata: LeaseMeta,
    #[serde(default)]
    spec: LeaseSpec,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LeaseMeta {
    pub(crate) name: Box<str>,
    pub(crate) resource_version: Version,
    #[serde(default)]
    annotations: LeaseAnnotations,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct LeaseAnnotations {
    #[serde(rename = "writegate.io/renewed-by-proxy")]
    renewed_by_proxy: Option<Time>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LeaseSpec {
    renew_time: Option<Time>,
}

impl Lease {
    /// Whether `kubelet-proxy` made the last renewal, and will renew whenever it is not probed.
    pub(crate) fn is_renewed_while_unprobed(&self) -> bool {
        self.metadata.annotations.renewed_by_proxy == Some(self.renew_time())
    }

    /// A missing `renewTime` counts as the earliest possible time.
    pub(crate) fn renew_time(&self) -> Time {
        self.spec.renew_time.unwrap_or(Time(Timestamp::MIN))
    }
}

/// A `resourceVersion`. Two versions of one resource can be compared as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) u64);

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let Text(text) = Text::deserialize(from)?;
        match text.parse() {
            // Zero is refused because it would make a patch unconditional.
            Ok(number) if number > 0 => Ok(Self(number)),
            _ => Err(Error::custom(format!("resourceVersion {text:?} is not a number"))),
        }
    }
}

impl Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&self.0)
    }
}

/// A timestamp in an object. It comes from its writer's clock, which may differ from ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(crate) Timestamp);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let Text(text) = Text::deserialize(from)?;
        // The apiserver accepts the last hours of the year 9999, which are beyond `Timestamp::MAX`.
        Ok(Self(text.parse().unwrap_or(Timestamp::MAX)))
    }
}

/// Whole seconds, as in a `metav1.Time`.
impl Serialize for Time {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{:.0}", self.0))
    }
}

/// A string that borrows from the input where it can, which saves an allocation.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn name<'de, D: Deserializer<'de>>(from: D) -> Result<Name, D::Error> {
    let Text(text) = Text::deserialize(from)?;
    Ok(text.into())
}

fn internal_ip<'de, D: Deserializer<'de>>(from: D) -> Result<Option<IpAddr>, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Address<'a> {
        #[serde(rename = "type", borrow)]
        kind: Cow<'a, str>,
        #[serde(borrow)]
        address: Cow<'a, str>,
    }
    let addresses = Vec::<Address<'_>>::deserialize(from)?;
    let internal = addresses.iter().find(|address| address.kind == "InternalIP");
    Ok(internal.and_then(|internal| internal.address.parse().ok()))
}
