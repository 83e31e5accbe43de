//! Every decision of the election, with no I/O: each method takes the time as an argument.
//!
//! - [`lease_election`] is client-go's protocol on the real Lease, with recovery added.
//! - [`controller_session`] and [`virtual_lease`] answer a controller's own Lease calls.
//! - [`elector`] combines them, and is all that the driver talks to.
//! - [`event`] lists what can happen, and how each event moves the gate.

mod controller_session;
mod elector;
mod event;
mod lease_election;
mod observed_lease;
mod record;
#[cfg(test)]
mod tests;
mod timings;
mod virtual_lease;

#[cfg(test)]
pub(crate) use self::record::Term;
pub(crate) use self::{
    controller_session::StoredTerm,
    elector::{Candidate, Elector, Output, TermEnded},
    event::{EndReason, Event, gate_move},
    lease_election::State,
    record::{Acquisition, LeaseRecord, Reply, Request, WallMicros},
    timings::{Recovery, Timings},
    virtual_lease::{CallId, VirtualLease},
};
