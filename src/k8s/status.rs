//! Every answer that the proxy makes up itself is a Kubernetes `Status`, built here.

use std::fmt::Display;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header::RETRY_AFTER, response::Parts};
use http_body_util::Full;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use serde_json::{Value, json};

use super::protobuf;
use crate::support::server;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Failure {
    pub(super) code: StatusCode,
    pub(super) reason: &'static str,
    pub(super) message: String,
    /// The response has `Retry-After`, on which client-go sends the request again.
    retry: bool,
    gate_closed: bool,
}

impl Failure {
    fn new(code: StatusCode, reason: &'static str, message: impl Display) -> Self {
        let message = format!("writegate: {message}");
        Self { code, reason, message, retry: false, gate_closed: false }
    }

    /// The status is 503, which no client takes for a fact about the object.
    pub(crate) fn gate_closed(message: impl Display) -> Self {
        Self { gate_closed: true, ..Self::unavailable(message) }
    }

    pub(crate) fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "ServiceUnavailable", message)
    }

    /// A write was sent and got no answer. It has no `Retry-After`, which would make client-go
    /// send the write a second time.
    pub(crate) fn outcome_unknown(cause: impl Display) -> Self {
        let message =
            format!("the write was cut off and may or may not have been applied: {cause}");
        Self::new(StatusCode::GATEWAY_TIMEOUT, "Timeout", message)
    }

    /// 429 is the only status after which an informer resumes its watch instead of listing again.
    pub(crate) fn too_many_requests(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", message).invite_retry(true)
    }

    /// An informer whose watch gets this lists everything again.
    pub(crate) fn expired(message: impl Display) -> Self {
        Self::new(StatusCode::GONE, "Expired", message)
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub(crate) fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "Unauthorized", message)
    }

    pub(crate) fn forbidden(message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, "Forbidden", message)
    }

    pub(crate) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFound", message)
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message)
    }

    pub(crate) fn conflict(message: impl Display) -> Self {
        Self::new(StatusCode::CONFLICT, "Conflict", message)
    }

    pub(crate) fn too_large(limit: usize) -> Self {
        let message = format!("the request body is over the limit of {limit} bytes");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message)
    }

    /// A client that prefers CBOR falls back to JSON when it gets this status.
    pub(crate) fn unsupported_media_type(kind: &str) -> Self {
        let message = format!("cannot read a Lease sent as {kind:?}; send JSON or protobuf");
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UnsupportedMediaType", message)
    }

    /// Turns a `Conflict` into `AlreadyExists`, which is what a create reports.
    pub(crate) fn on_create(self) -> Self {
        let reason = if self.code == StatusCode::CONFLICT { "AlreadyExists" } else { self.reason };
        Self { reason, ..self }
    }

    pub(crate) fn code(&self) -> StatusCode {
        self.code
    }

    /// Changes the status to 423. kube-rs and fabric8 retry a 503 unasked, but no client retries this.
    pub(crate) fn stop_retries(self) -> Self {
        Self { code: StatusCode::LOCKED, reason: "Locked", retry: false, ..self }
    }

    pub(crate) fn invite_retry(self, retry: bool) -> Self {
        Self { retry, ..self }
    }

    pub(super) fn to_json(&self) -> Value {
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message, "reason": self.reason, "code": self.code.as_u16(),
        });
        if self.gate_closed {
            status["details"]["causes"] =
                json!([{"reason": "WriteGateClosed", "message": "the write gate is closed"}]);
        }
        if self.retry {
            status["details"]["retryAfterSeconds"] = 1.into();
        }
        status
    }

    pub(crate) fn into_response(self) -> Response<Full<Bytes>> {
        let status = self.to_json().to_string();
        let mut response = server::json(self.code, status);
        if self.gate_closed {
            response.headers_mut().insert("x-write-gate", HeaderValue::from_static("closed"));
        }
        if self.retry {
            response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

/// The message of the apiserver's `Status`, if that is what it has answered with.
pub(crate) fn error_message(head: &Parts, body: &[u8]) -> Option<String> {
    if head.status.is_success() {
        None
    } else if protobuf::is_content_type_of(&head.headers) {
        protobuf::decode_status_message(body).ok()
    } else {
        serde_json::from_slice::<Status>(body).ok()?.message
    }
}

/// Whether an answer says that the caller lacks a right. An admission policy may answer 403 too, but
/// in its own words.
pub(crate) fn names_missing_right(status: StatusCode, message: &str) -> bool {
    status == StatusCode::FORBIDDEN
        && message.contains(" cannot ")
        && message.contains(" in API group ")
}
