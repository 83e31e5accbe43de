//! Finds flags in a container's command line, and rewrites `--kubeconfig`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::json::{list, text};

/// A container's `command`, then its `args`.
pub(super) fn words(container: &Value) -> impl Iterator<Item = &str> {
    let words = list(container, "command").iter().chain(list(container, "args"));
    words.map(|word| word.as_str().unwrap_or_default())
}

/// The value of the flag `name`. If the flag is repeated, the last value counts.
pub(super) fn flag<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    flag_values(container, name).last().map(|found| found.value)
}

/// Each flag that seems to have a value, also in a shell script, by its name without the dashes.
pub(super) fn flags(container: &Value) -> BTreeMap<&str, &str> {
    let all_words = || words(container).flat_map(str::split_whitespace);
    let following = all_words().skip(1).chain([""]);
    let mut flags = BTreeMap::new();
    for (word, next) in all_words().zip(following).filter(|(word, _)| word.starts_with('-')) {
        let (flag, value) = word.split_once('=').unwrap_or((word, next));
        let is_name = flag.bytes().all(|byte| byte.is_ascii_graphic());
        if is_name && !value.is_empty() && !value.starts_with('-') {
            flags.insert(flag.trim_start_matches('-'), value);
        }
    }
    flags
}

/// Whether a kubeconfig is named where it cannot be rewritten safely: in a shell script, in the
/// value of an environment variable, or in an argument of `env`.
pub(super) fn names_kubeconfig_indirectly(container: &Value) -> bool {
    let mut scripts = words(container).filter(|word| word.contains(char::is_whitespace));
    let mut variables = list(container, "env").iter().map(|variable| text(variable, "value"));
    words(container).any(assigns_kubeconfig)
        || scripts.any(script_names_kubeconfig)
        || variables.any(script_names_kubeconfig)
}

/// Passes the value of each `--kubeconfig` to `replace`, which returns a new one or `None`.
pub(super) fn rewrite_kubeconfigs(
    container: &mut Value,
    mut replace: impl FnMut(&str) -> Option<String>,
) {
    let original = container.clone();
    for FlagValue { word_index, value } in flag_values(&original, "kubeconfig") {
        if let Some(new_value) = replace(value)
            && let Some(Value::String(word)) = word_mut(container, word_index)
        {
            word.truncate(word.len() - value.len());
            word.push_str(&new_value);
        }
    }
}

struct FlagValue<'a> {
    /// Which of the [`words`] ends with the value.
    word_index: usize,
    value: &'a str,
}

/// The non-empty values of the flag `name`, written as `--name value` or as `--name=value`.
fn flag_values<'a>(container: &'a Value, name: &str) -> Vec<FlagValue<'a>> {
    let mut values = Vec::new();
    let mut previous = "";
    for (word_index, word) in words(container).enumerate() {
        if is_flag(previous, name) {
            values.push(FlagValue { word_index, value: word });
        } else if let Some((flag, value)) = word.split_once('=')
            && is_flag(flag, name)
        {
            values.push(FlagValue { word_index, value });
        }
        previous = word;
    }
    values.retain(|found| !found.value.is_empty());
    values
}

/// Whether `word` is `--name` or `-name`. Go's flag package accepts both.
fn is_flag(word: &str, name: &str) -> bool {
    word.strip_prefix("--").or_else(|| word.strip_prefix('-')) == Some(name)
}

fn word_mut(container: &mut Value, index: usize) -> Option<&mut Value> {
    let command_length = list(container, "command").len();
    if index < command_length {
        container.get_mut("command")?.get_mut(index)
    } else {
        container.get_mut("args")?.get_mut(index - command_length)
    }
}

fn assigns_kubeconfig(word: &str) -> bool {
    word.starts_with("KUBECONFIG=")
}

fn script_names_kubeconfig(script: &str) -> bool {
    let is_separator = |c: char| c.is_whitespace() || matches!(c, '"' | '\'' | ';' | '(');
    script.split(is_separator).any(|word| {
        let flag = word.split('=').next().unwrap_or(word);
        assigns_kubeconfig(word) || is_flag(flag, "kubeconfig")
    })
}
