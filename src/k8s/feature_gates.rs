//! `--feature-gates`, spelt as Kubernetes spells it.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FeatureGates {
    /// KEP-6361.
    pub(crate) leader_election_recovery: bool,
    /// KEP-6371.
    pub(crate) external_node_liveness_detection: bool,
}

impl Default for FeatureGates {
    fn default() -> Self {
        Self { leader_election_recovery: true, external_node_liveness_detection: false }
    }
}

impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let mut gates = Self::default();
        for entry in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            let gate = match name.trim() {
                "LeaderElectionRecovery" => &mut gates.leader_election_recovery,
                "ExternalNodeLivenessDetection" => &mut gates.external_node_liveness_detection,
                other => {
                    return Err(format!(
                        "unknown feature gate {other:?}; the gates are LeaderElectionRecovery \
                         and ExternalNodeLivenessDetection"
                    ));
                }
            };
            let value = value.trim().to_ascii_lowercase();
            *gate = value.parse().map_err(|_| format!("write {name}=true or {name}=false"))?;
        }
        Ok(gates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_the_named_gates_and_refuses_the_rest() {
        let gates: FeatureGates = "LeaderElectionRecovery=False, ".parse().unwrap();
        assert!(!gates.leader_election_recovery && !gates.external_node_liveness_detection);
        for list in ["LeaderElectionRecovery", "LeaderElectionRecovery=no", "Other=true"] {
            assert!(list.parse::<FeatureGates>().is_err(), "{list}");
        }
    }
}
