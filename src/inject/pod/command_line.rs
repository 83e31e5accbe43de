//! Finds and rewrites `--kubeconfig` in a container's command line.

use serde_json::Value;

use super::json::{list, text};

const KEYS: [&str; 2] = ["command", "args"];

/// Go's flag package takes one dash as well as two.
fn is_flag(word: &str, name: &str) -> bool {
    word.strip_prefix("--").or_else(|| word.strip_prefix('-')) == Some(name)
}

/// A container's `command`, then its `args`.
pub(super) fn words(container: &Value) -> impl Iterator<Item = &str> {
    KEYS.iter().flat_map(|key| list(container, key)).map(|word| word.as_str().unwrap_or_default())
}

/// Every value that is not empty of the flag `name`, each with the index of the word that it ends.
fn find<'a>(container: &'a Value, name: &str) -> Vec<(usize, &'a str)> {
    let mut previous = "";
    let values = words(container).enumerate().filter_map(|(index, word)| {
        if is_flag(std::mem::replace(&mut previous, word), name) {
            return Some((index, word));
        }
        let (flag, value) = word.split_once('=')?;
        is_flag(flag, name).then_some((index, value))
    });
    values.filter(|(_, value)| !value.is_empty()).collect()
}

/// The value of the flag `name` that counts, which is the last.
pub(super) fn flag<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    find(container, name).pop().map(|(_, value)| value)
}

/// Whether a script, a variable or `env` names a kubeconfig, where it cannot be rewritten safely.
pub(super) fn is_in_script(container: &Value) -> bool {
    let is_assignment = |word: &str| word.starts_with("KUBECONFIG=");
    let names_one = |script: &str| {
        script.split(|c: char| c.is_whitespace() || "\"';(".contains(c)).any(|word| {
            is_assignment(word) || is_flag(word.split('=').next().unwrap_or_default(), "kubeconfig")
        })
    };
    let scripts = words(container).filter(|word| word.contains(char::is_whitespace));
    let variables = list(container, "env").iter().map(|variable| text(variable, "value"));
    words(container).any(is_assignment) || scripts.chain(variables).any(names_one)
}

/// Offers each `--kubeconfig` to `replace`.
pub(super) fn rewrite(container: &mut Value, mut replace: impl FnMut(&str) -> Option<String>) {
    let edits: Vec<_> = (find(container, "kubeconfig").into_iter())
        .filter_map(|(index, value)| Some((index, value.len(), replace(value)?)))
        .collect();
    let commands = list(container, "command").len();
    for (index, length, value) in edits {
        let path = match index.checked_sub(commands) {
            None => format!("/command/{index}"),
            Some(index) => format!("/args/{index}"),
        };
        if let Some(Value::String(word)) = container.pointer_mut(&path) {
            word.replace_range(word.len() - length.., &value);
        }
    }
}
