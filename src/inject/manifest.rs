//! Reads manifests as kubectl does, and writes back only the documents that change.

mod workload;

use std::io::{self, Read};

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

pub(crate) use self::workload::TemplateEditor;

/// Ten times the largest object that etcd stores by default.
const MAX_BYTES: usize = 16 << 20;
/// About twice the depth of the largest CRD schemas.
const MAX_DEPTH: usize = 100;
/// Of one YAML document, both as written and with its aliases expanded.
const MAX_NODES: usize = 1_000_000;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error<E> {
    #[error("cannot read it")]
    Read(#[source] io::Error),
    #[error("it is larger than {} MiB; split it", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it is not text; save it as UTF-8")]
    Encoding,
    #[error("line {line}: {problem}")]
    Syntax { line: usize, problem: String },
    #[error("line {line}: {source}")]
    Edit { line: usize, source: E },
}

#[derive(Clone, Copy)]
enum Format {
    Json,
    Yaml,
}

/// Passes each object in `input` to `edit`, and returns the manifest with the changes.
pub(crate) fn edit<E>(
    input: impl Read,
    mut edit: impl FnMut(&mut Value) -> Result<(), E>,
) -> Result<String, Error<E>> {
    let text = read(input)?;
    let (mut output, mut first_line) = (String::new(), 1);
    for (format, document) in documents(&text) {
        let (head, body) = document.split_at(preamble(document));
        let line = first_line + head.matches('\n').count();
        let before = parse(format, document).map_err(|(at, problem)| Error::Syntax {
            line: at.map_or(line, |at| first_line + at.saturating_sub(1)),
            problem,
        })?;
        first_line += document.matches('\n').count();

        let mut after = before.clone();
        edit(&mut after).map_err(|source| Error::Edit { line, source })?;
        if after == before {
            output.push_str(document);
            continue;
        }
        let newline = if body.contains("\r\n") { "\r\n" } else { "\n" };
        output.push_str(head);
        if body.starts_with("---") {
            output.extend(["---", newline]);
        }
        output.push_str(&write(format, &after).replace('\n', newline));
    }
    Ok(output)
}

fn read<E>(input: impl Read) -> Result<String, Error<E>> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(Error::Read)?;
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    // UTF-16 is what a redirection in Windows PowerShell writes.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => {
            char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
        }
        _ => None,
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.filter(|text| !text.contains('\0')).ok_or(Error::Encoding)?;
    // A carriage return by itself ends a line too, and so a comment.
    let lines: Vec<_> = text.split("\r\n").map(|line| line.replace('\r', "\n")).collect();
    let text = lines.join("\r\n");
    // Joining files leaves a byte-order mark at the start of each.
    Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"))
}

/// Cuts `text` into documents, leaving nothing out.
fn documents(text: &str) -> Vec<(Format, &str)> {
    let (format, mut cuts) = match json_ends(text) {
        Some(ends) => (Format::Json, ends),
        None => (Format::Yaml, yaml_starts(text)),
    };
    cuts.insert(0, 0);
    cuts.push(text.len());
    cuts.windows(2).map(|cut| (format, &text[cut[0]..cut[1]])).collect()
}

/// Where each value ends, with the rest of its line, if the text is a series of JSON values.
fn json_ends(text: &str) -> Option<Vec<usize>> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<serde::de::IgnoredAny>();
    let mut ends = Vec::new();
    while let Some(value) = values.next() {
        value.ok()?;
        let rest = text[values.byte_offset()..].trim_start_matches([' ', '\t', '\r']);
        ends.push(text.len() - rest.strip_prefix('\n').unwrap_or(rest).len());
    }
    Some(ends)
}

/// YAML forbids `---` at the start of a line to mean anything else, even inside a scalar.
fn yaml_starts(text: &str) -> Vec<usize> {
    let (mut starts, mut offset, mut in_directives) = (Vec::new(), 0, false);
    for line in text.split_inclusive('\n') {
        // Directives belong to the document whose marker follows them.
        let is_directive = line.starts_with("%YAML ") || line.starts_with("%TAG ");
        let is_marker = after_marker(line).is_some();
        if is_directive || is_marker {
            starts.extend((!in_directives).then_some(offset));
            in_directives = is_directive;
        }
        offset += line.len();
    }
    starts
}

fn after_marker(line: &str) -> Option<&str> {
    line.strip_prefix("---").filter(|rest| rest.chars().next().is_none_or(char::is_whitespace))
}

/// The length of the marker, comments and blank lines at the top of a document.
fn preamble(document: &str) -> usize {
    let says_nothing = |line: &&str| {
        let rest = after_marker(line).unwrap_or(line).trim();
        rest.is_empty() || rest.starts_with('#') || line.starts_with('%')
    };
    document.split_inclusive('\n').take_while(says_nothing).map(str::len).sum()
}

/// An empty document is null. An error comes with its line, if it has one.
fn parse(format: Format, document: &str) -> Result<Value, (Option<usize>, String)> {
    let value: Value = match format {
        _ if preamble(document) == document.len() => Value::Null,
        Format::Json => serde_json::from_str(document)
            .map_err(|error| (Some(error.line()), explain(&error.to_string())))?,
        Format::Yaml => {
            serde_saphyr::from_str_with_options(document, yaml_options()).map_err(|error| {
                (error.location().map(|at| at.line() as usize), explain(&error.to_string()))
            })?
        }
    };
    match value {
        _ if depth(&value) > MAX_DEPTH => Err((None, too_deep())),
        Value::Object(_) | Value::Null => Ok(value),
        _ => Err((None, "this is not a Kubernetes object; pass a manifest".to_owned())),
    }
}

/// Rewords a parser's message, which counts lines from the top of the document and not the file.
/// Limits are told by their text, since both parsers report them in several wrapped forms.
fn explain(message: &str) -> String {
    let cause = message.split(" at line").next().unwrap_or_default();
    let says = |words: [&str; 2]| words.iter().any(|word| cause.contains(word));
    if says(["recursion limit", "budget breached: Depth"]) {
        too_deep()
    } else if says(["budget breached", "alias replay limit"]) {
        format!(
            "the document is too large; keep it to {MAX_NODES} values and {} MiB, with its \
             aliases expanded",
            MAX_BYTES >> 20
        )
    } else {
        format!("{}; correct the syntax", cause.replace(char::is_control, " "))
    }
}

fn too_deep() -> String {
    format!("it is nested more than {MAX_DEPTH} levels deep; flatten it")
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Kubernetes reads YAML 1.1: `0644` is octal, `yes` is true, and the last of two keys counts.
fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        // A manifest may hold Secrets, which must not end up in a pipeline's log.
        with_snippet: false,
        emit_comments: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    }
}

fn write(format: Format, object: &Value) -> String {
    let yaml = || {
        let options = serde_saphyr::ser_options! { folded_wrap_chars: MAX_BYTES };
        let text = serde_saphyr::to_string_with_options(object, options).ok()?;
        (parse(Format::Yaml, &text).ok()? == *object).then_some(text)
    };
    // JSON is YAML too, and has no string that could be read back as something else.
    matches!(format, Format::Yaml).then(yaml).flatten().unwrap_or_else(|| format!("{object:#}\n"))
}
