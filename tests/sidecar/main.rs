//! `writegate proxy` against a real control plane.

mod allow;
mod credentials;
mod election;
mod gate;
mod hosting;
mod install;
mod kubelet;
mod outages;
mod partition;
mod pause;
mod startup;
mod streams;
