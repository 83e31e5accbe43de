//! Keeps the held writes to each object in the order of their arrival.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::OwnedMutexGuard;

use crate::{k8s::request::Target, support::sync::lock};

/// Tokio's mutex is taken in the order in which it was asked for.
type Queue = Arc<tokio::sync::Mutex<()>>;

#[derive(Default)]
pub(super) struct ObjectOrder(Mutex<HashMap<String, Queue>>);

/// A write's place in its object's queue. The next write waits until this is dropped.
pub(super) struct Place<'a> {
    order: &'a ObjectOrder,
    object: String,
    queue: Queue,
    turn: Option<OwnedMutexGuard<()>>,
}

impl ObjectOrder {
    /// `None` for a write that names no object, such as a create.
    pub(super) fn join(&self, target: Target<'_>) -> Option<Place<'_>> {
        let Target { group, namespace, resource, name, .. } = target;
        if name.is_empty() {
            return None;
        }
        let object = format!("{group}/{resource}/{namespace}/{name}");
        let queue = lock(&self.0).entry(object.clone()).or_default().clone();
        Some(Place { order: self, object, queue, turn: None })
    }
}

impl Place<'_> {
    /// Waits until the earlier writes have been answered.
    pub(super) async fn reach_front(&mut self) {
        if self.turn.is_none() {
            self.turn = Some(self.queue.clone().lock_owned().await);
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        const MAP_AND_THIS_PLACE: usize = 2;
        self.turn = None;
        let mut queues = lock(&self.order.0);
        if Arc::strong_count(&self.queue) == MAP_AND_THIS_PLACE {
            queues.remove(&self.object);
        }
    }
}
