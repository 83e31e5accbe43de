//! The admin port: metrics, probes and `/leader`.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use prometheus::{IntGauge, Registry};
use tokio::runtime::Handle;

use super::leader::LeaderPage;
use crate::{
    k8s::request,
    support::{
        server::{
            Server, text, {self},
        },
        telemetry::register,
    },
};

pub(crate) struct Admin {
    registry: Registry,
    tasks: IntGauge,
    /// Absent where there is no election.
    leader: Option<LeaderPage>,
}

impl Admin {
    pub(crate) fn new(registry: Registry, leader: Option<LeaderPage>) -> prometheus::Result<Self> {
        let tasks = IntGauge::new("writegate_tasks", "Tasks serving connections and requests.");
        Ok(Self { tasks: register(&registry, tasks)?, registry, leader })
    }

    pub(crate) async fn serve(self, server: Server) -> Infallible {
        let admin = Arc::new(self);
        let on_connection = || {
            let admin = admin.clone();
            move |request| admin.clone().handle(request)
        };
        server.serve(on_connection).await
    }

    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Full<Bytes>> {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "use GET");
        }
        match (request.uri().path(), &self.leader) {
            ("/metrics", leader) => {
                leader.iter().for_each(LeaderPage::update_metrics);
                self.tasks.set(Handle::current().metrics().num_alive_tasks() as i64);
                server::metrics(&self.registry)
            }
            ("/livez", Some(leader)) if leader.is_stalled() => {
                text(StatusCode::SERVICE_UNAVAILABLE, "the election has stopped trying")
            }
            // If readiness asked for the Lease or the apiserver, rollouts would deadlock.
            ("/livez" | "/readyz", _) => text(StatusCode::OK, "ok"),
            ("/leader", Some(leader)) => match request::parameter(request.uri(), "wait").as_deref()
            {
                None => leader.page(),
                Some("open") => leader.page_when(true).await,
                Some("closed") => leader.page_when(false).await,
                Some(_) => text(StatusCode::BAD_REQUEST, "use ?wait=open or ?wait=closed"),
            },
            _ => text(StatusCode::NOT_FOUND, "not found"),
        }
    }
}
