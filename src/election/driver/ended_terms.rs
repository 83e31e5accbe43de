//! Counts and announces the ends of terms, and remembers the last.

use std::sync::{Arc, Mutex};

use prometheus::{IntCounterVec, Opts, Registry};
use strum::VariantArray;
use tokio::sync::broadcast;

use crate::{
    election::machine::EndReason,
    support::{sync::lock, telemetry::register},
};

#[derive(Clone, Debug)]
pub(crate) struct EndedTerm {
    /// `NAMESPACE/NAME`.
    pub(crate) lease: String,
    pub(crate) reason: EndReason,
}

/// None of this is kept with the Lease, since an adopted one is forgotten soon after its term.
#[derive(Clone)]
pub(crate) struct EndedTerms {
    count: IntCounterVec,
    last: Arc<Mutex<Option<EndedTerm>>>,
    announcements: broadcast::Sender<EndedTerm>,
}

impl EndedTerms {
    /// A subscriber that falls further behind than this misses announcements.
    const BACKLOG: usize = 16;

    pub(crate) fn new(registry: &Registry) -> prometheus::Result<Self> {
        let opts = Opts::new("writegate_terms_ended_total", "Terms that have ended.");
        let count = register(registry, IntCounterVec::new(opts, &["reason"]))?;
        // Create every series now, or Prometheus' `increase` would miss its first increase.
        for reason in EndReason::VARIANTS {
            count.with_label_values::<&str>(&[reason.into()]);
        }
        Ok(Self {
            count,
            last: Arc::default(),
            announcements: broadcast::Sender::new(Self::BACKLOG),
        })
    }

    pub(crate) fn subscribe(&self) -> broadcast::Receiver<EndedTerm> {
        self.announcements.subscribe()
    }

    pub(crate) fn last(&self) -> Option<EndedTerm> {
        lock(&self.last).clone()
    }

    pub(super) fn add(&self, term: EndedTerm) {
        *lock(&self.last) = Some(term.clone());
        self.count.with_label_values::<&str>(&[term.reason.into()]).inc();
        // An error means that there is no subscriber.
        let _ = self.announcements.send(term);
    }
}
