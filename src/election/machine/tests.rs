//! The election's rules, one story each, on a virtual clock with the default timings.

use super::{
    controller_session::{ControllerSession, LeaseWrite, View, WriteOutcome},
    *,
};

fn at(seconds: f64) -> Instant {
    Instant::ZERO + Duration::from_secs_f64(1000.0 + seconds)
}

fn timings(recovery: Recovery) -> Timings {
    let [lease, renew, retry] = [15, 10, 2].map(Duration::from_secs);
    Timings::new(lease, renew, retry, recovery).unwrap()
}

/// One election and the Lease that it sees.
struct Story {
    election: Election,
    lease: Option<LeaseRecord>,
    now: Instant,
    /// What every request gets instead of an answer.
    outage: Option<Reply>,
    sent: Vec<(Instant, Request)>,
}

impl Story {
    fn new(recovery: Recovery, lease: Option<LeaseRecord>) -> Self {
        let mut election = Election::new(timings(recovery));
        election.campaign(Some("us".to_owned()));
        Self { election, lease, now: at(0.0), outage: None, sent: Vec::new() }
    }

    /// Has just renewed, at time 0.
    fn leader(recovery: Recovery) -> Self {
        let mut story = Self::new(recovery, None);
        assert_eq!(story.run_until(0.0), "leading");
        story
    }

    fn send(&mut self) -> Option<Request> {
        let stamp = (self.now - Instant::ZERO).as_micros() as WallMicros;
        let request = self.election.poll_request(self.now, stamp)?;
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
        let version = format!("{}+", stored.version);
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
        let State::Ended { why, .. } = self.election.state() else { return None };
        Some(*why)
    }
}

fn held_by(holder: &str, seconds: u64) -> Option<LeaseRecord> {
    let acquisition = Acquisition { holder: holder.to_owned(), transitions: 3, acquired: 1 };
    let (uid, duration) = ("theirs".to_owned(), Duration::from_secs(seconds));
    Some(LeaseRecord { uid, acquisition, duration, ..LeaseRecord::default() })
}

#[test]
fn the_gate_closes_at_the_renew_deadline_and_reopens_in_the_same_term() {
    let mut story = Story::leader(Recovery::Unlimited);
    let term = story.election.term().cloned();
    story.outage = Some(Reply::Failed);
    assert_eq!(story.run_until(9.999), "leading");
    assert_eq!(story.run_until(10.0), "recovering");
    assert_eq!(story.run_until(9999.0), "recovering");
    story.outage = None;
    assert_eq!(story.run_until(10_000.0), "leading");
    assert_eq!(story.election.term().cloned(), term);
}

#[test]
fn the_deadline_counts_from_the_sending_and_a_late_success_opens_nothing() {
    for (answered, state) in [(6.0, "leading"), (12.0, "recovering")] {
        let mut story = Story::leader(Recovery::Unlimited);
        story.now = at(2.0);
        let renewal = story.send().unwrap();
        let reply = story.serve(renewal);
        story.election.handle_reply(at(answered), reply);
        assert_eq!(story.state(), state);
        story.election.tick(at(12.0));
        assert_eq!(story.state(), "recovering");
    }
}

#[test]
fn a_success_after_the_recovery_deadline_is_ignored() {
    let mut story = Story::leader(Recovery::Within(Duration::from_secs(30)));
    story.now = at(39.0);
    let renewal = story.send().unwrap();
    let reply = story.serve(renewal);
    story.election.handle_reply(at(40.0), reply);
    assert_eq!(story.ended(), Some(EndReason::RecoveryDeadline));
}

#[test]
fn without_recovery_the_term_ends_when_the_gate_closes() {
    let mut story = Story::leader(Recovery::Off);
    story.outage = Some(Reply::Unreachable);
    story.run_until(10.0);
    assert_eq!(story.ended(), Some(EndReason::RenewDeadline));
}

#[test]
fn recovery_only_renews() {
    type Change = fn(&mut LeaseRecord);
    let changes: [(Change, EndReason); 5] = [
        (|lease| lease.uid = "other".to_owned(), EndReason::Recreated),
        (|lease| lease.acquisition.holder = "rival".to_owned(), EndReason::Taken),
        (|lease| lease.acquisition.holder.clear(), EndReason::Taken),
        (|lease| lease.acquisition.transitions += 2, EndReason::Taken),
        (|lease| lease.coordinated = true, EndReason::Coordinated),
    ];
    for (change, why) in changes {
        let mut story = Story::leader(Recovery::Unlimited);
        story.outage = Some(Reply::Failed);
        story.run_until(60.0);
        change(story.lease.as_mut().unwrap());
        let changed = story.lease.clone();
        story.outage = None;
        story.run_until(62.0);
        assert_eq!((story.ended(), story.lease), (Some(why), changed));
    }
}

#[test]
fn silence_is_redialled_quickly_and_a_struggling_server_is_spared() {
    for (outage, attempts) in
        [(Reply::Unreachable, 291), (Reply::Failed, 30), (Reply::Conflict, 31)]
    {
        let mut story = Story::leader(Recovery::Unlimited);
        story.sent.clear();
        story.outage = Some(outage);
        story.run_until(60.0);
        assert_eq!(story.sent.len(), attempts);
    }
}

#[test]
fn a_standby_waits_out_the_records_own_duration_whatever_its_times_say() {
    for holder in ["rival", "us"] {
        let mut story = Story::new(Recovery::Unlimited, held_by(holder, 31));
        story.run_until(11.0);
        story.lease.as_mut().unwrap().renewed = -1;
        story.run_until(20.0);
        story.lease.as_mut().unwrap().version = "only a label changed".to_owned();
        assert_eq!(story.run_until(42.999), "standby");
        assert_eq!(story.run_until(43.0), "leading");
        assert_eq!(story.lease.unwrap().acquisition.transitions, 4);
    }
}

#[test]
fn a_standby_that_was_cut_off_lets_the_holder_come_back_first() {
    let mut story = Story::new(Recovery::Unlimited, held_by("rival", 15));
    story.run_until(1.0);
    story.outage = Some(Reply::Failed);
    story.run_until(59.0);
    story.outage = None;
    assert_eq!(story.run_until(68.999), "standby");
    assert_eq!(story.run_until(69.0), "leading");
}

#[test]
fn a_standby_waits_out_the_holder_of_a_deleted_lease() {
    for replacement in
        [None, held_by("", 1).map(|free| LeaseRecord { uid: "new".to_owned(), ..free })]
    {
        let mut story = Story::new(Recovery::Unlimited, held_by("rival", 20));
        story.run_until(1.0);
        story.lease = replacement;
        assert_eq!(story.run_until(21.999), "standby");
        assert_eq!(story.run_until(22.0), "leading");
    }
}

#[test]
fn a_claim_that_committed_unanswered_is_taken_up_without_a_wait() {
    let mut story = Story::new(Recovery::Unlimited, held_by("", 1));
    for lost in [false, true] {
        let request = story.send().unwrap();
        let reply = story.serve(request);
        story.election.handle_reply(story.now, if lost { Reply::Unreachable } else { reply });
    }
    assert_eq!(story.run_until(0.2), "leading");
    assert_eq!(story.lease.unwrap().acquisition.transitions, 4);
}

#[test]
fn a_release_waits_for_the_writes_and_never_blanks_a_successor() {
    for (release, taken, holder) in [(true, false, ""), (false, false, "us"), (true, true, "rival")]
    {
        let mut story = Story::leader(Recovery::Unlimited);
        story.election.campaign(None);
        story.election.resign(EndReason::Shutdown, story.now);
        story.run_until(3.0);
        assert_eq!(story.lease.as_ref().unwrap().acquisition.holder, "us");
        if taken {
            story.lease = held_by("rival", 15);
        }
        story.election.settled(release, story.now);
        assert_eq!(story.run_until(3.0), "standby");
        assert_eq!(story.lease.unwrap().acquisition.holder, holder);
    }
}

#[test]
fn timings_are_checked_together_and_the_lease_is_rounded_up() {
    let new = |millis: [u64; 3]| {
        let [lease, renew, retry] = millis.map(Duration::from_millis);
        Timings::new(lease, renew, retry, Recovery::Off)
            .ok()
            .map(|t| t.lease_duration().as_millis())
    };
    assert_eq!(new([2201, 1201, 1000]), Some(3000));
    assert_eq!(new([2200, 1201, 1000]), None);
    assert_eq!(new([2201, 1200, 1000]), None);
}

/// A controller that has won at time 0, and renewed at time 2, on connection 1.
fn seated() -> (Story, ControllerSession) {
    let (mut story, mut session) =
        (Story::new(Recovery::Unlimited, None), ControllerSession::default());
    story.election.campaign(None);
    assert_eq!(bid(&mut story, &mut session, 0.0, "first"), WriteOutcome::Pending);
    assert_eq!(bid(&mut story, &mut session, 2.0, "first"), WriteOutcome::Accepted);
    (story, session)
}

fn bid(
    story: &mut Story,
    session: &mut ControllerSession,
    time: f64,
    identity: &str,
) -> WriteOutcome {
    story.run_until(time);
    let bid = LeaseWrite {
        identity: identity.to_owned(),
        declared: Duration::from_secs(15),
        connection: 1,
    };
    session.bid(&mut story.election, story.now, bid)
}

#[test]
fn a_controller_is_gone_after_its_duration_or_soon_after_hanging_up() {
    for (hung_up, gone, why) in
        [(2, 17.0, EndReason::ControllerSilent), (1, 6.0, EndReason::ControllerDisconnected)]
    {
        let (mut story, mut session) = seated();
        session.hang_up(hung_up);
        assert_eq!(session.wake_at(), Some(at(gone)));
        story.run_until(gone);
        session.sync(&mut story.election, story.now);
        assert_eq!(story.ended(), Some(why));
    }
}

#[test]
fn a_deposed_controller_is_refused_while_its_successor_may_win() {
    for (identity, verdict) in [("first", WriteOutcome::Deposed), ("second", WriteOutcome::Pending)]
    {
        let (mut story, mut session) = seated();
        story.lease.as_mut().unwrap().acquisition.holder.clear();
        story.lease.as_mut().unwrap().version.clear();
        story.run_until(500.0);
        session.sync(&mut story.election, story.now);
        assert_eq!(session.view(&story.election, story.now), View::Free);
        assert_eq!(bid(&mut story, &mut session, 500.0, identity), verdict);
        if verdict == WriteOutcome::Deposed {
            assert_eq!(bid(&mut story, &mut session, 514.999, identity), WriteOutcome::Deposed);
            assert_eq!(bid(&mut story, &mut session, 515.0, identity), WriteOutcome::Pending);
        }
    }
}
