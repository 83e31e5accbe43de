//! The write gate: a deadline that the elector moves and everybody else reads.
//!
//! It starts closed, and closes by itself when the deadline passes or its [`GateControl`] is dropped.

mod open_period;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

pub(crate) use self::open_period::OpenPeriod;
use crate::support::{
    clock::{
        Instant, {self},
    },
    sync::lock,
};

/// How long the apiserver may go on working at a write that nobody waits for.
const DOUBT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    #[default]
    Standby,
    Leading,
    Recovering,
    Ended,
}

impl State {
    pub(crate) const ALL: [Self; 4] = [Self::Standby, Self::Leading, Self::Recovering, Self::Ended];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Standby => "standby",
            Self::Leading => "leading",
            Self::Recovering => "recovering",
            Self::Ended => "ended",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// What the elector tells people. None of it decides anything.
#[derive(Clone, Debug, Default)]
pub(crate) struct Report {
    pub(crate) identity: Option<String>,
    pub(crate) holder: Option<String>,
    pub(crate) transitions: Option<i32>,
    /// Why the gate is closed.
    pub(crate) reason: Option<String>,
    /// Why the last term ended.
    pub(crate) last_end: Option<String>,
    pub(crate) warning: Option<String>,
    pub(crate) renewed_at: Option<Instant>,
    pub(crate) contact_at: Option<Instant>,
    pub(crate) attempt_at: Instant,
}

/// Where the gate stands.
#[derive(Clone, Debug, Default)]
pub(crate) struct GateStatus {
    pub(crate) state: State,
    /// Counts this process's terms.
    pub(crate) term: u64,
    /// When the gate last reopened in this term.
    pub(crate) recovered_at: Option<Instant>,
    pub(crate) report: Arc<Report>,
    /// Present exactly while leading.
    period: Option<OpenPeriod>,
}

/// The writes in flight, and those whose outcome nobody knows.
#[derive(Debug, Default)]
struct InFlightWrites {
    /// How many there are, and until when an abandoned one may still commit.
    entries: Mutex<(usize, Instant)>,
    emptied: Notify,
}

pub(crate) fn new() -> (GateControl, Gate) {
    let (sender, receiver) = watch::channel(GateStatus::default());
    let writes = Arc::<InFlightWrites>::default();
    let control = GateControl { status: sender, writes: writes.clone(), period: None };
    (control, Gate { status: receiver, writes })
}

/// The elector's handle.
pub(crate) struct GateControl {
    status: watch::Sender<GateStatus>,
    writes: Arc<InFlightWrites>,
    /// Outlives the status's own copy while writes settle.
    period: Option<OpenPeriod>,
}

impl GateControl {
    /// Opens the gate, or keeps it open, until `deadline`.
    pub(crate) fn open_until(&mut self, deadline: Instant, report: Report) {
        let extended = self.period.as_ref().is_some_and(|period| period.extend(deadline));
        if !extended {
            self.cut();
            self.period = Some(OpenPeriod::until(deadline));
        }
        self.status.send_modify(|status| {
            if !extended && status.is_in_term() {
                status.recovered_at = Some(Instant::now());
            }
            status.enter(State::Leading, self.period.clone(), report);
        });
    }

    /// Closes the gate and resets the sockets of all writes in flight.
    pub(crate) fn close(&mut self, state: State, report: Report) {
        self.status.send_modify(|status| status.enter(state, None, report));
        self.cut();
    }

    /// Ends the term, but lets writes in flight run until [`Self::close`] or the deadline.
    pub(crate) fn drain(&mut self, report: Report) {
        self.status.send_modify(|status| status.enter(State::Ended, None, report));
    }

    /// Waits until no write is in flight. Cancel safe.
    pub(crate) async fn drained(&self) {
        loop {
            let emptied = self.writes.emptied.notified();
            if lock(&self.writes.entries).0 == 0 {
                return;
            }
            emptied.await;
        }
    }

    /// Whether every write that was let through is known to have finished.
    pub(crate) fn is_settled(&self) -> bool {
        let (in_flight, doubt_until) = *lock(&self.writes.entries);
        in_flight == 0 && doubt_until <= Instant::now()
    }

    /// An earlier process let writes through, and we cannot know what became of them.
    pub(crate) fn inherit_doubt(&self) {
        lock(&self.writes.entries).1 = Instant::now() + DOUBT;
    }

    fn cut(&mut self) {
        if let Some(period) = self.period.take() {
            period.close();
        }
    }
}

impl Drop for GateControl {
    fn drop(&mut self) {
        let mut report = Report::clone(&self.status.borrow().report);
        report.reason = Some("the election has stopped".to_owned());
        self.close(State::Ended, report);
    }
}

impl GateStatus {
    pub(crate) fn is_open(&self) -> bool {
        self.state == State::Leading
    }

    pub(crate) fn is_in_term(&self) -> bool {
        matches!(self.state, State::Leading | State::Recovering)
    }

    fn enter(&mut self, state: State, period: Option<OpenPeriod>, report: Report) {
        let was_in_term = self.is_in_term();
        (self.state, self.period, self.report) = (state, period, Arc::new(report));
        if self.is_in_term() && !was_in_term {
            self.term += 1;
            self.recovered_at = None;
        }
    }

    /// The elector may be late with the news that the deadline has passed.
    fn as_of_now(&self) -> Self {
        match &self.period {
            Some(period) if !period.is_open() => {
                Self { state: State::Recovering, period: None, ..self.clone() }
            }
            _ => self.clone(),
        }
    }
}

/// The read handle.
#[derive(Clone, Debug)]
pub(crate) struct Gate {
    status: watch::Receiver<GateStatus>,
    writes: Arc<InFlightWrites>,
}

impl Gate {
    pub(crate) fn status(&self) -> GateStatus {
        self.status.borrow().as_of_now()
    }

    /// Reads the status, and lets one write through if the gate is open.
    pub(crate) fn admit(&self) -> (GateStatus, Option<WritePermit>) {
        // The borrow keeps the elector out until the write is in the writes.
        let current = self.status.borrow();
        let status = current.as_of_now();
        let permit = status.period.clone().map(|period| {
            lock(&self.writes.entries).0 += 1;
            WritePermit { period, writes: self.writes.clone(), in_doubt: false }
        });
        (status, permit)
    }

    /// Waits for a status that satisfies `wanted`. Cancel safe.
    pub(crate) async fn wait_for(&self, wanted: impl Fn(&GateStatus) -> bool) -> GateStatus {
        let mut changes = self.status.clone();
        loop {
            let status = changes.borrow_and_update().as_of_now();
            if wanted(&status) {
                return status;
            }
            let deadline = status.period.map(|period| period.deadline());
            tokio::select! {
                Ok(()) = changes.changed() => {}
                () = clock::sleep_until_some(deadline) => {}
            }
        }
    }

    /// Resets the sockets at each deadline, even if the elector is stuck.
    pub(crate) async fn enforce(self) -> Infallible {
        loop {
            if let Some(period) = self.wait_for(GateStatus::is_open).await.period {
                period.expire().await;
            }
        }
    }
}

/// Leave for one write, which counts as in flight until this is dropped.
#[derive(Debug)]
pub(crate) struct WritePermit {
    period: OpenPeriod,
    writes: Arc<InFlightWrites>,
    in_doubt: bool,
}

impl WritePermit {
    /// The write may only use sockets of this period.
    pub(crate) fn period(&self) -> &OpenPeriod {
        &self.period
    }

    /// Set from the moment that the write may have left until a definite answer is back.
    pub(crate) fn set_in_doubt(&mut self, in_doubt: bool) {
        self.in_doubt = in_doubt;
    }
}

impl Drop for WritePermit {
    fn drop(&mut self) {
        let (in_flight, doubt_until) = &mut *lock(&self.writes.entries);
        if self.in_doubt {
            *doubt_until = Instant::now() + DOUBT;
        }
        *in_flight -= 1;
        if *in_flight == 0 {
            self.writes.emptied.notify_waiters();
        }
    }
}
