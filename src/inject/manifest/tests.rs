//! How a manifest's encoding and format are chosen, and what is said when it fits neither.

use std::convert::Infallible;

use serde_json::{Value, json};

/// Adds `edited: 1` to each object.
fn edited(manifest: impl AsRef<[u8]>) -> Result<String, String> {
    let add_field = |object: &mut Value| {
        if object.is_object() {
            object["edited"] = 1.into();
        }
        Ok::<_, Infallible>(())
    };
    super::edit(manifest.as_ref(), add_field).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_refused(manifest: impl AsRef<[u8]>, reason: &str) {
    let message = edited(manifest).unwrap_err();
    assert!(message.contains(reason), "{message:?} does not say {reason:?}");
}

#[test]
fn json_stays_json() {
    let expected = format!("{:#}\n", json!({"a": "😀", "edited": 1}));
    for manifest in [r#"{"a":"😀"}"#, r#"{"a":"\ud83d\ude00"}"#, "{\n\t\"a\":\t\"😀\"\n}\n"] {
        assert_eq!(edited(manifest).unwrap(), expected);
        assert_eq!(edited(manifest.repeat(2)).unwrap(), expected.repeat(2));
    }
}

#[test]
fn yaml_may_begin_with_a_brace() {
    for (manifest, expected) in [
        ("{a: b}", "a: b\nedited: 1\n"),
        ("{'a': b}", "a: b\nedited: 1\n"),
        ("---\n{\"a\": b,}", "---\na: b\nedited: 1\n"),
        ("{\"a\": b,\n  # why\n}", "a: b\nedited: 1\n"),
        ("{\"a\": 1}\n---\nb: 2\n", "a: 1\nedited: 1\n---\nb: 2\nedited: 1\n"),
    ] {
        assert_eq!(edited(manifest).unwrap(), expected);
    }
}

#[test]
fn broken_json_is_not_retried_as_yaml() {
    assert_refused("{\"a\": 1}\n{\"a\": 1,}", "line 2 column 9");
    assert_refused("{\"a\": tru}", "if it is YAML, make --- its first line");
    assert_refused("{}\n{\"a\": \"\\ud83d\"}", "line 2: in the object that begins here");
}

#[test]
fn brackets_in_a_json_string_are_not_nesting() {
    let text = format!("\\\"{}", "[".repeat(200));
    assert!(edited(json!({"a": "\\", "b": text}).to_string()).is_ok());
}

#[test]
fn a_yaml_syntax_error_names_its_line_in_the_whole_manifest() {
    assert_refused("a: 1\n---\n\nb: *c\n", "line 4: alias references unknown anchor; correct");
    assert_refused("a: 1\n---\nb: [\n}", "line 3: mismatched bracket");
}

#[test]
fn malformed_text_is_refused() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>();
    let with_mark = utf16("\u{feff}a: é\n");
    assert_eq!(edited(&with_mark).unwrap(), "a: é\nedited: 1\n");
    assert_refused(&with_mark[..with_mark.len() - 1], "not valid UTF-16BE");
    assert_refused(utf16("a: b\n"), "NUL characters");
    assert_refused(b"a: \xe9\n", "not valid UTF-8");
}
