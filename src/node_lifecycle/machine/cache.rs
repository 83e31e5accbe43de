use kube::runtime::watcher::Event as Change;

use super::{
    event::{Event, What},
    node_record::Record,
    pods::Sentence,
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
    pub(crate) fn observe_node(&mut self, change: Change<Node>, now: Now) {
        match change {
            Change::Apply(node) | Change::InitApply(node) => self.store(node, now),
            Change::Delete(node) => self.forget(&node.metadata.name),
            Change::Init => self.nodes.values_mut().for_each(|record| record.listed = false),
            Change::InitDone => {
                let gone = self.nodes.iter().filter(|(_, record)| !record.listed);
                for name in gone.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
                    self.forget(&name);
                }
            }
        }
    }

    pub(crate) fn observe_lease(&mut self, change: Change<Lease>, now: Instant) {
        match change {
            Change::Apply(lease) | Change::InitApply(lease) => {
                self.regain_contact(now);
                let renewed = lease.renewed();
                if let Some(record) = self.nodes.get_mut(&*lease.metadata.name) {
                    record.observe_lease(renewed, now);
                }
                self.leases.insert(lease.metadata.name, renewed);
            }
            Change::Delete(lease) => drop(self.leases.remove(&lease.metadata.name)),
            Change::Init => self.leases.clear(),
            Change::InitDone => {}
        }
    }

    pub(crate) fn observe_pod(&mut self, change: Change<Pod>) {
        match change {
            Change::Apply(pod) | Change::InitApply(pod) => {
                let Some(record) = self.nodes.get(&*pod.spec.node_name) else {
                    return self.pods.apply(pod, Sentence::default());
                };
                self.pods.apply(pod, record.sentence(&self.config));
                if record.is_down(&self.config) {
                    self.schedule(&record.node.metadata.name.clone());
                }
            }
            Change::Delete(pod) => self.pods.delete(&pod),
            Change::Init => self.pods.begin_list(),
            Change::InitDone => self.pods.end_list(),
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
                if let Some(turn) = record.update(node, lease, &self.config, now.instant) {
                    self.follow(&name, turn);
                }
            }
            _ => {
                self.forget(&name);
                self.nodes.insert(name.clone(), Record::new(node, lease, &self.config, now));
            }
        }
        self.schedule(&name);
    }

    fn forget(&mut self, name: &str) {
        let Some(record) = self.nodes.remove(name) else { return };
        self.pods.reprieve(name);
        if record.is_registered() && !self.config.pods_only {
            self.departures.push(Event::about(&record.node, What::Removing));
        }
    }
}
