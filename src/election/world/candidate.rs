//! One replica: its clock, its request, the driver's loop, and its gate.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Breach, Fate, News, Server, Trouble,
    client_go::{Controller, Rival},
    incarnation, reign,
};
use crate::{
    election::machine::{
        Election, EndReason, Reply, Request, State, Term, Timings, WallMicros,
        controller_session::ControllerSession,
    },
    support::clock::Instant,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// `--lease` with `--on-loss standby`, under one identity through all restarts.
    Sidecar,
    /// `--controller-lease`.
    Host,
    ClientGo,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Candidate {
    pub(super) kind: Kind,
    pub(super) troubles: Vec<Trouble>,
    /// The incarnations of the Lease that this process has heard of.
    pub(super) seen: BTreeSet<usize>,
    pub(super) news: Vec<News>,
    timings: Timings,
    pace: u32,
    program: Program,
    /// The request that is out, and when the driver gives up on it.
    flight: Option<(Flight, Instant)>,
    gate: Gate,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Program {
    Sidecar(Election),
    Host(Election, Box<(ControllerSession, Controller)>),
    ClientGo(Rival),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Flight {
    Outbound(Request),
    Inbound(Reply),
}

/// What the driver last published. It stands while the process is frozen.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Gate {
    /// The Lease's incarnation, and the deadline.
    open: Option<(usize, Instant)>,
    in_term: bool,
    /// The term for which it was last open, and the server's reign then. Outlives a crash.
    last: Option<(Term, u32)>,
    /// The reign in which a held write arrived. One arrives whenever it would be held.
    held: Option<u32>,
}

impl Candidate {
    pub(super) fn new(kind: Kind, timings: Timings, pace: u32) -> Self {
        let program = match kind {
            Kind::Sidecar => Program::Sidecar(Election::new(timings)),
            Kind::Host => Program::Host(Election::new(timings), Box::default()),
            Kind::ClientGo => Program::ClientGo(Rival::new("rival".to_owned(), timings)),
        };
        let (troubles, seen, news, gate) = Default::default();
        Self { kind, troubles, seen, news, timings, pace, program, flight: None, gate }
    }

    /// The incarnation of the Lease on the strength of which its gate is open, if it is.
    pub(super) fn open_on(&self, now: Duration) -> Option<usize> {
        self.gate.open.filter(|&(_, until)| self.clock(now) < until).map(|(uid, _)| uid)
    }

    /// How long it takes until its clock has advanced by `time`.
    pub(super) fn true_time(&self, time: Duration) -> Duration {
        Duration::from_nanos((time.as_nanos() * 1000).div_ceil(self.pace.into()) as u64)
    }

    pub(super) fn wake_at(&self) -> Option<Duration> {
        let (own, session, controller) = match &self.program {
            Program::Sidecar(election) => (election.wake_at(), None, None),
            Program::Host(e, host) => (e.wake_at(), host.0.wake_at(), Some(host.1.next_attempt)),
            Program::ClientGo(rival) => (rival.wake_at(), None, None),
        };
        let timeout = self.flight.as_ref().map(|(_, timeout)| *timeout);
        let own = [own, session, timeout].into_iter().filter(|_| !self.has(Trouble::Freeze));
        let controller = controller.filter(|_| !self.has(Trouble::FreezeController));
        own.chain([controller]).flatten().min().map(|at| self.true_time(at - Instant::ZERO))
    }

    pub(super) fn can_receive(&self) -> bool {
        self.flight.is_some() && !self.has(Trouble::Freeze) && !self.has(Trouble::Partition)
    }

    /// Returns a request that it has given up on.
    pub(super) fn step(
        &mut self,
        now: Duration,
        fate: Fate,
        server: &mut Server,
    ) -> Option<Request> {
        let now = self.clock(now);
        let awake = !self.has(Trouble::Freeze);
        if let Program::Host(election, host) = &mut self.program
            && !self.troubles.contains(&Trouble::FreezeController)
        {
            let (session, controller) = &mut **host;
            self.news.extend(controller.call(
                now,
                &self.timings,
                awake.then_some((session, election)),
            ));
        }
        if !awake {
            return None;
        }
        self.steer(now);
        if let Some((flight, _)) = self.flight.take_if(|(_, timeout)| *timeout <= now) {
            self.receive(now, Reply::Failed);
            return flight.into_request();
        }
        let stamp = (now - Instant::ZERO).as_micros() as WallMicros;
        let request = match &mut self.program {
            Program::Sidecar(e) | Program::Host(e, _) => e.poll_request(now, stamp),
            Program::ClientGo(rival) => rival.poll_request(now, stamp),
        }?;
        let timeout = now + self.timings.attempt_timeout();
        match if self.has(Trouble::Partition) { Fate::Lost } else { fate } {
            Fate::Answered => self.receive(now, server.serve(request)),
            Fate::Lost => self.receive(now, Reply::Unreachable),
            Fate::Unanswered => {
                server.serve(request);
                self.receive(now, Reply::Unreachable);
            }
            Fate::Straggles => {
                self.receive(now, Reply::Unreachable);
                return Some(request);
            }
            Fate::SlowRequest => self.flight = Some((Flight::Outbound(request), timeout)),
            Fate::SlowReply => {
                self.flight = Some((Flight::Inbound(server.serve(request)), timeout))
            }
        }
        None
    }

    pub(super) fn deliver(&mut self, now: Duration, server: &mut Server) {
        let reply = match self.flight.take().unwrap().0 {
            Flight::Outbound(request) => server.serve(request),
            Flight::Inbound(reply) => reply,
        };
        self.receive(self.clock(now), reply);
    }

    /// Returns the request that the old process left behind.
    pub(super) fn crash(&mut self, time: Duration) -> Option<Request> {
        let now = self.clock(time);
        match &mut self.program {
            Program::Sidecar(election) => *election = Election::new(self.timings),
            Program::Host(election, host) => {
                let (session, controller) = &mut **host;
                let recalled =
                    session.memory().cloned().map(|memory| ControllerSession::recall(memory, now));
                (*election, *session) = (Election::new(self.timings), recalled.unwrap_or_default());
                controller.lose_connection();
            }
            Program::ClientGo(rival) => {
                *rival = Rival::new(format!("rival {time:?}"), self.timings)
            }
        }
        self.troubles.retain(|&trouble| trouble != Trouble::Freeze);
        self.seen.clear();
        self.gate = Gate { last: self.gate.last.take(), ..Gate::default() };
        self.flight.take()?.0.into_request()
    }

    pub(super) fn crash_controller(&mut self, renamed: bool) {
        if let Program::Host(_, host) = &mut self.program {
            host.0.hang_up(0);
            host.1.restart(renamed);
        }
        self.troubles.retain(|&trouble| trouble != Trouble::FreezeController);
    }

    pub(super) fn resign(&mut self, now: Duration) {
        if self.has(Trouble::Freeze) {
            return;
        }
        let now = self.clock(now);
        match &mut self.program {
            Program::Sidecar(election) => election.resign(EndReason::Unhealthy, now),
            Program::Host(election, host) => {
                host.0.release(election, now);
                host.1.restart(false);
            }
            Program::ClientGo(_) => {}
        }
        self.steer(now);
    }

    fn has(&self, trouble: Trouble) -> bool {
        self.troubles.contains(&trouble)
    }

    fn clock(&self, now: Duration) -> Instant {
        Instant::ZERO + now * self.pace / 1000
    }

    fn receive(&mut self, now: Instant, reply: Reply) {
        if let Reply::Found(record) = &reply {
            self.seen.insert(incarnation(record));
        }
        match &mut self.program {
            Program::Sidecar(e) | Program::Host(e, _) => e.handle_reply(now, reply),
            Program::ClientGo(rival) => rival.handle_reply(now, reply),
        }
        self.steer(now);
    }

    /// What the elector does at the top of its loop.
    fn steer(&mut self, now: Instant) {
        let election = match &mut self.program {
            Program::Sidecar(election) => {
                election.tick(now);
                election.campaign(Some("sidecar".to_owned()));
                election
            }
            Program::Host(election, host) => {
                let (session, controller) = &mut **host;
                session.sync(election, now);
                self.news.extend(controller.observe(session, election));
                election
            }
            Program::ClientGo(rival) => {
                self.gate.open = rival.leads.as_ref().map(|(r, until)| (incarnation(r), *until));
                return;
            }
        };
        self.gate.publish(election, &mut self.news);
        election.settled(true, now);
    }
}

impl Flight {
    fn into_request(self) -> Option<Request> {
        if let Self::Outbound(request) = self { Some(request) } else { None }
    }
}

impl Gate {
    fn publish(&mut self, election: &Election, news: &mut Vec<News>) {
        let was_in_term = std::mem::replace(&mut self.in_term, election.term().is_some());
        let (held, last) = (self.held.take(), self.last.as_ref());
        self.open = None;
        match (election.state(), election.record()) {
            (State::Leading { term, until }, Some(record)) => {
                let reign = reign(record);
                if last.is_some_and(|(t, then)| (was_in_term || t == term) && *then != reign) {
                    news.push(News::Breach(Breach::ReopenedInAnotherTerm));
                }
                news.extend(held.map(|arrived| {
                    let crossed = News::Breach(Breach::HeldWriteCrossedTerms);
                    if arrived == reign { News::HeldWriteReleased } else { crossed }
                }));
                self.open = Some((incarnation(record), *until));
                self.last = Some((term.clone(), reign));
            }
            (State::Recovering { .. }, _) => self.held = held.or(last.map(|(_, reign)| *reign)),
            _ => {}
        }
    }
}
