//! Recognises well-known programs by their image. `known_programs.yaml` describes the fields.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use super::{
    command_line,
    json::{name, text},
};

static PROGRAMS: LazyLock<Vec<KnownProgram>> = LazyLock::new(|| {
    serde_saphyr::from_str(include_str!("known_programs.yaml")).expect("a test parses this file")
});

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct KnownProgram {
    pub(super) name: String,
    images: Vec<String>,
    #[serde(default)]
    containers: Vec<String>,
    #[serde(default)]
    role: Role,
    pub(super) refuse: Option<String>,
    pub(super) acts_on: Option<String>,
    #[serde(default)]
    harmless_outside: bool,
    #[serde(default)]
    pub(super) never_exits: bool,
    pub(super) needs_restart: Option<String>,
    #[serde(default)]
    pub(super) copies_address: bool,
    pub(super) copies_ca: Option<String>,
    pub(super) gains_nothing: Option<String>,
    #[serde(default)]
    pub(super) serves_traffic: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Role {
    #[default]
    Controller,
    Mesh,
    Helper,
}

impl KnownProgram {
    /// Whether it only reads outside the cluster, with the flags that `container` gives it.
    pub(super) fn is_harmless_in(&self, container: &Value) -> bool {
        // kube-scheduler's --config may name an extender, which binds pods with its own credentials.
        let has_config_file = command_line::flags(container).contains_key("config");
        // Until Kubernetes 1.31, kube-controller-manager could run a cloud's controllers.
        self.harmless_outside && !has_config_file && !has_cloud_provider(container)
    }
}

pub(super) fn has_cloud_provider(container: &Value) -> bool {
    let flags = command_line::flags(container);
    let provider = flags.get("cloud-provider").copied().unwrap_or_default();
    // In a shell script, the value may have quotes.
    !matches!(provider.trim_matches(['"', '\'']), "" | "external")
}

pub(super) fn find(container: &Value) -> Option<&'static KnownProgram> {
    let repository = repository(container);
    let is_image = |ending: &String| {
        let rest = repository.strip_suffix(ending.as_str());
        rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('/'))
    };
    PROGRAMS.iter().find(|program| {
        program.images.iter().any(is_image)
            || program.containers.iter().any(|c| c == name(container))
    })
}

/// Any container that we do not know could be a controller.
pub(super) fn role(container: &Value) -> Role {
    find(container).map_or(Role::Controller, |program| program.role)
}

/// The container's image, without its tag and digest.
pub(super) fn repository(container: &Value) -> &str {
    let image = text(container, "image");
    let image = image.split_once('@').map_or(image, |(named, _digest)| named);
    match image.rsplit_once(':') {
        // A colon before the last slash is that of the registry's port.
        Some((repository, tag)) if !tag.contains('/') => repository,
        _ => image,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_is_recognised_in_any_registry_and_only_by_whole_names() {
        let found = |image| find(&json!({"image": image})).map(|program| program.name.as_str());
        for image in ["kube-vip", "mirror:5000/a/kube-vip", "a/kube-vip:v1@sha256:00"] {
            assert_eq!(found(image), Some("kube-vip"));
        }
        for image in ["my-kube-vip", "kube-vip/kube-vip-cloud-provider:1", "a:kube-vip", ""] {
            assert_eq!(found(image), None);
        }
    }

    /// Each has the `image` of a controller, and the `annotation` with which it has passed.
    fn certification_results() -> Vec<Value> {
        let results = include_str!("../../../tests/pods/certification/results.json");
        serde_json::from_str::<serde_json::Map<_, _>>(results).unwrap().into_values().collect()
    }

    fn is_certified(program: &KnownProgram) -> bool {
        certification_results().iter().filter_map(find).any(|found| found.name == program.name)
    }

    #[test]
    fn the_controllers_that_were_certified_frozen_are_those_known_to_act_outside() {
        for result in certification_results() {
            let was_frozen = result["annotation"].to_string().contains("writegate.io/freeze");
            let acts_outside = find(&result).is_some_and(|program| program.acts_on.is_some());
            assert_eq!(acts_outside, was_frozen, "{}", result["image"]);
        }
    }

    fn recipe(program: &KnownProgram) -> String {
        let mut notes = Vec::new();
        if program.role != Role::Controller {
            notes.push("Gets no sidecar".to_owned());
        }
        notes.extend(program.refuse.iter().map(|why| format!("**Refused**: {why}")));
        notes.extend(program.gains_nothing.iter().map(|why| format!("Gains nothing: {why}")));
        notes.extend(
            program
                .acts_on
                .iter()
                .map(|what| format!("Recovery is off unless it is frozen: it acts on {what}")),
        );
        notes.extend(
            program.copies_ca.iter().map(|it| format!("Keeps the cluster's CA; set `{it}`")),
        );
        if program.never_exits {
            notes.push("Recovery is off: it never exits in an outage".to_owned());
        }
        if let Some(why) = &program.needs_restart {
            notes.push(format!("Recovery is off, and do not freeze it: {why}"));
        }
        if notes.is_empty() {
            let unless =
                if program.harmless_outside { "" } else { ", unless it connects elsewhere" };
            let rides = if is_certified(program) { "Rides" } else { "Should ride" };
            notes.push(format!("{rides} out outages{unless}"));
        }
        if program.copies_address {
            notes.push("Keeps the cluster's address".to_owned());
        }
        notes.join(". ")
    }

    #[test]
    fn the_manual_has_the_table_of_this_data() {
        const HEADER: &str = "| Program | Image | With the label alone | Serves traffic | Run |\n";
        let mut table = format!("{HEADER}|---|---|---|---|---|\n");
        for program in PROGRAMS.iter() {
            let (name, images) = (&program.name, program.images.join("`, `"));
            let serves = if program.serves_traffic { "yes" } else { "" };
            let run = if is_certified(program) { "certified" } else { "not run" };
            table += &format!("| {name} | `{images}` | {} | {serves} | {run} |\n", recipe(program));
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/controllers.md");
        let page = std::fs::read_to_string(path).unwrap();
        let (text, written) = page.split_at(page.find(HEADER).unwrap());
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return std::fs::write(path, format!("{text}{table}")).unwrap();
        }
        assert_eq!(written, table, "run: UPDATE_DOCS=1 cargo test --lib known_programs");
    }
}
