//! Drives the election machine against the apiserver, and moves the gate to match.

mod app_health;
mod lease_client;
mod publisher;
mod virtual_lease;

use std::{pin::pin, sync::Arc};

use futures::{
    FutureExt,
    future::{Fuse, FusedFuture},
};
use k8s_openapi::jiff::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{app_health::HealthUrl, virtual_lease::VirtualLease};
use self::{lease_client::LeaseClient, publisher::Publisher};
use crate::{
    election::machine::{Election, EndReason, Release, State, Timings},
    gate::GateControl,
    k8s::lease::{LeaseMessage, LeaseName},
    support::clock::{
        Instant, {self},
    },
    upstream::Upstream,
};

/// Who decides when to campaign, and under which name.
pub(crate) enum Candidate {
    /// `--lease`.
    Sidecar { identity: String, health: Option<HealthUrl>, exit_on_loss: bool },
    /// `--controller-lease`.
    Controller { host: Box<VirtualLease>, calls: mpsc::Receiver<LeaseMessage> },
}

#[derive(Debug, thiserror::Error)]
#[error("the term has ended: {0}")]
pub(crate) struct TermEnded(EndReason);

pub(crate) struct Elector {
    timings: Timings,
    election: Election,
    candidate: Candidate,
    client: Arc<LeaseClient>,
    publisher: Publisher,
    /// How the loop ends, once the Lease has been seen to.
    verdict: Option<Result<(), TermEnded>>,
}

impl Elector {
    pub(crate) fn new(
        lease: LeaseName,
        timings: Timings,
        candidate: Candidate,
        upstream: Arc<Upstream>,
        gate: GateControl,
        registry: &prometheus::Registry,
    ) -> prometheus::Result<Self> {
        if candidate.host().is_some_and(VirtualLease::recalls_a_term) {
            gate.inherit_doubt();
        }
        let publisher = Publisher::new(gate, &lease, registry)?;
        let client = Arc::new(LeaseClient::new(lease, timings, upstream));
        let election = Election::new(timings);
        Ok(Self { timings, election, candidate, client, publisher, verdict: None })
    }

    /// Runs until `shutdown`, or until a term ends that is to end the process.
    pub(crate) async fn run(mut self, shutdown: CancellationToken) -> Result<(), TermEnded> {
        let mut healthy = match &self.candidate {
            Candidate::Sidecar { health: Some(url), .. } => url.follow(self.timings),
            _ => watch::channel(true).1,
        };
        let mut attempt = pin!(Fuse::terminated());
        loop {
            let now = Instant::now();
            self.steer(now, *healthy.borrow_and_update(), shutdown.is_cancelled());
            let settle_by = self.settle(now);
            if self.has_parted()
                && let Some(verdict) = self.verdict.take()
            {
                // A term that outlives us has writes in flight still.
                self.publisher.drain(self.timings.release_timeout()).await;
                return verdict;
            }
            if let Some(request) =
                self.election.poll_request(now, Timestamp::now().as_microsecond())
            {
                self.publisher.attempted(now, &request, &self.election);
                let labels = self.candidate.host().map(|host| host.labels()).unwrap_or_default();
                attempt.set(self.client.clone().perform(request, labels).fuse());
            }

            let host_wake = self.candidate.host().and_then(|host| host.wake_at());
            let wake = [self.election.wake_at(), host_wake, settle_by].into_iter().flatten().min();
            tokio::select! {
                biased;
                (reply, problem) = &mut attempt, if !attempt.is_terminated() => {
                    self.election.handle_reply(Instant::now(), reply);
                    self.publisher.answered(problem);
                }
                () = self.candidate.take_call(&mut self.election) => {}
                Ok(()) = healthy.changed() => {}
                () = shutdown.cancelled(), if self.verdict.is_none() => {}
                () = self.publisher.gate().drained(), if settle_by.is_some() => {}
                () = clock::sleep_until_some(wake) => {}
            }
        }
    }

    /// Tells the election what the candidate wants, and the gate what came of it.
    fn steer(&mut self, now: Instant, healthy: bool, shutdown: bool) {
        if shutdown {
            self.verdict.get_or_insert(Ok(()));
        }
        let election = &mut self.election;
        election.tick(now);
        match &mut self.candidate {
            Candidate::Sidecar { identity, exit_on_loss, .. } => {
                let wanted = healthy && self.verdict.is_none();
                election.campaign(wanted.then(|| identity.clone()));
                if !wanted {
                    election.resign(
                        if shutdown { EndReason::Shutdown } else { EndReason::Unhealthy },
                        now,
                    );
                }
                if let State::Ended { why, .. } = election.state()
                    && *exit_on_loss
                    && *why != EndReason::Withdrawn
                {
                    self.verdict.get_or_insert(Err(TermEnded(*why)));
                }
            }
            Candidate::Controller { host, .. } => {
                host.sync(election, now);
                // A controller that outlives us still acts as the leader, and will carry on when
                // we are back. Handing its Lease to a rival now would make two.
                if shutdown && !host.is_present() {
                    election.resign(EndReason::Shutdown, now);
                    host.sync(election, now);
                }
            }
        }
        self.publisher.publish(election, &self.candidate, healthy);
        if let Some(host) = self.candidate.host_mut() {
            host.answer_claim(election, now);
        }
    }

    /// After a resignation, returns how long writes in flight may still take.
    fn settle(&mut self, now: Instant) -> Option<Instant> {
        let State::Ended { at, parting: Release::AwaitingWrites(_), .. } = self.election.state()
        else {
            return None;
        };
        let limit = *at + self.timings.release_timeout();
        if now < limit && self.publisher.gate().drained().now_or_never().is_none() {
            return Some(limit);
        }
        let release = self.publisher.finish_drain();
        self.election.settled(release, now);
        None
    }

    /// Whether leaving now would neither strand a claim nor skip a release.
    fn has_parted(&self) -> bool {
        match self.election.state() {
            State::Standby { .. } => !self.election.is_writing(),
            State::Ended { parting, .. } => *parting == Release::Done,
            State::Leading { .. } | State::Recovering { .. } => true,
        }
    }
}

impl Candidate {
    fn host(&self) -> Option<&VirtualLease> {
        match self {
            Self::Sidecar { .. } => None,
            Self::Controller { host, .. } => Some(host),
        }
    }

    fn host_mut(&mut self) -> Option<&mut VirtualLease> {
        match self {
            Self::Sidecar { .. } => None,
            Self::Controller { host, .. } => Some(host),
        }
    }

    /// Answers the controller's next call. Cancel safe.
    async fn take_call(&mut self, election: &mut Election) {
        if let Self::Controller { host, calls } = self
            && let Some(event) = calls.recv().await
        {
            return host.handle(election, Instant::now(), event);
        }
        std::future::pending().await
    }
}
