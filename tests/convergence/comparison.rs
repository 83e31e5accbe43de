//! Follows a plan with the sidecar and without, and compares the objects afterwards.

use std::{path::Path, time::Instant};

use crate::{
    case::Observation,
    plan::Plan,
    side::{Setup, Side},
};

/// Fails if an object ends wrongly behind the sidecar. The process must be in the lab's namespaces.
pub(crate) async fn compare(name: &str, plan: Plan) {
    let start = Instant::now();
    let logs = Path::new(env!("CARGO_TARGET_TMPDIR")).join("convergence").join(name);
    let run = async |setup, folder| {
        let side = Side::start(&plan, setup).await;
        let outcome = side.run().await;
        side.save_logs(&logs.join(folder));
        outcome
    };
    // Boxed, or the futures of an unoptimised build would overflow the stack.
    let (stock, sidecar) = tokio::join!(
        Box::pin(run(Setup::Stock, "stock")),
        Box::pin(run(Setup::Sidecar, "sidecar"))
    );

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

fn describe(stock: &Observation, sidecar: &Observation) -> String {
    assert_eq!(stock.subject, sidecar.subject);
    format!(
        "{}: expected {:?}, stock has {:?}, the sidecar has {:?}",
        stock.subject, stock.expected, stock.actual, sidecar.actual
    )
}
