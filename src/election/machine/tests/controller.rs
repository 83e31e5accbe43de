//! A controller's own claims, and what it is refused after a term.

use super::*;
use crate::election::machine::controller_session::{ControllerSession, Heartbeat, Role};

/// A controller that has won at time 0, and renewed at time 2.
fn leading_controller() -> (Timeline, ControllerSession) {
    let mut timeline = Timeline::new(Recovery::Unlimited, None);
    let mut session = ControllerSession::default();
    timeline.election.campaign(None);
    timeline.run_until(0.0);
    let heartbeat = |time| Heartbeat {
        identity: "first".to_owned(),
        lease_duration: Duration::from_secs(15),
        at: at(time),
    };
    session.begin_claim(heartbeat(0.0), &mut timeline.election);
    let claim = timeline.election.forward_claim(at(0.0), 7, held_by("first", 15).unwrap());
    let reply = timeline.serve(claim);
    timeline.election.handle_reply(at(0.0), reply);
    session.sync(&mut timeline.election, at(0.0));
    assert_eq!(role(&mut timeline, &mut session, 2.0, "first"), Role::Leader);
    session.note_renewal(heartbeat(2.0));
    (timeline, session)
}

fn role(
    timeline: &mut Timeline,
    session: &mut ControllerSession,
    time: f64,
    identity: &str,
) -> Role {
    timeline.run_until(time);
    session.sync(&mut timeline.election, timeline.now);
    session.handle_identity(identity, &mut timeline.election, timeline.now)
}

/// Without that read, a claim could not be told from an edit, and would win without an adoption.
#[test]
fn a_claim_on_an_unseen_version_waits_for_a_read() {
    use crate::election::machine::passing::{PassingCalls, Step, Surroundings};
    use crate::k8s::lease::{Change, Write, WriteOptions};

    let time = "2027-01-01T00:00:00.000000Z";
    let claim = serde_json::json!({
        "metadata": {"uid": "1", "resourceVersion": "7"},
        "spec": {"holderIdentity": "us", "leaseDurationSeconds": 15, "acquireTime": time, "renewTime": time},
    });
    let write = Some(Write { change: Change::Update(claim), options: WriteOptions::default() });
    let call = PassingCall { lease: "a/b".parse().unwrap(), write, has_sidecars_credentials: true };
    let around = Surroundings {
        process: &Process::default(),
        timings: &timings(Recovery::Unlimited),
        is_full: false,
        must_campaign_first: false,
        now: at(0.0),
    };
    let step = PassingCalls::default().begin(CallId(0), call, around);
    assert!(matches!(step, Step::Instruct(Instruction::Read)), "the claim left without a read");
}

#[test]
fn a_restarted_sidecar_takes_a_renewal_from_after_its_start_for_somebody_elses() {
    for (renewed_at, expected) in [(2, Role::Leader), (30, Role::Deposed)] {
        let (mut timeline, session) = leading_controller();
        timeline.election = Election::new(timings(Recovery::Unlimited));
        let stored = session.last_term().unwrap().clone();
        let mut session = ControllerSession::after_restart(stored, at(3.0));
        timeline.outage = Some(Reply::Unreachable);
        assert_eq!(role(&mut timeline, &mut session, 3.0, "first"), Role::Leader);
        timeline.lease.as_mut().unwrap().renewed = (1000 + renewed_at) * 1_000_000;
        timeline.outage = None;
        assert_eq!(role(&mut timeline, &mut session, 4.0, "first"), expected);
    }
}

#[test]
fn a_term_that_is_ended_for_a_restart_is_released_only_after_the_exit_or_at_expiry() {
    for (hangs_up, released_at) in [(true, 12.0), (false, 17.0)] {
        let (mut timeline, mut session) = leading_controller();
        timeline.election.end_term_until_exit(EndReason::StaleCaches, timeline.now);
        assert_eq!(role(&mut timeline, &mut session, 3.0, "first"), Role::Deposed);
        if hangs_up {
            session.handle_hang_up();
        }
        let expected = if hangs_up { Role::Candidate } else { Role::Deposed };
        assert_eq!(role(&mut timeline, &mut session, 4.0, "first"), expected);
        timeline.run_until(released_at - 0.001);
        assert_eq!(timeline.lease.as_ref().unwrap().holder(), Some("first"));
        timeline.run_until(released_at);
        assert_eq!(timeline.lease.unwrap().holder(), None);
    }
}

#[test]
fn a_controller_is_gone_after_its_duration_or_as_soon_as_it_hangs_up() {
    let (mut timeline, mut session) = leading_controller();
    session.handle_hang_up();
    session.sync(&mut timeline.election, timeline.now);
    assert_eq!(timeline.ended(), Some(EndReason::ControllerDisconnected));

    type History = fn(&mut ControllerSession);
    let histories: [(History, f64, EndReason); 2] = [
        (|_| {}, 17.0, EndReason::ControllerSilent),
        (
            |session| session.handle_stall(Duration::from_secs(20)),
            37.0,
            EndReason::ControllerSilent,
        ),
    ];
    for (history, gone, reason) in histories {
        let (mut timeline, mut session) = leading_controller();
        history(&mut session);
        assert_eq!(session.wake_at(), Some(at(gone)));
        timeline.run_until(gone);
        session.sync(&mut timeline.election, timeline.now);
        assert_eq!(timeline.ended(), Some(reason));
    }
}

#[test]
fn restarts_of_the_sidecar_do_not_extend_the_recovery_deadline() {
    let (_, mut session) = leading_controller();
    let outcomes = [5.0, 10.0, 12.9, 13.0, 14.0].map(|time| {
        let mut timeline = Timeline::new(Recovery::Within(Duration::from_secs(8)), None);
        timeline.outage = Some(Reply::Unreachable);
        session = ControllerSession::after_restart(session.last_term().unwrap().clone(), at(time));
        role(&mut timeline, &mut session, time, "first") == Role::Leader
    });
    assert_eq!(outcomes, [true, true, true, false, false]);
}

#[test]
fn a_deposed_controller_is_refused_while_its_successor_may_win() {
    let (mut timeline, mut session) = leading_controller();
    timeline.lease.as_mut().unwrap().acquisition.holder.clear();
    timeline.lease.as_mut().unwrap().version.clear();
    for (time, identity, expected) in [
        (500.0, "second", Role::Candidate),
        (500.0, "first", Role::Deposed),
        (514.999, "first", Role::Deposed),
        (515.0, "first", Role::Candidate),
    ] {
        assert_eq!(role(&mut timeline, &mut session, time, identity), expected);
    }
}

#[test]
fn a_controller_that_gave_its_term_up_may_return_unless_somebody_else_has_led() {
    for (restarts, rival_led) in [(false, false), (true, false), (false, true), (true, true)] {
        let (mut timeline, mut session) = leading_controller();
        session.release(&mut timeline.election, timeline.now);
        timeline.election.end_drain(WritesStatus::Finished, timeline.now);
        assert_eq!(role(&mut timeline, &mut session, 2.0, "first"), Role::Candidate);
        assert!(timeline.election.is_claimable(timeline.now));
        if rival_led {
            timeline.lease.as_mut().unwrap().acquisition.transitions += 1;
        }
        if restarts {
            timeline.election = Election::new(timings(Recovery::Unlimited));
            session =
                ControllerSession::after_restart(session.last_term().unwrap().clone(), at(2.0));
        }
        let expected = if rival_led { Role::Deposed } else { Role::Candidate };
        assert_eq!(role(&mut timeline, &mut session, 5.0, "first"), expected);
    }
}

#[test]
fn a_rivals_identical_claim_is_not_taken_for_ours() {
    for (acquired, reply) in [(1_234_567, Reply::Conflict), (2_000_000, Reply::Unreachable)] {
        let mut timeline = Timeline::new(Recovery::Unlimited, held_by("", 1));
        let mut session = ControllerSession::default();
        timeline.election.campaign(None);
        timeline.run_until(0.0);
        let identity = "shared".to_owned();
        let claim = Heartbeat { identity, lease_duration: Duration::from_secs(15), at: at(0.0) };
        session.begin_claim(claim, &mut timeline.election);
        let mut record = held_by("shared", 15).unwrap();
        record.acquisition.acquired = acquired;
        let request = timeline.election.forward_claim(at(0.0), 7, record);
        // The rival's sidecar sent the same, and was first.
        timeline.serve(request);
        timeline.election.handle_reply(at(0.0), reply);
        session.sync(&mut timeline.election, at(0.0));
        timeline.run_until(14.0);
        assert!(!timeline.election.is_claimable(timeline.now));
    }
}

#[test]
fn a_failed_claim_costs_the_same_grace_whatever_the_controller_declares() {
    for declared in [6, 137] {
        let mut timeline = Timeline::new(Recovery::Unlimited, held_by("dead", 15));
        timeline.election = Election::new(timings(Recovery::Unlimited).following_controller());
        timeline.run_until(16.0);
        timeline.election.declare_duration(Some(Duration::from_secs(declared)));
        timeline.election.forward_claim(at(16.0), 7, held_by("us", declared).unwrap());
        timeline.election.campaign(None);
        timeline.election.handle_reply(at(16.0), Reply::Failed);
        timeline.run_until(20.0);
        assert_eq!(timeline.election.claimable_at(), Some(at(28.0)));
    }
}

#[test]
fn an_identity_may_return_after_it_was_silent_through_a_restart_or_hung_up() {
    let (mut timeline, session) = leading_controller();
    timeline.election = Election::new(timings(Recovery::Unlimited));
    let mut restarted =
        ControllerSession::after_restart(session.last_term().unwrap().clone(), at(2.0));
    assert_eq!(role(&mut timeline, &mut restarted, 30.0, "first"), Role::Candidate);

    let (mut timeline, mut session) = leading_controller();
    session.handle_hang_up();
    session.sync(&mut timeline.election, at(2.0));
    timeline.election.end_drain(WritesStatus::Finished, at(2.0));
    assert_eq!(role(&mut timeline, &mut session, 2.0, "first"), Role::Candidate);
    assert!(session.last_term().unwrap().left_as.is_some());
}

#[test]
fn with_a_config_map_lock_the_lease_is_neither_renewed_nor_released_for_the_controller() {
    let (mut timeline, mut session) = leading_controller();
    timeline.election.only_forward_from_now_on();
    let before = timeline.lease.clone();
    role(&mut timeline, &mut session, 17.0, "first");
    timeline.election.end_drain(WritesStatus::Finished, timeline.now);
    assert_eq!(timeline.run_until(30.0), "standby");
    assert_eq!(timeline.lease, before);
}
