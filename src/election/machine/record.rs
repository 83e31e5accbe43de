//! The fields of a Lease that the election uses, and the requests that read and write them.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// A Lease's timestamp, in microseconds since 1970. It is never compared with a clock.
pub(crate) type WallMicros = i64;

const MICROS_PER_MILLISECOND: WallMicros = 1000;
pub(super) const MICROS_PER_SECOND: WallMicros = 1_000_000;

/// An election's Lease may belong to the workload that runs it. One that belongs to anything else,
/// such as a Node or a custom resource, is the heartbeat of that object.
const WORKLOAD_KINDS: [&str; 7] =
    ["Pod", "ReplicaSet", "Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"];

/// The fields that a takeover sets and a renewal keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Acquisition {
    /// `holderIdentity`, which is empty in a released Lease.
    pub(crate) holder: String,
    /// `leaseTransitions`.
    pub(crate) transitions: i32,
    /// `acquireTime`. Two processes may share an identity, and then only this tells their terms apart.
    /// Its last digits serve as a random number.
    pub(crate) acquired: WallMicros,
}

impl Acquisition {
    /// Whether a rival with the same identity is unlikely to have written the same. A time in whole
    /// milliseconds is from a coarse clock, and has no random digits.
    pub(super) fn is_unique(&self) -> bool {
        self.acquired % MICROS_PER_MILLISECOND != 0
    }

    /// Makes `acquireTime` later than `used`, unless it is already. If our clock is behind `used`, its
    /// microseconds still keep two sidecars from choosing the same time.
    pub(super) fn move_after(&mut self, used: WallMicros, wall: WallMicros) {
        if self.acquired <= used {
            let after_used = used + 1 + wall.rem_euclid(MICROS_PER_SECOND);
            self.acquired = if used < wall { wall } else { after_used };
        }
    }
}

/// Identifies one term: the time from acquiring the Lease until losing or releasing it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Term {
    pub(crate) uid: String,
    /// The key in `term.json` stays as it is, so that files of earlier releases can be read.
    #[serde(rename = "term")]
    pub(crate) acquisition: Acquisition,
}

/// Identifies one claim, renewal or release. A rival's term would change it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WriteFingerprint {
    uid: String,
    acquisition: Acquisition,
    renewed: WallMicros,
    duration_seconds: u64,
}

/// A Lease, like client-go's `LeaderElectionRecord`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct LeaseRecord {
    pub(crate) uid: String,
    /// `resourceVersion`.
    pub(crate) version: String,
    pub(crate) acquisition: Acquisition,
    /// `renewTime`.
    pub(crate) renewed: WallMicros,
    /// `leaseDurationSeconds`.
    pub(crate) duration: Duration,
    /// It has a `strategy` or a `preferredHolder`, and so belongs to coordinated leader election.
    pub(crate) coordinated: bool,
    /// The whole Lease as the apiserver sent it, so that a write can keep the other fields.
    pub(crate) document: Arc<Value>,
}

impl LeaseRecord {
    /// Whether it has the fields of an election. A heartbeat, such as a kubelet's, has no `acquireTime`.
    pub(crate) fn is_election(&self) -> bool {
        let owners = self.document["metadata"]["ownerReferences"].as_array();
        let is_workload = |owner: &Value| {
            let is_built_in =
                matches!(owner["apiVersion"].as_str(), Some("v1" | "apps/v1" | "batch/v1"));
            is_built_in && WORKLOAD_KINDS.iter().any(|&kind| owner["kind"] == kind)
        };
        self.acquisition.acquired > 0
            && self.renewed > 0
            && owners.into_iter().flatten().all(is_workload)
    }

    /// An absent field is read as empty or zero.
    pub(crate) fn decode(document: &Value) -> serde_json::Result<Self> {
        let Lease { metadata, spec } = Lease::deserialize(document)?;
        let spec = spec.unwrap_or_default();
        let micros = |time: Option<MicroTime>| time.map_or(0, |time| time.0.as_microsecond());
        let seconds = spec.lease_duration_seconds.unwrap_or_default();
        let is_set = |field: &Option<String>| field.as_ref().is_some_and(|text| !text.is_empty());
        Ok(Self {
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            coordinated: is_set(&spec.strategy) || is_set(&spec.preferred_holder),
            acquisition: Acquisition {
                holder: spec.holder_identity.unwrap_or_default(),
                transitions: spec.lease_transitions.unwrap_or_default(),
                acquired: micros(spec.acquire_time),
            },
            renewed: micros(spec.renew_time),
            duration: Duration::from_secs(seconds.try_into().unwrap_or_default()),
            document: Arc::new(document.clone()),
        })
    }

    /// The election's fields, as a Lease's spec.
    pub(crate) fn spec(&self) -> Value {
        let time = |micros| Timestamp::from_microsecond(micros).ok().map(MicroTime);
        json!({
            "holderIdentity": self.acquisition.holder,
            "leaseDurationSeconds": self.duration.as_secs(),
            "leaseTransitions": self.acquisition.transitions,
            "acquireTime": time(self.acquisition.acquired),
            "renewTime": time(self.renewed),
        })
    }

    pub(super) fn fingerprint(&self) -> WriteFingerprint {
        WriteFingerprint {
            uid: self.uid.clone(),
            acquisition: self.acquisition.clone(),
            renewed: self.renewed,
            duration_seconds: self.duration.as_secs(),
        }
    }

    /// Whether a client-go rival, which compares whole seconds, sees a later renewal than in `other`.
    pub(super) fn is_renewed_after(&self, other: &Self) -> bool {
        self.renewed.div_euclid(MICROS_PER_SECOND) > other.renewed.div_euclid(MICROS_PER_SECOND)
    }

    pub(crate) fn term(&self) -> Term {
        Term { uid: self.uid.clone(), acquisition: self.acquisition.clone() }
    }

    /// Whether this is an earlier version of `other`. A `resourceVersion` is an etcd revision.
    pub(super) fn precedes(&self, other: &Self) -> bool {
        match (self.version.parse::<u64>(), other.version.parse::<u64>()) {
            (Ok(version), Ok(other_version)) => self.uid == other.uid && version < other_version,
            _ => false,
        }
    }

    /// `None` if the Lease is free.
    pub(crate) fn holder(&self) -> Option<&str> {
        Some(self.acquisition.holder.as_str()).filter(|holder| !holder.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Request {
    Read,
    /// Conditional on there being no Lease.
    Create(LeaseRecord),
    /// Conditional on the record's `uid` and `version`.
    Update(LeaseRecord),
    /// Conditional on the record's `uid` and `version`.
    Delete(LeaseRecord),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reply {
    /// The Lease as read, or as written.
    Found(LeaseRecord),
    /// A read found no Lease, or a delete removed it.
    Missing,
    /// A write's condition did not hold.
    Conflict,
    /// The apiserver found a write of the controller's invalid, and stored nothing.
    Invalid,
    /// The apiserver answered 429, and asks us to wait this long.
    Throttled(Duration),
    /// The server answered with an error, or too slowly. A write may still commit.
    Failed,
    /// No connection could be made, or it broke. A write may still commit.
    Unreachable,
}
