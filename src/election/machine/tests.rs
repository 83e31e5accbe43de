//! The election's rules, on a virtual clock with the default timings.

mod brown_outs;
mod controller;
mod holder;
mod imports;
mod several_leases;
mod standby;
mod timing_flags;

use std::time::Duration;

use super::{lease_election::Election, *};
use crate::{gate::WritesStatus, support::clock::Instant};

fn at(seconds: f64) -> Instant {
    Instant::ZERO + Duration::from_secs_f64(1000.0 + seconds)
}

fn timings(recovery: Recovery) -> Timings {
    let [lease, renew, retry] = [15, 10, 2].map(Duration::from_secs);
    Timings::new(lease, renew, retry, recovery).unwrap()
}

/// One election and the Lease that it sees.
struct Timeline {
    election: Election,
    lease: Option<LeaseRecord>,
    now: Instant,
    /// What every request gets instead of an answer.
    outage: Option<Reply>,
    sent: Vec<(Instant, Request)>,
}

impl Timeline {
    fn new(recovery: Recovery, lease: Option<LeaseRecord>) -> Self {
        let mut election = Election::new(timings(recovery));
        election.campaign(Some("us".to_owned()));
        Self { election, lease, now: at(0.0), outage: None, sent: Vec::new() }
    }

    /// A leader that has just renewed, at time 0.
    fn leader(recovery: Recovery) -> Self {
        let mut timeline = Self::new(recovery, None);
        assert_eq!(timeline.run_until(0.0), "leading");
        timeline
    }

    fn send(&mut self) -> Option<Request> {
        let wall = (self.now - Instant::ZERO).as_micros() as WallMicros;
        let request = self.election.poll_request(self.now, wall)?;
        self.sent.push((self.now, request.clone()));
        Some(request)
    }

    fn serve(&mut self, request: Request) -> Reply {
        let stored = match (request, &self.lease) {
            (Request::Read, lease) => return lease.clone().map_or(Reply::Missing, Reply::Found),
            (Request::Create(new), None) => LeaseRecord { uid: "ours".to_owned(), ..new },
            (Request::Update(new), Some(old))
                if (&new.uid, &new.version) == (&old.uid, &old.version) =>
            {
                new
            }
            _ => return Reply::Conflict,
        };
        let version = (stored.version.parse().unwrap_or(0) + 1).to_string();
        Reply::Found(self.lease.insert(LeaseRecord { version, ..stored }).clone())
    }

    fn run_until(&mut self, seconds: f64) -> &'static str {
        loop {
            if let Some(request) = self.send() {
                let reply = self.outage.clone().unwrap_or_else(|| self.serve(request));
                self.election.handle_reply(self.now, reply);
            } else if self.now < at(seconds) {
                let wake = self.election.wake_at().unwrap();
                assert!(wake > self.now, "the driver would spin");
                self.now = wake.min(at(seconds));
            } else {
                return self.state();
            }
        }
    }

    fn state(&self) -> &'static str {
        match self.election.state() {
            State::Standby { .. } => "standby",
            State::Leading { .. } => "leading",
            State::Recovering { .. } => "recovering",
            State::Ended { .. } => "ended",
        }
    }

    fn ended(&self) -> Option<EndReason> {
        let State::Ended { reason, .. } = self.election.state() else { return None };
        Some(*reason)
    }
}

fn held_by(holder: &str, seconds: u64) -> Option<LeaseRecord> {
    let acquisition = Acquisition { holder: holder.to_owned(), transitions: 3, acquired: 1 };
    let (uid, duration) = ("theirs".to_owned(), Duration::from_secs(seconds));
    Some(LeaseRecord { uid, acquisition, duration, ..LeaseRecord::default() })
}
