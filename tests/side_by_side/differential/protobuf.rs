//! Encodes a Lease as Go clients do.

use k8s_openapi::jiff::Timestamp;
use prost::encoding;
use serde_json::Value;

pub(super) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";

pub(super) fn lease(lease: &Value) -> Vec<u8> {
    let (metadata, spec) = (&lease["metadata"], &lease["spec"]);
    let mut encoded_metadata = fields(metadata, &[(1, "name"), (5, "uid"), (6, "resourceVersion")]);
    for (tag, map) in [(11, "labels"), (12, "annotations")] {
        for (key, value) in metadata[map].as_object().into_iter().flatten() {
            let entry = [nested(1, key.as_bytes()), nested(2, value.as_str().unwrap().as_bytes())];
            encoded_metadata.extend(nested(tag, &entry.concat()));
        }
    }
    for owner in metadata["ownerReferences"].as_array().into_iter().flatten() {
        let tags = [(1, "kind"), (3, "name"), (4, "uid"), (5, "apiVersion"), (6, "controller")];
        encoded_metadata.extend(nested(13, &fields(owner, &tags)));
    }

    let tags = [(1, "holderIdentity"), (2, "leaseDurationSeconds"), (5, "leaseTransitions")];
    let mut encoded_spec = fields(spec, &tags);
    for (tag, name) in [(3, "acquireTime"), (4, "renewTime")] {
        if let Some(time) = spec[name].as_str() {
            let mut seconds = Vec::new();
            encoding::int64::encode(
                1,
                &time.parse::<Timestamp>().unwrap().as_second(),
                &mut seconds,
            );
            encoded_spec.extend(nested(tag, &seconds));
        }
    }
    let object = [nested(1, &encoded_metadata), nested(2, &encoded_spec)].concat();
    let kind = fields(lease, &[(1, "apiVersion"), (2, "kind")]);
    [b"k8s\0".to_vec(), nested(1, &kind), nested(2, &object)].concat()
}

/// Those of the named strings, numbers and booleans that `object` has.
fn fields(object: &Value, tags: &[(u32, &str)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &(tag, name) in tags {
        match &object[name] {
            Value::String(text) => encoding::string::encode(tag, text, &mut bytes),
            Value::Number(number) => {
                encoding::int64::encode(tag, &number.as_i64().unwrap(), &mut bytes)
            }
            Value::Bool(flag) => encoding::bool::encode(tag, flag, &mut bytes),
            _ => {}
        }
    }
    bytes
}

fn nested(tag: u32, message: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoding::bytes::encode(tag, &message.to_vec(), &mut bytes);
    bytes
}
