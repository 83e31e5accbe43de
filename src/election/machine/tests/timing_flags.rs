//! Which timings are accepted, and which follow from a declared duration.

use super::*;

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

#[test]
fn a_declared_duration_sets_the_timings_only_without_timing_flags() {
    let seconds = |t: Timings| [t.lease_duration(), t.renew_deadline()].map(|d| d.as_secs_f64());
    let flags = timings(Recovery::Unlimited);
    for (declared, expected) in [
        (1, [3.0, 1.5]),
        (12, [12.0, 8.0]),
        (15, [15.0, 10.0]),
        (35, [35.0, 30.0]),
        (60, [60.0, 54.0]),
        (u64::MAX, [3600.0, 3240.0]),
    ] {
        let declared = Duration::from_secs(declared);
        assert_eq!(seconds(flags.following_controller().for_declared(declared)), expected);
        assert_eq!(flags.for_declared(declared), flags);
    }
}
