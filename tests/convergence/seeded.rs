//! Plans that are drawn from a seed.

use std::{cell::RefCell, time::Duration};

use fastrand::Rng;
use futures::{StreamExt, stream};
use lab::{env_number, netns};

use crate::{
    case::Case,
    cases::{flux, garbage_collection, jobs, replica_sets, scheduling, taints, tekton},
    comparison::compare,
    controller::{TektonLease, build_go_programs},
    fault::Fault,
    plan::Plan,
};

const FIRST_SEED: &str = "CONVERGENCE_SEED";
const RUNS: &str = "CONVERGENCE_RUNS";
const PARALLEL_RUNS: &str = "CONVERGENCE_PARALLEL";

/// Starts itself again for each seed, in a network namespace of its own.
#[tokio::test]
#[ignore = "needs root, nftables and Go"]
async fn runs_end_as_stock_does() {
    let first_seed = env_number(FIRST_SEED).unwrap_or(0);
    if netns::is_inside() {
        netns::bring_up_loopback();
        return compare(&format!("seed-{first_seed}"), draw_plan(first_seed)).await;
    }
    build_go_programs();
    let runs = env_number(RUNS).unwrap_or(4);
    assert!(runs > 0, "{RUNS} must be at least 1");
    let parallel_runs = env_number(PARALLEL_RUNS).unwrap_or(4) as usize;
    let failed = RefCell::new(Vec::new());
    stream::iter(first_seed..first_seed + runs)
        .for_each_concurrent(parallel_runs, async |seed| {
            if !passes_in_namespace(seed).await {
                failed.borrow_mut().push(seed);
            }
        })
        .await;
    let failed = failed.take();
    assert!(failed.is_empty(), "of {runs} runs, those with these seeds failed: {failed:?}");
}

/// Prints the run's summary if it passes, and all of its output if it fails.
async fn passes_in_namespace(seed: u64) -> bool {
    let mut command = tokio::process::Command::from(netns::this_program_in_namespace());
    command.args(["--exact", "seeded::runs_end_as_stock_does", "--ignored", "--show-output"]);
    command.env(FIRST_SEED, seed.to_string()).kill_on_drop(true);
    let output = command.output().await.unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let passed = output.status.success() && printed.contains("1 passed");
    if passed {
        let summary = printed.lines().filter(|line| line.starts_with("seed-"));
        summary.for_each(|line| println!("{line}"));
    } else {
        println!("{printed}\nseed-{seed} failed. To replay it: {FIRST_SEED}={seed} {RUNS}=1");
    }
    passed
}

/// A run has two of the four controllers. Any four seeds in a row have every fault and every
/// controller, and any eight have every controller under every fault.
fn draw_plan(seed: u64) -> Plan {
    let mut random = Rng::with_seed(seed);
    let has_built_in_controllers = (seed + seed / 4).is_multiple_of(2);
    let cases = if has_built_in_controllers {
        draw_manager_and_scheduler_cases(&mut random)
    } else {
        draw_flux_and_tekton_cases(&mut random)
    };
    Plan {
        cases,
        fault: Fault::ALL[(seed % 4) as usize],
        outage: Duration::from_millis(random.u64(16_000..=22_000)),
        share_done: 0.05 + 0.45 * random.f64(),
    }
}

fn draw_manager_and_scheduler_cases(random: &mut Rng) -> Vec<Box<dyn Case>> {
    let mut cases: Vec<Box<dyn Case>> = vec![
        Box::new(replica_sets::Scaling { pods: random.usize(12..=20) }),
        Box::new(garbage_collection::Owners { dependents: random.usize(24..=36) }),
        Box::new(scheduling::Backlog { pods: random.usize(36..=48) }),
        Box::new(scheduling::Preemption),
    ];
    if random.bool() {
        cases.push(Box::new(jobs::Deadline::Extended));
    }
    if random.bool() {
        cases.push(Box::new(jobs::Deadline::Exceeded));
    }
    // An eviction makes the sidecar end the term, and the restart would hide what the other cases
    // look for. So two runs in three have no taint.
    let tolerations = taints::Toleration::ALL;
    if let Some(&toleration) = tolerations.get(random.usize(..3 * tolerations.len())) {
        cases.push(Box::new(toleration));
    }
    cases
}

fn draw_flux_and_tekton_cases(random: &mut Rng) -> Vec<Box<dyn Case>> {
    let mut cases: Vec<Box<dyn Case>> = vec![
        Box::new(flux::Backlog { kustomizations: random.usize(8..=12) }),
        Box::new(flux::Pruning),
        Box::new(flux::Drift),
        Box::new(tekton::Backlog { task_runs: random.usize(16..=24), lease: TektonLease::Short }),
    ];
    // The sidecar recovers in another way if it holds a delete, so one run in three has none for
    // Tekton.
    if random.usize(..3) > 0 {
        cases.push(Box::new(tekton::Endings));
    }
    cases
}
