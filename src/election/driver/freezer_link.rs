//! Keeps one Lease's election and the freezer informed of each other.

use tokio::sync::watch;

use crate::{
    election::machine::Elector,
    freeze::{FreezeControl, FreezeStatus, RenewalPace, TermStatus},
    k8s::lease::LeaseName,
    support::clock::Instant,
};

pub(super) struct FreezerLink {
    lease: LeaseName,
    control: FreezeControl,
    status: watch::Receiver<FreezeStatus>,
    /// The generation of the controller's processes that the election is for.
    generation: u64,
    pace: RenewalPace,
    reported: Option<TermStatus>,
}

impl FreezerLink {
    pub(super) fn new(control: FreezeControl, lease: LeaseName) -> Self {
        let generation = control.status().generation;
        let status = control.subscribe();
        Self { lease, control, status, generation, pace: RenewalPace::default(), reported: None }
    }

    /// The controller believes in a term that it won before this election began.
    pub(super) fn note_earlier_term(&self) {
        self.control.add_term(&self.lease);
    }

    /// Waits until the freezer's status changes. Cancel safe.
    pub(super) async fn changed(link: &mut Option<Self>) {
        match link {
            // This cannot fail, since `control` holds the sender.
            Some(link) => _ = link.status.changed().await,
            None => std::future::pending().await,
        }
    }

    pub(super) fn inform_election(&mut self, elector: &mut Elector) {
        let status = self.status.borrow_and_update();
        if status.generation != self.generation {
            self.generation = status.generation;
            self.pace = RenewalPace::default();
            self.reported = None;
            elector.handle_controller_exit();
        }
        elector.handle_freeze_state(status.state());
    }

    /// Call this before the gate moves, and before a call is answered.
    pub(super) fn inform_freezer(&mut self, elector: &Elector) {
        let status = elector.term_status(self.pace.next_renewal());
        if self.reported.as_ref() != Some(&status) {
            self.reported = Some(status.clone());
            self.control.update_term(self.generation, &self.lease, status);
        }
    }

    pub(super) fn is_kill_pending(&self) -> bool {
        self.status.borrow().is_kill_pending()
    }

    pub(super) fn note_call(&mut self) {
        self.pace.note_call(Instant::now());
    }

    pub(super) fn note_answer(&mut self) {
        self.pace.note_answer(Instant::now());
    }
}
