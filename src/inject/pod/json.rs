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
pub(super) fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

pub(super) fn find_mut<'a>(
    parent: &'a mut Value,
    key: &str,
    wanted: &str,
) -> Option<&'a mut Value> {
    parent.get_mut(key)?.as_array_mut()?.iter_mut().find(|item| name(item) == wanted)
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

/// Checks all that we edit, so that no edit can overwrite something of another type.
pub(super) fn check_shape(pod: &Value) -> Result<(), Error> {
    let expect = |holds: bool, path: &str, expected| {
        holds.then_some(()).ok_or_else(|| Error::Shape { path: path.to_owned(), expected })
    };
    let objects = |value: &Value, path: &str| {
        let valid = value.as_array().is_some_and(|items| items.iter().all(Value::is_object));
        expect(valid || value.is_null(), path, "a list of mappings")
    };
    let (spec, annotations) = (&pod["spec"], &pod["metadata"]["annotations"]);
    expect(annotations.is_object() || annotations.is_null(), "metadata.annotations", "a mapping")?;
    expect(spec.is_object(), "spec", "a mapping")?;
    for key in ["containers", "initContainers", "volumes"] {
        objects(&spec[key], &format!("spec.{key}"))?;
    }
    for (index, container) in list(spec, "containers").iter().enumerate() {
        let path = |key| format!("spec.containers[{index}].{key}");
        for key in ["env", "envFrom", "ports", "volumeMounts"] {
            objects(&container[key], &path(key))?;
        }
        for key in ["command", "args"] {
            expect(container[key].is_array() || container[key].is_null(), &path(key), "a list")?;
        }
    }
    Ok(())
}
