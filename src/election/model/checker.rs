//! The model check: every way to place a few faults, and their ends, in a few seconds.

use std::time::Duration;

use lab::env_number;
use stateright::{Checker, Model, Property};

use super::{
    Action, CONTROLLER_SIDECAR, World,
    vocabulary::{Condition, Delivery, Finding, Violation},
};
use crate::election::machine::{Recovery, Timings};

const SECOND: Duration = Duration::from_secs(1);

struct Bounds {
    faults: u64,
    horizon: Duration,
    is_automatic: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct CheckedState {
    world: World,
    faults_left: u64,
    /// When several replicas are due, the last goes first. Any order but this and its reverse
    /// takes a slow request, which counts as a fault.
    reverse_order: bool,
}

impl Model for Bounds {
    type State = CheckedState;
    type Action = Action;

    /// A cold start and each replica in the lead, with a controller that has the sidecar's
    /// timings, with one that keeps trying for longer than the real Lease lasts, and with one whose
    /// longer timings its sidecar follows.
    fn init_states(&self) -> Vec<CheckedState> {
        let timings = |lease, renew| {
            Timings::new(lease * SECOND, renew * SECOND, SECOND, Recovery::Unlimited).unwrap()
        };
        // These are the shortest timings in whole seconds, so no margin can hide a mistake.
        let shortest = timings(3, 2);
        let mut states = Vec::new();
        let world = |sidecars, controller| {
            let world = World::new(sidecars, controller, [1000; 3]);
            if self.is_automatic { world.in_automatic_mode() } else { world }
        };
        for (sidecars, controller) in [
            (shortest, shortest),
            (shortest, timings(7, 6)),
            (shortest.following_controller(), timings(6, 4)),
        ] {
            let cold = world(sidecars, controller);
            let worlds = (0..3).map(|leader| led_by(leader, cold.clone())).chain([cold.clone()]);
            for world in worlds {
                for reverse_order in [false, true] {
                    let world = world.clone();
                    states.push(CheckedState { world, faults_left: self.faults, reverse_order });
                }
            }
        }
        // With no rival at hand, a controller that gave its term up can find the Lease unchanged.
        let mut alone = led_by(CONTROLLER_SIDECAR, world(shortest, shortest));
        for rival in (0..3).filter(|&i| i != CONTROLLER_SIDECAR) {
            alone.apply(Action::Begin(rival, Condition::Frozen));
        }
        states.push(CheckedState { world: alone, faults_left: self.faults, reverse_order: false });
        states
    }

    fn actions(&self, state: &CheckedState, actions: &mut Vec<Action>) {
        let world = &state.world;
        let due = if state.reverse_order { world.due().last() } else { world.due().next() };
        if let Some(i) = due {
            actions.extend(Delivery::ALL.map(|delivery| Action::Step(i, delivery)));
            // A lasting fault ends only between steps, but a slow message may arrive at any time.
            actions.extend(world.repairs().into_iter().filter(|a| !matches!(a, Action::End(..))));
        } else if world.now < self.horizon {
            actions.push(Action::Wait(SECOND));
            actions.extend(world.repairs());
            actions.extend(World::faults());
        }
        if state.faults_left == 0 {
            actions.retain(|&action| !is_fault(action));
        }
    }

    fn next_state(&self, state: &CheckedState, action: Action) -> Option<CheckedState> {
        let mut next = state.clone();
        next.world.apply(action);
        if is_fault(action) {
            next.faults_left -= 1;
        }
        (next.world != state.world).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        macro_rules! never {
            ($violation:ident) => {
                Property::<Self>::always(concat!("never ", stringify!($violation)), |_, state| {
                    !state.world.findings.contains(&Finding::Violation(Violation::$violation))
                })
            };
        }
        macro_rules! sometimes {
            ($finding:ident) => {
                Property::<Self>::sometimes(stringify!($finding), |_, state| {
                    state.world.findings.contains(&Finding::$finding)
                })
            };
        }
        let mut properties = vec![
            never!(TwoGatesOpen),
            never!(OpenLongAfterDeletion),
            never!(ReopenedInAnotherTerm),
            never!(HeldWriteCrossedTerms),
            never!(ReleasedTooSoon),
            never!(DeposedControllerAccepted),
            never!(OpenWhileUnconfirmed),
            never!(WonWithoutAdoption),
            // Without these, a model in which nothing happens would pass.
            sometimes!(Takeover),
            sometimes!(HeldWriteSent),
            sometimes!(TermResumed),
            sometimes!(ReleaseDelayed),
            sometimes!(DeposedControllerRefused),
            sometimes!(OverlapAfterDeletion),
            sometimes!(LeaseRecreated),
            sometimes!(SameProcessLeadsAgain),
        ];
        if self.is_automatic {
            properties.extend([sometimes!(LeaseAdopted), sometimes!(AdoptionEnded)]);
        }
        properties
    }
}

/// Runs `world` until `leader` leads, with the other replicas frozen meanwhile.
fn led_by(leader: usize, mut world: World) -> World {
    let others: Vec<_> = (0..3).filter(|&i| i != leader).collect();
    for &i in &others {
        world.apply(Action::Begin(i, Condition::Frozen));
    }
    while world.replicas[leader].writes_under(world.now).is_none() {
        let step = world.due().next().map(|i| Action::Step(i, Delivery::Answered));
        world.apply(step.unwrap_or(Action::Wait(SECOND)));
    }
    for &i in &others {
        world.apply(Action::End(i, Condition::Frozen));
    }
    world
}

fn is_fault(action: Action) -> bool {
    !matches!(
        action,
        Action::Wait(_)
            | Action::Step(_, Delivery::Answered)
            | Action::DeliverSlow(_)
            | Action::DeliverAbandoned(_)
            | Action::End(..)
    )
}

#[test]
fn no_placing_of_faults_violates_safety_with_named_leases() {
    check(false);
}

#[test]
fn no_placing_of_faults_violates_safety_in_automatic_mode() {
    check(true);
}

/// This takes two faults, which only the long form places. The new process changes only the duration,
/// and the sidecar cannot tell that from an edit of somebody else's Lease.
#[test]
fn a_process_that_restarts_within_its_last_renew_time_is_adopted_at_its_next_renewal() {
    let timings = |lease, renew| {
        Timings::new(lease * SECOND, renew * SECOND, SECOND, Recovery::Unlimited).unwrap()
    };
    let cold = World::new(timings(3, 2), timings(7, 6), [1000; 3]).in_automatic_mode();
    let mut world = led_by(CONTROLLER_SIDECAR, cold);
    let mut is_adopted_after = |action| {
        let mut is_adopted = false;
        let mut next = Some(action);
        while let Some(action) = next {
            world.apply(action);
            assert_eq!(world.violation(), None);
            is_adopted |= world.findings.contains(&Finding::LeaseAdopted);
            next = world.due().next().map(|i| Action::Step(i, Delivery::Answered));
        }
        is_adopted
    };
    let restart = Action::RestartController { new_identity: false, hangs_up: true };
    let actions =
        [Action::Wait(SECOND), Action::Restart(CONTROLLER_SIDECAR), restart, Action::Wait(SECOND)];
    assert_eq!(actions.map(&mut is_adopted_after), [false, false, false, true]);
}

/// `MODEL_FAULTS` and `MODEL_SECONDS` widen the search.
fn check(is_automatic: bool) {
    let faults = env_number("MODEL_FAULTS").unwrap_or(1);
    let horizon = Duration::from_secs(env_number("MODEL_SECONDS").unwrap_or(10));
    let checker = Bounds { faults, horizon, is_automatic }.checker().spawn_dfs().join();
    println!("{} states with {faults} faults in {horizon:?}", checker.unique_state_count());
    checker.assert_properties();
}
