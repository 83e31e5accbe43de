use kube::runtime::watcher::Event as WatchEvent;

use super::{
    event::{Event, EventKind},
    node_record::NodeRecord,
    pods::MarkingRule,
    state::Machine,
};
use crate::{
    node_lifecycle::{
        now::Now,
        objects::{Lease, Node, Pod},
    },
    support::clock::Instant,
};

impl Machine {
    pub(crate) fn observe_node(&mut self, change: WatchEvent<Node>, now: Now) {
        match change {
            WatchEvent::Apply(node) | WatchEvent::InitApply(node) => self.store(node, now),
            WatchEvent::Delete(node) => self.forget(&node.metadata.name),
            WatchEvent::Init => self.nodes.values_mut().for_each(|record| record.listed = false),
            WatchEvent::InitDone => {
                let gone = self.nodes.iter().filter(|(_, record)| !record.listed);
                for name in gone.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                    self.forget(&name);
                }
            }
        }
    }

    pub(crate) fn observe_lease(&mut self, change: WatchEvent<Lease>, now: Instant) {
        match change {
            WatchEvent::Apply(lease) | WatchEvent::InitApply(lease) => {
                self.note_apiserver_reachable(now);
                let renewed = lease.renewed();
                if let Some(record) = self.nodes.get_mut(&*lease.metadata.name) {
                    record.observe_lease(renewed, now);
                }
                self.leases.insert(lease.metadata.name, renewed);
            }
            WatchEvent::Delete(lease) => drop(self.leases.remove(&lease.metadata.name)),
            WatchEvent::Init => self.leases.clear(),
            WatchEvent::InitDone => {}
        }
    }

    pub(crate) fn observe_pod(&mut self, change: WatchEvent<Pod>) {
        match change {
            WatchEvent::Apply(pod) | WatchEvent::InitApply(pod) => {
                let Some(record) = self.nodes.get(&*pod.spec.node_name) else {
                    return self.pods.apply(pod, MarkingRule::default());
                };
                self.pods.apply(pod, record.marking_rule(&self.config));
                if record.is_down(&self.config) {
                    self.schedule(&record.node.metadata.name.clone());
                }
            }
            WatchEvent::Delete(pod) => self.pods.delete(&pod),
            WatchEvent::Init => self.pods.begin_list(),
            WatchEvent::InitDone => self.pods.end_list(),
        }
    }

    /// Caches a node from the watch or from a reply, whichever is ahead.
    pub(super) fn store(&mut self, node: Node, now: Now) {
        let name = node.metadata.name.clone();
        let lease = self.leases.get(&*name).copied();
        match self.nodes.get_mut(&name) {
            // A new list is believed even if it goes back, as it does after etcd is restored.
            Some(record) if record.listed && record.node.version() >= node.version() => return,
            Some(record) if record.node.metadata.uid == node.metadata.uid => {
                record.listed = true;
                if let Some(transition) = record.update(node, lease, &self.config, now.instant) {
                    self.apply_transition(&name, transition);
                }
            }
            _ => {
                self.forget(&name);
                self.nodes.insert(name.clone(), NodeRecord::new(node, lease, &self.config, now));
            }
        }
        self.schedule(&name);
    }

    fn forget(&mut self, name: &str) {
        let Some(record) = self.nodes.remove(name) else { return };
        self.pods.cancel_marking(name);
        if record.is_registered() && !self.config.pods_only {
            self.removal_events.push(Event::for_node(&record.node, EventKind::Removing));
        }
    }
}
