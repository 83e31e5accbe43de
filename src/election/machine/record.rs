//! The fields of a Lease that the election uses, and the requests that read and write them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A Lease's timestamp, in microseconds since 1970. It is never compared with a clock.
pub(crate) type WallMicros = i64;

/// The fields that a takeover sets and a renewal keeps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Acquisition {
    /// `holderIdentity`, which is empty in a released Lease.
    pub(crate) holder: String,
    /// `leaseTransitions`.
    pub(crate) transitions: i32,
    /// `acquireTime`.
    pub(crate) acquired: WallMicros,
}

/// Identifies one term: the time from acquiring the Lease until losing or releasing it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Term {
    pub(crate) uid: String,
    /// The key in `term.json` stays as it is, so that files of earlier releases can be read.
    #[serde(rename = "term")]
    pub(crate) acquisition: Acquisition,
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
}

impl LeaseRecord {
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
    Create(LeaseRecord),
    /// Conditional on the record's `uid` and `version`.
    Update(LeaseRecord),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reply {
    /// The Lease as read, or as written.
    Found(LeaseRecord),
    /// A read found no Lease.
    Missing,
    /// A write's condition did not hold.
    Conflict,
    /// The server answered with an error, or too slowly. A write may still commit.
    Failed,
    /// No connection could be made, or it broke. A write may still commit.
    Unreachable,
}
