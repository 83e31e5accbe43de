//! The requests that the machine asks the driver to send, and how they can end.

use serde_json::Value;

pub(crate) use crate::nodes::client::Failure;
use crate::nodes::objects::{Lease, Name, Node, PodMeta};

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
