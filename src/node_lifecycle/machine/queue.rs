use std::collections::{HashSet, VecDeque};

use crate::node_lifecycle::objects::Name;

/// Names in order of arrival, each of them once.
#[derive(Debug, Default)]
pub(super) struct Queue {
    order: VecDeque<Name>,
    members: HashSet<Name>,
}

impl Queue {
    pub(super) fn push(&mut self, name: &Name) {
        if self.members.insert(name.clone()) {
            self.order.push_back(name.clone());
        }
    }

    /// Puts a name first.
    pub(super) fn push_front(&mut self, name: Name) {
        if !self.members.insert(name.clone()) {
            self.order.retain(|queued| *queued != name);
        }
        self.order.push_front(name);
    }

    pub(super) fn pop(&mut self) -> Option<Name> {
        self.order.pop_front().inspect(|name| drop(self.members.take(name)))
    }
}
