//! When a standby may claim the Lease.

use super::*;

#[test]
fn a_standby_waits_out_the_records_own_duration_whatever_its_times_say() {
    for holder in ["rival", "us"] {
        let mut timeline = Timeline::new(Recovery::Unlimited, held_by(holder, 31));
        timeline.run_until(11.0);
        timeline.lease.as_mut().unwrap().renewed = -1;
        timeline.run_until(20.0);
        timeline.lease.as_mut().unwrap().version = "only a label changed".to_owned();
        assert_eq!(timeline.run_until(42.999), "standby");
        assert_eq!(timeline.run_until(43.0), "leading");
        assert_eq!(timeline.lease.unwrap().acquisition.transitions, 4);
    }
}

#[test]
fn a_standby_that_was_cut_off_lets_the_holder_come_back_first() {
    let mut timeline = Timeline::new(Recovery::Unlimited, held_by("rival", 15));
    timeline.run_until(1.0);
    timeline.outage = Some(Reply::Failed);
    timeline.run_until(59.0);
    timeline.outage = None;
    assert_eq!(timeline.run_until(71.999), "standby");
    assert_eq!(timeline.run_until(72.0), "leading");
}

#[test]
fn a_standby_whose_network_keeps_failing_still_takes_over_from_a_dead_holder() {
    for (up, down, takeover_by) in [(6.5, 6.5, 27.0), (3.0, 7.0, 43.0), (0.5, 20.0, 165.0)] {
        let mut timeline = Timeline::new(Recovery::Unlimited, held_by("rival", 15));
        let mut time = 0.0;
        while time + up < takeover_by {
            timeline.run_until(time + up);
            timeline.outage = Some(Reply::Unreachable);
            time += up + down;
            timeline.run_until(time.min(takeover_by));
            timeline.outage = None;
        }
        timeline.run_until(takeover_by);
        assert_eq!(timeline.lease.unwrap().acquisition.holder, "us", "{up} s up, {down} s down");
    }
}

#[test]
fn a_standby_waits_out_the_holder_of_a_deleted_lease() {
    for replacement in
        [None, held_by("", 1).map(|free| LeaseRecord { uid: "new".to_owned(), ..free })]
    {
        let mut timeline = Timeline::new(Recovery::Unlimited, held_by("rival", 20));
        timeline.run_until(1.0);
        timeline.lease = replacement;
        assert_eq!(timeline.run_until(21.999), "standby");
        assert_eq!(timeline.run_until(22.0), "leading");
    }
}

#[test]
fn a_claim_that_committed_unanswered_is_taken_up_without_a_wait() {
    let mut timeline = Timeline::new(Recovery::Unlimited, held_by("", 1));
    for lost in [false, true] {
        let request = timeline.send().unwrap();
        let reply = timeline.serve(request);
        timeline.election.handle_reply(timeline.now, if lost { Reply::Unreachable } else { reply });
    }
    assert_eq!(timeline.run_until(0.2), "leading");
    assert_eq!(timeline.lease.unwrap().acquisition.transitions, 4);
}
