//! The limits on a manifest, and why one is refused.

use std::io;

/// Ten times the largest object that etcd stores by default.
pub(super) const MAX_BYTES: usize = 16 << 20;
/// About twice the depth of the largest CRD schemas.
pub(super) const MAX_DEPTH: usize = 100;
/// The most values in one YAML document, both as written and with its aliases expanded.
pub(super) const MAX_NODES: usize = 1_000_000;

/// `E` is the error of the function that edits each object.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error<E> {
    #[error("cannot read it")]
    Read(#[source] io::Error),
    #[error("it is larger than {} MiB; split it", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it is not valid {0}; save it as UTF-8")]
    Encoding(&'static str),
    #[error("it has NUL characters, so it is not text; save it as UTF-8")]
    Nul,
    #[error(
        "it begins as JSON does, but is not valid JSON: {0}; correct the syntax or, if it is YAML, \
         make --- its first line"
    )]
    Json(serde_json::Error),
    #[error("line {line}: {problem}")]
    Document { line: usize, problem: Problem },
    #[error("line {line}: {source}")]
    Edit { line: usize, source: E },
}

/// What is wrong with one document.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{0}; correct the syntax")]
    YamlSyntax(String),
    #[error("in the object that begins here, {0}; correct that value")]
    JsonValue(serde_json::Error),
    #[error("it is nested more than {MAX_DEPTH} levels deep; flatten it")]
    TooDeep,
    #[error(
        "the document is too large; keep it to {MAX_NODES} values and {} MiB, with its aliases \
         expanded",
        MAX_BYTES >> 20
    )]
    TooLarge,
    #[error("this is not a Kubernetes object; pass a manifest")]
    NotAnObject,
    #[error("this object cannot be written back as YAML without changing a value; pass it as JSON")]
    NotWritable,
}

impl Problem {
    pub(super) fn at<E>(self, line: usize) -> Error<E> {
        Error::Document { line, problem: self }
    }
}
