//! The freezer's work, whether in a pod or under `writegate run`: it holds the deadline, and stops,
//! continues or kills the controller.

use std::{
    io::{self, Write},
    path::Path,
    time::Duration,
};

use rustix::process::Signal;
use tokio::net::UnixStream;

use super::{
    process::{Process, SignalFailure},
    processes::{self, KILL_RETRY_INTERVAL, Scope},
    protocol::{self, Deadline, Order, Receiver, Report, Sender, SocketPath},
};
use crate::support::clock::{self, Instant};

/// How often the container and the stopped processes are looked at, and a lost connection is tried again.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const PROBLEM_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A frozen controller is killed when the sidecar has been silent for this long. It is enough for
/// the kubelet to restart a sidecar that has crashed three times in a row.
const SIDECAR_SILENCE_LIMIT: Duration = Duration::from_secs(60);

/// Why the controller is to be killed.
#[derive(Debug, thiserror::Error)]
pub(super) enum KillReason {
    #[error("its term has ended")]
    Ordered,
    #[error("it was told to terminate, and may not run to do so")]
    TerminatedWhileFrozen,
    #[error("its first process has exited")]
    Exited,
    #[error(transparent)]
    Processes(#[from] processes::Error),
    #[error("it was frozen, and the sidecar has been silent for {SIDECAR_SILENCE_LIMIT:?}")]
    SidecarSilent,
    #[error("the sidecar has exited")]
    SidecarExited,
    #[error("the freezer has failed: {0}")]
    Failed(#[from] io::Error),
}

/// What the caller of [`Freezer::step`] may have to act on.
pub(super) enum Step {
    Nothing,
    Disconnected,
    Start,
    Signal(Signal),
}

pub(super) struct Freezer {
    scope: Scope,
    socket: SocketPath,
    connection: Option<Connection>,
    /// For how long the controller has been frozen with no word from the sidecar.
    sidecar_silence: Duration,
    /// The program has been sent SIGTERM or SIGINT through us.
    is_terminating: bool,
    /// `None` while the controller holds no Lease.
    deadline: Option<Deadline>,
    /// The processes that we have stopped, with the controller's first one first.
    frozen: Option<Vec<Process>>,
    /// The controller's first process could not be stopped when the freezer started.
    failed_trial: Option<SignalFailure>,
    problem: Option<String>,
    next_problem_check: Instant,
}

struct Connection {
    reports: Sender,
    orders: Receiver,
    last_report: Option<Report>,
}

impl Freezer {
    pub(super) fn new(scope: Scope, state_dir: &Path) -> io::Result<Self> {
        Ok(Self {
            scope,
            socket: SocketPath::in_folder(state_dir)?,
            connection: None,
            sidecar_silence: Duration::ZERO,
            is_terminating: false,
            deadline: None,
            frozen: None,
            failed_trial: None,
            problem: None,
            next_problem_check: Instant::ZERO,
        })
    }

    /// Tries the signals on `process` before the controller may lead. A failure is reported for good.
    pub(super) fn try_signals(&mut self, process: &Process) {
        self.failed_trial = process.try_signals().err();
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    /// Whether a process that is started now may run.
    pub(super) fn allows_running(&self) -> bool {
        self.deadline.is_none_or(|deadline| Instant::now() < deadline.stop_at)
    }

    /// Does not wait for the sidecar: the kernel accepts or refuses the connection at once.
    pub(super) async fn connect(&mut self) -> io::Result<()> {
        let (reports, orders) = protocol::split(UnixStream::connect(self.socket.get()).await?)?;
        self.connection = Some(Connection { reports, orders, last_report: None });
        Ok(())
    }

    /// Does what is due, and then waits for one order or until more is due. Cancel safe.
    pub(super) async fn step(&mut self) -> Result<Step, KillReason> {
        self.enforce_deadline()?;
        // CRI-O lets a container's other processes live on. This freezer would then answer for the
        // next container, whose processes it does not see.
        if self.scope.has_container_exited() {
            return Err(KillReason::Exited);
        }
        if self.next_problem_check <= Instant::now() {
            self.problem = match &self.failed_trial {
                Some(failure) => Some(failure.to_string()),
                None => self.scope.check().err().map(|error| error.to_string()),
            };
            self.next_problem_check = Instant::now() + PROBLEM_POLL_INTERVAL;
        }
        self.report_state();

        let timer = clock::sleep_until(self.wake_at());
        let Some(connection) = &mut self.connection else {
            timer.await;
            return Ok(Step::Nothing);
        };
        let order = tokio::select! {
            biased;
            order = connection.orders.receive() => order,
            () = timer => return Ok(Step::Nothing),
        };
        let Some(order) = order else {
            self.connection = None;
            return Ok(Step::Disconnected);
        };
        self.handle_order(order)
    }

    /// Kills the controller without continuing it, and tells the sidecar. For as long as a process
    /// survives, this reports that as a problem and tries again.
    pub(super) async fn kill(mut self, reason: &KillReason) {
        while let Err(error) = self.scope.kill() {
            let problem = error.to_string();
            if self.problem.as_ref() != Some(&problem) {
                // Under `writegate run`, this is the sidecar's log.
                let _ = writeln!(io::stderr(), "error: cannot kill the program: {problem}");
            }
            self.problem = Some(problem);
            self.frozen = None;
            self.report_for(KILL_RETRY_INTERVAL).await;
        }
        self.report(match reason {
            KillReason::Exited => Report::Exited,
            _ => Report::Killed { reason: reason.to_string() },
        });
    }

    /// Keeps the sidecar informed for `time`, also one that has restarted, and ignores its orders.
    async fn report_for(&mut self, time: Duration) {
        let end = Instant::now() + time;
        if !self.is_connected() {
            let _ = self.connect().await;
        }
        self.report_state();
        while let Some(connection) = &mut self.connection {
            tokio::select! {
                order = connection.orders.receive::<Order>() => if order.is_none() {
                    self.connection = None;
                },
                () = clock::sleep_until(end) => break,
            }
        }
        clock::sleep_until(end).await;
    }

    fn handle_order(&mut self, order: Order) -> Result<Step, KillReason> {
        self.sidecar_silence = Duration::ZERO;
        match order {
            Order::RunUntil(deadline) => self.deadline = Some(deadline),
            Order::StopBy(other) => {
                let present = self.deadline.unwrap_or(Deadline { stop_at: Instant::ZERO, ..other });
                self.deadline = Some(if other.stop_at < present.stop_at { other } else { present });
            }
            Order::ClearDeadline => self.deadline = None,
            Order::Kill => return Err(KillReason::Ordered),
            Order::Heartbeat => {}
            Order::Start => return Ok(Step::Start),
            Order::Signal(number) => {
                let signal = Signal::from_named_raw(number);
                self.is_terminating |= matches!(signal, Some(Signal::TERM | Signal::INT));
                return Ok(signal.map_or(Step::Nothing, Step::Signal));
            }
        }
        Ok(Step::Nothing)
    }

    fn enforce_deadline(&mut self) -> Result<(), KillReason> {
        let Some(deadline) = self.deadline.filter(|_| !self.allows_running()) else {
            if self.frozen.take().is_some() {
                self.scope.resume()?;
            }
            return Ok(());
        };
        // Somebody else may have sent SIGCONT, as systemd does after SIGTERM.
        let can_run = |process: &Process| process.refresh().is_some_and(|now| now.can_run());
        if self.frozen.as_ref().is_none_or(|frozen| frozen.iter().any(can_run)) {
            self.frozen = Some(self.scope.stop(deadline.stop_time_limit)?);
        }
        // A stopped process takes no signal, so one from the kubelet stays pending.
        let is_told_to_terminate =
            |first: &Process| first.has_pending(Signal::TERM) || first.has_pending(Signal::INT);
        let first_process = self.frozen.iter().flatten().next();
        if self.is_terminating || first_process.is_some_and(is_told_to_terminate) {
            return Err(KillReason::TerminatedWhileFrozen);
        }
        // Counting the looks, and not the time, leaves out a pause of the whole machine.
        self.sidecar_silence += POLL_INTERVAL;
        if self.sidecar_silence > SIDECAR_SILENCE_LIMIT {
            return Err(KillReason::SidecarSilent);
        }
        Ok(())
    }

    fn wake_at(&self) -> Instant {
        let poll_at = Instant::now() + POLL_INTERVAL;
        let next_stop = self.deadline.filter(|_| self.frozen.is_none());
        next_stop.map_or(poll_at, |deadline| deadline.stop_at.min(poll_at))
    }

    fn report_state(&mut self) {
        self.report(Report::Watching {
            holds_lease: self.deadline.is_some(),
            is_frozen: self.frozen.as_ref().is_some_and(|stopped| !stopped.is_empty()),
            problem: self.problem.clone(),
        });
    }

    fn report(&mut self, report: Report) {
        if let Some(connection) = &mut self.connection
            && connection.last_report.as_ref() != Some(&report)
        {
            connection.reports.send(&report);
            connection.last_report = Some(report);
        }
    }
}
