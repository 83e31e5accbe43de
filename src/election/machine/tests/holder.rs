//! How a term goes on, and how it ends.

use super::*;

#[test]
fn the_gate_closes_at_the_renew_deadline_and_reopens_in_the_same_term() {
    let mut timeline = Timeline::leader(Recovery::Unlimited);
    let term = timeline.election.term().cloned();
    timeline.outage = Some(Reply::Failed);
    assert_eq!(timeline.run_until(9.999), "leading");
    assert_eq!(timeline.run_until(10.0), "recovering");
    assert_eq!(timeline.run_until(9999.0), "recovering");
    timeline.outage = None;
    assert_eq!(timeline.run_until(10_000.0), "leading");
    assert_eq!(timeline.election.term().cloned(), term);
}

#[test]
fn the_deadline_counts_from_the_sending_and_a_late_success_opens_nothing() {
    for (answered, state) in [(6.0, "leading"), (12.0, "recovering")] {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        timeline.now = at(2.0);
        let renewal = timeline.send().unwrap();
        let reply = timeline.serve(renewal);
        timeline.election.handle_reply(at(answered), reply);
        assert_eq!(timeline.state(), state);
        timeline.election.tick(at(12.0));
        assert_eq!(timeline.state(), "recovering");
    }
}

#[test]
fn a_success_after_the_recovery_deadline_is_ignored() {
    let mut timeline = Timeline::leader(Recovery::Within(Duration::from_secs(30)));
    timeline.now = at(39.0);
    let renewal = timeline.send().unwrap();
    let reply = timeline.serve(renewal);
    timeline.election.handle_reply(at(40.0), reply);
    assert_eq!(timeline.ended(), Some(EndReason::RecoveryDeadline));
}

#[test]
fn without_recovery_the_term_ends_when_the_gate_closes() {
    let mut timeline = Timeline::leader(Recovery::Off);
    timeline.outage = Some(Reply::Unreachable);
    timeline.run_until(10.0);
    assert_eq!(timeline.ended(), Some(EndReason::RenewDeadline));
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
    for (change, reason) in changes {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        timeline.outage = Some(Reply::Failed);
        timeline.run_until(60.0);
        change(timeline.lease.as_mut().unwrap());
        let changed = timeline.lease.clone();
        timeline.outage = None;
        timeline.run_until(62.0);
        assert_eq!((timeline.ended(), timeline.lease), (Some(reason), changed));
    }
}

#[test]
fn an_unreachable_server_is_tried_often_and_a_failing_one_once_per_period() {
    for (outage, attempts) in
        [(Reply::Unreachable, 291), (Reply::Failed, 30), (Reply::Conflict, 31)]
    {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        timeline.sent.clear();
        timeline.outage = Some(outage);
        timeline.run_until(60.0);
        assert_eq!(timeline.sent.len(), attempts);
    }
}

#[test]
fn a_lease_from_before_our_last_renewal_ends_the_term_without_a_release() {
    type Change = fn(&mut LeaseRecord);
    let changes: [(Change, Option<EndReason>); 3] = [
        (|lease| lease.version = "4".to_owned(), Some(EndReason::EtcdRestored)),
        (
            |lease| (lease.version, lease.renewed) = ("9".to_owned(), 1),
            Some(EndReason::EtcdRestored),
        ),
        (|lease| lease.version = "10".to_owned(), None),
    ];
    for (change, reason) in changes {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        timeline.lease.as_mut().unwrap().version = "5".to_owned();
        timeline.run_until(2.0);
        change(timeline.lease.as_mut().unwrap());
        timeline.run_until(4.0);
        assert_eq!(timeline.ended(), reason);
        assert_eq!(timeline.lease.unwrap().acquisition.holder, "us");
    }
}

#[test]
fn a_wall_clock_that_goes_back_is_not_taken_for_a_restore() {
    let mut timeline = Timeline::leader(Recovery::Unlimited);
    let renewal = timeline.election.poll_request(at(2.0), 1).unwrap();
    timeline.serve(renewal);
    timeline.now = at(2.0);
    timeline.election.handle_reply(timeline.now, Reply::Unreachable);
    assert_eq!(timeline.run_until(30.0), "leading");
    assert_eq!(timeline.lease.unwrap().acquisition.transitions, 0);
}

#[test]
fn a_release_waits_for_the_writes_and_never_blanks_a_successor() {
    let unknown = |seconds| WritesStatus::OutcomeUnknown { sent_by: at(seconds) };
    for (writes, released_at) in [
        (WritesStatus::Finished, 3.0),
        (unknown(-10.0), 3.0),
        (unknown(1.0), 6.0),
        (unknown(60.0), 8.0),
        (WritesStatus::InFlight, 8.0),
    ] {
        for taken in [false, true] {
            let mut timeline = Timeline::leader(Recovery::Unlimited);
            timeline.election.campaign(None);
            timeline.election.resign(EndReason::Shutdown, timeline.now);
            timeline.run_until(3.0);
            timeline.election.end_drain(writes, timeline.now);
            if released_at > 3.0 {
                timeline.run_until(released_at - 0.001);
            }
            assert_eq!(timeline.lease.as_ref().unwrap().acquisition.holder, "us");
            if taken {
                timeline.lease = held_by("rival", 15);
            }
            assert_eq!(timeline.run_until(released_at), "standby");
            assert_eq!(
                timeline.lease.unwrap().acquisition.holder,
                if taken { "rival" } else { "" }
            );
        }
    }
}

#[test]
fn a_deleted_lease_is_created_again_only_while_the_gate_is_open() {
    for (outage_until, ended) in [(2.0, None), (10.0, Some(EndReason::Deleted))] {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        let acquisition = timeline.lease.take().unwrap().acquisition;
        timeline.outage = Some(Reply::Failed);
        timeline.run_until(outage_until);
        timeline.outage = None;
        timeline.run_until(outage_until + 2.0);
        assert_eq!(timeline.ended(), ended);
        assert_eq!(
            timeline.lease.map(|lease| lease.acquisition),
            ended.is_none().then_some(acquisition)
        );
    }
}

#[test]
fn creating_the_lease_again_ends_the_term_if_it_conflicts_or_is_answered_late() {
    for (rival, answered, ended) in
        [(held_by("rival", 15), 2.0, EndReason::Recreated), (None, 10.0, EndReason::Deleted)]
    {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        timeline.lease = None;
        timeline.now = at(2.0);
        for _renewal_and_read in 0..2 {
            let request = timeline.send().unwrap();
            let reply = timeline.serve(request);
            timeline.election.handle_reply(timeline.now, reply);
        }
        let create = timeline.send().unwrap();
        timeline.lease = rival;
        let reply = timeline.serve(create);
        timeline.election.handle_reply(at(answered), reply);
        assert_eq!(timeline.ended(), Some(ended));
    }
}

#[test]
fn only_a_write_that_every_rival_takes_for_a_renewal_extends_the_gate() {
    for (change, closes_at) in [(-5_000_000, 10.0), (0, 10.0), (999_999, 10.0), (1_000_000, 11.0)] {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        let before = timeline.lease.clone().unwrap();
        let proposed =
            LeaseRecord { renewed: before.renewed + change, ..held_by("us", 1).unwrap() };
        let request = timeline.election.forward_renewal(at(1.0), proposed);
        let reply = timeline.serve(request);
        timeline.election.handle_reply(at(1.0), reply);
        let State::Leading { until, .. } = *timeline.election.state() else { panic!() };
        assert_eq!(until, at(closes_at));

        let after = timeline.lease.unwrap();
        assert_eq!((after.term(), after.duration), (before.term(), before.duration));
        assert!(after.renewed >= before.renewed);
    }
}

#[test]
fn a_renewal_that_we_did_not_send_ends_the_term_and_one_whose_answer_was_lost_does_not() {
    for (is_ours, expected) in [(true, None), (false, Some(EndReason::SharedIdentity))] {
        let mut timeline = Timeline::leader(Recovery::Unlimited);
        timeline.now = at(2.0);
        let renewal = timeline.send().unwrap();
        timeline.serve(renewal);
        timeline.election.handle_reply(at(2.0), Reply::Unreachable);
        timeline.outage = Some(Reply::Unreachable);
        timeline.run_until(60.0);
        if !is_ours {
            timeline.lease.as_mut().unwrap().renewed += 1;
        }
        let found = timeline.lease.clone();
        timeline.outage = None;
        timeline.run_until(61.0);
        assert_eq!(timeline.ended(), expected, "a renewal by somebody else must end the term");
        assert_eq!(timeline.lease == found, !is_ours);
    }
}
