//! The apiserver, for one Lease.

use std::time::Duration;

use crate::election::machine::{LeaseRecord, Reply, Request};

/// A Lease's `uid` is the number of deletions before it. Its `version` is `TERM.RENEWAL`, where
/// `TERM` counts the terms as they really were, whatever the replicas believe.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Apiserver {
    pub(super) lease: Option<LeaseRecord>,
    pub(super) terms: u32,
    renewals: u32,
    /// When each Lease was deleted, by `uid`.
    pub(super) deletions: Vec<Duration>,
}

impl Apiserver {
    pub(super) fn serve(&mut self, request: Request) -> Reply {
        let is_current = self.could_ever_accept(&request);
        let record = match (request, &self.lease) {
            (Request::Read, lease) => return lease.clone().map_or(Reply::Missing, Reply::Found),
            (Request::Create(record), None) => record,
            (Request::Update(record), Some(_)) if is_current => record,
            _ => return Reply::Conflict,
        };
        if self.lease.as_ref().is_some_and(|old| old.acquisition == record.acquisition) {
            self.renewals += 1;
        } else {
            self.terms += 1;
            self.renewals = 0;
        }
        let uid = self.deletions.len().to_string();
        let version = format!("{}.{}", self.terms, self.renewals);
        let stored = LeaseRecord { uid, version, ..record };
        self.lease = Some(stored.clone());
        Reply::Found(stored)
    }

    /// False for a request that cannot change anything, now or later.
    pub(super) fn could_ever_accept(&self, request: &Request) -> bool {
        match (request, &self.lease) {
            (Request::Create(_), _) => true,
            (Request::Update(new), Some(old)) => new.uid == old.uid && new.version == old.version,
            _ => false,
        }
    }

    pub(super) fn delete(&mut self, now: Duration) {
        if self.lease.take().is_some() {
            self.deletions.push(now);
        }
    }
}

pub(super) fn uid_of(record: &LeaseRecord) -> usize {
    record.uid.parse().unwrap()
}

/// The number of the term in which the apiserver stored `record`.
pub(super) fn true_term_of(record: &LeaseRecord) -> u32 {
    record.version.split_once('.').unwrap().0.parse().unwrap()
}
