//! The election for one Lease: a pure state [`machine`], and the [`driver`] that does its I/O.

pub(crate) mod automatic;
pub(crate) mod driver;
pub(crate) mod machine;
#[cfg(test)]
mod model;
pub(crate) mod runner;
mod shared_gate;
pub(crate) mod unadopted;
