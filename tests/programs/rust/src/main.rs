//! Leads with one of three Rust election libraries, and writes for as long as it does.

use std::{env, error::Error, process::ExitCode, time::Duration};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::{
    Api, Client, Config,
    api::{ObjectMeta, PostParams},
    config::Kubeconfig,
};
use kube_leader_election::{LeaseLock, LeaseLockParams};
use kube_lease_manager::LeaseManagerBuilder;
use kubert::lease::ClaimParams;
use tokio::time::{Instant, sleep, timeout_at};

const USAGE: &str = "usage: elect kube-leader-election|kube-lease-manager|kubert NAMESPACE LEASE";
const IDENTITY: &str = "client";
const LEASE_DURATION: Duration = Duration::from_secs(8);
const RENEW_DEADLINE: Duration = Duration::from_secs(6);
const RETRY_PERIOD: Duration = Duration::from_secs(1);
/// How long before expiry kubert and kube-lease-manager renew. Their users renew late too.
const GRACE: Duration = Duration::from_secs(3);

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let args: Vec<String> = env::args().skip(1).collect();
    let [library, namespace, name] = &args[..] else { return Err(USAGE.into()) };
    let kubeconfig = Kubeconfig::from_env()?.ok_or("KUBECONFIG is not set")?;
    let config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
    let candidate = Candidate { client: config.try_into()?, namespace, name };

    println!("campaigning");
    match library.as_str() {
        "kube-leader-election" => candidate.kube_leader_election().await,
        "kube-lease-manager" => candidate.kube_lease_manager().await?,
        "kubert" => candidate.kubert().await?,
        _ => return Err(USAGE.into()),
    }
    println!("stopped leading");
    Ok(ExitCode::FAILURE)
}

/// Each library's method returns when leadership has been won and then lost.
struct Candidate<'a> {
    client: Client,
    namespace: &'a str,
    name: &'a str,
}

impl Candidate<'_> {
    /// The library makes single attempts, and leaves the loop and the deadline to its caller.
    async fn kube_leader_election(&self) {
        let params = LeaseLockParams {
            lease_name: self.name.to_owned(),
            holder_id: IDENTITY.to_owned(),
            lease_ttl: LEASE_DURATION,
        };
        let lock = LeaseLock::new(self.client.clone(), self.namespace, params);
        let holds = async || loop {
            match lock.try_acquire_or_renew().await {
                Ok(result) => return result.acquired_lease,
                Err(error) => eprintln!("{error}"),
            }
            sleep(RETRY_PERIOD).await;
        };
        while !holds().await {
            sleep(RETRY_PERIOD).await;
        }
        self.lead();
        loop {
            let deadline = Instant::now() + RENEW_DEADLINE;
            sleep(RETRY_PERIOD).await;
            if timeout_at(deadline, holds()).await != Ok(true) {
                return;
            }
        }
    }

    async fn kube_lease_manager(&self) -> Result<()> {
        let manager = LeaseManagerBuilder::new(self.client.clone(), self.name)
            .with_namespace(self.namespace)
            .with_identity(IDENTITY)
            .with_duration(LEASE_DURATION.as_secs())
            .with_grace(GRACE.as_secs())
            // The default is named after a random identity, even after `with_identity`.
            .with_field_manager(format!("kube-lease-manager-{IDENTITY}"))
            .build()
            .await?;
        let (mut leading, _task) = manager.watch().await;
        leading.wait_for(|leading| *leading).await?;
        self.lead();
        leading.wait_for(|leading| !leading).await?;
        Ok(())
    }

    async fn kubert(&self) -> Result<()> {
        let leases = Api::<Lease>::namespaced(self.client.clone(), self.namespace);
        if leases.get_opt(self.name).await?.is_none() {
            let metadata = ObjectMeta { name: Some(self.name.to_owned()), ..Default::default() };
            match leases.create(&PostParams::default(), &Lease { metadata, spec: None }).await {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                created => drop(created?),
            }
        }
        let params = ClaimParams { lease_duration: LEASE_DURATION, renew_grace_period: GRACE };
        let manager = kubert::LeaseManager::init(leases, self.name).await?;
        let (mut claims, task) = manager.spawn(IDENTITY, params).await?;
        if claims.wait_for(|claim| claim.is_current_for(IDENTITY)).await.is_err() {
            return Err(task.await?.err().map_or("the election ended".into(), Into::into));
        }
        self.lead();
        loop {
            let claim = claims.borrow_and_update().clone();
            if !claim.is_current_for(IDENTITY) {
                return Ok(());
            }
            tokio::select! {
                Ok(()) = claims.changed() => {}
                () = claim.expire() => {}
            }
        }
    }

    fn lead(&self) {
        println!("started leading");
        let maps = Api::<ConfigMap>::namespaced(self.client.clone(), self.namespace);
        let mut map = ConfigMap::default();
        map.metadata.generate_name = Some("written-".to_owned());
        tokio::spawn(async move {
            for _ in 0..1000 {
                match maps.create(&PostParams::default(), &map).await {
                    Ok(_) => {}
                    Err(kube::Error::Api(status)) => println!("refused with {}", status.code),
                    Err(error) => eprintln!("{error}"),
                }
                sleep(Duration::from_millis(300)).await;
            }
        });
    }
}
