//! The admin routes that every proxy has: its metrics and its probes.

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use prometheus::{IntGauge, Opts, Registry};
use tokio::runtime::Handle;

use crate::support::{
    server::{self, text},
    telemetry::register,
};

pub(crate) struct CommonRoutes {
    registry: Registry,
    tasks: IntGauge,
}

impl CommonRoutes {
    pub(crate) fn new(registry: Registry) -> prometheus::Result<Self> {
        let tasks = IntGauge::new("writegate_tasks", "Tasks serving connections and requests.");
        let build = Opts::new("writegate_build_info", "Always 1. Its label has the version.");
        let build = build.const_label("version", env!("CARGO_PKG_VERSION"));
        register(&registry, IntGauge::with_opts(build))?.set(1);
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
