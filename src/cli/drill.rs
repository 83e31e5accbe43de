//! `writegate drill`.

use std::{
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use http::{Method, Request, header::AUTHORIZATION};
use http_body_util::{BodyExt, Empty, Limited};
use secrecy::{ExposeSecret, SecretString};

use super::status::{self, AdminAddress};
use crate::{
    BoxError,
    fleet::printable,
    freeze::FreezeState,
    gate::State,
    inject::pod::STATE_DIR,
    k8s::{duration, kubeconfig::Source},
    proxy::frontend::read_local_token,
    sidecar::{DrillStatus, LeaderStatus, MAX_DRILL},
    support::{http_client, telemetry::ErrorChain},
};

/// By default, the gate stays closed for this long, unless the recovery deadline is short.
const TIME_CLOSED: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY: usize = 64 << 10;
/// How many lease durations a new pod may take to lead. The Lease expires in one, and its elector then
/// has to try again.
const TAKEOVER_DURATIONS: u32 = 2;
/// How long after the outage the sidecar may take to find out whether its term goes on.
const RECOVERY_WAIT: Duration = Duration::from_secs(60);
/// How long the controller is watched after that, for its first write, its lists and its exit.
const WATCH_TIME: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Options {
    /// How long to cut the sidecar off from the apiserver [default: up to 20s more than the renew deadline]
    #[arg(long, value_parser = parse_duration)]
    duration: Option<Duration>,

    /// The sidecar's state folder. The default is that of an injected sidecar
    #[arg(long, env = "WRITEGATE_STATE_DIR", value_name = "DIR", default_value = STATE_DIR)]
    state_dir: PathBuf,

    #[command(flatten)]
    address: AdminAddress,
}

struct Drill {
    address: SocketAddr,
    token: SecretString,
    began: Instant,
    /// The line of progress that was printed last, without its time.
    shown: String,
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = duration::parse(text)?;
    if duration.is_zero() || duration > MAX_DRILL {
        return Err(format!("it must be more than zero, and {MAX_DRILL:?} at most"));
    }
    Ok(duration)
}

/// Fails if the controller does not keep its term.
pub(super) async fn run(options: Options) -> Result<ExitCode, BoxError> {
    let Options { duration, state_dir, address } = options;
    let address = address.reachable();
    if !address.ip().is_loopback() {
        return Err("the token would be sent without TLS; run this beside the sidecar".into());
    }
    let profile = Source::Files(vec![state_dir.join("kubeconfig")]).profile();
    let token = profile.ok().and_then(|profile| profile.user.token);
    // The kubeconfig has the controller's own `tokenFile` instead, if it had one.
    let token =
        token.or_else(|| read_local_token(&state_dir).map(Into::into)).ok_or_else(|| {
            format!("cannot read a sidecar's kubeconfig in {state_dir:?}; pass its --state-dir")
        })?;
    let mut drill = Drill { address, token, began: Instant::now(), shown: String::new() };
    let first = drill.wait_for_term().await?;
    let mut out = io::stdout();
    if let Some(warning) = first.recovery_warning() {
        writeln!(out, "Nothing was cut off, since {}.", printable(&warning))?;
        writeln!(out, "The drill has failed.")?;
        return Ok(ExitCode::FAILURE);
    }
    let before = drill.call(Method::GET, "/drill").await?;
    let duration = choose_duration(duration, &before)?;

    writeln!(
        out,
        "Cutting the leader of the Lease {} off from the apiserver for {duration:?}.",
        first.main.lease
    )?;
    writeln!(
        out,
        "Standbys are not cut off. If there is one, it may take over, and this controller then restarts."
    )?;
    writeln!(out, "The outage ends by itself, even if this command is interrupted.\n")?;
    drill.call(Method::POST, &format!("/drill?duration={}ms", duration.as_millis())).await?;
    drill.began = Instant::now();
    let mut report = Report::default();
    // With `--lease`, the sidecar exits when its term ends.
    if let Err(error) = drill.follow(&first, before, &mut report).await {
        let silence = format!("the sidecar has stopped answering ({})", ErrorChain(&*error));
        report.term_end.get_or_insert(silence);
    }
    write!(out, "\n{report}")?;
    Ok(if report.has_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn choose_duration(wanted: Option<Duration>, status: &DrillStatus) -> Result<Duration, BoxError> {
    let renew_deadline = Duration::try_from_secs_f64(status.renew_deadline_seconds)?;
    let recovery_deadline = status.recovery_deadline_seconds.map(Duration::try_from_secs_f64);
    let recovery_deadline = recovery_deadline.transpose()?.unwrap_or(Duration::MAX);
    // The last renewal before the outage may be half a renew deadline old.
    let time_to_spare = recovery_deadline.saturating_sub(renew_deadline / 2);
    let time_closed = TIME_CLOSED.min(time_to_spare / 2);
    let duration = wanted.unwrap_or(renew_deadline.saturating_add(time_closed).min(MAX_DRILL));
    let longest_term = renew_deadline.saturating_add(recovery_deadline);
    if duration >= longest_term {
        let problem = format!(
            "the recovery deadline ends the term within {longest_term:?} of an outage, so one of \
             {duration:?} would only restart the controller; pass a shorter --duration"
        );
        return Err(problem.into());
    }
    if duration <= renew_deadline {
        let problem = format!(
            "the gate may stay open for {renew_deadline:?} without a renewal, so an outage of \
             {duration:?} would show nothing; pass a longer --duration, of {MAX_DRILL:?} at most"
        );
        return Err(problem.into());
    }
    Ok(duration)
}

impl Drill {
    /// Waits until the sidecar leads. Just after a rollout, the Lease still names a pod that has gone.
    async fn wait_for_term(&self) -> Result<LeaderStatus, BoxError> {
        let mut limit = Duration::ZERO;
        loop {
            let status = status::fetch(self.address).await?;
            if status.main.state == State::Leading && status.open {
                return Ok(status);
            }
            // The sidecar may learn the duration only when the controller first reads its Lease.
            let seconds = self.call(Method::GET, "/drill").await?.lease_duration_seconds;
            let takeover = Duration::try_from_secs_f64(seconds)?.saturating_mul(TAKEOVER_DURATIONS);
            if takeover > limit {
                limit = takeover;
                writeln!(io::stdout(), "Waiting up to {limit:?} for this pod to lead.")?;
            }
            if self.began.elapsed() > limit {
                let holder = printable(status.main.holder.as_deref().unwrap_or("nobody"));
                let problem = format!(
                    "this sidecar does not lead, and {holder} does; drill the leader, or if that \
                     has gone, try again when its Lease has expired"
                );
                return Err(problem.into());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn follow(
        &mut self,
        first: &LeaderStatus,
        before: DrillStatus,
        report: &mut Report,
    ) -> Result<(), BoxError> {
        // When the outage ended, and the count of writes until then.
        let mut end: Option<(Instant, u64)> = None;
        let mut decided_at = None;
        let mut writes = before.writes;
        loop {
            let counts = self.call(Method::GET, "/drill").await?;
            let leader = status::fetch(self.address).await?;
            self.show_progress(&leader, counts.seconds_left > 0.0)?;
            report.has_gate_closed |= !leader.open;
            report.recovery_warning = leader.recovery_warning();
            report.lists = counts.lists.saturating_sub(before.lists);
            report.has_exited = counts.disconnects > before.disconnects;
            report.failing_writes = counts.failing_writes;
            if report.term_end.is_none()
                && let Some(reason) = why_term_ended(first, &leader)
            {
                // Printed now, since this command ends with the sidecar's container.
                writeln!(io::stdout(), "{:>9}the term has ended, because {reason}", "")?;
                report.term_end = Some(reason);
            }
            if counts.seconds_left > 0.0 {
                writes = counts.writes;
            } else {
                let (ended_at, writes) = *end.get_or_insert((Instant::now(), writes));
                if counts.writes > writes {
                    report.first_write_after.get_or_insert(ended_at.elapsed());
                }
                // The sidecar itself ends the term if the watches take too long to catch up.
                if (leader.open && !counts.is_in_recovery) || report.term_end.is_some() {
                    decided_at.get_or_insert(Instant::now());
                } else if !leader.open && ended_at.elapsed() > RECOVERY_WAIT {
                    report.term_end = Some(format!("it was not renewed within {RECOVERY_WAIT:?}"));
                }
            }
            if decided_at.is_some_and(|at| at.elapsed() > WATCH_TIME) {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn show_progress(&mut self, leader: &LeaderStatus, is_cut_off: bool) -> io::Result<()> {
        let is_frozen = leader.freeze.as_ref().is_some_and(|it| it.state == FreezeState::Frozen);
        let line = format!(
            "{}; {}; the gate is {}{}",
            if is_cut_off { "cut off" } else { "connected" },
            leader.main.state,
            if leader.open { "open" } else { "closed" },
            if is_frozen { "; the controller is frozen" } else { "" },
        );
        if line != self.shown {
            writeln!(io::stdout(), "{:>6.1}s  {line}", self.began.elapsed().as_secs_f64())?;
            self.shown = line;
        }
        Ok(())
    }

    async fn call(&self, method: Method, path: &str) -> Result<DrillStatus, BoxError> {
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            request.header(AUTHORIZATION, format!("Bearer {}", self.token.expose_secret()));
        let exchange = async {
            let (head, body) = http_client::send(request.body(Empty::new())?).await?.into_parts();
            Ok::<_, BoxError>((
                head.status,
                Limited::new(body, MAX_BODY).collect().await?.to_bytes(),
            ))
        };
        let (status, body) = tokio::time::timeout(REQUEST_TIMEOUT, exchange).await??;
        if !status.is_success() {
            let answer = printable(str::from_utf8(&body)?.trim());
            return Err(format!("the sidecar answers {status}: {answer}").into());
        }
        Ok(serde_json::from_slice(&body)?)
    }
}

/// `None` while every Lease that the controller held at first is in the same term.
fn why_term_ended(first: &LeaderStatus, now: &LeaderStatus) -> Option<String> {
    let mut held = first.leases.iter().filter(|lease| lease.state == State::Leading);
    held.find_map(|before| {
        let lease = now.leases.iter().find(|lease| lease.lease == before.lease);
        let goes_on = lease.is_some_and(|lease| {
            matches!(lease.state, State::Leading | State::Recovering)
                && lease.lease_transitions == before.lease_transitions
        });
        let reason = lease.and_then(|lease| lease.last_term_ended.clone());
        (!goes_on).then(|| reason.unwrap_or_else(|| "the controller no longer holds it".to_owned()))
    })
}

#[derive(Default)]
struct Report {
    has_gate_closed: bool,
    term_end: Option<String>,
    has_exited: bool,
    /// Recovery has been switched off during the drill.
    recovery_warning: Option<String>,
    lists: u64,
    first_write_after: Option<Duration>,
    failing_writes: Vec<String>,
}

impl Report {
    fn has_passed(&self) -> bool {
        let has_kept_term = self.term_end.is_none() && !self.has_exited;
        self.has_gate_closed && has_kept_term && self.recovery_warning.is_none()
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.term_end {
            None => writeln!(f, "Term:      kept")?,
            Some(reason) => writeln!(f, "Term:      ended, because {reason}")?,
        }
        let restarted = match (self.has_exited, &self.term_end) {
            (true, _) => "yes",
            (false, Some(_)) => "not yet; a controller that exits when it loses its Lease will",
            (false, None) => "no",
        };
        writeln!(f, "Restarted: {restarted}")?;
        match self.lists {
            0 => writeln!(f, "Relisted:  no")?,
            lists => writeln!(f, "Relisted:  lists since the drill began: {lists}")?,
        }
        match self.first_write_after {
            Some(time) => writeln!(f, "Wrote:     {:.2}s after the outage", time.as_secs_f64())?,
            None => writeln!(f, "Wrote:     nothing in {WATCH_TIME:?}; it may have had no work")?,
        }
        match self.failing_writes.first() {
            None => writeln!(f, "Failing:   nothing")?,
            Some(path) => writeln!(
                f,
                "Failing:   paths whose last write has failed: {}, such as {}",
                self.failing_writes.len(),
                printable(path)
            )?,
        }
        if let Some(warning) = &self.recovery_warning {
            writeln!(f, "Warning:   {}", printable(warning))?;
        }
        if self.has_passed() {
            writeln!(f, "The drill has passed.")
        } else if self.term_end.is_none() && !self.has_gate_closed {
            writeln!(f, "The gate never closed, so this shows nothing; make --duration longer.")
        } else {
            writeln!(f, "The drill has failed.")
        }
    }
}
