//! The text of one document in a manifest.

/// A document is a header, which is kept as it is, and a body, which holds the object.
pub(super) struct Document<'a> {
    pub(super) text: &'a str,
    /// The line of the manifest on which `text` begins, counted from 1.
    pub(super) first_line: usize,
}

impl<'a> Document<'a> {
    /// Cuts `manifest` at the byte offsets `boundaries`. No text is left out.
    pub(super) fn split(manifest: &'a str, boundaries: &[usize]) -> Vec<Self> {
        let mut documents = Vec::new();
        let mut start = 0;
        let mut first_line = 1;
        for end in boundaries.iter().copied().chain([manifest.len()]) {
            let text = &manifest[start..end];
            documents.push(Self { text, first_line });
            first_line += text.matches('\n').count();
            start = end;
        }
        documents
    }

    /// The directives, `---`, comments and blank lines at the top of the document.
    fn header(&self) -> &'a str {
        let lines = self.text.split_inclusive('\n');
        let length = lines.take_while(|line| is_header_line(line)).map(str::len).sum();
        &self.text[..length]
    }

    pub(super) fn body(&self) -> &'a str {
        &self.text[self.header().len()..]
    }

    pub(super) fn first_body_line(&self) -> usize {
        self.first_line + self.header().matches('\n').count()
    }

    /// The document with a new body, which is given the line endings of the old one.
    pub(super) fn with_body(&self, new_body: &str) -> String {
        let old_body = self.body();
        let newline = if old_body.contains("\r\n") { "\r\n" } else { "\n" };
        let mut text = self.header().to_owned();
        // In `--- {kind: Pod}` the marker is part of the old body, so it must be written again.
        if old_body.starts_with("---") {
            text.push_str("---");
            text.push_str(newline);
        }
        text.push_str(&new_body.replace('\n', newline));
        text
    }
}

/// The rest of `line`, if it begins with YAML's document marker.
pub(super) fn strip_marker(line: &str) -> Option<&str> {
    let rest = line.strip_prefix("---")?;
    if rest.is_empty() || rest.starts_with(char::is_whitespace) { Some(rest) } else { None }
}

fn is_header_line(line: &str) -> bool {
    let is_directive = line.starts_with('%');
    let content = strip_marker(line).unwrap_or(line).trim();
    is_directive || content.is_empty() || content.starts_with('#')
}
