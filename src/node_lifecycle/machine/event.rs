//! The Kubernetes Events that the machine asks the driver to record.

use crate::nodes::objects::{Node, PodMeta};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Event {
    pub(crate) kind: EventKind,
    /// The name of the node or pod that the event is about.
    pub(crate) name: Box<str>,
    pub(crate) uid: Box<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum EventKind {
    Registered,
    Removing,
    NodeNotReady,
    PodNotReady { namespace: Box<str> },
}

impl Event {
    pub(crate) fn for_node(node: &Node, kind: EventKind) -> Self {
        Self { kind, name: (*node.metadata.name).into(), uid: node.metadata.uid.clone() }
    }

    pub(crate) fn pod_not_ready(pod: &PodMeta) -> Self {
        let kind = EventKind::PodNotReady { namespace: pod.namespace.clone() };
        Self { kind, name: pod.name.clone(), uid: pod.uid.clone() }
    }

    pub(crate) fn namespace(&self) -> &str {
        match &self.kind {
            EventKind::PodNotReady { namespace } => namespace,
            EventKind::Registered | EventKind::Removing | EventKind::NodeNotReady => "default",
        }
    }
}
