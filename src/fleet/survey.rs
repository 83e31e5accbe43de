//! `writegate survey`: finds a cluster's elections, and says which of their controllers would gain.

mod advice;
mod holders;
mod holdings;
mod restarts;
mod workload;

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::json;

pub(crate) use self::advice::Circumstances;
use self::{
    advice::{Advice, Verdict},
    holdings::Holdings,
    restarts::Restarts,
    workload::Workload,
};
use super::{Cluster, printable, sidecars, table};
use crate::{BoxError, election::machine::LeaseRecord};

const RELEASED: &str =
    "elections that nobody holds, as when their controller is restarting or has been removed";
const WITHOUT_PODS: &str = "elections whose controller cannot be found without that list";
/// Some controllers of other namespaces keep their Leases here, such as cert-manager's.
const SYSTEM_NAMESPACE: &str = "kube-system";

#[derive(Debug, Serialize)]
pub(crate) struct Survey {
    /// Those that would gain most come first.
    controllers: Vec<Controller>,
    /// What could not be found out.
    notes: Vec<String>,
}

/// One container of a workload, which holds at least one election.
#[derive(Debug, Serialize)]
struct Controller {
    #[serde(flatten)]
    workload: Workload,
    container: String,
    leases: Vec<String>,
    #[serde(flatten)]
    restarts: Restarts,
    #[serde(flatten)]
    advice: Advice,
}

/// `progress` is told of each step before it begins.
pub(crate) async fn survey(
    cluster: &Cluster,
    circumstances: &Circumstances,
    progress: impl Fn(&str),
) -> Result<Survey, BoxError> {
    cluster.require_namespace().await?;
    let mut notes = Vec::new();
    progress("Listing Leases and pods");
    let (leases, pods) = tokio::join!(cluster.list(is_election), cluster.list(sidecars::is_active));
    let (released, held): (Vec<_>, Vec<_>) =
        leases?.into_iter().partition(|lease| holders::identity(lease).is_empty());
    note_leases(&mut notes, RELEASED, &released);
    let pods = match pods {
        Ok(pods) => pods,
        Err(error) => {
            notes.push(error.to_string());
            note_leases(&mut notes, WITHOUT_PODS, &held);
            return Ok(Survey { controllers: Vec::new(), notes });
        }
    };
    let system_leases = list_system_leases(cluster, &mut notes).await;
    let holdings = Holdings::find(&held, &system_leases, &pods, &mut notes);

    let mut replicas: BTreeMap<Workload, Vec<&Pod>> = BTreeMap::new();
    for pod in &pods {
        replicas.entry(Workload::of(pod)).or_default().push(pod);
    }
    let count = holdings.containers().count();
    progress(&format!("Reading the last restarts of the controllers (found: {count})"));
    let containers = holdings.containers().map(|(workload, name)| (&replicas[workload][..], name));
    let restarts = restarts::examine(&cluster.client, containers, &mut notes).await;

    let advice = holdings.0.iter().flat_map(|(it, all)| advice::advise(it, all, circumstances));
    let mut controllers = Vec::new();
    for (((workload, container), advice), restarts) in
        holdings.containers().zip(advice).zip(restarts)
    {
        controllers.push(Controller {
            workload: workload.clone(),
            container: container.to_owned(),
            leases: holdings.0[workload][container].leases.iter().copied().map(title).collect(),
            restarts,
            advice,
        });
    }
    controllers.sort_by_key(|Controller { advice, restarts, .. }| {
        (!advice.verdict.is_to_label(), Reverse(restarts.lost_elections), Reverse(restarts.total))
    });
    Ok(Survey { controllers, notes })
}

/// The elections in [`SYSTEM_NAMESPACE`], if the survey is of one other namespace.
async fn list_system_leases(cluster: &Cluster, notes: &mut Vec<String>) -> Vec<Lease> {
    let Some(namespace) = &cluster.namespace else { return Vec::new() };
    let mut searched = namespace.clone();
    let mut leases = Vec::new();
    if namespace != SYSTEM_NAMESPACE
        && let Ok(found) = cluster.in_namespace(SYSTEM_NAMESPACE).list(is_election).await
    {
        searched = format!("{namespace} and {SYSTEM_NAMESPACE}");
        leases = found;
    }
    notes.push(format!(
        "only the Leases in {searched} were read; to find a controller that has its Lease \
         elsewhere, leave out -n"
    ));
    leases
}

fn note_leases(notes: &mut Vec<String>, heading: &str, leases: &[Lease]) {
    if !leases.is_empty() {
        let titles: Vec<_> = leases.iter().map(title).collect();
        notes.push(format!("{heading}: {}", titles.join(", ")));
    }
}

fn is_election(lease: &Lease) -> bool {
    LeaseRecord::decode(&json!(lease)).is_ok_and(|record| record.is_election())
}

fn title(lease: &Lease) -> String {
    format!("{}/{}", lease.namespace().unwrap_or_default(), lease.name_any())
}

impl Controller {
    fn row(&self) -> [String; 7] {
        let Restarts { total, examined, lost_elections } = self.restarts;
        [
            self.workload.namespace.clone(),
            self.workload.to_string(),
            self.container.clone(),
            self.leases.len().to_string(),
            total.to_string(),
            if total == 0 { "-".to_owned() } else { format!("{lost_elections} of {examined}") },
            self.advice.verdict.to_string(),
        ]
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header =
            ["NAMESPACE", "WORKLOAD", "CONTAINER", "LEASES", "RESTARTS", "LOST ELECTION", "ADVICE"];
        if self.controllers.is_empty() {
            writeln!(f, "No controller was found.")?;
        } else {
            write!(f, "{}", table::align(header, self.controllers.iter().map(Controller::row)))?;
            writeln!(
                f,
                "\nOnly each pod's last restart can be examined. LOST ELECTION says how many of those \
                 came after a lost election."
            )?;
        }
        for Controller { workload, container, advice, .. } in &self.controllers {
            let Advice { verdict, reason, command, warnings } = advice;
            if *verdict != Verdict::HasSidecar {
                let namespace = &workload.namespace;
                let line = format!(
                    "{workload} in {namespace}, container {container}: {verdict}, since {reason}."
                );
                writeln!(f, "\n{}", printable(&line))?;
                command.iter().try_for_each(|command| writeln!(f, "  {command}"))?;
                for warning in warnings {
                    writeln!(f, "  # Warning: {}", printable(warning))?;
                }
            }
        }
        if self.controllers.iter().any(|it| it.advice.verdict.is_to_label()) {
            writeln!(
                f,
                "\nBefore you label a controller, install the chart and read \"Is it safe for my \
                 controller?\" in the README. Run `writegate check` afterwards."
            )?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\nNote: {}", printable(note)))
    }
}
