//! The pods of each node, and which of them are still to be marked NotReady.

use std::collections::HashMap;

use crate::node_lifecycle::objects::{Pod, PodMeta, Version};

#[derive(Debug, Default)]
pub(super) struct Pods(HashMap<Box<str>, Vec<Entry>>);

#[derive(Debug)]
struct Entry {
    meta: PodMeta,
    mark: Mark,
    /// Seen since the latest list began.
    listed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mark {
    /// The pod is NotReady already, or has no Ready condition.
    NotNeeded,
    NotDue,
    Due,
    /// Due again at the next pass, or when the pod changes.
    Failed,
}

/// Which pods of a node are due as soon as we hear of them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MarkingRule {
    /// Those that we did not know.
    pub(super) new_pods: bool,
    /// Those that were Ready before the node failed, though the pod watch is only now saying so.
    /// Should pods have an etcd of their own, the worst that comes of comparing their versions
    /// with a node's is that a pod is marked which turned Ready on a node that is down.
    pub(super) older_than: Option<Version>,
}

impl Pods {
    pub(super) fn apply(&mut self, pod: Pod, marking_rule: MarkingRule) {
        let can_be_marked = pod.can_be_marked();
        let entries = self.0.entry(pod.spec.node_name).or_default();
        let known = entries.iter_mut().find(|entry| entry.meta.uid == pod.metadata.uid);
        let mark = match known.as_ref().map(|entry| entry.mark) {
            _ if !can_be_marked => Mark::NotNeeded,
            _ if Some(pod.metadata.resource_version) < marking_rule.older_than => Mark::Due,
            None if marking_rule.new_pods => Mark::Due,
            Some(Mark::Due | Mark::Failed) => Mark::Due,
            None | Some(Mark::NotNeeded | Mark::NotDue) => Mark::NotDue,
        };
        let entry = Entry { meta: pod.metadata, mark, listed: true };
        match known {
            Some(known) => *known = entry,
            None => entries.push(entry),
        }
    }

    pub(super) fn delete(&mut self, pod: &Pod) {
        let Some(entries) = self.0.get_mut(&pod.spec.node_name) else { return };
        entries.retain(|entry| entry.meta.uid != pod.metadata.uid);
        if entries.is_empty() {
            self.0.remove(&pod.spec.node_name);
        }
    }

    pub(super) fn begin_list(&mut self) {
        self.0.values_mut().flatten().for_each(|entry| entry.listed = false);
    }

    pub(super) fn end_list(&mut self) {
        self.0.retain(|_, entries| {
            entries.retain(|entry| entry.listed);
            entries.shrink_to_fit();
            !entries.is_empty()
        });
    }

    /// Makes all of a node's pods due.
    pub(super) fn set_all_due(&mut self, node: &str) {
        self.shift(node, &[Mark::NotDue], Mark::Due);
    }

    /// Drops what was still to be done on a node.
    pub(super) fn cancel_marking(&mut self, node: &str) {
        self.shift(node, &[Mark::Due, Mark::Failed], Mark::NotDue);
    }

    pub(super) fn retry(&mut self, node: &str) {
        self.shift(node, &[Mark::Failed], Mark::Due);
    }

    /// Leaves all of a node's due pods for the next pass.
    pub(super) fn postpone(&mut self, node: &str) {
        self.shift(node, &[Mark::Due], Mark::Failed);
    }

    pub(super) fn next_due(&self, node: &str) -> Option<&PodMeta> {
        self.0.get(node)?.iter().find(|entry| entry.mark == Mark::Due).map(|entry| &entry.meta)
    }

    /// Records how a write to `pod` ended, unless there has been urgent of the pod since.
    pub(super) fn settle(&mut self, node: &str, pod: &PodMeta, marked: bool) {
        let unchanged = |entry: &&mut Entry| {
            entry.meta.uid == pod.uid && entry.meta.resource_version == pod.resource_version
        };
        match self.0.get_mut(node).and_then(|entries| entries.iter_mut().find(unchanged)) {
            Some(entry) if marked => entry.mark = Mark::NotNeeded,
            Some(entry) if entry.mark == Mark::Due => entry.mark = Mark::Failed,
            _ => {}
        }
    }

    fn shift(&mut self, node: &str, from: &[Mark], to: Mark) {
        let entries = self.0.get_mut(node).into_iter().flatten();
        entries.filter(|entry| from.contains(&entry.mark)).for_each(|entry| entry.mark = to);
    }
}
