//! Finds the sidecars in a cluster's pods, and asks each for its state.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, header::HOST};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{Api, Client, ResourceExt, client::Body};
use serde::Serialize;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::Cluster;
use crate::{BoxError, k8s::flags, sidecar::LeaderStatus, support::telemetry::ErrorChain};

/// So a thousand sidecars that do not answer take under a minute.
const CONCURRENT_SIDECARS: usize = 100;
const TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_ADMIN_PORT: u16 = 16444;
/// Room for thousands of Leases.
const MAX_BODY: usize = 16 << 20;

/// One sidecar. It has either a `status` or an `error`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SidecarReport {
    pub(super) namespace: String,
    pub(super) pod: String,
    pub(super) container: String,
    pub(super) image: String,
    /// The body of `/leader`.
    pub(super) status: Option<LeaderStatus>,
    pub(super) recoveries: Option<u64>,
    pub(super) rejections: Option<u64>,
    pub(super) error: Option<String>,
}

/// The state of each sidecar, in the order of namespaces and pods.
pub(crate) async fn report_all(cluster: &Cluster) -> Result<Vec<SidecarReport>, BoxError> {
    let pods = cluster.list(|pod| is_active(pod) && sidecars(pod).next().is_some()).await?;
    if pods.is_empty() {
        cluster.require_namespace().await?;
    }
    Ok(ask_all(&cluster.client, &pods).await)
}

pub(super) async fn ask_all(client: &Client, pods: &[Pod]) -> Vec<SidecarReport> {
    let all = pods.iter().flat_map(|pod| sidecars(pod).map(move |sidecar| (pod, sidecar)));
    let answers = stream::iter(all).map(|(pod, sidecar)| ask(client, pod, sidecar));
    let mut reports: Vec<_> = answers.buffer_unordered(CONCURRENT_SIDECARS).collect().await;
    reports.sort_by_cached_key(|report| {
        [&report.namespace, &report.pod, &report.container].map(String::clone)
    });
    reports
}

/// False for a pod that has finished.
pub(super) fn is_active(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    !matches!(phase, Some("Succeeded" | "Failed"))
}

/// A pod may have a sidecar and no label, so they are recognised by their name and command.
pub(super) fn sidecars(pod: &Pod) -> impl Iterator<Item = &Container> {
    let containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    containers.filter(|container| {
        container.name.starts_with("writegate") && arguments(container).next() == Some("proxy")
    })
}

fn arguments(container: &Container) -> impl Iterator<Item = &str> {
    container.args.iter().flatten().map(String::as_str)
}

fn admin_port(sidecar: &Container) -> u16 {
    let flag = flags::values(arguments(sidecar), "admin-listen").pop().map(|found| found.value);
    let mut variables = sidecar.env.iter().flatten();
    let variable = variables.rfind(|variable| variable.name == "WRITEGATE_ADMIN_LISTEN");
    let address = flag.or_else(|| variable?.value.as_deref());
    let address = address.and_then(|address| address.parse::<SocketAddr>().ok());
    address.map_or(DEFAULT_ADMIN_PORT, |address| address.port())
}

async fn ask(client: &Client, pod: &Pod, sidecar: &Container) -> SidecarReport {
    let mut report = SidecarReport {
        namespace: pod.namespace().unwrap_or_default(),
        pod: pod.name_any(),
        container: sidecar.name.clone(),
        image: sidecar.image.clone().unwrap_or_default(),
        status: None,
        recoveries: None,
        rejections: None,
        error: why_not_running(pod, sidecar),
    };
    if report.error.is_some() {
        return report;
    }
    let get = |path| get(client, pod, admin_port(sidecar), path);
    let pages = async {
        let (leader, metrics) = tokio::try_join!(get("/leader"), get("/metrics"))?;
        Ok::<_, BoxError>((parse_leader(&leader)?, String::from_utf8(metrics.into())?))
    };
    match tokio::time::timeout(TIMEOUT, pages).await {
        Ok(Ok((status, metrics))) => {
            report.status = Some(status);
            report.recoveries = Some(total(&metrics, "writegate_recoveries_total"));
            report.rejections =
                Some(total(&metrics, "leader_election_write_gate_rejections_total"));
        }
        Ok(Err(error)) => report.error = Some(ErrorChain(&*error).to_string()),
        Err(_) => report.error = Some(format!("it did not answer within {TIMEOUT:?}")),
    }
    report
}

fn why_not_running(pod: &Pod, sidecar: &Container) -> Option<String> {
    let statuses = pod.status.iter().flat_map(|status| status.init_container_statuses.iter());
    let status = statuses.flatten().find(|status| status.name == sidecar.name);
    let Some(state) = status.and_then(|status| status.state.as_ref()) else {
        return Some("it has not started".to_owned());
    };
    let waiting = state.waiting.as_ref().and_then(|waiting| waiting.reason.as_deref());
    state.running.is_none().then(|| format!("it is not running ({})", waiting.unwrap_or("exited")))
}

/// A closed gate answers 503, as does an apiserver that cannot reach the pod. Only the body differs.
fn parse_leader(body: &[u8]) -> Result<LeaderStatus, BoxError> {
    serde_json::from_slice(body).map_err(|_| {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        status["message"].as_str().unwrap_or("its answer is not a sidecar's").into()
    })
}

/// The sum of a counter's series.
fn total(metrics: &str, name: &str) -> u64 {
    let series = metrics.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok());
    values.fold(0, u64::saturating_add)
}

/// On the host's network a sidecar listens on loopback, which only a port-forward can reach.
async fn get(client: &Client, pod: &Pod, port: u16, path: &str) -> Result<Bytes, BoxError> {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    if pod.spec.as_ref().and_then(|spec| spec.host_network) != Some(true) {
        let url = format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy{path}");
        let response = client.send(Request::get(url).body(Body::empty())?).await?;
        return Ok(Limited::new(response.into_body(), MAX_BODY).collect().await?.to_bytes());
    }
    let pods: Api<Pod> = Api::namespaced(client.clone(), &namespace);
    let mut forwarder = pods.portforward(&name, &[port]).await?;
    let stream = forwarder.take_stream(port).ok_or("the port was not forwarded")?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::get(path).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
    let body = sender.send_request(request).await?.into_body();
    Ok(Limited::new(body, MAX_BODY).collect().await?.to_bytes())
}
