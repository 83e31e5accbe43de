//! Edits the objects in a manifest, and writes back only the documents that change.

mod document;
mod error;
mod json;
mod merge_keys;
#[cfg(test)]
mod tests;
mod workload;
mod yaml;

use std::io::Read;

use serde_json::Value;

use self::{
    document::Document,
    error::{MAX_BYTES, Problem},
};
pub(crate) use self::{error::Error, workload::TemplateEditor};

/// Passes each object in `input` to `edit`, and returns the manifest with the changes.
pub(crate) fn edit<E>(
    input: impl Read,
    mut edit: impl FnMut(&mut Value) -> Result<(), E>,
) -> Result<String, Error<E>> {
    let text = normalize_lines(&read_text(input)?);
    let format = Format::of(&text);
    let mut output = String::new();
    for document in format.split(&text)? {
        let line = document.first_body_line();
        let original = format.parse(&document)?;
        let mut edited = original.clone();
        edit(&mut edited).map_err(|source| Error::Edit { line, source })?;
        if edited == original {
            output.push_str(document.text);
        } else {
            let body = format.write(&edited).map_err(|problem| problem.at(line))?;
            output.push_str(&document.with_body(&body));
        }
    }
    Ok(output)
}

/// Reads UTF-8, or the UTF-16 with a byte-order mark that Windows PowerShell writes.
fn read_text<E>(input: impl Read) -> Result<String, Error<E>> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(Error::Read)?;
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err(Error::Encoding(encoding.name()));
    }
    // Neither JSON nor YAML allows a NUL.
    if text.contains('\0') {
        return Err(Error::Nul);
    }
    Ok(text.into_owned())
}

/// Rewrites two things that YAML allows, so that the rest of this module can split lines at `\n`
/// and look at their first character: a lone `\r` as a line break, and a byte-order mark before
/// each document, which is what joining files with `cat` leaves.
fn normalize_lines(text: &str) -> String {
    let between_crlfs: Vec<_> = text.split("\r\n").map(|part| part.replace('\r', "\n")).collect();
    let text = between_crlfs.join("\r\n");
    text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n")
}

#[derive(Clone, Copy)]
enum Format {
    Json,
    Yaml,
}

impl Format {
    /// Chooses the format of a whole manifest, before any of it is parsed.
    ///
    /// As for kubectl, a manifest that begins with `{` is JSON. YAML in flow style begins so too,
    /// and is recognised by what JSON cannot have: an unquoted first key, or a line that is a
    /// comment or a document marker.
    fn of(text: &str) -> Self {
        let Some(after_brace) = text.trim_start().strip_prefix('{') else { return Self::Yaml };
        let first_key_is_unquoted = !after_brace.trim_start().starts_with(['"', '}']);
        let is_yaml_only = |line: &str| {
            line.trim_start().starts_with('#') || line.starts_with("---") || line.starts_with("...")
        };
        if first_key_is_unquoted || text.lines().any(is_yaml_only) {
            Self::Yaml
        } else {
            Self::Json
        }
    }

    fn split<E>(self, text: &str) -> Result<Vec<Document<'_>>, Error<E>> {
        let boundaries = match self {
            Self::Json => json::document_ends(text).map_err(Error::Json)?,
            Self::Yaml => yaml::document_starts(text),
        };
        Ok(Document::split(text, &boundaries))
    }

    /// Returns an object, or null for an empty document.
    fn parse<E>(self, document: &Document) -> Result<Value, Error<E>> {
        if document.body().is_empty() {
            return Ok(Value::Null);
        }
        let value = match self {
            Self::Json => json::parse(document)?,
            Self::Yaml => yaml::parse(document)?,
        };
        match value {
            Value::Object(_) | Value::Null => Ok(value),
            _ => Err(Problem::NotAnObject.at(document.first_body_line())),
        }
    }

    fn write(self, object: &Value) -> Result<String, Problem> {
        match self {
            Self::Json => Ok(format!("{object:#}\n")),
            Self::Yaml => yaml::write(object),
        }
    }
}
