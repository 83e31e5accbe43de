//! Through an outage, a controller keeps its process, its term and its caches.

use std::{
    cell::Cell,
    path::Path,
    time::{Duration, Instant},
};

use futures::future::join_all;
use lab::{
    Cluster, ClusterOptions, Fault, Fixture, LEASE_DURATION, Process, RETRY_PERIOD, Replica, User,
    controllers::{TIMINGS, Work, go_build},
    holds_for, until,
};
use serde_json::json;

/// A controller with its own election on, behind a sidecar.
struct Controller<'a> {
    fixture: Fixture<'a>,
    sidecar: Replica,
    process: Process,
    work: Work,
}

impl<'a> Controller<'a> {
    async fn start(
        fixture: Fixture<'a>,
        work: Work,
        run: impl FnOnce(&Fixture<'_>, &Path) -> Process,
    ) -> Self {
        let sidecar = fixture.controller_sidecar(&[]).await;
        let process = run(&fixture, &sidecar.kubeconfig());
        fixture.reconciles(work).await;
        Self { fixture, sidecar, process, work }
    }
}

/// A part of the control plane, with its stock identity, rights and Lease.
fn control_plane_fixture<'a>(cluster: &'a Cluster, name: &'static str) -> Fixture<'a> {
    let user: User = cluster.user(&format!("system:{name}"));
    Fixture { cluster, api: cluster.api(), namespace: "kube-system".to_owned(), user, name }
}

async fn assert_survive_outages(cluster: &Cluster, controllers: &[Controller<'_>]) {
    let lists =
        || controllers.iter().map(|c| cluster.lists(&c.fixture.user.name)).collect::<Vec<_>>();
    let terms = async || join_all(controllers.iter().map(|c| c.fixture.term())).await;
    let mut lists_before = lists();
    let mut last_change = Instant::now();
    until("every informer has started", async || {
        let current = lists();
        if current != lists_before {
            lists_before = current;
            last_change = Instant::now();
        }
        last_change.elapsed() > Duration::from_secs(4)
    })
    .await;
    let terms_before = terms().await;
    assert!(!lists_before.contains(&0));

    // Counted with the time that the gate takes to close, each outage is longer than the lease
    // duration that the controllers declare.
    let check_outage = async || {
        join_all(controllers.iter().map(|c| c.sidecar.reaches("recovering"))).await;
        holds_for(2 * LEASE_DURATION, "they run", async || {
            controllers.iter().all(|c| c.process.is_running())
        })
        .await;
    };
    let check_recovery = async || {
        cluster.ready().await;
        join_all(controllers.iter().map(|c| c.fixture.reconciles(c.work))).await;
        assert_eq!(terms().await, terms_before);
        assert!(controllers.iter().all(|c| c.process.is_running()));
    };
    let check_no_relist = async || {
        holds_for(Duration::from_secs(3), "nothing is listed again", async || {
            lists() == lists_before
        })
        .await;
    };

    controllers.iter().for_each(|c| c.sidecar.link.partition());
    check_outage().await;
    controllers.iter().for_each(|c| c.sidecar.link.heal());
    check_recovery().await;
    check_no_relist().await;

    cluster.etcd.freeze();
    check_outage().await;
    cluster.etcd.thaw();
    check_recovery().await;
    check_no_relist().await;

    cluster.apiserver.kill();
    check_outage().await;
    cluster.apiserver.restart();
    check_recovery().await;
}

#[tokio::test]
#[ignore = "slow"]
async fn the_controller_manager_and_the_scheduler_ride_out_every_outage() {
    let cluster = Cluster::start().await;
    let node = json!({"metadata": {"name": "n"}, "status": {"allocatable": {"pods": "100"}}});
    cluster.api().post("/api/v1/nodes", &node).await.ok();
    let manager = Controller::start(
        control_plane_fixture(&cluster, "kube-controller-manager"),
        Work::Deployment,
        |fixture, config| {
            let args = [&TIMINGS[..], &["--use-service-account-credentials"]].concat();
            fixture.controller_manager(config, &args)
        },
    );
    let scheduler = Controller::start(
        control_plane_fixture(&cluster, "kube-scheduler"),
        Work::Pod,
        |fixture, config| fixture.scheduler(config),
    );
    let controllers: [_; 2] = tokio::join!(manager, scheduler).into();
    assert_survive_outages(&cluster, &controllers).await;

    // Requests made with a service account's token ran as that account, and not as the user in
    // the sidecar's client certificate.
    let own = cluster.audit("system:serviceaccount:kube-system:deployment-controller");
    assert!(own.iter().any(|event| event.verb == "create" && event.uri.contains("replicasets")));
}

#[tokio::test]
#[ignore = "needs Go"]
async fn controllers_with_streaming_lists_ride_out_every_outage() {
    let etcd = go_build("tests/programs/etcd");
    let program = go_build("examples/operator");
    let cluster =
        Cluster::start_with(ClusterOptions { etcd: Some(etcd), ..Default::default() }).await;
    let controllers = [
        Controller::start(Fixture::on(&cluster).await, Work::Echo, |fixture, config| {
            fixture.operator(&program, config, &[])
        })
        .await,
        Controller::start(Fixture::on(&cluster).await, Work::Deployment, |fixture, config| {
            let args =
                ["--controllers=deployment-controller", "--feature-gates=WatchListClient=true"];
            fixture.controller_manager(config, &[&TIMINGS[..], &args].concat())
        })
        .await,
    ];
    for controller in &controllers {
        let requests = cluster.audit(&controller.fixture.user.name);
        assert!(requests.iter().any(|event| event.uri.contains("sendInitialEvents=true")));
        assert!(requests.iter().all(|event| event.verb != "list"), "{requests:?}");
    }
    let labels = &controllers[0].fixture.lease().await["metadata"]["labels"];
    assert_eq!(labels["app.kubernetes.io/name"], "example-operator");
    assert_survive_outages(&cluster, &controllers).await;
}

#[tokio::test]
async fn a_controller_manager_without_an_election_resumes_behind_lease() {
    let cluster = Cluster::start().await;
    let fixture = Fixture::on(&cluster).await;
    let sidecar = fixture.leader(&[]).await;
    let args = ["--leader-elect=false", "--controllers=deployment-controller"];
    let manager = cluster.controller_manager(&sidecar.kubeconfig(), &args);
    fixture.reconciles(Work::Deployment).await;
    sidecar.link.set(Fault::Refuse);
    sidecar.reaches("recovering").await;
    let waiting = fixture.assign(Work::Deployment).await;
    sidecar.link.heal();
    fixture.done(&waiting).await;
    assert!(manager.is_running());
}

#[tokio::test]
#[ignore = "slow"]
async fn of_three_replicas_the_leader_is_still_the_leader_after_ten_outages() {
    let fixture = Fixture::shared().await;
    let mut replicas = Vec::new();
    for _ in 0..3 {
        let sidecar = fixture.controller_sidecar(&[]).await;
        let manager = crate::lifecycle::idle_manager(&fixture, &sidecar);
        manager.logged("attempting to acquire leader lease").await;
        if replicas.is_empty() {
            sidecar.reaches("leading").await;
        }
        replicas.push((sidecar, manager));
    }
    let term = fixture.term().await;
    let (leader, _) = &replicas[0];
    for round in 0..10 {
        let fault = [Fault::Partition, Fault::Refuse][round % 2];
        replicas.iter().for_each(|(sidecar, _)| sidecar.link.set(fault));
        tokio::time::sleep(LEASE_DURATION + RETRY_PERIOD * (1 + round as u32 % 3)).await;
        // The standbys get a head start, and find the Lease long expired.
        replicas[1..].iter().for_each(|(sidecar, _)| sidecar.link.heal());
        tokio::time::sleep(RETRY_PERIOD).await;
        leader.link.heal();
        fixture.can_write(leader).await;
        assert_eq!(fixture.term().await, term, "after outage {round}");
    }
    assert!(replicas.iter().all(|(_, manager)| manager.is_running()));
}

#[tokio::test]
async fn the_stock_node_controller_marks_only_the_dead_node_after_an_outage() {
    const GRACE: Duration = Duration::from_secs(6);
    let cluster = Cluster::start().await;
    let fixture = Fixture::on(&cluster).await;
    let api = &fixture.api;
    let nodes = ["dead", "healthy-1", "healthy-2", "healthy-3"];
    for name in nodes {
        api.post("/api/v1/nodes", &json!({"metadata": {"name": name}})).await.ok();
    }
    let reporting = Cell::new(&nodes[..]);
    let kubelets = async {
        for beat in 0..600 {
            let time = k8s_openapi::jiff::Timestamp::from_second(beat).unwrap();
            let ready =
                json!({"type": "Ready", "status": "True", "lastHeartbeatTime": time.to_string()});
            for name in reporting.get() {
                let status = json!({"status": {"conditions": [ready]}});
                api.patch(&format!("/api/v1/nodes/{name}/status"), &status).await.ok();
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let scenario = async {
        let sidecar = fixture.controller_sidecar(&["--node-status-settle=12s"]).await;
        let args = [
            "--controllers=node-lifecycle-controller",
            "--node-monitor-period=500ms",
            "--node-monitor-grace-period=6s",
        ];
        let _manager =
            fixture.controller_manager(&sidecar.kubeconfig(), &[&TIMINGS[..], &args].concat());
        until("it knows the nodes", async || {
            api.get("/api/v1/events").await.text().contains("RegisteredNode")
        })
        .await;
        let mut changes = api.stream(&api.watch_path("/api/v1/nodes").await).await;

        reporting.set(&[]);
        sidecar.link.set(Fault::Refuse);
        sidecar.reaches("recovering").await;
        tokio::time::sleep(GRACE).await;
        sidecar.link.heal();
        // The controller is back before the kubelets are, and tries to mark every node Unknown.
        sidecar.reaches("leading").await;
        let rejected = || sidecar.metric("leader_election_write_gate_rejections_total");
        let before = rejected().await;
        until("it tries", async || rejected().await > before + 4.0).await;
        reporting.set(&nodes[1..]);

        loop {
            let node = changes.event().await["object"].take();
            if node["status"]["conditions"][0]["status"] == "Unknown" {
                assert_eq!(node["metadata"]["name"], "dead");
                break;
            }
        }
        let unknown_nodes =
            async || api.get("/api/v1/nodes").await.text().matches("NodeStatusUnknown").count();
        holds_for(GRACE / 2, "no other follows", async || unknown_nodes().await == 1).await;
    };
    tokio::select! {
        () = kubelets => panic!("the dead node was never marked"),
        () = scenario => {}
    }
}
