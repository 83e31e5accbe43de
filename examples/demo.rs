//! Stock kube-controller-managers, with and without the sidecar, through the same outage of a real
//! control plane on loopback. Run it with `cargo run --example demo`.

#[path = "../tests/lab/mod.rs"]
mod lab;

use std::{
    cell::Cell,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::join_all;
use lab::{Cluster, Process, Scene, Sidecar, controllers::Work};

/// Twice the stock renew deadline.
const OUTAGE: Duration = Duration::from_secs(20);
const REJECTIONS: &str = "leader_election_write_gate_rejections_total";

struct Contestant<'a> {
    title: &'static str,
    scene: Scene<'a>,
    work: Work,
    manager: Process,
    sidecar: Option<Sidecar>,
    restarts: Cell<u32>,
}

fn main() -> Result<ExitCode> {
    // Cargo builds no binaries for an example, so this program is also its own sidecar.
    if std::env::args().nth(1).as_deref() == Some("proxy") {
        return Ok(writegate::commands::writegate());
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(demo())?;
    Ok(ExitCode::SUCCESS)
}

async fn demo() -> Result<()> {
    println!("Starting etcd, kube-apiserver and three stock kube-controller-managers on loopback.");
    let cluster = Cluster::start().await;
    let contestants = [
        Contestant::start(&cluster, None, Work::ReplicationController).await,
        Contestant::start(&cluster, Some("--controller-lease"), Work::ReplicaSet).await,
        Contestant::start(&cluster, Some("--lease"), Work::Deployment).await,
    ];
    for contestant in &contestants {
        contestant.scene.reconciles(contestant.work).await;
        let (pid, work) = (contestant.manager.pid(), contestant.work);
        println!("  {:<20}pid {pid} reconciled a {work:?}", contestant.title);
    }
    let supervisor = async {
        loop {
            contestants.iter().for_each(Contestant::restart_if_exited);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        never = supervisor => never,
        outcome = outage(&cluster, &contestants) => outcome,
    }
}

async fn outage(cluster: &Cluster, contestants: &[Contestant<'_>]) -> Result<()> {
    let lists_before: Vec<usize> = contestants.iter().map(Contestant::lists).collect();
    println!("\nFreezing etcd for {OUTAGE:?}.");
    let began = Instant::now();
    cluster.etcd.freeze();
    for result in join_all(contestants.iter().map(|c| c.see_the_gate_close(began))).await {
        result?;
    }
    tokio::time::sleep(OUTAGE.saturating_sub(began.elapsed())).await;

    println!("\nThawing etcd, and giving each of them new work.\n");
    cluster.etcd.thaw();
    let ended = Instant::now();
    let times = join_all(contestants.iter().map(async |contestant| {
        contestant.scene.reconciles(contestant.work).await;
        ended.elapsed()
    }))
    .await;

    println!("  {:<20}{:>8}{:>10}{:>9}{:>17}", "", "pid", "restarts", "relists", "first reconcile");
    for ((contestant, before), time) in contestants.iter().zip(lists_before).zip(times) {
        let (title, pid, restarts) =
            (contestant.title, contestant.manager.pid(), contestant.restarts.get());
        let (relists, seconds) = (contestant.lists() - before, time.as_secs_f64());
        println!("  {title:<20}{pid:>8}{restarts:>10}{relists:>9}{seconds:>15.1} s");
        match contestant.sidecar {
            Some(_) => ensure!((restarts, relists) == (0, 0), "{title} did not ride it out"),
            None => ensure!(restarts > 0, "the outage was too mild to show anything"),
        }
    }
    Ok(())
}

impl<'a> Contestant<'a> {
    /// Each has its own Lease, its own kind of work, and the stock timings.
    async fn start(cluster: &'a Cluster, flag: Option<&'static str>, work: Work) -> Self {
        let scene = Scene::on(cluster).await;
        let mut kubeconfig = cluster.kubeconfig(&scene.user, cluster.address());
        let mut sidecar = None;
        if let Some(flag) = flag {
            let mut command = cluster.sandbox.command(lab::writegate());
            command.args(["proxy", flag, &scene.lease_name(), "--kubeconfig"]).arg(&kubeconfig);
            kubeconfig =
                sidecar.insert(Sidecar::launch(&cluster.sandbox, command).await).kubeconfig();
        }
        let controllers = format!("--controllers={work:?}-controller").to_lowercase();
        let elect = format!("--leader-elect={}", flag != Some("--lease"));
        let manager = scene.controller_manager(&kubeconfig, &[&controllers, &elect]);
        Self {
            title: flag.unwrap_or("bare"),
            scene,
            work,
            manager,
            sidecar,
            restarts: Cell::new(0),
        }
    }

    fn lists(&self) -> usize {
        self.scene.cluster.lists(&self.scene.user.name)
    }

    /// As the kubelet would, but with no back-off.
    fn restart_if_exited(&self) {
        if let Some(status) = self.manager.exit_status() {
            println!("  {:<20}lost its Lease and ended ({status}); restarting it", self.title);
            self.restarts.set(self.restarts.get() + 1);
            self.manager.restart();
        }
    }

    async fn see_the_gate_close(&self, began: Instant) -> Result<()> {
        let Some(sidecar) = &self.sidecar else { return Ok(()) };
        sidecar.reaches("recovering").await;
        let (after, before) = (began.elapsed(), sidecar.metric(REJECTIONS).await);
        let reply = self.scene.create(&sidecar.api(), "probe").await;
        let now = sidecar.metric(REJECTIONS).await;
        ensure!(reply.is_rejection() && now > before, "a write was not rejected: {reply:?}");
        println!(
            "  {:<20}gate closed after {after:.1?}; a write gets {}; rejections {before} -> {now}",
            self.title, reply.status,
        );
        Ok(())
    }
}
