//! A work queue of node names.

use std::collections::{HashSet, VecDeque};

use crate::nodes::objects::Name;

/// First in, first out. Like client-go's workqueue, it holds each name at most once.
#[derive(Debug, Default)]
pub(super) struct Queue {
    order: VecDeque<Name>,
    members: HashSet<Name>,
}

impl Queue {
    pub(super) fn push(&mut self, name: &Name) {
        let is_new = self.members.insert(name.clone());
        if is_new {
            self.order.push_back(name.clone());
        }
    }

    /// Puts a name first, even if it is queued already.
    pub(super) fn push_front(&mut self, name: Name) {
        let is_new = self.members.insert(name.clone());
        if !is_new {
            self.order.retain(|queued| *queued != name);
        }
        self.order.push_front(name);
    }

    pub(super) fn pop(&mut self) -> Option<Name> {
        let name = self.order.pop_front()?;
        self.members.remove(&name);
        Some(name)
    }
}
