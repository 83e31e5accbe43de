//! The pods of each node, and which of them are still to be marked NotReady.

use std::collections::HashMap;

use crate::nodes::objects::{Pod, PodMeta, Version};

#[derive(Debug, Default)]
pub(super) struct Pods {
    by_node: HashMap<Box<str>, Vec<Entry>>,
}

#[derive(Debug)]
struct Entry {
    meta: PodMeta,
    marking: Marking,
    /// Whether the pod has been seen since the latest list of pods began.
    listed: bool,
}

/// Whether a pod is to be marked NotReady.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Marking {
    /// The pod is NotReady already, or has no Ready condition.
    NotNeeded,
    /// The pod will be marked if its node fails.
    NotDue,
    /// The pod is to be marked now.
    Due,
    /// A request failed. The pod is due again at the next pass, or when it changes.
    Postponed,
}

/// Which of a node's pods are due to be marked as soon as the watch delivers them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MarkingRule {
    /// Whether pods that are not cached yet are due.
    pub(super) new_pods: bool,
    /// Pods last written before this version of the node are due: they were Ready before the node
    /// failed, and the pod watch is late in saying so.
    ///
    /// Pod and node versions are comparable only if both are stored in one etcd. If they are not,
    /// the worst result is the marking of a pod that became Ready on a node that is down.
    pub(super) older_than: Option<Version>,
}

impl Pods {
    pub(super) fn apply(&mut self, pod: Pod, rule: MarkingRule) {
        let can_be_marked = pod.can_be_marked();
        let predates_failure =
            rule.older_than.is_some_and(|failed| pod.metadata.resource_version < failed);
        let entries = self.by_node.entry(pod.spec.node_name).or_default();
        let cached = entries.iter_mut().find(|entry| entry.meta.uid == pod.metadata.uid);
        let is_due = match &cached {
            Some(entry) => matches!(entry.marking, Marking::Due | Marking::Postponed),
            None => rule.new_pods,
        };
        let marking = if !can_be_marked {
            Marking::NotNeeded
        } else if is_due || predates_failure {
            Marking::Due
        } else {
            Marking::NotDue
        };
        let entry = Entry { meta: pod.metadata, marking, listed: true };
        match cached {
            Some(cached) => *cached = entry,
            None => entries.push(entry),
        }
    }

    pub(super) fn delete(&mut self, pod: &Pod) {
        let Some(entries) = self.by_node.get_mut(&pod.spec.node_name) else { return };
        entries.retain(|entry| entry.meta.uid != pod.metadata.uid);
        if entries.is_empty() {
            self.by_node.remove(&pod.spec.node_name);
        }
    }

    pub(super) fn begin_list(&mut self) {
        for entry in self.by_node.values_mut().flatten() {
            entry.listed = false;
        }
    }

    /// Removes the pods that the list did not contain.
    pub(super) fn end_list(&mut self) {
        for entries in self.by_node.values_mut() {
            entries.retain(|entry| entry.listed);
            entries.shrink_to_fit();
        }
        self.by_node.retain(|_, entries| !entries.is_empty());
    }

    pub(super) fn set_all_due(&mut self, node: &str) {
        self.change_all(node, &[Marking::NotDue], Marking::Due);
    }

    pub(super) fn cancel_marking(&mut self, node: &str) {
        self.change_all(node, &[Marking::Due, Marking::Postponed], Marking::NotDue);
    }

    pub(super) fn retry_postponed(&mut self, node: &str) {
        self.change_all(node, &[Marking::Postponed], Marking::Due);
    }

    /// Leaves all of a node's due pods for the next pass.
    pub(super) fn postpone_all(&mut self, node: &str) {
        self.change_all(node, &[Marking::Due], Marking::Postponed);
    }

    pub(super) fn next_due(&self, node: &str) -> Option<&PodMeta> {
        let entries = self.by_node.get(node)?;
        let due = entries.iter().find(|entry| entry.marking == Marking::Due)?;
        Some(&due.meta)
    }

    /// Records that `pod` has been marked, unless the cache has a newer version of it.
    pub(super) fn note_marked(&mut self, node: &str, pod: &PodMeta) {
        if let Some(entry) = self.find_same_version(node, pod) {
            entry.marking = Marking::NotNeeded;
        }
    }

    /// Leaves `pod` for the next pass, unless the cache has a newer version of it.
    pub(super) fn postpone(&mut self, node: &str, pod: &PodMeta) {
        if let Some(entry) = self.find_same_version(node, pod)
            && entry.marking == Marking::Due
        {
            entry.marking = Marking::Postponed;
        }
    }

    fn find_same_version(&mut self, node: &str, pod: &PodMeta) -> Option<&mut Entry> {
        self.by_node.get_mut(node)?.iter_mut().find(|entry| {
            entry.meta.uid == pod.uid && entry.meta.resource_version == pod.resource_version
        })
    }

    fn change_all(&mut self, node: &str, from: &[Marking], to: Marking) {
        let Some(entries) = self.by_node.get_mut(node) else { return };
        for entry in entries {
            if from.contains(&entry.marking) {
                entry.marking = to;
            }
        }
    }
}
