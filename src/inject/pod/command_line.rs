//! Finds flags in a container's command line, and rewrites `--kubeconfig`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::json::{list, text};
use crate::k8s::flags;

pub(super) const ELECTION_FLAGS: [&str; 3] =
    ["leader-elect", "leader-election", "enable-leader-election"];

/// A container's `command`, then its `args`.
pub(super) fn words(container: &Value) -> impl Iterator<Item = &str> {
    let words = list(container, "command").iter().chain(list(container, "args"));
    words.map(|word| word.as_str().unwrap_or_default())
}

/// The value of the flag `name`. If the flag is repeated, the last value counts.
pub(super) fn flag<'a>(container: &'a Value, name: &str) -> Option<&'a str> {
    flags::values(words(container), name).last().map(|found| found.value)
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

/// Whether it has one of [`ELECTION_FLAGS`], with no value or with `true`.
pub(crate) fn switches_election_on(container: &Value) -> bool {
    let mut flags = words(container).filter(|word| word.starts_with('-'));
    flags.any(|flag| {
        ELECTION_FLAGS.contains(&flag.trim_start_matches('-').trim_end_matches("=true"))
    })
}

/// Whether a kubeconfig is named where it cannot be rewritten safely: in a shell script, in the
/// value of an environment variable, or in an argument of `env`.
pub(super) fn names_kubeconfig_indirectly(container: &Value) -> bool {
    let mut variables = list(container, "env").iter().map(|variable| text(variable, "value"));
    words(container).any(flags::hides_kubeconfig) || variables.any(flags::script_names_kubeconfig)
}

/// Passes the value of each `--kubeconfig` to `replace`, which returns a new one or `None`.
pub(super) fn rewrite_kubeconfigs(
    container: &mut Value,
    mut replace: impl FnMut(&str) -> Option<String>,
) {
    let original = container.clone();
    for found in flags::values(words(&original), "kubeconfig") {
        if let Some(new_value) = replace(found.value)
            && let Some(Value::String(word)) = word_mut(container, found.word_index)
        {
            *word = found.replace_in(word, &new_value);
        }
    }
}

fn word_mut(container: &mut Value, index: usize) -> Option<&mut Value> {
    let command_length = list(container, "command").len();
    if index < command_length {
        container.get_mut("command")?.get_mut(index)
    } else {
        container.get_mut("args")?.get_mut(index - command_length)
    }
}
