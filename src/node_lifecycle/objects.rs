//! Nodes, Pods and Leases, cut down to the fields that decisions depend on.
//!
//! Everything else is skipped while parsing. The apiserver checks little of a status, so whatever
//! it would store must parse: one odd object would otherwise fail the list of them all.

use std::{borrow::Cow, sync::Arc};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use serde_json::{Map, Value};

pub(super) type Name = Arc<str>;

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Node {
    pub(super) metadata: NodeMeta,
    #[serde(default)]
    pub(super) spec: NodeSpec,
    #[serde(default)]
    pub(super) status: Conditions,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NodeMeta {
    #[serde(deserialize_with = "name")]
    pub(super) name: Name,
    pub(super) uid: Box<str>,
    pub(super) resource_version: Version,
    pub(super) creation_timestamp: Option<Time>,
    #[serde(default)]
    pub(super) labels: Labels,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Labels {
    #[serde(rename = "writegate.io/liveness-source")]
    pub(super) liveness_source: Option<Box<str>>,
    #[serde(rename = "node.kubernetes.io/exclude-disruption")]
    pub(super) exclude_disruption: Option<Box<str>>,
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
    pub(super) fn zone(&self) -> Name {
        let region = self.beta_region.as_deref().or(self.region.as_deref()).unwrap_or_default();
        let zone = self.beta_zone.as_deref().or(self.zone.as_deref()).unwrap_or_default();
        match (region, zone) {
            ("", "") => "".into(),
            _ => format!("{region}:\0:{zone}").into(),
        }
    }

    /// The beta labels that do not mirror their stable twins, with the values that they need.
    pub(super) fn corrections(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [
            ("beta.kubernetes.io/os", &self.beta_os, &self.os),
            ("beta.kubernetes.io/arch", &self.beta_arch, &self.arch),
        ]
        .into_iter()
        .filter(|(_, beta, stable)| beta != stable)
        .filter_map(|(key, _, stable)| Some((key, stable.as_deref()?)))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct NodeSpec {
    pub(super) unschedulable: bool,
    pub(super) taints: Box<[Taint]>,
}

/// Kept whole, since a patch can only replace the entire list.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Taint {
    pub(super) key: String,
    pub(super) effect: String,
    #[serde(flatten)]
    pub(super) rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Conditions {
    pub(super) conditions: Box<[Condition]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Condition {
    #[serde(rename = "type")]
    pub(super) kind: ConditionType,
    pub(super) status: Status,
    pub(super) reason: Reason,
    pub(super) last_heartbeat_time: Option<Time>,
    pub(super) last_transition_time: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum ConditionType {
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
pub(super) enum Status {
    True,
    False,
    Unknown,
    #[default]
    #[serde(other)]
    Other,
}

/// The reasons that only a node-lifecycle controller gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum Reason {
    NodeStatusUnknown,
    NodeStatusNeverUpdated,
    #[default]
    #[serde(other)]
    Other,
}

impl Node {
    /// The first condition of that kind, and its place in the list.
    pub(super) fn condition(&self, kind: ConditionType) -> Option<(usize, Condition)> {
        self.status.conditions.iter().copied().enumerate().find(|(_, found)| found.kind == kind)
    }

    pub(super) fn ready(&self) -> Option<Condition> {
        self.condition(ConditionType::Ready).map(|(_, ready)| ready)
    }

    pub(super) fn readiness(&self) -> Option<Status> {
        self.ready().map(|ready| ready.status)
    }

    pub(super) fn version(&self) -> Version {
        self.metadata.resource_version
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Pod {
    pub(super) metadata: PodMeta,
    #[serde(default)]
    pub(super) spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PodMeta {
    pub(super) namespace: Box<str>,
    pub(super) name: Box<str>,
    pub(super) uid: Box<str>,
    pub(super) resource_version: Version,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    pub(super) node_name: Box<str>,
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
    /// Whether it has a Ready condition that is not False already.
    pub(super) fn can_be_marked(&self) -> bool {
        let ready = self.status.conditions.iter().find(|found| found.kind == ConditionType::Ready);
        ready.is_some_and(|ready| ready.status != Status::False)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Lease {
    pub(super) metadata: LeaseMeta,
    #[serde(default)]
    spec: LeaseSpec,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct LeaseMeta {
    pub(super) name: Box<str>,
    pub(super) resource_version: Version,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LeaseSpec {
    renew_time: Option<Time>,
}

impl Lease {
    pub(super) fn renewed(&self) -> Time {
        self.spec.renew_time.unwrap_or(Time(Timestamp::MIN))
    }
}

/// A `resourceVersion`. Those of one resource are ordered as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(pub(super) u64);

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let Text(text) = Text::deserialize(from)?;
        // In a patch, zero would mean "whatever the version".
        (text.parse().ok().filter(|&number| number > 0).map(Self))
            .ok_or_else(|| Error::custom(format!("resourceVersion {text:?} is not a number")))
    }
}

impl Serialize for Version {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&self.0)
    }
}

/// A time on somebody else's clock, only good for comparing with another from that clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Time(pub(super) Timestamp);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        // Go's calendar runs on where ours ends, in the last hours of the year 9999.
        Ok(Self(Text::deserialize(from)?.0.parse().unwrap_or(Timestamp::MAX)))
    }
}

/// Whole seconds, as in a `metav1.Time`.
impl Serialize for Time {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{:.0}", self.0))
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn name<'de, D: Deserializer<'de>>(from: D) -> Result<Name, D::Error> {
    Ok(Text::deserialize(from)?.0.into())
}
