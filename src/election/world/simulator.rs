//! Long random schedules at the default timings, with clocks that drift and faults that pile up.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;

use super::{Action, Breach, FATES, Fate, News, World};
use crate::election::machine::{Recovery, Timings};

/// In thousandths. docs/safety.md derives it from the default timings.
const TOLERATED_DRIFT: u32 = 150;
const STORM: Duration = Duration::from_secs(90);
/// Once the faults stop, somebody leads within this.
const CALM: Duration = Duration::from_secs(90);

/// `SIM_SCHEDULES` says how many, and `SIM_SEED` replays one, step by step.
#[test]
fn random_schedules_never_breach_safety_and_end_with_a_leader() {
    let replay = knob("SIM_SEED");
    let seeds = replay.map_or(0..knob("SIM_SCHEDULES").unwrap_or(2000), |seed| seed..seed + 1);
    let mut tally = BTreeMap::new();
    for seed in seeds.clone() {
        let mut run = Run::new(seed, TOLERATED_DRIFT, &mut tally);
        run.traced = replay.is_some();
        if let Err(failure) = run.play() {
            panic!("{failure:?} at {:?}; replay it with SIM_SEED={seed}", run.world.now);
        }
    }
    println!("{} schedules: {tally:?}", seeds.count());
    assert!(replay.is_some() || tally.len() == 5, "some situation never arose");
}

#[test]
fn clocks_that_drift_further_than_tolerated_do_open_two_gates() {
    let mut outcomes = (0..2000).map(|seed| Run::new(seed, 300, &mut BTreeMap::new()).play());
    assert!(outcomes.any(|outcome| outcome == Err(Failure::Breach(Breach::TwoGatesOpen))));
}

pub(super) fn knob(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {value:?}")))
}

#[derive(Debug, PartialEq)]
enum Failure {
    Breach(Breach),
    /// A driver would loop without time passing.
    Spin,
    NoLeader,
}

struct Run<'a> {
    world: World,
    random: Rng,
    tally: &'a mut BTreeMap<News, u64>,
    traced: bool,
    steps_in_a_row: u32,
}

impl<'a> Run<'a> {
    fn new(seed: u64, drift: u32, tally: &'a mut BTreeMap<News, u64>) -> Self {
        let mut random = Rng::with_seed(seed);
        let [lease, renew, retry, limit] = [15, 10, 2, 20].map(Duration::from_secs);
        let recovery = [Recovery::Unlimited, Recovery::Within(limit), Recovery::Off];
        let timings = Timings::new(lease, renew, retry, recovery[random.usize(..3)]).unwrap();
        let paces = [(); 3].map(|()| 1000 - drift + drift * random.u32(..=2));
        Self { world: World::new(timings, paces), random, tally, traced: false, steps_in_a_row: 0 }
    }

    fn play(&mut self) -> Result<(), Failure> {
        // Each schedule has its own few kinds of fault, which finds more than all kinds at once.
        let mut faults = World::faults();
        self.random.shuffle(&mut faults);
        faults.truncate(self.random.usize(1..=8));
        let [fault_odds, fate_odds, recovery_odds] = [40, 10, 60].map(|n| self.random.u32(2..n));
        while self.world.now < STORM {
            let recoveries = self.world.recoveries();
            let action = if self.random.u32(..fault_odds) == 0 {
                faults[self.random.usize(..faults.len())]
            } else if let Some(recovery) = self.random.choice(recoveries)
                && self
                    .random
                    .u32(..if let Action::Deliver(_) = recovery { 3 } else { recovery_odds })
                    == 0
            {
                recovery
            } else {
                let fate =
                    if self.random.u32(..fate_odds) == 0 { self.random.usize(..6) } else { 0 };
                self.routine(FATES[fate])
            };
            self.apply(action)?;
        }
        while self.world.now < STORM + CALM {
            let recovery = self.world.recoveries().pop();
            let leads = self.world.candidates.iter().any(|c| c.open_on(self.world.now).is_some());
            if leads && recovery.is_none() {
                return Ok(());
            }
            let action = recovery.unwrap_or_else(|| self.routine(Fate::Answered));
            self.apply(action)?;
        }
        Err(Failure::NoLeader)
    }

    /// A step that is due, or else a wait that skips none.
    fn routine(&mut self, fate: Fate) -> Action {
        if let Some(i) = self.random.choice(self.world.due().collect::<Vec<_>>()) {
            return Action::Step(i, fate);
        }
        let wakes = self.world.candidates.iter().filter_map(|candidate| candidate.wake_at());
        let whim = Duration::from_millis(self.random.u64(1..3000));
        Action::Wait(wakes.map(|at| at - self.world.now).fold(whim, Duration::min))
    }

    fn apply(&mut self, action: Action) -> Result<(), Failure> {
        self.world.apply(action);
        if self.traced {
            let World { now, news, server, .. } = &self.world;
            println!("{now:.3?} {action:?} {news:?} {:?}", server.lease);
        }
        for &news in &self.world.news {
            *self.tally.entry(news).or_default() += 1;
        }
        self.steps_in_a_row =
            if let Action::Step(..) = action { self.steps_in_a_row + 1 } else { 0 };
        match self.world.breach() {
            Some(breach) => Err(Failure::Breach(breach)),
            None if self.steps_in_a_row > 100 => Err(Failure::Spin),
            None => Ok(()),
        }
    }
}
