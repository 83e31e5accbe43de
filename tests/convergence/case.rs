//! A case is a set of objects, the changes that users make to them, and their right end state.

use async_trait::async_trait;

use crate::{controller::Controller, objects::Namespace};

/// Every timer is set to this many seconds. It then fires after a stock controller has lost its
/// Lease, and before the outage ends.
pub(crate) const TIMER_SECONDS: u64 = 13;

/// A run calls these steps in the order in which they are declared. The end state must not depend
/// on how far the controller had come when the fault began.
#[async_trait(?Send)]
pub(crate) trait Case {
    /// The name of the case's namespace.
    fn name(&self) -> &'static str;

    fn controller(&self) -> Controller;

    /// Creates the objects that exist beforehand, and waits until the controller has handled them.
    async fn prepare(&self, namespace: &Namespace);

    /// Starts timers of [`TIMER_SECONDS`] in the controller. This must not wait for anything.
    async fn set_timers(&self, _: &Namespace) {}

    /// Starts a backlog whose first result takes so long that the others would be done by then.
    /// Waits for that result.
    async fn start_slow_backlog(&self, _: &Namespace) {}

    async fn start_backlog(&self, _: &Namespace) {}

    /// The share of the backlog that is done, if the case has a backlog.
    async fn share_done(&self, _: &Namespace) -> Option<f64> {
        None
    }

    /// Removes the reason for a timer. The controller is already cut off, under any fault.
    async fn cancel_timers(&self, _: &Namespace) {}

    /// Runs during the outage if the fault leaves the apiserver working, and otherwise at its end.
    async fn change_objects(&self, _: &Namespace) {}

    /// Returns the same subjects in every call.
    async fn observe(&self, namespace: &Namespace) -> Vec<Observation>;
}

/// The state of an object, or of a group of objects, beside the state in which it should end.
#[derive(PartialEq)]
pub(crate) struct Observation {
    pub(crate) subject: String,
    pub(crate) expected: String,
    pub(crate) actual: String,
}

impl Observation {
    pub(crate) fn new(subject: &str, expected: impl ToString, actual: impl ToString) -> Self {
        Self {
            subject: subject.to_owned(),
            expected: expected.to_string(),
            actual: actual.to_string(),
        }
    }

    pub(crate) fn is_right(&self) -> bool {
        self.actual == self.expected
    }
}
