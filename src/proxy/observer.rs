//! Notices signs in the traffic that the sidecar is set up wrongly, or needs `--allow` rules.

use std::{
    collections::BTreeSet,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{header::USER_AGENT, request::Parts};
use tracing::warn;

use super::Rules;
use crate::{
    k8s::{lease::LeaseName, request::RequestInfo},
    support::{clock::Instant, sync::lock},
};

/// So many calls in a row on another Lease, and none on ours, look like an election.
const SUSPICIOUS_CALLS: u32 = 3;
const MAX_RULES: usize = 256;

#[derive(Default)]
pub(crate) struct Observer {
    /// With `--controller-lease`, the Lease that the controller is expected to call.
    expected: Option<LeaseName>,
    /// When to warn if there has been no traffic.
    traffic_due: Instant,
    saw_traffic: AtomicBool,
    saw_local_lease: AtomicBool,
    other_lease: Mutex<OtherLease>,
    needed_rules: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
struct OtherLease {
    latest: String,
    calls: u32,
    /// The first that was taken for an election, and whether its client said so itself.
    suspect: Option<(String, bool)>,
}

impl Observer {
    /// No traffic within `quiet_limit` earns a warning.
    pub(crate) fn new(expected: Option<LeaseName>, quiet_limit: Duration) -> Self {
        Self { expected, traffic_due: Instant::now() + quiet_limit, ..Self::default() }
    }

    /// What is worth a warning at present.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let suspect = lock(&self.other_lease).suspect.clone();
        let suspect = suspect.filter(|(_, sure)| *sure || !self.saw_local_lease.load(Relaxed));
        self.silence().into_iter().chain(suspect.map(|(lease, _)| self.elsewhere(&lease))).collect()
    }

    /// With `--audit`, the rules for the writes that would have been blocked.
    pub(crate) fn needed_rules(&self) -> Vec<String> {
        lock(&self.needed_rules).iter().cloned().collect()
    }

    pub(crate) async fn log_silence(&self) {
        crate::support::clock::sleep_until(self.traffic_due).await;
        if let Some(warning) = self.silence() {
            warn!("{warning}");
        }
    }

    pub(super) fn saw(&self, head: &Parts, info: &RequestInfo<'_>) {
        self.saw_traffic.store(true, Relaxed);
        let Some(target) = info.lease().filter(|t| t.namespace != "kube-node-lease") else {
            return;
        };
        let Ok(lease) = format!("{}/{}", target.namespace, target.name).parse::<LeaseName>() else {
            return;
        };
        if self.expected.as_ref() == Some(&lease) {
            return;
        }
        let (lease, mut other) = (lease.to_string(), lock(&self.other_lease));
        other.calls = if other.latest == lease { other.calls.saturating_add(1) } else { 1 };
        other.latest.clone_from(&lease);
        let agent = head.headers.get(USER_AGENT);
        let sure = agent.is_some_and(|agent| agent.as_bytes().ends_with(b"leader-election"));
        let likely = self.expected.is_some()
            && !self.saw_local_lease.load(Relaxed)
            && other.calls >= SUSPICIOUS_CALLS;
        if (sure || likely) && other.suspect.as_ref().is_none_or(|(_, was)| sure && !was) {
            warn!("{}", self.elsewhere(&lease));
            other.suspect = Some((lease, sure));
        }
    }

    pub(super) fn saw_local_lease(&self) {
        self.saw_local_lease.store(true, Relaxed);
    }

    pub(super) fn would_block(&self, info: &RequestInfo<'_>) {
        let Some(rule) = Rules::suggest(info) else { return };
        let mut rules = lock(&self.needed_rules);
        if rules.len() < MAX_RULES && rules.insert(rule.clone()) {
            warn!("audit: a write would have been blocked; to let it pass, add --allow {rule}");
        }
    }

    fn silence(&self) -> Option<String> {
        let silent = !self.saw_traffic.load(Relaxed) && Instant::now() >= self.traffic_due;
        silent.then(|| {
            "no traffic has arrived from the controller; if it is running, it bypasses the gate: \
             point it at the generated kubeconfig"
                .to_owned()
        })
    }

    fn elsewhere(&self, lease: &str) -> String {
        let remedy = match self.expected {
            Some(_) => "if that is its election, pass",
            None => "switch its election off, or replace --lease with",
        };
        format!(
            "the controller seems to elect on Lease {lease}; {remedy} --controller-lease {lease}"
        )
    }
}
