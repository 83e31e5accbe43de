//! The controller's decisions: observations and the time in, requests and reports out.
//!
//! Work is never stored as a plan. A queue holds only names, and what a node needs is worked out
//! from the cache when its turn comes, so nothing that waited or was interrupted can be out of date.

mod cache;
mod event;
mod job;
mod jobs;
mod node_record;
mod pass;
mod patches;
mod pods;
mod queue;
mod report;
mod request;
mod state;
mod taints;
mod zones;

#[cfg(test)]
mod fake_cluster;
#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;

pub(super) use self::{
    event::{Event, EventKind},
    report::{PassSummary, Report},
    request::{Call, Failure, Reply, Request},
    state::Machine,
    zones::ZoneCounts,
};
