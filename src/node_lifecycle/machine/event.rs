use crate::node_lifecycle::objects::{Node, PodMeta};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Event {
    pub(crate) what: What,
    pub(crate) name: Box<str>,
    pub(crate) uid: Box<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum What {
    Registered,
    Removing,
    NodeNotReady,
    PodNotReady { namespace: Box<str> },
}

impl Event {
    pub(crate) fn about(node: &Node, what: What) -> Self {
        Self { what, name: (*node.metadata.name).into(), uid: node.metadata.uid.clone() }
    }

    pub(crate) fn pod_not_ready(pod: &PodMeta) -> Self {
        let what = What::PodNotReady { namespace: pod.namespace.clone() };
        Self { what, name: pod.name.clone(), uid: pod.uid.clone() }
    }

    pub(crate) fn namespace(&self) -> &str {
        if let What::PodNotReady { namespace } = &self.what { namespace } else { "default" }
    }
}
