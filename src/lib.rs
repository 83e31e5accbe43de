//! A sidecar that lets any Kubernetes controller ride out an apiserver outage.
//!
//! The product is the two binaries, `writegate` and `writegate-node-lifecycle`. The library's
//! supported API is the [`pause`] module alone.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

#[doc(hidden)]
pub mod commands;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod pause;

mod clock;
mod duration;
mod election;
mod elector;
mod feature_gates;
mod gate;
mod inject;
mod injector;
mod kubeconfig;
mod node_lifecycle;
mod proxy;
mod server;
mod sidecar;
mod state;
mod telemetry;
mod tls;
mod upstream;
mod wire;

/// An error that is only ever shown, never matched on.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
