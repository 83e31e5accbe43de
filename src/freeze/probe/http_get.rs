//! An `httpGet` probe, as the kubelet makes it.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, Uri,
    header::{ACCEPT, LOCATION, USER_AGENT},
    uri::Authority,
};
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper::body::Incoming;
use k8s_openapi::api::core::v1::HTTPGetAction;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::{BoxError, support::http_client};

const MAX_REQUESTS: usize = 10;
/// The kubelet reads this much of the body, and ignores the rest.
const MAX_BODY: usize = 10 << 10;
const NOT_IN_A_URL: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Any status from 200 to 399 passes. A redirect is followed if it stays on the same host.
pub(super) async fn check(address: Authority, action: &HTTPGetAction) -> Result<(), BoxError> {
    let scheme = action.scheme.as_deref().unwrap_or("HTTP").to_ascii_lowercase();
    let root: Uri = format!("{scheme}://{address}/").parse()?;
    let mut url = join(&root, action.path.as_deref().unwrap_or_default())?;
    for _ in 0..MAX_REQUESTS {
        let mut request = Request::get(&url).body(Empty::<Bytes>::new())?;
        *request.headers_mut() = headers(action)?;
        let response = http_client::send(request).await?;
        match redirect(&url, &response)? {
            Some(next) if next.host() == url.host() => url = next,
            _ => return check_response(response).await,
        }
    }
    Err(format!("stopped after {MAX_REQUESTS} redirects").into())
}

fn headers(action: &HTTPGetAction) -> Result<HeaderMap, BoxError> {
    let mut headers = HeaderMap::new();
    for header in action.http_headers.iter().flatten() {
        headers.append(HeaderName::try_from(&header.name)?, HeaderValue::try_from(&header.value)?);
    }
    for (name, default) in [(USER_AGENT, super::USER_AGENT), (ACCEPT, "*/*")] {
        let value = headers.entry(&name).or_insert(HeaderValue::from_static(default));
        if value.is_empty() {
            headers.remove(name);
        }
    }
    Ok(headers)
}

fn redirect(url: &Uri, response: &Response<Incoming>) -> Result<Option<Uri>, BoxError> {
    let is_redirect = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
    match response.headers().get(LOCATION) {
        Some(location) if is_redirect => Ok(Some(join(url, location.to_str()?)?)),
        _ => Ok(None),
    }
}

/// Resolves `reference`, which is a URL or a path, against `base`.
fn join(base: &Uri, reference: &str) -> Result<Uri, BoxError> {
    let reference = utf8_percent_encode(reference, NOT_IN_A_URL).to_string();
    if let Ok(url) = reference.parse::<Uri>()
        && url.scheme().is_some()
    {
        return Ok(url);
    }
    let (folder, _file) = base.path().rsplit_once('/').unwrap_or_default();
    let path = if reference.starts_with('/') { reference } else { format!("{folder}/{reference}") };
    let mut parts = base.clone().into_parts();
    parts.path_and_query = Some(path.parse()?);
    Ok(Uri::from_parts(parts)?)
}

async fn check_response(response: Response<Incoming>) -> Result<(), BoxError> {
    let status = response.status();
    if !status.is_success() && !status.is_redirection() {
        return Err(format!("HTTP probe failed with statuscode: {}", status.as_u16()).into());
    }
    match Limited::new(response.into_body(), MAX_BODY).collect().await {
        Err(error) if !error.is::<LengthLimitError>() => Err(error),
        _ => Ok(()),
    }
}
