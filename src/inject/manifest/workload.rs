//! Finds the pod template in a Kubernetes object.

use serde_json::Value;

use crate::inject::pod::{self, LABEL};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{object}: {source}")]
    Pod { object: String, source: pod::Error },
    #[error(
        "{object} has {key:?}, to no effect, so its pods would start ungated; put the label \
         {LABEL} and the annotations in the pod's own metadata"
    )]
    Misplaced { object: String, key: String },
}

/// Applies a change to every pod template of the objects that it is given.
pub(crate) struct TemplateEditor<F> {
    change: F,
    refuse_misplaced_keys: bool,
    /// Whether any pod template so far was labelled, or had been injected before.
    pub(crate) found_labelled_pod: bool,
    /// Custom resources with a labelled template. They are not edited, since their schema is unknown.
    pub(crate) skipped: Vec<String>,
    /// About the pod templates that have sidecars after the change.
    pub(crate) warnings: Vec<String>,
}

impl<F: Fn(&Value) -> Result<Value, pod::Error>> TemplateEditor<F> {
    pub(crate) fn new(change: F) -> Self {
        Self {
            change,
            refuse_misplaced_keys: false,
            found_labelled_pod: false,
            skipped: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// Makes it an error to have a writegate label or annotation where it has no effect.
    pub(crate) fn refuse_misplaced_keys(self) -> Self {
        Self { refuse_misplaced_keys: true, ..self }
    }

    pub(crate) fn edit(&mut self, object: &mut Value) -> Result<(), Error> {
        self.edit_with_default_type(object, "", "")
    }

    /// The defaults are for the items of a list such as a `DeploymentList`, in which the apiserver
    /// leaves out `apiVersion` and `kind`.
    fn edit_with_default_type(
        &mut self,
        object: &mut Value,
        default_api_version: &str,
        default_kind: &str,
    ) -> Result<(), Error> {
        let api_version = object["apiVersion"].as_str().unwrap_or(default_api_version).to_owned();
        let kind = object["kind"].as_str().unwrap_or(default_kind).to_owned();
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(Value::Array(items)) = object.get_mut("items")
        {
            for item in items {
                self.edit_with_default_type(item, &api_version, item_kind)?;
            }
            return Ok(());
        }

        let title = title(&kind, object);
        let Some(path) = template_path(&api_version, &kind) else {
            if object["spec"]["template"]["metadata"]["labels"].get(LABEL).is_some() {
                self.skipped.push(title);
            }
            return Ok(());
        };
        let template = object.pointer(path).unwrap_or(&Value::Null);
        self.found_labelled_pod |= pod::is_labelled_or_injected(template);
        if self.refuse_misplaced_keys
            && let Some(key) = misplaced_key(object, template)
        {
            return Err(Error::Misplaced { object: title, key: key.to_owned() });
        }
        if let Some(template) = object.pointer_mut(path) {
            let changed = (self.change)(template);
            *template = changed.map_err(|source| Error::Pod { object: title.clone(), source })?;
            let warnings = pod::warnings(template).into_iter();
            self.warnings.extend(warnings.map(|warning| format!("{title}: {warning}")));
        }
        Ok(())
    }
}

/// The JSON pointer to the pod template of a built-in kind.
fn template_path(api_version: &str, kind: &str) -> Option<&'static str> {
    // A custom resource's group always has a dot in its name. The groups of these kinds have none.
    if api_version.contains('.') {
        return None;
    }
    match kind {
        "Pod" => Some(""),
        "PodTemplate" => Some("/template"),
        "CronJob" => Some("/spec/jobTemplate/spec/template"),
        "DaemonSet"
        | "Deployment"
        | "Job"
        | "ReplicaSet"
        | "ReplicationController"
        | "StatefulSet" => Some("/spec/template"),
        _ => None,
    }
}

/// How messages refer to an object: `Deployment "operator"`.
fn title(kind: &str, object: &Value) -> String {
    let field = |key| object["metadata"][key].as_str().unwrap_or_default();
    let name = [field("name"), field("generateName")].concat();
    format!("{} {name:?}", kind.escape_debug())
}

/// Finds a writegate label or annotation that has no effect, because the pod template lacks the
/// label or because the key is on the workload alone.
fn misplaced_key<'a>(workload: &'a Value, template: &'a Value) -> Option<&'a str> {
    let on_template = writegate_keys(template);
    let on_workload = writegate_keys(workload);
    if pod::is_labelled_or_injected(template) {
        on_workload.into_iter().find(|key| !on_template.contains(key))
    } else {
        on_template.into_iter().chain(on_workload).next()
    }
}

fn writegate_keys(object: &Value) -> Vec<&str> {
    let mut keys = Vec::new();
    for field in ["labels", "annotations"] {
        if let Some(entries) = object["metadata"][field].as_object() {
            keys.extend(entries.keys().map(String::as_str));
        }
    }
    keys.retain(|key| pod::is_writegate_key(key));
    keys
}
