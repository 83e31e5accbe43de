//! Reads a manifest that is a series of JSON values.

use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value};

use super::{
    document::Document,
    error::{Error, MAX_DEPTH, Problem},
};

/// Checks the syntax of `manifest`, and returns the byte offset at which each value ends. The blank
/// rest of a value's last line counts as part of it.
pub(super) fn document_ends(manifest: &str) -> serde_json::Result<Vec<usize>> {
    let mut values = Deserializer::from_str(manifest).into_iter::<IgnoredAny>();
    let mut ends = Vec::new();
    while let Some(value) = values.next() {
        value?;
        let rest = manifest[values.byte_offset()..].trim_start_matches([' ', '\t', '\r']);
        let rest = rest.strip_prefix('\n').unwrap_or(rest);
        ends.push(manifest.len() - rest.len());
    }
    Ok(ends)
}

/// Parses a document whose syntax [`document_ends`] has checked. A number that is out of range, or
/// half of a surrogate pair, is found only now.
pub(super) fn parse<E>(document: &Document) -> Result<Value, Error<E>> {
    let line = document.first_body_line();
    // serde_json has a depth limit too, but reports it as it does any syntax error.
    if depth(document.body()) > MAX_DEPTH {
        return Err(Problem::TooDeep.at(line));
    }
    serde_json::from_str(document.body()).map_err(|error| Problem::JsonValue(error).at(line))
}

/// How deeply the brackets of valid JSON are nested.
fn depth(json: &str) -> usize {
    let mut deepest = 0;
    let mut current: usize = 0;
    let mut in_string = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            // Skip the escaped character, which may be a quote.
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'{' | b'[' if !in_string => current += 1,
            b'}' | b']' if !in_string => current = current.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(current);
    }
    deepest
}
