//! `writegate status -A` and `writegate check`: what the sidecars of a whole cluster are doing.
//!
//! Both only read. They reach each sidecar through the apiserver, with the user's own kubeconfig.

pub(crate) mod check;
mod cluster;
mod sidecars;
pub(crate) mod table;

pub(crate) use self::{
    cluster::Cluster,
    sidecars::{SidecarReport, report_all},
};

/// Text from the cluster, which anybody may have chosen, must not send control codes to a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
