//! The body of `/leader`.

use serde::{Deserialize, Serialize};

use crate::gate::State;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LeaderStatus {
    pub(crate) lease: String,
    pub(crate) state: State,
    pub(crate) open: bool,
    pub(crate) identity: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) lease_transitions: Option<i32>,
    pub(crate) last_renewal_age_seconds: Option<f64>,
    /// How old `holder` and `leaseTransitions` are.
    pub(crate) last_contact_age_seconds: Option<f64>,
    /// Why the gate is closed.
    pub(crate) reason: Option<String>,
    pub(crate) last_term_ended: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) needed_rules: Vec<String>,
}
