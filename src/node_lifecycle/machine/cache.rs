//! Keeps the machine's caches of nodes, Leases and pods up to date.

use kube::runtime::watcher::Event as WatchEvent;

use super::{
    event::{Event, EventKind},
    node_record::NodeRecord,
    pods::MarkingRule,
    state::Machine,
};
use crate::{
    nodes::objects::{Lease, Name, Node, Pod},
    support::clock::{Instant, Now},
};

impl Machine {
    pub(crate) fn observe_node(&mut self, event: WatchEvent<Node>, now: Now) {
        match event {
            WatchEvent::Apply(node) | WatchEvent::InitApply(node) => self.store_node(node, now),
            WatchEvent::Delete(node) => self.remove_node(&node.metadata.name),
            WatchEvent::Init => {
                for record in self.nodes.values_mut() {
                    record.listed = false;
                }
            }
            WatchEvent::InitDone => self.remove_unlisted_nodes(),
        }
    }

    pub(crate) fn observe_lease(&mut self, event: WatchEvent<Lease>, now: Instant) {
        match event {
            WatchEvent::Apply(lease) | WatchEvent::InitApply(lease) => {
                self.note_apiserver_reachable(now);
                let renew_time = lease.renew_time();
                if let Some(record) = self.nodes.get_mut(&*lease.metadata.name) {
                    record.observe_lease(renew_time, now);
                }
                self.leases.insert(lease.metadata.name, renew_time);
            }
            WatchEvent::Delete(lease) => {
                self.leases.remove(&lease.metadata.name);
            }
            WatchEvent::Init => self.leases.clear(),
            WatchEvent::InitDone => {}
        }
    }

    pub(crate) fn observe_pod(&mut self, event: WatchEvent<Pod>) {
        match event {
            WatchEvent::Apply(pod) | WatchEvent::InitApply(pod) => self.store_pod(pod),
            WatchEvent::Delete(pod) => self.pods.delete(&pod),
            WatchEvent::Init => self.pods.begin_list(),
            WatchEvent::InitDone => self.pods.end_list(),
        }
    }

    /// Caches a node from the watch or from a reply, unless the cached version is as new.
    pub(super) fn store_node(&mut self, node: Node, now: Now) {
        let name = node.metadata.name.clone();
        let renew_time = self.leases.get(&*name).copied();
        let is_running = self.is_running();
        self.marking_limit.invalidate();
        match self.nodes.get_mut(&name) {
            // A relist clears `listed`, so its nodes are accepted even if their versions are
            // older, as they are after etcd is restored.
            Some(record) if record.listed && record.node.version() >= node.version() => return,
            Some(record) if record.node.metadata.uid == node.metadata.uid => {
                record.listed = true;
                let transition = record.update(node, renew_time, &self.config, now.instant);
                // A detector's verdict does not wait for the next pass.
                let verdict = if is_running { record.compare_ready() } else { None };
                for transition in [transition, verdict].into_iter().flatten() {
                    self.apply_transition(&name, transition);
                }
            }
            // The node is new, though it may reuse the name of a deleted one.
            _ => {
                self.remove_node(&name);
                let record = NodeRecord::new(node, renew_time, &self.config, now);
                self.nodes.insert(name.clone(), record);
            }
        }
        self.schedule(&name);
    }

    fn remove_node(&mut self, name: &str) {
        let Some(record) = self.nodes.remove(name) else { return };
        self.pods.cancel_marking(name);
        self.marking_limit.invalidate();
        if record.is_registered() && !self.config.pods_only {
            self.removal_events.push(Event::for_node(&record.node, EventKind::Removing));
        }
    }

    fn remove_unlisted_nodes(&mut self) {
        let unlisted = self.nodes.iter().filter(|(_, record)| !record.listed);
        let names: Vec<Name> = unlisted.map(|(name, _)| name.clone()).collect();
        for name in names {
            self.remove_node(&name);
        }
    }

    fn store_pod(&mut self, pod: Pod) {
        let Some(record) = self.nodes.get(&*pod.spec.node_name) else {
            self.pods.apply(pod, MarkingRule::default());
            return;
        };
        self.pods.apply(pod, record.marking_rule(&self.config));
        if record.is_down(&self.config) {
            let name = record.node.metadata.name.clone();
            self.schedule(&name);
        }
    }
}
