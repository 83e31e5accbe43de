//! The rules on a virtual clock, at the default timings.

use super::{Refusal::*, Verdict::*, *};
use crate::gate::GateMove;

const READ: &str = "GET /api/v1/namespaces/a/secrets/b";
const WRITE: &str = "POST /api/v1/namespaces/a/pods";
const UPDATE: &str = "PUT /apis/batch/v1/namespaces/a/jobs/b";
const STATUS: &str = "PUT /apis/batch/v1/namespaces/a/jobs/b/status";
const OTHER_STATUS: &str = "PUT /apis/batch/v1/namespaces/a/jobs/c/status";
const EVENT: &str = "POST /api/v1/namespaces/a/events";
const WATCH: &str = "GET /api/v1/pods?watch=true";
const LEASE: &str = "PUT /apis/coordination.k8s.io/v1/namespaces/a/leases/b";
const DELETES: [&str; 4] = [
    "DELETE /api/v1/namespaces/a/pods/0",
    "DELETE /api/v1/namespaces/a/pods/1",
    "DELETE /api/v1/namespaces/a/pods/2",
    "DELETE /api/v1/namespaces/a/pods/3",
];

struct Timeline {
    rules: Rules,
    gate: GateStatus,
    now: Instant,
}

impl Timeline {
    /// A leader that has renewed at time 0.
    fn leader() -> Self {
        let rules = Rules::new(Duration::from_secs(50), true);
        let mut timeline = Self { rules, gate: GateStatus::default(), now: Instant::ZERO };
        timeline.at(0.0).renew();
        timeline
    }

    fn at(&mut self, seconds: f64) -> &mut Self {
        self.now = Instant::ZERO + Duration::from_secs_f64(1000.0 + seconds);
        self.gate = self.gate.at(self.now);
        self
    }

    fn renew(&mut self) {
        self.gate.apply(GateMove::OpenUntil(self.now + Duration::from_secs(10)), self.now);
    }

    /// Ends an outage, and keeps the gate open from then on.
    fn reopen(&mut self) {
        self.gate.apply(GateMove::OpenUntil(self.now + Duration::from_secs(1000)), self.now);
    }

    fn catch_up(&mut self) {
        self.rules.note_caught_up(&self.gate, self.now);
    }

    fn fail(&mut self) {
        self.rules.note_failure(&self.gate, self.now);
    }

    fn arrive(&self, request: &'static str) -> Arrival<'static> {
        let (method, uri) = request.split_once(' ').unwrap();
        let request = http::Request::builder().method(method).uri(uri);
        let (head, ()) = request.body(()).unwrap().into_parts();
        let info = RequestInfo::new(&head, uri.split('?').next().unwrap());
        self.rules.arrive(&info, Kind::of(&info, &head.headers), self.now)
    }

    fn judge(&mut self, request: &Arrival<'_>) -> Verdict {
        self.rules.judge(request, &self.gate, self.now)
    }

    fn ask(&mut self, request: &'static str) -> Verdict {
        self.judge(&self.arrive(request))
    }
}

#[test]
fn after_a_failed_dial_only_lease_calls_are_sent_until_a_renewal_succeeds() {
    let mut timeline = Timeline::leader();
    timeline.rules.note_away(timeline.gate);
    timeline.at(1.0);
    assert_eq!([READ, WATCH, WRITE, LEASE].map(|it| timeline.ask(it)), [Wait, Wait, Wait, Send]);
    timeline.at(5.0).renew();
    assert_eq!([READ, WATCH, WRITE].map(|it| timeline.ask(it)), [Send; 3]);
}

#[test]
fn without_a_lease_nothing_waits_or_is_refused() {
    let mut timeline = Timeline::leader();
    timeline.at(20.0).fail();
    timeline.rules.note_away(timeline.gate);
    timeline.gate.apply(GateMove::OpenUntil(Instant::NEVER), timeline.now);
    assert_eq!([READ, WRITE, DELETES[0]].map(|it| timeline.ask(it)), [Send; 3]);
}

#[test]
fn writes_wait_after_each_recovery_until_the_watches_have_caught_up() {
    let mut timeline = Timeline::leader();
    for end in [30.0, 60.0] {
        let held = timeline.at(end - 1.0).arrive(WRITE);
        assert_eq!((timeline.judge(&held), timeline.ask(READ)), (Wait, Send));
        timeline.at(end).renew();
        assert_eq!((timeline.judge(&held), timeline.ask(READ)), (Wait, Send));
        timeline.catch_up();
        assert_eq!(timeline.judge(&held), Send);
    }
}

#[test]
fn one_held_delete_has_all_held_writes_but_events_refused() {
    let mut timeline = Timeline::leader();
    let held = [DELETES[0], WRITE, STATUS, EVENT].map(|it| timeline.at(20.0).arrive(it));
    timeline.rules.held_irreversible = 1;
    timeline.at(30.0).reopen();
    timeline.catch_up();
    let stale = Refuse(StaleDecision);
    assert_eq!(held.map(|it| timeline.judge(&it)), [stale, stale, stale, Send]);

    timeline.at(31.9);
    let shared = Refuse(SharedFailure);
    assert_eq!([UPDATE, STATUS].map(|it| timeline.ask(it)), [shared; 2]);
    assert_eq!([READ, WRITE, WATCH, LEASE, DELETES[0]].map(|it| timeline.ask(it)), [Send; 5]);
    timeline.at(34.0);
    assert_eq!([UPDATE, STATUS].map(|it| timeline.ask(it)), [Send; 2]);
}

#[test]
fn deletes_that_a_rate_limiter_spreads_out_are_each_refused_once() {
    let mut timeline = Timeline::leader();
    let held = timeline.at(20.0).arrive(DELETES[0]);
    timeline.rules.held_irreversible = 1;
    timeline.at(30.0).reopen();
    timeline.catch_up();
    timeline.judge(&held);
    for (time, delete, expected) in [
        (30.8, 0, Send),
        (30.9, 1, Refuse(StaleDecision)),
        (31.8, 2, Refuse(StaleDecision)),
        (31.9, 2, Send),
        (32.9, 3, Send),
    ] {
        assert_eq!(timeline.at(time).ask(DELETES[delete]), expected, "at {time}");
    }
}

#[test]
fn a_failure_is_shared_only_by_what_would_fail_without_a_sidecar() {
    let mut timeline = Timeline::leader();
    timeline.at(1.0).fail();
    let record = timeline.at(1.1).arrive(STATUS);
    assert_eq!(timeline.judge(&record), Send);
    timeline.rules.note_away(timeline.gate);
    assert_eq!(timeline.judge(&record), Refuse(SharedFailure));
    assert_eq!(timeline.at(3.0).ask(WRITE), Wait);
}

#[test]
fn errors_of_a_working_apiserver_do_not_prolong_a_failure_from_the_recovery() {
    let mut timeline = Timeline::leader();
    timeline.at(29.0).fail();
    timeline.at(30.0).reopen();
    timeline.catch_up();
    assert_eq!(timeline.at(30.9).ask(UPDATE), Refuse(SharedFailure));
    timeline.fail();
    assert_eq!(timeline.at(31.0).ask(UPDATE), Send);
}

#[test]
fn a_refusal_at_the_last_moment_cannot_be_recorded() {
    let shared = Refuse(SharedFailure);
    let mut timeline = Timeline::leader();
    timeline.at(10.0).fail();
    for (time, request, expected) in [
        (11.9, WRITE, shared),
        (12.1, WRITE, Wait),
        (13.8, UPDATE, shared),
        (14.0, UPDATE, Wait),
        (15.7, STATUS, shared),
        (15.9, OTHER_STATUS, Wait),
        (17.6, STATUS, shared),
        (19.5, STATUS, shared),
        (20.0, STATUS, Wait),
    ] {
        assert_eq!(timeline.at(time).ask(request), expected, "{request} at {time}");
    }
}

#[test]
fn an_eviction_for_a_taint_is_refused_from_the_gates_closing_until_the_settle_time_is_over() {
    let mut timeline = Timeline::leader();
    let eviction = Arrival { kind: Kind::TaintEviction, ..timeline.arrive(READ) };
    assert_eq!(timeline.at(9.9).judge(&eviction), Send);
    assert_eq!(timeline.at(10.0).judge(&eviction), Refuse(TaintEviction));
    timeline.at(30.0).reopen();
    timeline.catch_up();
    assert_eq!(timeline.at(79.9).judge(&eviction), Refuse(TaintEviction));
    assert_eq!(timeline.at(80.0).judge(&eviction), Send);
}
