//! What a pod's spec shows of how a controller in it would fare with the label alone.

use serde_json::Value;

use super::{
    command_line,
    json::{list, name},
    known_programs::{self, Role},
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
    /// The program is known to act outside the cluster. With the evidence, as a clause.
    ActsOutside(String),
    /// Its flags or variables suggest that it acts outside the cluster. With the evidence, as a clause.
    SeemsToActOutside(String),
    Unknown,
}

/// `container_name` is known to hold an election.
pub(crate) fn outlook(pod: &Value, container_name: &str) -> Outlook {
    let mut containers = list(&pod["spec"], "containers").iter();
    let Some(container) = containers.find(|it| name(it) == container_name) else {
        return Outlook::Unknown;
    };
    let by_signs =
        sign_of_outside_effects(container).map_or(Outlook::Unknown, Outlook::SeemsToActOutside);
    let Some(program) = known_programs::find(container) else { return by_signs };
    if program.never_exits {
        return Outlook::GainsNothing("it does not exit when it loses its Lease".to_owned());
    }
    if let Some(reason) = &program.needs_restart {
        return Outlook::GainsNothing(format!("it needs its restart after an outage: {reason}"));
    }
    if program.is_harmless_in(container) {
        return Outlook::RidesOutOutages;
    }
    let known_effect = |target| format!("it runs {}, which acts on {target}", program.name);
    match program.acts_on.as_ref().map(known_effect).map_or(by_signs, Outlook::ActsOutside) {
        Outlook::ActsOutside(effect) | Outlook::SeemsToActOutside(effect)
            if program.serves_traffic =>
        {
            Outlook::GainsNothing(format!("{effect}, and it would serve no requests while frozen"))
        }
        outlook => outlook,
    }
}

/// The evidence, as a clause.
fn sign_of_outside_effects(container: &Value) -> Option<String> {
    let is_set = |wanted: &str| list(container, "env").iter().any(|it| name(it) == wanted);
    if let Some((variable, target)) = OUTSIDE_VARIABLES.into_iter().find(|it| is_set(it.0)) {
        Some(format!("it has {variable}, and so probably acts on {target}"))
    } else if known_programs::has_cloud_provider(container) {
        Some("it has --cloud-provider, and so acts on a cloud".to_owned())
    } else {
        let address = command_line::flag(container, "csi-address");
        address.map(|_| "it has --csi-address, and so acts on storage".to_owned())
    }
}

/// False for a mesh's proxy, and for a well-known helper.
pub(crate) fn could_be_controller(container: &Value) -> bool {
    known_programs::role(container) == Role::Controller
}
