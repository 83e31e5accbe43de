//! `writegate-node-lifecycle` against a real control plane.
//!
//! A node controller acts on the whole cluster, so each test has a cluster of its own, and runs
//! many scenarios on it: side by side where they can keep to their own zones.

mod chart;
mod cli;
mod controller;
mod detector;
mod example_detector;
mod external;
mod fault_proxy;
mod manifests;
mod parity;
mod simulation;
