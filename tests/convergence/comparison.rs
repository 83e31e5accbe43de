//! Follows a plan with the sidecar and without, and compares the objects afterwards.

use std::{
    fs::{self, File},
    path::Path,
    time::Instant,
};

use crate::{
    case::Observation,
    plan::Plan,
    side::{Setup, Side},
};

/// Fails if an object ends wrongly behind the sidecar. The process must be in the lab's namespaces.
pub(crate) async fn compare(name: &str, plan: Plan) {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("convergence");
    let start_lock = lock_for_start(&folder);
    let start = Instant::now();
    // Boxed, or the futures of an unoptimised build would overflow the stack.
    let start_side = |setup| Box::pin(Side::start(&plan, setup));
    let (stock, sidecar) = tokio::join!(start_side(Setup::Stock), start_side(Setup::Sidecar));
    drop(start_lock);

    let logs = folder.join(name);
    let run = async |side: Side<'_>, subfolder| {
        let outcome = Box::pin(side.run()).await;
        side.save_logs(&logs.join(subfolder));
        outcome
    };
    let (stock, sidecar) = tokio::join!(run(stock, "stock"), run(sidecar, "sidecar"));

    let cases: Vec<_> = plan.cases.iter().map(|case| case.name()).collect();
    println!("{name}: {:?} for {:.1?}, with {}", plan.fault, plan.outage, cases.join(", "));
    println!(
        "{name}: took {:.0?}; backlogs done at the fault {:.2?}; restarts {}, and stock's {}",
        start.elapsed(),
        sidecar.shares_done,
        sidecar.restarts,
        stock.restarts,
    );
    let mut failures = Vec::new();
    for (stock, sidecar) in stock.observations.iter().zip(&sidecar.observations) {
        let states = describe(stock, sidecar);
        match (stock.is_right(), sidecar.is_right()) {
            (true, true) => {}
            (false, true) => println!("{name}: only stock is wrong: {states}"),
            (true, false) => failures.push(format!("worse than stock: {states}")),
            (false, false) => failures.push(format!("both are wrong, so check the case: {states}")),
        }
    }
    assert!(failures.is_empty(), "{}\nThe logs are in {}", failures.join("\n"), logs.display());
}

/// Waits until no other run is starting its clusters. Several starts at once would take so much
/// processor time that the controllers of other runs would lose their Leases.
fn lock_for_start(folder: &Path) -> File {
    fs::create_dir_all(folder).unwrap();
    let file = File::create(folder.join("start.lock")).unwrap();
    file.lock().unwrap();
    file
}

fn describe(stock: &Observation, sidecar: &Observation) -> String {
    assert_eq!(stock.subject, sidecar.subject);
    format!(
        "{}: expected {:?}, stock has {:?}, the sidecar has {:?}",
        stock.subject, stock.expected, stock.actual, sidecar.actual
    )
}
