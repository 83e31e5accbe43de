//! Finds a flag among a program's arguments, as Go's flag libraries do.

pub(crate) struct FlagValue<'a> {
    /// Which of the words ends with the value.
    pub(crate) word_index: usize,
    pub(crate) value: &'a str,
}

impl FlagValue<'_> {
    /// `word`, which ends with this value, with `new_value` in its place.
    pub(crate) fn replace_in(&self, word: &str, new_value: &str) -> String {
        format!("{}{new_value}", word.strip_suffix(self.value).unwrap_or(word))
    }
}

/// The non-empty values of the flag `name`, written as `--name value` or as `--name=value`.
pub(crate) fn values<'a>(words: impl Iterator<Item = &'a str>, name: &str) -> Vec<FlagValue<'a>> {
    let mut values = Vec::new();
    let mut previous = "";
    for (word_index, word) in words.enumerate() {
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

/// Whether `word` names a kubeconfig where it cannot be rewritten safely: it is a shell script that
/// names one, or an argument of `env` that sets `KUBECONFIG`.
pub(crate) fn hides_kubeconfig(word: &str) -> bool {
    let is_script = word.contains(char::is_whitespace);
    assigns_kubeconfig(word) || (is_script && script_names_kubeconfig(word))
}

pub(crate) fn script_names_kubeconfig(script: &str) -> bool {
    let is_separator = |c: char| c.is_whitespace() || matches!(c, '"' | '\'' | ';' | '(');
    script.split(is_separator).any(|word| {
        let flag = word.split('=').next().unwrap_or(word);
        assigns_kubeconfig(word) || is_flag(flag, "kubeconfig")
    })
}

/// Whether `word` is `--name` or `-name`. Go's flag package accepts both.
fn is_flag(word: &str, name: &str) -> bool {
    word.strip_prefix("--").or_else(|| word.strip_prefix('-')) == Some(name)
}

fn assigns_kubeconfig(word: &str) -> bool {
    word.starts_with("KUBECONFIG=")
}
