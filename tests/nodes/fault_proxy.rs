//! An HTTP proxy that rejects or delays chosen requests on their way to the apiserver.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use futures::{FutureExt, StreamExt, stream};
use http::{Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use lab::{
    Cluster,
    http::Api,
    mock::{self, Mock},
};
use serde_json::json;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RequestFault {
    /// The request gets a 500.
    Reject,
    /// The request waits, and is then sent on.
    Hold,
    /// The body of the response waits, even if it began earlier.
    Stall,
}

#[derive(Clone, PartialEq)]
struct Rule {
    fault: RequestFault,
    pattern: String,
}

#[derive(Default)]
struct State {
    rules: Vec<Rule>,
    /// The `METHOD URI` of each request that was rejected or held.
    matched: Vec<String>,
}

impl State {
    fn applies(&self, fault: RequestFault, line: &str) -> bool {
        self.rules.iter().any(|rule| rule.fault == fault && line.contains(&rule.pattern))
    }
}

pub(crate) struct FaultProxy {
    pub(crate) kubeconfig: PathBuf,
    state: Arc<watch::Sender<State>>,
    _server: Mock,
}

/// Removes its rule when it is dropped.
pub(crate) struct RuleGuard {
    state: Arc<watch::Sender<State>>,
    rule: Rule,
}

impl FaultProxy {
    /// Forwards to the apiserver with the admin's credentials.
    pub(crate) async fn to(cluster: &Cluster) -> Self {
        Self::over(cluster, cluster.api()).await
    }

    /// Forwards through `api`.
    pub(crate) async fn over(cluster: &Cluster, api: Api) -> Self {
        let state = Arc::new(watch::Sender::new(State::default()));
        let shared = state.clone();
        let handler = move |request| {
            relay(api.clone(), shared.clone(), request)
                .map(|outcome| outcome.unwrap_or_else(|error| mock::reply(502, error.to_string())))
        };
        let server = Mock::serve(None, handler).await;
        Self { kubeconfig: kubeconfig(cluster, server.address), state, _server: server }
    }

    /// Applies `fault` to the requests whose `METHOD URI` contains `pattern`.
    pub(crate) fn add(&self, fault: RequestFault, pattern: impl Into<String>) -> RuleGuard {
        let rule = Rule { fault, pattern: pattern.into() };
        self.state.send_modify(|state| state.rules.push(rule.clone()));
        RuleGuard { state: self.state.clone(), rule }
    }
}

impl RuleGuard {
    /// Waits until this many requests have been rejected or held.
    pub(crate) async fn wait_for_matches(&self, count: usize) {
        let pattern = &self.rule.pattern;
        let matched = || self.state.borrow().matched.iter().filter(|l| l.contains(pattern)).count();
        lab::until(&format!("{count} of {pattern} are sent"), async || matched() >= count).await;
    }
}

impl Drop for RuleGuard {
    fn drop(&mut self) {
        self.state.send_modify(|state| state.rules.retain(|rule| *rule != self.rule));
    }
}

fn kubeconfig(cluster: &Cluster, address: SocketAddr) -> PathBuf {
    let mut config = cluster.kubeconfig_json(&cluster.admin(), address);
    config["clusters"][0]["cluster"] = json!({"server": format!("http://{address}")});
    config["users"][0]["user"] = json!({});
    cluster.sandbox.write(lab::unique("kubeconfig"), config.to_string())
}

async fn relay(
    api: Api,
    state: Arc<watch::Sender<State>>,
    request: Request<Incoming>,
) -> anyhow::Result<Response<mock::Body>> {
    let line = format!("{} {}", request.method(), request.uri());
    let (mut head, body) = request.into_parts();
    head.headers.remove(header::HOST);
    let request = Request::from_parts(head, body.collect().await?.to_bytes());

    let applies = |fault| state.borrow().applies(fault, &line);
    let rejected = applies(RequestFault::Reject);
    let held = applies(RequestFault::Hold);
    if rejected || held {
        state.send_modify(|state| state.matched.push(line.clone()));
    }
    if rejected {
        return Ok(mock::reply(500, ""));
    }
    state.subscribe().wait_for(|state| !state.applies(RequestFault::Hold, &line)).await?;

    let (head, body) = api.send(request).await?.into_parts();
    let start = (body.into_data_stream(), state.subscribe(), line);
    let chunks = stream::unfold(start, async |(mut chunks, mut state, line)| {
        let chunk = chunks.next().await?.ok()?;
        state.wait_for(|state| !state.applies(RequestFault::Stall, &line)).await.ok()?;
        Some((chunk, (chunks, state, line)))
    });
    Ok(Response::from_parts(head, mock::streamed(chunks).into_body()))
}
