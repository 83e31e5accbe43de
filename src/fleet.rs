//! `writegate survey`, `status -A` and `check`: the controllers and sidecars of a whole cluster.
//!
//! They only read. They reach each sidecar through the apiserver, with the user's own kubeconfig.

pub(crate) mod check;
mod cluster;
mod sidecars;
mod survey;
pub(crate) mod table;

pub(crate) use self::{
    cluster::Cluster,
    sidecars::{SidecarReport, report_all},
    survey::{Circumstances, survey},
};

/// Text from the cluster, which anybody may have chosen, must not send control codes to a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
