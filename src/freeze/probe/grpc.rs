//! A `grpc` probe: one call of the standard health service, without TLS.

use bytes::{BufMut, Bytes};
use http::{
    Request,
    header::{CONTENT_TYPE, TE, USER_AGENT},
    uri::Authority,
};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use prost::Message;

use crate::BoxError;

const SERVING: i32 = 1;
/// Each message follows a byte that says whether it is compressed, and its length in four bytes.
const PREFIX_LENGTH: usize = 5;
const MAX_RESPONSE: usize = 64 << 10;

#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub(super) async fn check(address: Authority, service: String) -> Result<(), BoxError> {
    let message = HealthCheckRequest { service };
    let mut body = vec![0];
    body.put_u32(message.encoded_len().try_into()?);
    message.encode(&mut body)?;
    let request = Request::post(format!("http://{address}/grpc.health.v1.Health/Check"))
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .header(USER_AGENT, super::USER_AGENT)
        .body(Full::new(Bytes::from(body)))?;

    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    let (head, body) = client.request(request).await?.into_parts();
    let body = Limited::new(body, MAX_RESPONSE).collect().await?;
    // A call that fails at once has its status among the headers.
    let code = body.trailers().unwrap_or(&head.headers).get("grpc-status");
    let code = code.ok_or("the answer is not gRPC")?.to_str()?;
    if code != "0" {
        return Err(format!("the health check failed with the gRPC status {code}").into());
    }
    let body = body.to_bytes();
    match HealthCheckResponse::decode(body.get(PREFIX_LENGTH..).unwrap_or_default())?.status {
        SERVING => Ok(()),
        status => Err(format!("the service is not serving; its status is {status}").into()),
    }
}
