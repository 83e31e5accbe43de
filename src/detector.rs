//! `writegate detector`: KEP-6371's external detector, for nodes that run `kubelet-proxy`.
//!
//! It has two signals for each node: the answers to its probes, and the heartbeats that a node
//! sends whenever it is not probed. [`machine`] takes every decision, without I/O. [`driver`] feeds
//! it watches, the gate and the time, and sends the probes and requests that it asks for.

mod driver;
mod machine;
mod metrics;
mod prober;

pub(crate) use self::{
    driver::{Settings, run},
    machine::Config,
};
