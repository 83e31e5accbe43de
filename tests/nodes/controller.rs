//! A running node controller, ours or the stock one, on short timings.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use lab::{Cluster, Port, Process, http::Api};
use serde_json::Value;
use tokio::sync::Mutex;

/// Several heartbeats long, so that a busy machine does not look like a dead node.
pub(crate) const GRACE: Duration = Duration::from_secs(10);
pub(crate) const STARTUP_GRACE: Duration = Duration::from_secs(14);
pub(crate) const FEATURE_GATE: &str = "--feature-gates=ExternalNodeLivenessDetection=true";
pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_writegate-node-lifecycle");

const PASSES: &str = "node_collector_update_all_nodes_health_duration_seconds_count";
/// Many scenarios poll the metrics at once, so they share a page for this long.
const PAGE_AGE: Duration = Duration::from_millis(300);

pub(crate) struct Controller {
    pub(crate) process: Process,
    pub(crate) port: Port,
    /// The stock controller serves its metrics over TLS.
    tls: Option<Api>,
    page: Mutex<Option<MetricsPage>>,
}

struct MetricsPage {
    fetched: Instant,
    text: String,
}

impl Controller {
    /// Starts our controller without a sidecar.
    pub(crate) async fn ungated(cluster: &Cluster, kubeconfig: &Path, args: &[&str]) -> Self {
        Self::ours(cluster, kubeconfig, Port::reserve(), &[&["--no-gate"], args].concat()).await
    }

    /// Starts our controller, and waits until its caches have synced.
    pub(crate) async fn ours(
        cluster: &Cluster,
        kubeconfig: &Path,
        port: Port,
        args: &[&str],
    ) -> Self {
        let mut command = cluster.sandbox.command(PROGRAM);
        command.arg("--kubeconfig").arg(kubeconfig).args(with_timings(args));
        command.arg(format!("--admin-listen={}", port.address()));
        let process = cluster.sandbox.spawn("node-lifecycle", command);
        lab::until("the controller is ready", async || {
            assert!(process.is_running(), "the controller exited");
            lab::http::get(port.address(), "/readyz").await.is_ok_and(|reply| reply.status == 200)
        })
        .await;
        Self { process, port, tls: None, page: Mutex::default() }
    }

    pub(crate) async fn stock(cluster: &Cluster, kubeconfig: &Path) -> Self {
        let port = Port::reserve();
        let args = with_timings(&[
            "--controllers=node-lifecycle-controller",
            "--leader-elect=false",
            "--bind-address=127.0.0.1",
            &format!("--secure-port={}", port.number()),
            "--tls-cert-file=apiserver.crt",
            "--tls-private-key-file=apiserver.key",
            "--authorization-always-allow-paths=/metrics",
        ]);
        let args: Vec<_> = args.iter().map(String::as_str).collect();
        let process = cluster.controller_manager(kubeconfig, &args);
        let tls = Some(Api::new(port.address(), &cluster.ca.pem.cert, None));
        let controller = Self { process, port, tls, page: Mutex::default() };
        controller.wait_for_passes(1).await;
        controller
    }

    pub(crate) fn is_stock(&self) -> bool {
        self.tls.is_some()
    }

    pub(crate) async fn restart(&self) {
        self.process.restart();
        self.wait_for_passes(1).await;
    }

    /// Waits for this many passes to end.
    pub(crate) async fn wait_for_passes(&self, count: u32) {
        let target = self.pass_count().await + f64::from(count);
        let done = async || self.metric(PASSES).await.is_some_and(|passes| passes >= target);
        lab::until("the controller makes its passes", done).await;
    }

    /// The number of passes so far, from a fresh metrics page.
    pub(crate) async fn pass_count(&self) -> f64 {
        *self.page.lock().await = None;
        self.metric(PASSES).await.unwrap_or_default()
    }

    pub(crate) async fn wait_for_metric(&self, series: &str, value: f64) {
        let shown = async || self.metric(series).await == Some(value);
        lab::until(&format!("{series:?} is {value}"), shown).await;
    }

    /// Waits for a `node_collector_*` value of a zone of the simulation.
    pub(crate) async fn wait_for_zone_metric(&self, name: &str, zone: &str, value: f64) {
        self.wait_for_metric(&format!("node_collector_{name}{{zone=\"lab:\0:{zone}\"}}"), value)
            .await;
    }

    pub(crate) async fn metric(&self, series: &str) -> Option<f64> {
        let mut page = self.page.lock().await;
        if page.as_ref().is_none_or(|page| page.fetched.elapsed() > PAGE_AGE) {
            *page = Some(self.fetch_metrics().await);
        }
        let text = &page.as_ref()?.text;
        if text.contains(series) { Some(lab::metric(text, series)) } else { None }
    }

    /// Keeps only the node controller's series. The page is empty if the port does not answer yet.
    async fn fetch_metrics(&self) -> MetricsPage {
        assert!(self.process.is_running(), "the controller exited");
        let reply = match &self.tls {
            Some(api) => api.try_call("GET", "/metrics", &Value::Null).await,
            None => lab::http::get(self.port.address(), "/metrics").await,
        };
        let text = reply.map(|reply| reply.text()).unwrap_or_default();
        let is_relevant = |line: &&str| line.starts_with("node_") || line.starts_with("writegate_");
        let lines: Vec<_> = text.lines().filter(is_relevant).collect();
        MetricsPage { fetched: Instant::now(), text: lines.join("\n") }
    }
}

/// The tests' timings, and then `args`, which may override them.
fn with_timings(args: &[&str]) -> Vec<String> {
    let timings = [
        "--node-monitor-period=1s",
        &format!("--node-monitor-grace-period={GRACE:?}"),
        &format!("--node-startup-grace-period={STARTUP_GRACE:?}"),
        "--node-eviction-rate=0.5",
        "--secondary-node-eviction-rate=0.1",
        "--large-cluster-size-threshold=5",
        "--kube-api-qps=200",
        "--kube-api-burst=200",
    ];
    timings.iter().chain(args).map(|&arg| arg.to_owned()).collect()
}
