//! Every placing of a few faults in a few seconds, and of their ends.

use std::time::Duration;

use stateright::{Checker, Model, Property};

use super::{Action, Breach, FATES, Fate, News, Trouble, World, simulator::knob};
use crate::election::machine::{Recovery, Timings};

const SECOND: Duration = Duration::from_secs(1);

/// The shortest timings that are allowed in whole seconds, which leave no margin to hide in.
struct Bounded {
    faults: u64,
    horizon: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Node {
    world: World,
    faults_left: u64,
    /// Who goes first when several are due. Any other order takes a slow request, which is a fault.
    backwards: bool,
}

impl Model for Bounded {
    type State = Node;
    type Action = Action;

    /// A cold start, and each candidate in the lead.
    fn init_states(&self) -> Vec<Node> {
        let timings = Timings::new(3 * SECOND, 2 * SECOND, SECOND, Recovery::Unlimited).unwrap();
        let cold = World::new(timings, [1000; 3]);
        let led_by = |leader: usize| {
            let (mut world, others) = (cold.clone(), (0..3).filter(move |&i| i != leader));
            others.clone().for_each(|i| world.apply(Action::Begin(i, Trouble::Freeze)));
            while world.candidates[leader].open_on(world.now).is_none() {
                let step = world.due().next().map(|i| Action::Step(i, Fate::Answered));
                world.apply(step.unwrap_or(Action::Wait(SECOND)));
            }
            others.for_each(|i| world.apply(Action::End(i, Trouble::Freeze)));
            world
        };
        let node = |world, backwards| Node { world, faults_left: self.faults, backwards };
        let worlds = (0..3).map(led_by).chain([cold.clone()]);
        worlds.flat_map(|world| [node(world.clone(), false), node(world, true)]).collect()
    }

    fn actions(&self, Node { world, faults_left, backwards }: &Node, actions: &mut Vec<Action>) {
        let may_fail = *faults_left > 0;
        if let Some(i) = if *backwards { world.due().last() } else { world.due().next() } {
            let fates = if may_fail { &FATES[..] } else { &FATES[..1] };
            actions.extend(fates.iter().map(|&fate| Action::Step(i, fate)));
            let arrives = |action: &Action| !matches!(action, Action::End(..));
            actions.extend(world.recoveries().into_iter().filter(arrives));
        } else if world.now < self.horizon {
            actions.push(Action::Wait(SECOND));
            actions.extend(world.recoveries());
            actions.extend(if may_fail { World::faults() } else { Vec::new() });
        }
    }

    fn next_state(&self, node: &Node, action: Action) -> Option<Node> {
        let free = matches!(
            action,
            Action::Wait(_)
                | Action::Step(_, Fate::Answered)
                | Action::Deliver(_)
                | Action::Straggle(_)
                | Action::End(..)
        );
        let mut next = Node { faults_left: node.faults_left - u64::from(!free), ..node.clone() };
        next.world.apply(action);
        (next.world != node.world).then_some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        macro_rules! never {
            ($breach:ident) => {
                Property::<Self>::always(concat!("never ", stringify!($breach)), |_, node| {
                    !node.world.news.contains(&News::Breach(Breach::$breach))
                })
            };
        }
        macro_rules! sometimes {
            ($news:ident) => {
                Property::<Self>::sometimes(stringify!($news), |_, node| {
                    node.world.news.contains(&News::$news)
                })
            };
        }
        vec![
            never!(TwoGatesOpen),
            never!(OpenLongAfterDeletion),
            never!(ReopenedInAnotherTerm),
            never!(HeldWriteCrossedTerms),
            never!(ControllerRevived),
            // Without these, a model in which nothing happens would pass.
            sometimes!(Takeover),
            sometimes!(HeldWriteReleased),
            sometimes!(TermResumed),
            sometimes!(DeposedRefused),
            sometimes!(ExcusedOverlap),
        ]
    }
}

/// `MODEL_FAULTS` and `MODEL_SECONDS` widen the search.
#[test]
fn no_placing_of_faults_breaches_safety() {
    let faults = knob("MODEL_FAULTS").unwrap_or(1);
    let horizon = Duration::from_secs(knob("MODEL_SECONDS").unwrap_or(10));
    let checker = Bounded { faults, horizon }.checker().spawn_dfs().join();
    println!("{} states with {faults} faults in {horizon:?}", checker.unique_state_count());
    checker.assert_properties();
}
