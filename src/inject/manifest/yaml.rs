//! Reads and writes YAML as Kubernetes understands it.

use serde_json::Value;
use serde_saphyr::{
    DefaultMessageFormatter, DuplicateKeyPolicy, Error as YamlError, ExternalMessageSource,
    MergeKeyPolicy, MessageFormatter, budget::BudgetBreach, granit_parser::ErrorKind,
};

use super::{
    document::{Document, strip_marker},
    error::{Error, MAX_BYTES, MAX_DEPTH, MAX_NODES, Problem},
    merge_keys::Merged,
};

/// The byte offset of each document's `---`, or of the directives before it. No parser is needed:
/// at the start of a line, YAML allows `---` no other meaning, even inside a scalar.
pub(super) fn document_starts(manifest: &str) -> Vec<usize> {
    let mut starts = Vec::new();
    let mut offset = 0;
    let mut follows_directive = false;
    for line in manifest.split_inclusive('\n') {
        let is_directive = line.starts_with("%YAML ") || line.starts_with("%TAG ");
        if is_directive || strip_marker(line).is_some() {
            if !follows_directive {
                starts.push(offset);
            }
            follows_directive = is_directive;
        }
        offset += line.len();
    }
    starts
}

pub(super) fn parse<E>(document: &Document) -> Result<Value, Error<E>> {
    let value = from_str(document.text).map_err(|error| {
        let line = match error.location() {
            // The parser counts from 1 at the top of the document.
            Some(location) => document.first_line + (location.line() as usize).saturating_sub(1),
            None => document.first_body_line(),
        };
        classify(&error).at(line)
    })?;
    // Expanding aliases can make a value deeper than its text.
    if depth(&value) > MAX_DEPTH {
        return Err(Problem::TooDeep.at(document.first_body_line()));
    }
    Ok(value)
}

pub(super) fn write(object: &Value) -> Result<String, Problem> {
    let never_fold_lines = serde_saphyr::ser_options! { folded_wrap_chars: MAX_BYTES };
    let text = serde_saphyr::to_string_with_options(object, never_fold_lines)
        .map_err(|_| Problem::NotWritable)?;
    // A string that lacked its quotes could be read as a number or a boolean, so read it all back.
    let read_back = from_str(&text).map_err(|error| match classify(&error) {
        Problem::TooLarge => Problem::TooLarge,
        _ => Problem::NotWritable,
    })?;
    if read_back != *object {
        return Err(Problem::NotWritable);
    }
    Ok(text)
}

/// Kubernetes reads YAML 1.1: `0644` is octal, `yes` is true, and the last of two keys counts.
fn from_str(text: &str) -> Result<Value, YamlError> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        // Errors end up in logs, so they must not quote a manifest, which may hold Secrets.
        with_snippet: false,
        emit_comments: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_with_options(text, options).map(|Merged(value)| value)
}

/// Tells a document that exceeds a limit from one with a syntax error.
fn classify(error: &YamlError) -> Problem {
    match error {
        YamlError::AliasError { error, .. } => classify(error),
        YamlError::Budget { breach: BudgetBreach::Depth { .. }, .. } => Problem::TooDeep,
        YamlError::ExternalMessage { source, .. } if is_recursion_limit(source) => Problem::TooDeep,
        YamlError::Budget { .. } | YamlError::AliasReplayLimitExceeded { .. } => Problem::TooLarge,
        _ => {
            // Unlike `Display`, this leaves out the line, which the parser counts by document.
            let message = DefaultMessageFormatter.format_message(error);
            Problem::YamlSyntax(message.replace(char::is_control, " "))
        }
    }
}

fn is_recursion_limit(source: &ExternalMessageSource) -> bool {
    let ExternalMessageSource::Parser(error) = source else { return false };
    matches!(error.kind(), ErrorKind::RecursionLimitExceeded)
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
