//! A sidecar that lets any Kubernetes controller ride out an apiserver outage.
//!
//! The product is the two binaries, `writegate` and `writegate-node-lifecycle`. The library's
//! supported API is the [`pause`] module alone.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

#[doc(hidden)]
pub mod cli;
/// The name under which earlier releases exported [`cli`].
#[doc(hidden)]
pub use cli as commands;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod pause;

mod election;
mod gate;
mod inject;
mod k8s;
mod kubelet_proxy;
mod node_lifecycle;
mod proxy;
mod sidecar;
mod support;
mod upstream;

/// An error that is only ever shown, never matched on.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;
