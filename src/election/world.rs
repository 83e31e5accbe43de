//! Three candidates, one Lease and the network between them, as one value that takes one
//! [`Action`] at a time and notices every [`Breach`]. The model checker tries all actions, and the
//! simulator random ones.
//!
//! [`Election`] and [`ControllerSession`](super::machine::controller_session::ControllerSession) are the shipped machines. Everything around
//! them is a model: the apiserver, the driver, the gate, and client-go.

mod candidate;
mod client_go;
mod model;
mod simulator;

use std::time::Duration;

use self::candidate::{Candidate, Kind};
use super::machine::{LeaseRecord, Reply, Request, Timings};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    /// True time, which no candidate can read.
    now: Duration,
    timings: Timings,
    server: Server,
    candidates: [Candidate; 3],
    /// Requests that were given up on, and may yet arrive.
    stragglers: Vec<Request>,
    /// What the last action brought about.
    news: Vec<News>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Wait(Duration),
    /// A candidate does what is due. If that is a request, this is what becomes of it.
    Step(usize, Fate),
    /// A slow request, or its reply, gets through.
    Deliver(usize),
    Straggle(usize),
    Begin(usize, Trouble),
    End(usize, Trouble),
    /// Kills the elector's process and starts another.
    Crash(usize),
    /// Likewise for a controller, which may come back under the same identity.
    CrashController {
        renamed: bool,
    },
    Resign(usize),
    DeleteLease,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    Answered,
    Lost,
    /// It is served, and the reply is lost.
    Unanswered,
    /// The connection breaks, and the request travels on.
    Straggles,
    SlowRequest,
    SlowReply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Trouble {
    Partition,
    Freeze,
    FreezeController,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum News {
    Breach(Breach),
    /// Two gates are open because the Lease was deleted, and the newcomer could not know better.
    ExcusedOverlap,
    Takeover,
    HeldWriteReleased,
    TermResumed,
    DeposedRefused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Breach {
    TwoGatesOpen,
    OpenLongAfterDeletion,
    ReopenedInAnotherTerm,
    HeldWriteCrossedTerms,
    ControllerRevived,
}

const FATES: [Fate; 6] = [
    Fate::Answered,
    Fate::Lost,
    Fate::Unanswered,
    Fate::Straggles,
    Fate::SlowRequest,
    Fate::SlowReply,
];
const HOST: usize = 1;

impl World {
    /// `paces` are the speeds of the candidates' clocks, in thousandths of true time.
    fn new(timings: Timings, paces: [u32; 3]) -> Self {
        let kinds = [Kind::Sidecar, Kind::Host, Kind::ClientGo];
        let candidates = [0, 1, 2].map(|i| Candidate::new(kinds[i], timings, paces[i]));
        let (now, server) = (Duration::ZERO, Server::default());
        Self { now, timings, server, candidates, stragglers: Vec::new(), news: Vec::new() }
    }

    /// Everything that can go wrong, apart from a request's fate.
    fn faults() -> Vec<Action> {
        let each = |i| {
            let [partition, freeze] = [Trouble::Partition, Trouble::Freeze];
            [Action::Begin(i, partition), Action::Begin(i, freeze), Action::Crash(i)]
        };
        let rest = [
            Action::Begin(HOST, Trouble::FreezeController),
            Action::CrashController { renamed: false },
            Action::CrashController { renamed: true },
            Action::Resign(0),
            Action::Resign(HOST),
            Action::DeleteLease,
        ];
        (0..3).flat_map(each).chain(rest).collect()
    }

    /// The ways in which something that went wrong may come to an end.
    fn recoveries(&self) -> Vec<Action> {
        let mut actions: Vec<_> = (0..self.stragglers.len()).map(Action::Straggle).collect();
        for (i, candidate) in self.candidates.iter().enumerate() {
            actions.extend(candidate.troubles.iter().map(|&trouble| Action::End(i, trouble)));
            actions.extend(candidate.can_receive().then_some(Action::Deliver(i)));
        }
        actions
    }

    /// The candidates that must [`Action::Step`] before time moves on.
    fn due(&self) -> impl Iterator<Item = usize> {
        (0..3).filter(|&i| self.candidates[i].wake_at().is_some_and(|at| at <= self.now))
    }

    fn apply(&mut self, action: Action) {
        let Self { now, server, candidates, stragglers, news, .. } = self;
        news.clear();
        let reigns = server.reigns;
        match action {
            Action::Wait(time) => *now += time,
            Action::Step(i, fate) => stragglers.extend(candidates[i].step(*now, fate, server)),
            Action::Deliver(i) => candidates[i].deliver(*now, server),
            Action::Straggle(i) => drop(server.serve(stragglers.remove(i))),
            Action::Begin(i, trouble) => {
                candidates[i].troubles.retain(|&other| other != trouble);
                candidates[i].troubles.push(trouble);
            }
            Action::End(i, trouble) => candidates[i].troubles.retain(|&other| other != trouble),
            Action::Crash(i) => stragglers.extend(candidates[i].crash(*now)),
            Action::CrashController { renamed } => candidates[HOST].crash_controller(renamed),
            Action::Resign(i) => candidates[i].resign(*now),
            Action::DeleteLease => server.delete(*now),
        }
        stragglers.retain(|request| server.could_ever_accept(request));
        news.extend(candidates.iter_mut().flat_map(|candidate| candidate.news.drain(..)));
        if server.reigns > reigns
            && server.lease.as_ref().is_some_and(|l| l.acquisition.transitions > 0)
        {
            news.push(News::Takeover);
        }
        self.inspect_gates();
    }

    fn inspect_gates(&mut self) {
        let open = || self.candidates.iter().filter_map(|c| Some((c, c.open_on(self.now)?)));
        for (candidate, uid) in open() {
            let grace = candidate.true_time(self.timings.renew_deadline());
            if self.server.deletions.get(uid).is_some_and(|&at| self.now >= at + grace) {
                self.news.push(News::Breach(Breach::OpenLongAfterDeletion));
            }
            for (_, older) in open().filter(|&(c, older)| c.kind != candidate.kind && older <= uid)
            {
                // Nobody can wait out a Lease that they never saw, and client-go waits out none.
                let excused = older < uid
                    && (candidate.kind == Kind::ClientGo || !candidate.seen.contains(&older));
                let breach = News::Breach(Breach::TwoGatesOpen);
                self.news.push(if excused { News::ExcusedOverlap } else { breach });
            }
        }
    }

    fn breach(&self) -> Option<Breach> {
        self.news.iter().find_map(|news| match news {
            News::Breach(breach) => Some(*breach),
            _ => None,
        })
    }
}

/// The apiserver. A `uid` counts the deletions before it. A `version` is `reign.write`, where a
/// reign is an unbroken term as the server knows it, whatever the candidates believe.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Server {
    lease: Option<LeaseRecord>,
    reigns: u32,
    writes: u32,
    deletions: Vec<Duration>,
}

impl Server {
    fn serve(&mut self, request: Request) -> Reply {
        let possible = self.could_ever_accept(&request);
        let record = match (request, &self.lease) {
            (Request::Read, lease) => return lease.clone().map_or(Reply::Missing, Reply::Found),
            (Request::Create(record), None) => record,
            (Request::Update(record), Some(_)) if possible => record,
            _ => return Reply::Conflict,
        };
        let renews = self.lease.as_ref().is_some_and(|old| old.acquisition == record.acquisition);
        self.reigns += u32::from(!renews);
        self.writes = if renews { self.writes + 1 } else { 0 };
        let uid = self.deletions.len().to_string();
        let version = format!("{}.{}", self.reigns, self.writes);
        Reply::Found(self.lease.insert(LeaseRecord { uid, version, ..record }).clone())
    }

    fn could_ever_accept(&self, request: &Request) -> bool {
        match (request, &self.lease) {
            (Request::Create(_), _) => true,
            (Request::Update(new), Some(old)) => new.uid == old.uid && new.version == old.version,
            _ => false,
        }
    }

    fn delete(&mut self, now: Duration) {
        self.deletions.extend(self.lease.take().map(|_| now));
    }
}

fn incarnation(record: &LeaseRecord) -> usize {
    record.uid.parse().unwrap()
}

fn reign(record: &LeaseRecord) -> u32 {
    record.version.split_once('.').unwrap().0.parse().unwrap()
}
