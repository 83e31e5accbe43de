//! `writegate kubelet-proxy`: KEP-6371's `enableNodeLease: false` for a kubelet that lacks it.
//!
//! There is no election and no gate. The node's Lease is answered here, and everything else is
//! forwarded under the node's own identity.

use std::{convert::Infallible, sync::Arc};

use http::StatusCode;
use prometheus::{IntCounter, Registry};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    BoxError,
    k8s::lease::{Change, LeaseAnswer, LeaseCall, LeaseName, LeaseResponse, Write},
    proxy::{
        self, LocalLeases, Proxy,
        admin::CommonRoutes,
        frontend::{self, BoundFrontend, Frontend},
    },
    support::{supervisor::Supervisor, telemetry::register},
};

/// How many of the kubelet's calls may wait to be answered.
const CALL_QUEUE: usize = 64;

pub(crate) struct Config {
    /// The node's Lease, if its heartbeats are to end here.
    pub(crate) absorbed_lease: Option<LeaseName>,
    pub(crate) frontend: frontend::Config,
}

/// A proxy whose ports are bound, but that does not serve yet.
pub(crate) struct KubeletProxy {
    frontend: BoundFrontend,
    proxy: Proxy,
    admin: CommonRoutes,
    node_lease: Option<NodeLease>,
}

/// The node's Lease, kept in memory. It always exists, so the kubelet never has to create it.
struct NodeLease {
    name: LeaseName,
    current: Value,
    calls: mpsc::Receiver<LeaseCall>,
    writes: IntCounter,
}

impl KubeletProxy {
    pub(crate) async fn bind(config: Config) -> Result<Self, BoxError> {
        let frontend = Frontend::prepare(config.frontend, "kubelet").await?;
        let registry = Registry::new();
        frontend.upstream.metrics.register(&registry)?;
        let help = "Writes to the node's Lease that were answered locally.";
        let writes = IntCounter::new("writegate_node_heartbeats_absorbed_total", help);
        let writes = register(&registry, writes)?;

        let (sender, calls) = mpsc::channel(CALL_QUEUE);
        let proxy = Proxy::new(proxy::Settings {
            upstream: frontend.upstream.clone(),
            local_token: frontend.token().to_owned(),
            write_gate: None,
            local_leases: config.absorbed_lease.clone().map(|name| LocalLeases::one(name, sender)),
            observer: Arc::default(),
            metrics: proxy::Metrics::new(&registry)?,
        });
        let node_lease = config.absorbed_lease.map(|name| NodeLease::new(name, calls, writes));
        let admin = CommonRoutes::new(registry)?;
        Ok(Self { frontend: frontend.bind()?, proxy, admin, node_lease })
    }

    /// Runs until `termination`, or until a task crashes.
    pub(crate) async fn serve(self, termination: impl Future<Output = ()>) -> Result<(), BoxError> {
        let mut supervisor = Supervisor::default();
        let admin = Arc::new(self.admin);
        let admin_routes = move |request| std::future::ready(admin.handle(&request));
        self.frontend.serve(self.proxy, admin_routes, &mut supervisor);
        if let Some(lease) = self.node_lease {
            supervisor.spawn("the node's Lease", lease.answer_calls());
        }
        tokio::select! {
            () = termination => Ok(()),
            crashed = supervisor.crashed() => Err(crashed.into()),
        }
    }
}

impl NodeLease {
    fn new(name: LeaseName, calls: mpsc::Receiver<LeaseCall>, writes: IntCounter) -> Self {
        let mut lease = Self { name, current: Value::Null, calls, writes };
        lease.store(json!({}));
        lease
    }

    async fn answer_calls(mut self) -> Infallible {
        while let Some(LeaseCall { write, answer }) = self.calls.recv().await {
            // An error means that the caller has gone.
            let _ = answer.send(self.answer(write));
        }
        // The proxy has crashed, which the supervisor reports.
        std::future::pending().await
    }

    fn answer(&mut self, write: Option<Write>) -> LeaseAnswer {
        let mut status = StatusCode::OK;
        if let Some(write) = write {
            let written = write.outcome(Some(&self.current))?;
            self.writes.inc();
            self.store(written);
            if let Change::Create(_) = write.change {
                status = StatusCode::CREATED;
            }
        }
        Ok(LeaseResponse { status, body: self.current.clone() })
    }

    fn store(&mut self, mut lease: Value) {
        let metadata = json!({
            "namespace": self.name.namespace,
            "name": self.name.name,
            "resourceVersion": (self.writes.get() + 1).to_string(),
        });
        let ours =
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata});
        json_patch::merge(&mut lease, &ours);
        self.current = lease;
    }
}
