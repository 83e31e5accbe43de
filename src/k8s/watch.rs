//! The framing of a watch's events, as far as a proxy needs it.

use std::{
    io::{self, Write},
    time::Duration,
};

use bytes::{BufMut, Bytes, BytesMut};
use flate2::write::MultiGzDecoder;
use http::{HeaderMap, header};
use memchr::memmem;
use serde_json::json;

use super::{media_type, protobuf, status::Failure};

/// client-go lists again if a watch ends within a second and without an event.
pub(crate) const MIN_DURATION: Duration = Duration::from_millis(1200);
/// An `ERROR` event holds only a `Status`, and so is no longer than this.
const MAX_ERROR_EVENT: usize = 1024;
/// An event that is larger than this is passed on as it comes. etcd stores no such object.
const MAX_EVENT: usize = 16 << 20;
const LENGTH_PREFIX: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Framing {
    /// Each event ends with a newline.
    Json,
    /// Each event begins with its length.
    Protobuf,
    /// In a format that we cannot split.
    Opaque,
}

/// Holds back an event until all of it has come. client-go 0.32 and older list everything again if
/// a watch ends within an event.
pub(crate) struct EventBuffer {
    framing: Framing,
    /// The start of an event.
    partial: BytesMut,
    gzip: Option<Box<MultiGzDecoder<Vec<u8>>>>,
}

/// Whether the last of `events` is an `ERROR`, in JSON or protobuf.
pub(crate) fn ends_with_error(events: &[u8]) -> bool {
    let tail = &events[events.len().saturating_sub(MAX_ERROR_EVENT)..];
    let is_event_type = |index: usize| {
        let before = &tail[..index];
        before.ends_with(br#"{"type":""#) || before.ends_with(b"\x0a\x05")
    };
    memchr::memchr_iter(b'E', tail).any(|at| tail[at..].starts_with(b"ERROR") && is_event_type(at))
}

/// Whether `events` include the bookmark that ends the objects of a streaming list.
pub(crate) fn ends_initial_events(events: &[u8]) -> bool {
    memmem::find(events, b"k8s.io/initial-events-end").is_some()
}

impl EventBuffer {
    /// `headers` are those of the watch's response. A gzipped watch is passed on uncompressed, since
    /// its events could otherwise be neither told apart nor added to.
    pub(crate) fn new(headers: &mut HeaderMap) -> Self {
        let mut gzip = None;
        if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip") {
            headers.remove(header::CONTENT_ENCODING);
            headers.remove(header::CONTENT_LENGTH);
            gzip = Some(Box::new(MultiGzDecoder::new(Vec::new())));
        }
        let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let framing = match content_type.and_then(|value| value.split(';').next()) {
            _ if headers.contains_key(header::CONTENT_ENCODING) => Framing::Opaque,
            Some(media_type::JSON) => Framing::Json,
            Some(media_type::PROTOBUF) => Framing::Protobuf,
            _ => Framing::Opaque,
        };
        Self { framing, partial: BytesMut::new(), gzip }
    }

    /// Takes the next chunk of the response, and returns the events that are whole by now, if any.
    pub(crate) fn push(&mut self, chunk: Bytes) -> io::Result<Bytes> {
        let Some(gzip) = &mut self.gzip else { return Ok(self.push_plain(chunk)) };
        gzip.write_all(&chunk)?;
        gzip.flush()?;
        let plain = std::mem::take(gzip.get_mut());
        Ok(self.push_plain(plain.into()))
    }

    fn push_plain(&mut self, mut chunk: Bytes) -> Bytes {
        if self.partial.is_empty() {
            let rest = chunk.split_off(self.framing.whole_length(&chunk, 0));
            self.partial.extend_from_slice(&rest);
            return chunk;
        }
        let known_partial = self.partial.len();
        self.partial.extend_from_slice(&chunk);
        if self.partial.len() > MAX_EVENT {
            self.framing = Framing::Opaque;
        }
        let whole_length = self.framing.whole_length(&self.partial, known_partial);
        if whole_length == 0 {
            return Bytes::new();
        }
        // A new buffer, so that an idle watch does not keep the memory of its largest event.
        let rest = BytesMut::from(&self.partial[whole_length..]);
        let mut events = std::mem::replace(&mut self.partial, rest);
        events.truncate(whole_length);
        events.freeze()
    }

    /// What has been held back.
    pub(crate) fn take_rest(&mut self) -> Bytes {
        std::mem::take(&mut self.partial).freeze()
    }

    /// An `ERROR` event in the watch's format, if we can write that format.
    pub(crate) fn error_event(&self, failure: &Failure) -> Option<Bytes> {
        match self.framing {
            Framing::Json => Some(json_error_event(failure)),
            Framing::Protobuf => {
                let event = protobuf::encode_error_event(failure);
                let mut frame = BytesMut::new();
                frame.put_u32(event.len() as u32);
                frame.put_slice(&event);
                Some(frame.freeze())
            }
            Framing::Opaque => None,
        }
    }
}

pub(crate) fn json_error_event(failure: &Failure) -> Bytes {
    format!("{}\n", json!({"type": "ERROR", "object": failure.to_json()})).into()
}

impl Framing {
    /// The length of the whole events at the start of `bytes`. No event ends within the first
    /// `known_partial` bytes.
    fn whole_length(self, bytes: &[u8], known_partial: usize) -> usize {
        match self {
            Self::Json => match bytes[known_partial..].iter().rposition(|&byte| byte == b'\n') {
                Some(newline) => known_partial + newline + 1,
                None => 0,
            },
            Self::Protobuf => {
                let mut rest = bytes;
                while let Some((prefix, after_prefix)) = rest.split_first_chunk::<LENGTH_PREFIX>()
                    && let Some(after_event) =
                        after_prefix.get(u32::from_be_bytes(*prefix) as usize..)
                {
                    rest = after_event;
                }
                bytes.len() - rest.len()
            }
            Self::Opaque => bytes.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buffer(headers: &[(&'static str, &str)]) -> EventBuffer {
        let header = |&(name, value): &(&'static str, &str)| {
            (header::HeaderName::from_static(name), value.parse().unwrap())
        };
        EventBuffer::new(&mut headers.iter().map(header).collect())
    }

    #[test]
    fn however_the_chunks_fall_each_event_passes_as_soon_as_it_is_whole() {
        let json: [&[u8]; 3] = [b"{}\n", b"{\"a\":1}\n", b"1\n"];
        let protobuf: [&[u8]; 3] = [b"\0\0\0\x03\n\n\n", b"\0\0\0\0", b"\0\0\0\x01x"];
        for (content_type, events) in [
            ("application/json", json),
            ("application/vnd.kubernetes.protobuf;stream=watch", protobuf),
        ] {
            let stream = events.concat();
            for size in 1..=stream.len() {
                let mut buffer = buffer(&[("content-type", content_type)]);
                let mut received = 0;
                let mut passed = Vec::new();
                for chunk in stream.chunks(size) {
                    received += chunk.len();
                    passed.extend(buffer.push(Bytes::copy_from_slice(chunk)).unwrap());
                    let mut prefixes = (0..=events.len()).map(|count| events[..count].concat());
                    assert_eq!(Some(&passed), prefixes.rfind(|p| p.len() <= received).as_ref());
                }
            }
        }
    }

    #[test]
    fn an_unknown_encoding_and_an_oversized_event_are_not_held_back() {
        let json = ("content-type", "application/json");
        assert_eq!(buffer(&[json, ("content-encoding", "br")]).push("x".into()).unwrap(), "x");

        let mut buffer = buffer(&[json]);
        assert_eq!(buffer.push_plain(vec![b'x'; MAX_EVENT].into()), "");
        assert_eq!(buffer.push_plain("x".into()).len(), MAX_EVENT + 1);
        assert_eq!(buffer.push_plain("y".into()), "y");
    }

    #[test]
    fn each_gzipped_event_passes_at_its_flush_whether_or_not_that_ends_a_member() {
        let encoder = || flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        let event = format!("{}\n", "1".repeat(100_000));
        for size in [1, 7, 4096] {
            let mut buffer =
                buffer(&[("content-type", "application/json"), ("content-encoding", "gzip")]);
            let mut gzip = encoder();
            for ends_member in [false, true, true, false] {
                gzip.write_all(event.as_bytes()).unwrap();
                gzip.flush().unwrap();
                let sent = match ends_member {
                    true => std::mem::replace(&mut gzip, encoder()).finish().unwrap(),
                    false => std::mem::take(gzip.get_mut()),
                };
                let push = |chunk| buffer.push(Bytes::copy_from_slice(chunk)).unwrap();
                assert!(sent.chunks(size).flat_map(push).eq(event.bytes()));
            }
        }
    }

    #[test]
    fn an_error_event_is_recognised_in_either_format_and_an_objects_text_is_not() {
        for content_type in ["application/json", "application/vnd.kubernetes.protobuf"] {
            let event =
                buffer(&[("content-type", content_type)]).error_event(&Failure::expired(""));
            assert!(ends_with_error(&event.unwrap()));
        }
        let object = json!({"type": "ADDED", "object": {"data": r#"{"type":"ERROR"}"#}});
        assert!(!ends_with_error(object.to_string().as_bytes()));
    }
}
