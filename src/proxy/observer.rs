//! Notices signs in the traffic that the sidecar is set up wrongly, or needs `--allow` rules.

use std::{
    collections::BTreeSet,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, header::USER_AGENT, request::Parts};
use tracing::warn;

use super::Rules;
use crate::{
    k8s::{lease::LeaseName, request::RequestInfo},
    support::{
        clock::{self, Instant},
        sync::lock,
    },
};

/// This many calls in a row on another Lease, with none on the expected one, suggest an election.
const ELECTION_CALLS: u32 = 3;
const MAX_RULES: usize = 256;
const NO_TRAFFIC: &str = "no traffic has arrived from the controller; if it is running, it \
                          bypasses the gate: point it at the generated kubeconfig";

#[derive(Default)]
pub(crate) struct Observer {
    /// With `--controller-lease`, the Lease that the controller is expected to call.
    expected_lease: Option<LeaseName>,
    /// An election on any Lease is expected.
    is_automatic: bool,
    /// In automatic mode, a Lease on which an elector calls with other credentials than ours.
    lease_with_other_credentials: OnceLock<LeaseName>,
    /// When to warn if there has been no traffic.
    traffic_due: Instant,
    saw_traffic: AtomicBool,
    saw_expected_lease: AtomicBool,
    other_leases: Mutex<OtherLeases>,
    needed_rules: Mutex<BTreeSet<String>>,
}

/// The calls on Leases other than the expected one.
#[derive(Default)]
struct OtherLeases {
    latest: Option<LeaseName>,
    calls_in_a_row: u32,
    /// The first Lease to have the strongest evidence so far of an election on it.
    election: Option<(LeaseName, Evidence)>,
}

/// Why we think that the controller elects on a Lease, weakest first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Evidence {
    RepeatedCalls,
    /// client-go's elector names itself in its `User-Agent`.
    UserAgent,
}

impl Observer {
    /// It warns if no request arrives within `quiet_limit`.
    pub(crate) fn new(expected_lease: Option<LeaseName>, quiet_limit: Duration) -> Self {
        Self { expected_lease, traffic_due: Instant::now() + quiet_limit, ..Self::default() }
    }

    pub(crate) fn automatic(quiet_limit: Duration) -> Self {
        Self { is_automatic: true, ..Self::new(None, quiet_limit) }
    }

    /// Whether the controller has sent requests, and has had time to campaign.
    pub(crate) fn has_had_time_to_campaign(&self) -> bool {
        self.saw_traffic.load(Relaxed) && Instant::now() >= self.traffic_due
    }

    /// The warnings that apply at present.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.is_traffic_overdue() {
            warnings.push(NO_TRAFFIC.to_owned());
        }
        if let Some((lease, evidence)) = &lock(&self.other_leases).election
            && (*evidence == Evidence::UserAgent || !self.saw_expected_lease.load(Relaxed))
        {
            warnings.push(self.other_election_warning(lease));
        }
        warnings.extend(self.lease_with_other_credentials.get().map(other_credentials_warning));
        warnings
    }

    /// With `--audit`, the rules for the writes that would have been blocked.
    pub(crate) fn needed_rules(&self) -> Vec<String> {
        lock(&self.needed_rules).iter().cloned().collect()
    }

    /// Waits until traffic is due, and logs a warning if there has been none.
    pub(crate) async fn warn_if_no_traffic(&self) {
        clock::sleep_until(self.traffic_due).await;
        if self.is_traffic_overdue() {
            warn!("{NO_TRAFFIC}");
        }
    }

    pub(super) fn saw_request(&self, head: &Parts, info: &RequestInfo<'_>) {
        self.saw_traffic.store(true, Relaxed);
        let Some(target) = info.lease().filter(|_| !self.is_automatic) else { return };
        let Ok(lease) = format!("{}/{}", target.namespace, target.name).parse::<LeaseName>() else {
            return;
        };
        let is_node_heartbeat = lease.namespace == "kube-node-lease";
        if !is_node_heartbeat && self.expected_lease.as_ref() != Some(&lease) {
            self.saw_other_lease(head, lease);
        }
    }

    pub(super) fn saw_expected_lease(&self) {
        self.saw_expected_lease.store(true, Relaxed);
    }

    pub(super) fn saw_other_credentials(&self, headers: &HeaderMap, lease: &LeaseName) {
        if is_from_elector(headers) && self.lease_with_other_credentials.set(lease.clone()).is_ok()
        {
            warn!("{}", other_credentials_warning(lease));
        }
    }

    pub(super) fn would_block(&self, info: &RequestInfo<'_>) {
        let Some(rule) = Rules::suggest(info) else { return };
        let mut rules = lock(&self.needed_rules);
        if rules.len() >= MAX_RULES || rules.contains(&rule) {
            return;
        }
        warn!("audit: a write would have been blocked; to let it pass, add --allow {rule}");
        rules.insert(rule);
    }

    fn saw_other_lease(&self, head: &Parts, lease: LeaseName) {
        let mut others = lock(&self.other_leases);
        if others.latest.as_ref() != Some(&lease) {
            others.latest = Some(lease.clone());
            others.calls_in_a_row = 0;
        }
        others.calls_in_a_row = others.calls_in_a_row.saturating_add(1);

        let expected_lease_is_unused =
            self.expected_lease.is_some() && !self.saw_expected_lease.load(Relaxed);
        let evidence = if is_from_elector(&head.headers) {
            Evidence::UserAgent
        } else if expected_lease_is_unused && others.calls_in_a_row >= ELECTION_CALLS {
            Evidence::RepeatedCalls
        } else {
            return;
        };
        if others.election.as_ref().is_none_or(|(_, earlier)| evidence > *earlier) {
            warn!("{}", self.other_election_warning(&lease));
            others.election = Some((lease, evidence));
        }
    }

    fn is_traffic_overdue(&self) -> bool {
        !self.saw_traffic.load(Relaxed) && Instant::now() >= self.traffic_due
    }

    fn other_election_warning(&self, lease: &LeaseName) -> String {
        let remedy = match self.expected_lease {
            Some(_) => "if that is its election, pass",
            None => "switch its election off, or replace --lease with",
        };
        format!(
            "the controller seems to elect on Lease {lease}; {remedy} --controller-lease {lease}"
        )
    }
}

fn is_from_elector(headers: &HeaderMap) -> bool {
    headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().ends_with(b"leader-election"))
}

fn other_credentials_warning(lease: &LeaseName) -> String {
    format!(
        "the election on Lease {lease} cannot be adopted, since it uses other credentials than the \
         sidecar; give both the same, or pass --controller-lease {lease}"
    )
}
