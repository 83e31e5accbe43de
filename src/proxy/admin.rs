//! The admin routes that every proxy has: its metrics and its probes.

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use prometheus::{IntGauge, Registry};
use tokio::runtime::Handle;

use crate::support::{
    server::{self, text},
    telemetry::{register, register_build_info},
};

pub(crate) struct CommonRoutes {
    registry: Registry,
    tasks: IntGauge,
}

impl CommonRoutes {
    pub(crate) fn new(registry: Registry) -> prometheus::Result<Self> {
        let tasks = IntGauge::new("writegate_tasks", "Tasks serving connections and requests.");
        register_build_info(&registry)?;
        Ok(Self { tasks: register(&registry, tasks)?, registry })
    }

    pub(crate) fn handle<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        if !is_get(request) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "use GET");
        }
        match request.uri().path() {
            "/metrics" => {
                self.tasks.set(Handle::current().metrics().num_alive_tasks() as i64);
                server::metrics(&self.registry)
            }
            // Readiness depends on neither the Lease nor the apiserver, or rollouts would deadlock.
            "/livez" | "/readyz" => text(StatusCode::OK, "ok"),
            _ => text(StatusCode::NOT_FOUND, "not found"),
        }
    }
}

pub(crate) fn is_get<B>(request: &Request<B>) -> bool {
    [Method::GET, Method::HEAD].contains(request.method())
}
