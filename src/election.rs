//! The election for one Lease is a pure state [`machine`], and the [`driver`] that does its I/O. The
//! [`runner`] runs one driver for a named Lease, or in [`automatic`] mode one for each adopted Lease.
//! The rest of the process reads their state through [`elections`].

pub(crate) mod automatic;
pub(crate) mod driver;
pub(crate) mod elections;
pub(crate) mod machine;
#[cfg(test)]
mod model;
pub(crate) mod runner;
mod shared_gate;
pub(crate) mod unadopted;
