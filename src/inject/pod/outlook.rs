//! What a pod's spec shows of how a controller in it would fare with the label alone.

use serde_json::Value;

use super::{
    command_line,
    json::{list, name},
    known_programs::{self, KnownProgram, Role},
};

/// A container has these variables only to call what they are for.
const OUTSIDE_VARIABLES: [(&str, &str); 7] = [
    ("AWS_ROLE_ARN", "AWS"),
    ("AWS_ACCESS_KEY_ID", "AWS"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS"),
    ("AZURE_CLIENT_ID", "Azure"),
    ("AZURE_FEDERATED_TOKEN_FILE", "Azure"),
    ("GOOGLE_APPLICATION_CREDENTIALS", "Google Cloud"),
    ("VAULT_ADDR", "Vault"),
];

pub(crate) enum Outlook {
    RidesOutOutages,
    /// With the reason, as a clause.
    GainsNothing(String),
    /// With the evidence, as a clause.
    ActsOutside(String),
    Unknown,
}

pub(crate) fn outlook(pod: &Value, container_name: &str) -> Outlook {
    let mut containers = list(&pod["spec"], "containers").iter();
    let Some(container) = containers.find(|it| name(it) == container_name) else {
        return Outlook::Unknown;
    };
    match known_programs::find(container) {
        Some(KnownProgram { never_exits: true, .. }) => {
            return Outlook::GainsNothing("it does not exit when it loses its Lease".to_owned());
        }
        Some(KnownProgram { needs_restart: Some(reason), .. }) => {
            return Outlook::GainsNothing(format!(
                "it needs its restart after an outage: {reason}"
            ));
        }
        Some(KnownProgram { harmless_outside: true, .. }) => return Outlook::RidesOutOutages,
        Some(KnownProgram { name, acts_on: Some(target), .. }) => {
            return Outlook::ActsOutside(format!("it runs {name}, which acts on {target}"));
        }
        _ => {}
    }
    let is_set = |wanted: &str| list(container, "env").iter().any(|it| name(it) == wanted);
    if let Some((variable, target)) = OUTSIDE_VARIABLES.into_iter().find(|it| is_set(it.0)) {
        return Outlook::ActsOutside(format!(
            "it has {variable}, and so probably acts on {target}"
        ));
    }
    if command_line::flag(container, "csi-address").is_some() {
        return Outlook::ActsOutside("it has --csi-address, and so acts on storage".to_owned());
    }
    Outlook::Unknown
}

/// False for a mesh's proxy, and for a well-known helper.
pub(crate) fn could_be_controller(container: &Value) -> bool {
    known_programs::role(container) == Role::Controller
}
