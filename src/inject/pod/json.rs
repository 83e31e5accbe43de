//! Reads and edits a pod as plain JSON.

use serde_json::Value;

use super::error::Error;

/// The list under `key`; an absent one is empty.
pub(super) fn list<'a>(parent: &'a Value, key: &str) -> &'a [Value] {
    parent[key].as_array().map_or(&[], Vec::as_slice)
}

/// The string under `key`; an absent one is empty.
pub(super) fn text<'a>(parent: &'a Value, key: &str) -> &'a str {
    parent[key].as_str().unwrap_or_default()
}

pub(super) fn name(item: &Value) -> &str {
    text(item, "name")
}

/// A string, or the text of a boolean or number that its author forgot to quote.
pub(super) fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The item named `wanted` in the list under `key`.
pub(super) fn find_mut<'a>(
    parent: &'a mut Value,
    key: &str,
    wanted: &str,
) -> Option<&'a mut Value> {
    parent.get_mut(key)?.as_array_mut()?.iter_mut().find(|item| name(item) == wanted)
}

/// Whether the list under `key` has an item named `wanted`.
pub(super) fn has_item(parent: &Value, key: &str, wanted: &str) -> bool {
    list(parent, key).iter().any(|item| name(item) == wanted)
}

/// Removes the item named `unwanted` from the list under `key`.
pub(super) fn remove_item(parent: &mut Value, key: &str, unwanted: &str) {
    edit_list(parent, key, |items| items.retain(|item| name(item) != unwanted));
}

/// Edits the list under `key`, which is created if need be and removed if it ends up empty.
pub(super) fn edit_list(parent: &mut Value, key: &str, edit: impl FnOnce(&mut Vec<Value>)) {
    let Some(parent) = parent.as_object_mut() else { return };
    let mut items = match parent.get_mut(key).map(Value::take) {
        Some(Value::Array(items)) => items,
        _ => Vec::new(),
    };
    edit(&mut items);
    if items.is_empty() {
        parent.shift_remove(key);
    } else {
        parent.insert(key.to_owned(), items.into());
    }
}

/// Checks the type of each field that the injection edits, so that no edit can discard a value
/// which has the wrong type.
pub(super) fn check_shape(pod: &Value) -> Result<(), Error> {
    let annotations = &pod["metadata"]["annotations"];
    if !annotations.is_object() && !annotations.is_null() {
        return Err(Error::Shape {
            path: "metadata.annotations".to_owned(),
            expected: "a mapping",
        });
    }
    let spec = &pod["spec"];
    if !spec.is_object() {
        return Err(Error::Shape { path: "spec".to_owned(), expected: "a mapping" });
    }
    for key in ["containers", "initContainers", "volumes"] {
        check_list_of_mappings(&spec[key], format!("spec.{key}"))?;
    }
    for (index, container) in list(spec, "containers").iter().enumerate() {
        let path = |key| format!("spec.containers[{index}].{key}");
        for key in ["env", "envFrom", "ports", "volumeMounts"] {
            check_list_of_mappings(&container[key], path(key))?;
        }
        for key in ["command", "args"] {
            if !container[key].is_array() && !container[key].is_null() {
                return Err(Error::Shape { path: path(key), expected: "a list" });
            }
        }
    }
    Ok(())
}

fn check_list_of_mappings(value: &Value, path: String) -> Result<(), Error> {
    match value {
        Value::Null => Ok(()),
        Value::Array(items) if items.iter().all(Value::is_object) => Ok(()),
        _ => Err(Error::Shape { path, expected: "a list of mappings" }),
    }
}
