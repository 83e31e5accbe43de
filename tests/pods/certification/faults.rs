//! The faults. The controller keeps its own timings, so their lengths follow from its Lease.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    installation::REPLICAS,
    objects::{eventually, name_of},
    side::{Setup, Side},
};

const INJECTOR: &str = "/apis/apps/v1/namespaces/writegate/deployments/writegate-injector";
/// In [`Fault::SlowEtcd`], etcd stops this often, for this long, and runs for a tenth of that in between.
const STALLS: u32 = 6;
const STALL_TIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, strum::VariantArray)]
pub(super) enum Fault {
    /// No pod reaches the apiserver.
    Partition,
    /// The apiserver is killed. The fault ends when it answers again.
    ApiserverRestart,
    SlowEtcd,
    /// The leader is cut off until its successor works. The fault ends as it begins.
    Takeover,
    /// The fault ends when the old pods are gone.
    Rollout,
    /// The controller and the injector have no pods, and then get them at the same time.
    ColdStart,
}

/// A fault, and what was known before it began.
pub(super) struct Plan {
    fault: Fault,
    /// Long enough for the Lease to expire.
    outage: Duration,
    leader: Value,
    pods: Vec<Value>,
}

impl Side<'_> {
    pub(super) async fn plan(&self, fault: Fault) -> Plan {
        let namespace = &self.description.namespace;
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        let mut leases = self.objects.list(&path).await;
        leases.retain(|lease| name_of(lease).contains(&self.description.lease));
        let pods = self.pods().await;
        let with_holder = |lease: &Value| {
            let holder = lease["spec"]["holderIdentity"].as_str()?;
            let leader = pods.iter().find(|pod| holder.starts_with(name_of(pod)))?;
            Some((leader.clone(), lease["spec"]["leaseDurationSeconds"].as_u64()?))
        };
        let (leader, seconds) = leases.iter().find_map(with_holder).expect("no pod holds a Lease");
        Plan { fault, outage: Duration::from_secs(seconds + 10), leader, pods }
    }

    pub(super) async fn begin(&self, plan: &Plan) {
        match plan.fault {
            Fault::Partition => self.node.machine.cut_pods_off().await,
            Fault::ApiserverRestart => self.node.apiserver.kill(),
            Fault::SlowEtcd => {}
            Fault::Takeover => self.node.machine.cut_off(&plan.leader).await,
            Fault::Rollout => {
                let metadata = json!({"annotations": {"restarted": "true"}});
                let patch = json!({"spec": {"template": {"metadata": metadata}}});
                self.objects.patch(&self.deployment(), &patch).await;
            }
            Fault::ColdStart => self.scale(0).await,
        }
    }

    pub(super) async fn end(&self, plan: &Plan) {
        match plan.fault {
            Fault::Partition => {
                sleep(plan.outage).await;
                let has_worked = self.work.is_done(&self.objects, "partition-added").await;
                assert!(!has_worked, "the controller was not cut off");
                self.node.machine.reconnect_pods().await;
            }
            Fault::ApiserverRestart => {
                sleep(plan.outage).await;
                self.node.apiserver.restart();
                self.objects.get("/api/v1/namespaces/default").await;
                // The node's own manager has no election, and so has not exited. Without a restart it
                // would find the node's heartbeat overdue, and take every pod out of its Service.
                self.node.controller_manager.restart();
            }
            Fault::SlowEtcd => {
                for _ in 0..STALLS {
                    self.node.stall_etcd(STALL_TIME).await;
                    sleep(STALL_TIME / 10).await;
                }
            }
            Fault::Takeover => {}
            Fault::Rollout => self.wait_until_gone(&plan.pods).await,
            Fault::ColdStart => {
                self.wait_until_gone(&plan.pods).await;
                self.scale(REPLICAS).await;
            }
        }
    }

    /// Call this once the controller works again.
    pub(super) async fn clean_up(&self, plan: &Plan) {
        match plan.fault {
            Fault::Takeover => self.node.machine.reconnect(&plan.leader).await,
            Fault::ColdStart if self.setup == Setup::Labelled => {
                let is_ready = async || {
                    self.objects.get(INJECTOR).await["status"]["readyReplicas"] == REPLICAS
                };
                assert!(eventually(is_ready).await, "the injector does not come back");
            }
            _ => {}
        }
    }

    async fn scale(&self, replicas: usize) {
        let injector = (self.setup == Setup::Labelled).then(|| INJECTOR.to_owned());
        for deployment in injector.into_iter().chain([self.deployment()]) {
            let patch = json!({"spec": {"replicas": replicas}});
            self.objects.patch(&format!("{deployment}/scale"), &patch).await;
        }
    }

    async fn wait_until_gone(&self, old_pods: &[Value]) {
        let is_old = |pod: &Value| old_pods.iter().any(|old| name_of(old) == name_of(pod));
        let are_gone = async || !self.pods().await.iter().any(is_old);
        assert!(eventually(are_gone).await, "the old pods do not go");
    }

    fn deployment(&self) -> String {
        let (namespace, name) = (&self.description.namespace, &self.description.deployment);
        format!("/apis/apps/v1/namespaces/{namespace}/deployments/{name}")
    }
}
