//! The little of Kubernetes' protobuf that we need: the calls on a Lease, which Go clients send
//! although they accept JSON in return, and the `ERROR` event of a watch.

use std::collections::BTreeMap;

use http::{HeaderMap, header::CONTENT_TYPE};
use k8s_openapi::{
    api::coordination::v1 as api,
    apimachinery::pkg::apis::meta::v1 as meta,
    jiff::{self, Timestamp},
};
use prost::Message;

use super::{media_type, status::Failure};

const MAGIC: &[u8] = b"k8s\0";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("it lacks the prefix of Kubernetes' protobuf")]
    Magic,
    #[error(transparent)]
    Decode(#[from] prost::DecodeError),
    #[error("a time is out of range")]
    Time(#[from] jiff::Error),
}

/// Whether the body that goes with `headers` is protobuf.
pub(crate) fn is_content_type_of(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value == media_type::PROTOBUF)
}

/// Decodes the fields that a client can set, except for `managedFields`.
pub(crate) fn decode_lease(body: &[u8]) -> Result<api::Lease, Error> {
    let Lease { metadata, spec } = decode_object(body)?;
    let metadata = metadata.unwrap_or_default();
    let spec = spec.unwrap_or_default();
    let non_empty = |map: BTreeMap<_, _>| Some(map).filter(|map| !map.is_empty());
    let if_set = |text: String| Some(text).filter(|text| !text.is_empty());
    let owners = metadata.owner_references.into_iter().map(|owner| meta::OwnerReference {
        api_version: owner.api_version,
        kind: owner.kind,
        name: owner.name,
        uid: owner.uid,
        controller: owner.controller,
        block_owner_deletion: owner.block_owner_deletion,
    });
    Ok(api::Lease {
        metadata: meta::ObjectMeta {
            name: if_set(metadata.name),
            namespace: if_set(metadata.namespace),
            uid: if_set(metadata.uid),
            resource_version: if_set(metadata.resource_version),
            finalizers: Some(metadata.finalizers).filter(|list| !list.is_empty()),
            labels: non_empty(metadata.labels),
            annotations: non_empty(metadata.annotations),
            owner_references: Some(owners.collect::<Vec<_>>()).filter(|list| !list.is_empty()),
            ..meta::ObjectMeta::default()
        },
        spec: Some(api::LeaseSpec {
            holder_identity: spec.holder_identity,
            lease_duration_seconds: spec.lease_duration_seconds,
            acquire_time: spec.acquire_time.map(MicroTime::convert).transpose()?,
            renew_time: spec.renew_time.map(MicroTime::convert).transpose()?,
            lease_transitions: spec.lease_transitions,
            strategy: spec.strategy,
            preferred_holder: spec.preferred_holder,
        }),
    })
}

/// The name of an object of any kind, and its annotations.
pub(crate) fn decode_metadata(body: &[u8]) -> Result<meta::ObjectMeta, Error> {
    let Object { metadata } = decode_object(body)?;
    let ObjectMeta { name, annotations, .. } = metadata.unwrap_or_default();
    Ok(meta::ObjectMeta { name: Some(name), annotations: Some(annotations), ..Default::default() })
}

/// The message of a `Status`.
pub(super) fn decode_status_message(body: &[u8]) -> Result<String, Error> {
    Ok(decode_object::<Status>(body)?.message)
}

/// Decodes `dryRun` and the preconditions.
pub(super) fn decode_delete_options(body: &[u8]) -> Result<meta::DeleteOptions, Error> {
    let DeleteOptions { preconditions, dry_run } = decode_object(body)?;
    let Preconditions { uid, resource_version } = preconditions.unwrap_or_default();
    Ok(meta::DeleteOptions {
        preconditions: Some(meta::Preconditions { uid, resource_version }),
        dry_run: Some(dry_run),
        ..meta::DeleteOptions::default()
    })
}

fn decode_object<T: Message + Default>(body: &[u8]) -> Result<T, Error> {
    let envelope = Unknown::decode(body.strip_prefix(MAGIC).ok_or(Error::Magic)?)?;
    Ok(T::decode(&envelope.raw[..])?)
}

pub(super) fn encode_error_event(failure: &Failure) -> Vec<u8> {
    let status = Status {
        status: "Failure".to_owned(),
        message: failure.message.clone(),
        reason: failure.reason.to_owned(),
        code: failure.code.as_u16().into(),
    };
    let type_meta = TypeMeta { api_version: "v1".to_owned(), kind: "Status".to_owned() };
    let envelope = Unknown { type_meta: Some(type_meta), raw: status.encode_to_vec() };
    let object = RawExtension { raw: [MAGIC, &envelope.encode_to_vec()].concat() };
    WatchEvent { kind: "ERROR".to_owned(), object: Some(object) }.encode_to_vec()
}

#[derive(Message)]
struct Unknown {
    #[prost(message, tag = "1")]
    type_meta: Option<TypeMeta>,
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct Preconditions {
    #[prost(string, optional, tag = "1")]
    uid: Option<String>,
    #[prost(string, optional, tag = "2")]
    resource_version: Option<String>,
}

#[derive(Message)]
struct DeleteOptions {
    #[prost(message, tag = "2")]
    preconditions: Option<Preconditions>,
    #[prost(string, repeated, tag = "5")]
    dry_run: Vec<String>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
}

#[derive(Message)]
struct WatchEvent {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(message, tag = "2")]
    object: Option<RawExtension>,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes, tag = "1")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    status: String,
    #[prost(string, tag = "3")]
    message: String,
    #[prost(string, tag = "4")]
    reason: String,
    #[prost(int32, tag = "6")]
    code: i32,
}

#[derive(Message)]
struct Object {
    #[prost(message, tag = "1")]
    metadata: Option<ObjectMeta>,
}

#[derive(Message)]
struct Lease {
    #[prost(message, tag = "1")]
    metadata: Option<ObjectMeta>,
    #[prost(message, tag = "2")]
    spec: Option<LeaseSpec>,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(string, tag = "6")]
    resource_version: String,
    #[prost(btree_map = "string, string", tag = "11")]
    labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "12")]
    annotations: BTreeMap<String, String>,
    #[prost(message, repeated, tag = "13")]
    owner_references: Vec<OwnerReference>,
    #[prost(string, repeated, tag = "14")]
    finalizers: Vec<String>,
}

#[derive(Message)]
struct OwnerReference {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(string, tag = "4")]
    uid: String,
    #[prost(string, tag = "5")]
    api_version: String,
    #[prost(bool, optional, tag = "6")]
    controller: Option<bool>,
    #[prost(bool, optional, tag = "7")]
    block_owner_deletion: Option<bool>,
}

#[derive(Message)]
struct LeaseSpec {
    #[prost(string, optional, tag = "1")]
    holder_identity: Option<String>,
    #[prost(int32, optional, tag = "2")]
    lease_duration_seconds: Option<i32>,
    #[prost(message, tag = "3")]
    acquire_time: Option<MicroTime>,
    #[prost(message, tag = "4")]
    renew_time: Option<MicroTime>,
    #[prost(int32, optional, tag = "5")]
    lease_transitions: Option<i32>,
    #[prost(string, optional, tag = "6")]
    strategy: Option<String>,
    #[prost(string, optional, tag = "7")]
    preferred_holder: Option<String>,
}

#[derive(Message)]
struct MicroTime {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

impl MicroTime {
    fn convert(self) -> Result<meta::MicroTime, jiff::Error> {
        Timestamp::new(self.seconds, self.nanos).map(meta::MicroTime)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(spec: LeaseSpec) -> Vec<u8> {
        let raw = Lease { metadata: None, spec: Some(spec) }.encode_to_vec();
        [MAGIC, &Unknown { type_meta: None, raw }.encode_to_vec()].concat()
    }

    proptest! {
        #[test]
        fn a_damaged_lease_is_an_error_or_can_be_shown(
            holder in ".*",
            seconds in prop_oneof![any::<i64>(), -400_000_000_000..400_000_000_000_i64],
            nanos in any::<i32>(),
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
        ) {
            let renew_time = Some(MicroTime { seconds, nanos });
            let holder_identity = Some(holder);
            let spec = LeaseSpec { holder_identity: holder_identity.clone(), renew_time, ..LeaseSpec::default() };
            let mut body = encode(spec);
            for (index, byte) in &damage {
                *index.get_mut(&mut body) = *byte;
            }
            if let Ok(lease) = decode_lease(&body) {
                prop_assert!(serde_json::to_vec(&lease).is_ok());
                prop_assert!(!damage.is_empty() || lease.spec.unwrap().holder_identity == holder_identity);
            }
        }
    }
}
