//! The Lease that the kubelet sees. It always exists, so the kubelet never has to create it.

use std::convert::Infallible;

use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::k8s::lease::{Change, LeaseAnswer, LeaseCall, LeaseName, LeaseResponse, Write};

pub(super) struct LocalLease {
    name: LeaseName,
    current: Value,
    version: u64,
    on_heartbeat: Box<dyn Fn(&Value) + Send>,
}

impl LocalLease {
    /// `on_heartbeat` gets the Lease after each write.
    pub(super) fn new(name: LeaseName, on_heartbeat: Box<dyn Fn(&Value) + Send>) -> Self {
        let mut lease = Self { name, current: Value::Null, version: 0, on_heartbeat };
        lease.store(json!({}));
        lease
    }

    pub(super) async fn answer_calls(mut self, mut calls: mpsc::Receiver<LeaseCall>) -> Infallible {
        while let Some(LeaseCall { write, answer }) = calls.recv().await {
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
            self.store(written);
            (self.on_heartbeat)(&self.current);
            if let Change::Create(_) = write.change {
                status = StatusCode::CREATED;
            }
        }
        Ok(LeaseResponse { status, body: self.current.clone() })
    }

    fn store(&mut self, mut lease: Value) {
        self.version += 1;
        let metadata = json!({
            "namespace": self.name.namespace,
            "name": self.name.name,
            "resourceVersion": self.version.to_string(),
        });
        let ours =
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata});
        json_patch::merge(&mut lease, &ours);
        self.current = lease;
    }
}
