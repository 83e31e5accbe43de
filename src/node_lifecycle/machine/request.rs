//! The requests that the machine asks the driver to send, and how they can end.

use serde_json::Value;

use crate::node_lifecycle::objects::{Lease, Name, Node, PodMeta};

/// A request, and the node on whose behalf it is made.
#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) node: Name,
    pub(crate) request: Request,
}

#[derive(Debug)]
pub(crate) enum Request {
    GetLease,
    GetNode,
    PatchNodeStatus(Value),
    PatchNode(Value),
    PatchPodStatus(PodMeta, Value),
}

impl Request {
    /// The request's label in metrics and logs.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::GetLease => "get_lease",
            Self::GetNode => "get_node",
            Self::PatchNodeStatus(_) => "patch_node_status",
            Self::PatchNode(_) => "patch_node",
            Self::PatchPodStatus(..) => "patch_pod_status",
        }
    }
}

#[derive(Debug)]
pub(crate) enum Reply {
    Lease(Lease),
    Node(Box<Node>),
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    NotFound,
    /// The object has changed since the version that the patch names.
    Conflict,
    /// The sidecar rejected the write without forwarding it.
    GateClosed,
    /// Any other client error, such as 403.
    Refused,
    /// No answer, or a server error. A write may or may not have happened.
    Unanswered,
}
