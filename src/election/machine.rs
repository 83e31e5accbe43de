//! Every decision of the election, with no I/O: each method takes the time as an argument.
//!
//! "We" is the sidecar. A *call* comes from the controller, and a *request* goes to the apiserver.
//! In comments, "an elector" is the controller's election library.
//!
//! - [`lease_election`] is client-go's protocol on the real Lease, with recovery added.
//! - [`virtual_lease`] answers a controller's own Lease calls. [`proposal`] says what a write means,
//!   [`controller_session`] whether the controller leads, and [`lease_view`] what it is shown.
//! - [`deposed`] says how long a process may go on believing in a term that has ended.
//! - [`elector`] combines them for one Lease.
//! - [`leases`] has an elector for each Lease of the [`policy`], and is all that the driver talks to.
//! - [`event`] lists what can happen, and how each event moves the gate.
//! - [`timings`] has every duration.
//!
//! The calls on all other Leases go through [`passing`]. In automatic mode, [`unadopted_lease`] finds
//! an election among them, [`adoption`] says what it requires of the gate, and [`joint_gate`] combines
//! the requirements of all Leases.

mod adoption;
mod controller_session;
mod deposed;
mod elector;
mod event;
mod joint_gate;
mod lease_election;
mod lease_view;
mod leases;
mod observed_lease;
mod own_writes;
mod passing;
mod policy;
mod proposal;
mod record;
#[cfg(test)]
mod tests;
mod timings;
mod unadopted_lease;
mod virtual_lease;

#[cfg(test)]
pub(crate) use self::record::{Acquisition, Term, WallMicros};
pub(crate) use self::{
    controller_session::StoredTerm,
    elector::{BetweenTerms, Elector, TermEnded},
    event::{EndReason, Event, Notice, gate_move},
    lease_election::State,
    leases::{Freezer, Input, LeaseInput, LeaseOutput, Leases, MAX_ADOPTED, Output, Process},
    passing::{Instruction, PassingCall, PassingInput, Refusal, WatchedElection},
    policy::{Policy, StandbyWrites},
    record::{LeaseRecord, Reply, Request},
    timings::{REFUSAL_PAUSE, Recovery, Timings},
    virtual_lease::{CallId, Outgoing},
};
