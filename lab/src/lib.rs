//! A real control plane on loopback, with the means to break it. The tests, the demo and the
//! benchmarks all run on it.

pub mod binaries;
mod cluster;
pub mod comparison;
pub mod controllers;
mod fixture;
pub mod http;
mod link;
pub mod mock;
pub mod netns;
mod pki;
mod process;
mod sidecar;
mod wait;

pub use self::{
    cluster::{AuditEvent, Cluster, ClusterOptions, User},
    fixture::{Fixture, Replica},
    link::{Fault, Link},
    pki::{Ca, Pem},
    process::{Port, Process, Sandbox},
    sidecar::{
        HOUR_LONG_LEASE, LEASE_DURATION, REJECTIONS, RENEW_DEADLINE, RETRY_PERIOD, Sidecar, metric,
        writegate,
    },
    wait::{WAIT_LIMIT, holds_for, until, until_some, within},
};

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// A name that no other test uses, for sharing a cluster.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:08x}", fastrand::u32(..))
}
