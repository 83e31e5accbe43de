//! What the proxy and the admin port see of a process's elections, and how they reach the driver.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use super::{
    driver::{EndedTerms, Report, RestartCauses},
    machine::{
        CallId, Instruction, MAX_ADOPTED, Notice, PassingInput, Policy, Timings, WatchedElection,
    },
};
use crate::{
    freeze::FreezeControl,
    gate::{self, Gate, GateControl, State},
    k8s::lease::{LeaseAnswer, LeaseName, Write},
    outside::RecoveryStatus,
    support::clock::Instant,
};

/// How many calls on one Lease the driver holds, those whose callers have gone included.
const MAX_OPEN_CALLS: usize = 128;

/// Everything that the rest of the process may know of its elections.
#[derive(Clone)]
pub(crate) struct Elections {
    pub(crate) gate: Gate,
    pub(crate) traffic: watch::Sender<ControllerTraffic>,
    /// When the controller last sent a request of any kind.
    pub(crate) last_request_at: Arc<Mutex<Instant>>,
    /// How many requests of any kind the controller has sent.
    pub(crate) requests: Arc<AtomicU64>,
    /// Changes each time that a term ends because etcd was restored. It has the time within which the
    /// controller will exit for that, which is zero if it will not.
    pub(crate) restores: watch::Receiver<Duration>,
    pub(crate) ended_terms: EndedTerms,
    pub(crate) restart_causes: RestartCauses,
    /// With `--freeze`, and under `writegate run`.
    pub(crate) freezer: Option<FreezeControl>,
    pub(crate) recovery: watch::Receiver<RecoveryStatus>,
    policy: Arc<Policy>,
    leases: watch::Receiver<BTreeMap<LeaseName, LeaseHandle>>,
    sightings: watch::Receiver<Sightings>,
    passing_calls: Arc<AtomicU64>,
    senders: Senders,
    configured_timings: Timings,
}

/// The driver's end of [`Elections`].
pub(crate) struct ElectionsControl {
    pub(crate) gate: GateControl,
    pub(super) restores: watch::Sender<Duration>,
    pub(super) notices: mpsc::UnboundedReceiver<(LeaseName, Notice)>,
    pub(super) messages: mpsc::UnboundedReceiver<Message>,
    leases: watch::Sender<BTreeMap<LeaseName, LeaseHandle>>,
    sightings: watch::Sender<Sightings>,
    senders: Senders,
}

/// The elections that have shown in the controller's calls.
#[derive(Default)]
struct Sightings {
    watched: BTreeMap<LeaseName, WatchedElection>,
    has_seen_any: bool,
}

/// A send fails only when the driver has stopped.
#[derive(Clone)]
struct Senders {
    notices: mpsc::UnboundedSender<(LeaseName, Notice)>,
    messages: mpsc::UnboundedSender<Message>,
}

pub(super) enum Message {
    Call(LeaseName, OpenCall),
    /// The sender takes the instruction that follows from the input.
    Passing(CallId, PassingInput, Option<oneshot::Sender<Instruction>>),
}

/// One call on a Lease that is neither named nor adopted. To drop this is to abandon the call.
pub(crate) struct PassingHandle<'a> {
    id: CallId,
    messages: &'a mpsc::UnboundedSender<Message>,
}

pub(super) struct OpenCall {
    /// `None` for a read.
    pub(super) write: Option<Box<Write>>,
    pub(super) answer: oneshot::Sender<LeaseAnswer>,
    _place: OwnedSemaphorePermit,
}

/// What the proxy sees of the controller, apart from its calls on the Lease.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ControllerTraffic {
    /// How often it has closed its last connection with a watch open. Only a drill reads this.
    pub(crate) disconnects: u64,
    /// It has begun a watch that includes its Lease.
    pub(crate) watches_lease: bool,
    /// It has written the ConfigMap of a `configmapsleases` lock.
    pub(crate) locks_config_map: bool,
}

/// A named or adopted Lease.
#[derive(Clone)]
pub(crate) struct LeaseHandle {
    pub(crate) name: LeaseName,
    report: watch::Receiver<Report>,
    open_calls: Arc<Semaphore>,
    senders: Senders,
}

impl Elections {
    pub(crate) fn new(
        policy: Policy,
        timings: Timings,
        ended_terms: EndedTerms,
        freezer: Option<FreezeControl>,
        recovery: watch::Receiver<RecoveryStatus>,
    ) -> (ElectionsControl, Self) {
        let (gate_control, gate) = gate::new();
        let (notice_sender, notices) = mpsc::unbounded_channel();
        let (message_sender, messages) = mpsc::unbounded_channel();
        let control = ElectionsControl {
            gate: gate_control,
            restores: watch::Sender::default(),
            notices,
            messages,
            leases: watch::Sender::default(),
            sightings: watch::Sender::default(),
            senders: Senders { notices: notice_sender, messages: message_sender },
        };
        let elections = Self {
            policy: Arc::new(policy),
            gate,
            traffic: watch::Sender::default(),
            last_request_at: Arc::default(),
            requests: Arc::default(),
            restores: control.restores.subscribe(),
            ended_terms,
            restart_causes: RestartCauses::new(),
            freezer,
            recovery,
            leases: control.leases.subscribe(),
            sightings: control.sightings.subscribe(),
            passing_calls: Arc::default(),
            senders: control.senders.clone(),
            configured_timings: timings,
        };
        (control, elections)
    }

    /// The named Lease, or the adopted ones in the order of their names.
    pub(crate) fn all(&self) -> Vec<LeaseHandle> {
        self.leases.borrow().values().cloned().collect()
    }

    pub(crate) fn lease(&self, name: &LeaseName) -> Option<LeaseHandle> {
        self.leases.borrow().get(name).cloned()
    }

    pub(crate) fn has_lease_in(&self, namespace: &str) -> bool {
        let first = LeaseName { namespace: namespace.to_owned(), name: String::new() };
        let leases = self.leases.borrow();
        leases.range(first..).next().is_some_and(|(name, _)| name.namespace == namespace)
    }

    /// A Lease that keeps the gate closed if there is one, and otherwise the first.
    pub(crate) fn decisive_lease(&self) -> Option<LeaseHandle> {
        decisive(&self.leases.borrow()).cloned()
    }

    pub(crate) fn notify_all(&self, notice: Notice) {
        self.leases.borrow().values().for_each(|lease| lease.notify(notice));
    }

    pub(crate) fn passing_call(&self) -> PassingHandle<'_> {
        let id = CallId(self.passing_calls.fetch_add(1, Relaxed));
        PassingHandle { id, messages: &self.senders.messages }
    }

    /// Whether a Lease is named, or the controller has ever read or won an election.
    pub(crate) fn has_seen_election(&self) -> bool {
        self.sightings.borrow().has_seen_any
    }

    /// The elections that the controller has read within their lease duration, as a standby does.
    pub(crate) fn watched(&self) -> Vec<(LeaseName, WatchedElection)> {
        let sightings = self.sightings.borrow();
        let recent =
            sightings.watched.iter().filter(|(_, it)| it.seen_at.elapsed() < it.record.duration);
        recent.map(|(lease, election)| (lease.clone(), election.clone())).collect()
    }

    /// The longest of the configured duration and those on the Leases that the controller holds or wants.
    pub(crate) fn longest_lease_duration(&self) -> Duration {
        let watched = self.watched().into_iter().map(|(_, election)| election.record.duration);
        let own = self.all().into_iter().filter_map(|lease| lease.report().duration);
        watched.chain(own).fold(self.configured_timings.lease_duration(), Duration::max)
    }

    /// See [`Policy::may_have_lease_in`].
    pub(crate) fn may_have_lease_in(&self, namespace: &str) -> bool {
        self.policy.may_have_lease_in(namespace)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.leases.borrow().len() >= MAX_ADOPTED
    }

    /// The freezer, if `--freeze` is on.
    pub(crate) fn freezing(&self) -> Option<&FreezeControl> {
        self.freezer.as_ref().filter(|freezer| freezer.freezes())
    }

    pub(crate) fn is_recovery_on(&self) -> bool {
        self.recovery.borrow().enabled
    }

    pub(crate) fn timings(&self) -> Timings {
        decisive(&self.leases.borrow()).map_or(self.configured_timings, LeaseHandle::timings)
    }

    /// See [`Timings::retransmit_overrun`].
    pub(crate) fn retransmit_overrun(&self) -> Duration {
        self.policy.retransmit_overrun(|| self.timings())
    }
}

fn decisive(leases: &BTreeMap<LeaseName, LeaseHandle>) -> Option<&LeaseHandle> {
    let closed = leases.values().find(|lease| lease.state() != State::Leading);
    closed.or(leases.values().next())
}

impl PassingHandle<'_> {
    /// Returns `None` if the driver has stopped.
    pub(crate) async fn next_instruction(&self, input: PassingInput) -> Option<Instruction> {
        let (sender, instruction) = oneshot::channel();
        self.messages.send(Message::Passing(self.id, input, Some(sender))).ok()?;
        instruction.await.ok()
    }
}

impl Drop for PassingHandle<'_> {
    fn drop(&mut self) {
        let _ = self.messages.send(Message::Passing(self.id, PassingInput::Abandoned, None));
    }
}

impl ElectionsControl {
    pub(crate) fn publish(&self, name: LeaseName, report: watch::Receiver<Report>) {
        let open_calls = Arc::new(Semaphore::new(MAX_OPEN_CALLS));
        let handle = LeaseHandle { name, report, open_calls, senders: self.senders.clone() };
        self.leases.send_modify(|leases| _ = leases.insert(handle.name.clone(), handle));
        self.sightings.send_modify(|sightings| sightings.has_seen_any = true);
    }

    pub(super) fn publish_watched(&self, lease: LeaseName, election: Option<WatchedElection>) {
        self.sightings.send_modify(|sightings| match election {
            Some(election) => {
                sightings.has_seen_any = true;
                sightings.watched.insert(lease, election);
            }
            None => _ = sightings.watched.remove(&lease),
        });
    }

    pub(super) fn withdraw(&self, name: &LeaseName) {
        self.leases.send_modify(|leases| _ = leases.remove(name));
    }
}

impl LeaseHandle {
    /// `write` is `None` for a read. Returns `None` if the election ends without an answer.
    pub(crate) async fn call(&self, write: Option<Write>) -> Option<LeaseAnswer> {
        let place = self.open_calls.clone().acquire_owned().await.ok()?;
        let (answer, answered) = oneshot::channel();
        let call = OpenCall { write: write.map(Box::new), answer, _place: place };
        self.senders.messages.send(Message::Call(self.name.clone(), call)).ok()?;
        answered.await.ok()
    }

    pub(crate) fn notify(&self, notice: Notice) {
        let _ = self.senders.notices.send((self.name.clone(), notice));
    }

    pub(crate) fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    /// Where the gate would stand if it followed this Lease alone.
    pub(crate) fn state(&self) -> State {
        self.report.borrow().gate.at(Instant::now()).state
    }

    /// The timings of the present term, or outside a term the configured ones.
    pub(crate) fn timings(&self) -> Timings {
        self.report.borrow().timings
    }

    /// Whether the election has stopped making attempts, which no outage can cause.
    pub(crate) fn is_election_stuck(&self) -> bool {
        let report = self.report.borrow();
        report.attempt_at.elapsed() > report.timings.stuck_after()
    }

    /// Whether a rival could lead by now, while the controller still believes that it does.
    pub(crate) fn may_overlap_with_rival(&self) -> bool {
        let report = self.report.borrow();
        report.possible_overlap.as_ref().is_some_and(|period| period.contains(&Instant::now()))
    }
}
