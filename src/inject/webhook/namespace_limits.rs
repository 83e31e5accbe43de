//! Reads the LimitRanges and ResourceQuotas that a new pod must fit.

use std::time::Duration;

use http::Request;
use serde::Deserialize;
use serde_json::Value;

use crate::{BoxError, inject::pod::NamespaceLimits};

/// The apiserver is waiting for our answer meanwhile.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct List {
    items: Vec<Value>,
}

pub(super) async fn read(
    client: &kube::Client,
    namespace: &str,
) -> Result<NamespaceLimits, BoxError> {
    let namespace =
        percent_encoding::utf8_percent_encode(namespace, percent_encoding::NON_ALPHANUMERIC);
    let list = async |resource: &str| {
        let request = Request::get(format!("/api/v1/namespaces/{namespace}/{resource}"));
        let list: List = client.request(request.body(Vec::new())?).await?;
        Ok::<_, BoxError>(list.items)
    };
    let both = futures::future::try_join(list("limitranges"), list("resourcequotas"));
    let (limit_ranges, quotas) = tokio::time::timeout(TIMEOUT, both).await??;
    Ok(NamespaceLimits { limit_ranges, quotas })
}
