//! The controller's decisions, without I/O: watch events, replies and the time go in, and
//! requests and reports come out.
//!
//! The work queues hold only node names. What a node needs is worked out from the cache when its
//! name is taken from a queue, so work that waited or was interrupted is never out of date.
//!
//! [`Machine`] is implemented in four modules, each of which uses only those listed before it:
//!
//! - [`state`]: the fields, pausing and resuming;
//! - [`cache`]: applying watch events;
//! - [`pass`]: the periodic check of all nodes, which is upstream's `monitorNodeHealth`;
//! - [`steps`]: the requests that mark a node Unknown, taint it and mark its pods NotReady.

mod cache;
mod event;
mod job;
mod marking_limit;
mod node_record;
mod pass;
mod patches;
mod pods;
mod queue;
mod report;
mod request;
mod state;
mod steps;
mod taints;
mod zones;

#[cfg(test)]
mod fake_cluster;
#[cfg(test)]
mod invariants;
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
