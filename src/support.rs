//! What every program here needs, and that knows nothing of Kubernetes.

pub(crate) mod clock;
pub(crate) mod server;
pub(crate) mod state_dir;
pub(crate) mod sync;
pub(crate) mod telemetry;
pub(crate) mod tls;
