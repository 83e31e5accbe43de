//! A kube-rs controller that pauses while its sidecar's gate is closed.
//!
//! For each ConfigMap labelled `example.writegate.io/echo=true` in its namespace, it copies
//! `data.ping` to `data.pong`. It has no election of its own:
//!
//! ```sh
//! writegate proxy --lease default/pausing --state-dir state &
//! cargo run --example pausing -- state/kubeconfig http://127.0.0.1:16444
//! ```

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    config::Kubeconfig,
    runtime::{Controller, controller, controller::Action, watcher},
};
use serde_json::json;
use writegate::pause::Gate;

struct Context {
    api: Api<ConfigMap>,
    gate: Gate,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args: Vec<String> = std::env::args().collect();
    let [_, kubeconfig, gate_url] = &args[..] else {
        anyhow::bail!("usage: pausing KUBECONFIG GATE_URL");
    };
    // Not `Client::try_default`: if the file were missing, that would bypass the sidecar.
    let client = kube::Config::try_from(Kubeconfig::read_from(kubeconfig)?)?.try_into()?;
    run(Api::default_namespaced(client), Gate::connect(gate_url)?).await;
    Ok(())
}

pub(crate) async fn run(api: Api<ConfigMap>, gate: Gate) {
    let labelled = watcher::Config::default().labels("example.writegate.io/echo=true");
    Controller::new(api.clone(), labelled)
        // Once this many reconcilers wait for the gate, the rest of the work stays in the queue.
        .with_config(controller::Config::default().concurrency(2))
        .run(reconcile, retry, Arc::new(Context { api, gate }))
        .for_each(async |_| ())
        .await;
}

async fn reconcile(map: Arc<ConfigMap>, context: Arc<Context>) -> kube::Result<Action> {
    if !context.gate.is_open() {
        context.gate.opened().await;
        // `map` may have changed during the pause, so requeue it to get the current version.
        return Ok(Action::requeue(Duration::ZERO));
    }
    let value = |key| map.data.as_ref().and_then(|data| data.get(key));
    if value("pong") != value("ping") {
        let patch = Patch::Merge(json!({"data": {"pong": value("ping")}}));
        context.api.patch(&map.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(Action::await_change())
}

fn retry(map: Arc<ConfigMap>, error: &kube::Error, _: Arc<Context>) -> Action {
    eprintln!("{}: {error}", map.name_any());
    Action::requeue(Duration::from_secs(1))
}
