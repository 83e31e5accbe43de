//! client-go's old `configmapsleases` lock writes a ConfigMap of the Lease's name before the Lease.
//! That write passes a closed gate, or the controller could never campaign.

use http::Request;
use hyper::body::Body as _;
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};

use super::body;
use crate::{
    k8s::{lease::LeaseName, protobuf, request::RequestInfo, status::Failure},
    upstream::Payload,
};

/// The annotation in which the lock keeps its record. A ConfigMap without it is no lock, even if it
/// has the Lease's name.
const LEADER_ANNOTATION: &str = "control-plane.alpha.kubernetes.io/leader";
/// A lock takes about 1 KiB.
const MAX_LOCK: usize = 16 << 10;

pub(super) async fn is_written_by(
    request: &mut Request<Payload>,
    info: &RequestInfo<'_>,
    is_local: impl Fn(&LeaseName) -> bool,
) -> Result<bool, Failure> {
    let Some(target) = info.target else { return Ok(false) };
    let is_config_map =
        (target.group, target.resource, target.subresource) == ("", "configmaps", "");
    if !is_config_map {
        return Ok(false);
    }
    let lease_named =
        |name: &str| LeaseName { namespace: target.namespace.to_owned(), name: name.to_owned() };
    let may_be_lock = match info.verb {
        "create" => target.name.is_empty() && !info.upgrade,
        "update" => is_local(&lease_named(target.name)),
        _ => false,
    };
    let is_small = request.body().size_hint().upper().is_some_and(|size| size <= MAX_LOCK as u64);
    if !may_be_lock || !is_small {
        return Ok(false);
    }
    let body = body::buffer(request.body_mut(), MAX_LOCK).await?;
    let metadata = if protobuf::is_content_type_of(request.headers()) {
        protobuf::decode_metadata(&body).ok()
    } else {
        serde_json::from_slice::<ConfigMap>(&body).ok().map(|map| map.metadata)
    };
    let Some(ObjectMeta { name: Some(name), annotations: Some(annotations), .. }) = metadata else {
        return Ok(false);
    };
    Ok(is_local(&lease_named(&name)) && annotations.contains_key(LEADER_ANNOTATION))
}
