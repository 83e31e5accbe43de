//! Work that arrives while the gate is closed is done after it reopens.

use std::time::Duration;

use lab::{
    Cluster, Fixture, REJECTIONS,
    controllers::{TIMINGS, Work},
    holds_for, until,
};

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/pausing.rs"]
mod pausing;

#[tokio::test]
async fn deployments_created_behind_a_closed_gate_are_all_reconciled() {
    let cluster = Cluster::start().await;
    for pause in [false, true] {
        let (fixture, renewal_rules) = Fixture::revocable(&cluster).await;
        let binding = cluster.grant(&fixture.user.name, renewal_rules.clone()).await;
        let sidecar = fixture.controller_sidecar(&[&format!("--pause-writes={pause}")]).await;
        let args = [&TIMINGS[..], &["--controllers=deployment-controller"]].concat();
        let manager = fixture.controller_manager(&sidecar.kubeconfig(), &args);
        fixture.reconciles(Work::Deployment).await;

        fixture.api.delete(&binding).await.ok();
        sidecar.reaches("recovering").await;
        let mut backlog = Vec::new();
        for _ in 0..10 {
            backlog.push(fixture.assign(Work::Deployment).await);
        }
        // Longer than client-go's ten retries, so that the failures reach the work queue.
        holds_for(Duration::from_secs(13), "it waits", async || {
            !fixture.is_done(&backlog[0]).await
        })
        .await;
        let blocked_writes_metric = if pause { "writegate_writes_held" } else { REJECTIONS };
        assert!(sidecar.metric(blocked_writes_metric).await >= 5.0);

        cluster.grant(&fixture.user.name, renewal_rules).await;
        for path in &backlog {
            fixture.done(path).await;
        }
        assert!(manager.is_running());
    }
}

#[tokio::test]
async fn the_kube_rs_example_dequeues_nothing_until_the_gate_reopens() {
    let (fixture, renewal_rules) = Fixture::revocable(Cluster::shared().await).await;
    let binding = fixture.cluster.grant(&fixture.user.name, renewal_rules.clone()).await;
    let sidecar = fixture.leader(&[]).await;
    let kubeconfig = kube::config::Kubeconfig::read_from(sidecar.kubeconfig()).unwrap();
    let mut config = kube::Config::try_from(kubeconfig).unwrap();
    config.proxy_url = None;
    let api = kube::Api::namespaced(config.try_into().unwrap(), &fixture.namespace);
    let gate = writegate::pause::Gate::connect(&format!("http://{}", sidecar.admin())).unwrap();
    tokio::spawn(pausing::run(api, gate.clone()));
    fixture.reconciles(Work::Echo).await;

    fixture.api.delete(&binding).await.ok();
    until("the helper sees it close", async || !gate.is_open()).await;
    let rejected = sidecar.metric(REJECTIONS).await;
    let mut backlog = Vec::new();
    for _ in 0..10 {
        backlog.push(fixture.assign(Work::Echo).await);
    }
    holds_for(Duration::from_secs(2), "it tries nothing", async || {
        sidecar.metric(REJECTIONS).await == rejected
    })
    .await;
    fixture.cluster.grant(&fixture.user.name, renewal_rules).await;
    for path in &backlog {
        fixture.done(path).await;
    }

    sidecar.process.kill();
    lab::within("a dead sidecar counts as closed", gate.closed()).await;
}
