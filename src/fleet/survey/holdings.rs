//! Sorts Leases by the workload and the container that holds each.

use std::collections::BTreeMap;

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::ResourceExt;

use super::{
    holders::{self, Holders},
    title,
    workload::Workload,
};

/// The Leases that one container of a workload holds, and a pod of that workload.
pub(super) struct Holding<'a> {
    pub(super) pod: &'a Pod,
    pub(super) leases: Vec<&'a Lease>,
}

/// The holdings of one workload, by the container's name.
pub(super) type WorkloadHoldings<'a> = BTreeMap<&'a str, Holding<'a>>;

#[derive(Default)]
pub(super) struct Holdings<'a>(pub(super) BTreeMap<Workload, WorkloadHoldings<'a>>);

impl<'a> Holdings<'a> {
    /// `leases` are from the same namespaces as `pods`, and each gets a holder or a note. One of
    /// `other_leases` is left out unless its identity names one of `pods`.
    pub(super) fn find(
        leases: &'a [Lease],
        other_leases: &'a [Lease],
        pods: &'a [Pod],
        notes: &mut Vec<String>,
    ) -> Self {
        let holders = Holders::new(pods);
        let mut holdings = Self::default();
        for lease in other_leases {
            // A node's name is not enough, since it may stand for a pod that was not listed.
            let is_named =
                |(pod, _): &(&Pod, _)| holders::identity(lease).starts_with(&pod.name_any());
            if let Some(holder) = holders.find(lease).filter(is_named) {
                holdings.entry(holder).leases.push(lease);
            }
        }
        let mut unmatched = Vec::new();
        for lease in leases {
            match holders.find(lease) {
                Some(holder) => holdings.entry(holder).leases.push(lease),
                None => unmatched.push(lease),
            }
        }

        // Some identities have no host name, such as that of CSI external-provisioner.
        let with_candidates = |lease| (lease, holdings.candidates_without_lease(lease, pods));
        let remaining: Vec<_> = unmatched.into_iter().map(with_candidates).collect();
        for (lease, candidates) in remaining {
            notes.extend(holdings.add_candidates(lease, &candidates));
        }
        holdings
    }

    /// Each workload with each of its containers that was found.
    pub(super) fn containers(&self) -> impl Iterator<Item = (&Workload, &'a str)> {
        self.0.iter().flat_map(|(workload, all)| all.keys().map(move |&name| (workload, name)))
    }

    fn entry(&mut self, (pod, container): (&'a Pod, &'a str)) -> &mut Holding<'a> {
        let by_container = self.0.entry(Workload::of(pod)).or_default();
        by_container.entry(container).or_insert(Holding { pod, leases: Vec::new() })
    }

    /// The containers that could hold `lease` and hold no other, with one pod for each.
    fn candidates_without_lease(&self, lease: &Lease, pods: &'a [Pod]) -> Vec<(&'a Pod, &'a str)> {
        let mut found = BTreeMap::new();
        for (pod, container) in holders::candidates(lease, pods) {
            let workload = Workload::of(pod);
            if !self.0.get(&workload).is_some_and(|all| all.contains_key(container)) {
                found.insert((workload, container), (pod, container));
            }
        }
        found.into_values().collect()
    }

    /// Every candidate runs an election, and so gets advice. Returns a note unless there is just one.
    fn add_candidates(
        &mut self,
        lease: &'a Lease,
        candidates: &[(&'a Pod, &'a str)],
    ) -> Option<String> {
        match *candidates {
            [] => Some(format!(
                "no pod was found for {:?}, which holds the Lease {}; it may have gone, or run \
                 outside the cluster or in a namespace that was not listed",
                holders::identity(lease),
                title(lease),
            )),
            [holder] => {
                self.entry(holder).leases.push(lease);
                None
            }
            _ => {
                let mut names = Vec::new();
                for &(pod, container) in candidates {
                    self.entry((pod, container));
                    names.push(Workload::of(pod).to_string());
                }
                let (lease, names) = (title(lease), names.join(", "));
                Some(format!("the Lease {lease} does not show which of these holds it: {names}"))
            }
        }
    }
}
