//! Finds the pods in a Kubernetes object.

use serde_json::Value;

use crate::inject::pod::{self, LABEL, is_writegate_key};

/// Where kinds keep their pod template.
const TEMPLATES: [(&str, &[&str]); 4] = [
    ("", &["Pod"]),
    ("/template", &["PodTemplate"]),
    ("/spec/jobTemplate/spec/template", &["CronJob"]),
    (
        "/spec/template",
        &["DaemonSet", "Deployment", "Job", "ReplicaSet", "ReplicationController", "StatefulSet"],
    ),
];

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
pub(crate) struct Editor<F> {
    change: F,
    /// Whether to refuse an opt-in that would have no effect.
    strict: bool,
    /// How many labelled pod templates it has met.
    pub(crate) labelled: usize,
    /// Custom resources with a labelled template, whose meaning we cannot know.
    pub(crate) skipped: Vec<String>,
}

impl<F: Fn(&Value) -> Result<Value, pod::Error>> Editor<F> {
    pub(crate) fn new(change: F) -> Self {
        Self { change, strict: false, labelled: 0, skipped: Vec::new() }
    }

    pub(crate) fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    pub(crate) fn edit(&mut self, object: &mut Value) -> Result<(), Error> {
        self.edit_as(object, "", "")
    }

    /// The apiserver leaves the type off the items of a list, such as a `DeploymentList`.
    fn edit_as(&mut self, object: &mut Value, version: &str, kind: &str) -> Result<(), Error> {
        let own = |key, otherwise: &str| object[key].as_str().unwrap_or(otherwise).to_owned();
        let (version, kind) = (own("apiVersion", version), own("kind", kind));
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(Value::Array(items)) = object.get_mut("items")
        {
            return items.iter_mut().try_for_each(|item| self.edit_as(item, &version, item_kind));
        }

        let metadata = &object["metadata"];
        let title =
            ["name", "generateName"].map(|key| metadata[key].as_str().unwrap_or_default()).concat();
        let title = format!("{} {title:?}", kind.escape_debug());
        let has_label = |pod: &Value| pod["metadata"]["labels"].get(LABEL).is_some();
        // Only the groups of custom resources have a dot in their name.
        let known = TEMPLATES.iter().find(|(_, kinds)| kinds.contains(&&*kind));
        let Some((path, _)) = known.filter(|_| !version.contains('.')) else {
            if object.pointer("/spec/template").is_some_and(has_label) {
                self.skipped.push(title);
            }
            return Ok(());
        };

        let pod = object.pointer(path).unwrap_or(&Value::Null);
        let opts_in = has_label(pod) || pod::is_injected(pod);
        self.labelled += usize::from(opts_in);
        let has_effect = |key: &String| opts_in && writegate_keys(pod).any(|own| own == key);
        if self.strict
            && let Some(key) =
                writegate_keys(pod).chain(writegate_keys(object)).find(|key| !has_effect(key))
        {
            return Err(Error::Misplaced { object: title, key: key.clone() });
        }
        if let Some(pod) = object.pointer_mut(path) {
            *pod = (self.change)(pod).map_err(|source| Error::Pod { object: title, source })?;
        }
        Ok(())
    }
}

fn writegate_keys(object: &Value) -> impl Iterator<Item = &String> {
    let maps = ["labels", "annotations"].map(|key| object["metadata"][key].as_object());
    maps.into_iter().flatten().flat_map(|map| map.keys()).filter(|key| is_writegate_key(key))
}
