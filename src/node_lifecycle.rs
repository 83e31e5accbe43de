//! A replacement for Kubernetes' node-lifecycle-controller, with KEP-6371's external liveness.
//!
//! [`machine`] takes every decision, without I/O. [`driver`] feeds it watches, the gate and the
//! time, and sends the requests that it asks for.

mod config;
mod driver;
mod machine;

pub(crate) use self::{
    config::{Config, LivenessSource},
    driver::run,
};
