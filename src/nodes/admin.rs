//! The admin port: metrics and health checks.

use std::{
    convert::Infallible,
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use http::{Request, StatusCode};
use prometheus::Registry;

use crate::support::server::{self, Server};

/// Runs on the driver's thread, so `/livez` stops answering if the driver blocks that thread.
pub(crate) async fn serve(
    admin: Server,
    registry: Registry,
    synced: Arc<AtomicBool>,
) -> Infallible {
    let handler = move |request: Request<_>| {
        ready(match request.uri().path() {
            "/metrics" => server::metrics(&registry),
            "/readyz" if !synced.load(Ordering::Relaxed) => {
                server::text(StatusCode::SERVICE_UNAVAILABLE, "the caches are not filled yet")
            }
            "/readyz" | "/livez" => server::text(StatusCode::OK, "ok"),
            _ => server::text(StatusCode::NOT_FOUND, "try /metrics, /livez or /readyz"),
        })
    };
    admin.serve(move |_| handler.clone()).await
}
