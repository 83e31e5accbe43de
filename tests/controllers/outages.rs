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
struct Subject<'a> {
    fixture: Fixture<'a>,
    host: Replica,
    process: Process,
    work: Work,
}

impl<'a> Subject<'a> {
    async fn start(
        fixture: Fixture<'a>,
        work: Work,
        run: impl FnOnce(&Fixture<'_>, &Path) -> Process,
    ) -> Self {
        let host = fixture.controller_sidecar(&[]).await;
        let process = run(&fixture, &host.kubeconfig());
        fixture.reconciles(work).await;
        Self { fixture, host, process, work }
    }
}

/// A part of the control plane, with its stock identity, rights and Lease.
fn stock<'a>(cluster: &'a Cluster, name: &'static str) -> Fixture<'a> {
    let user: User = cluster.user(&format!("system:{name}"));
    Fixture { cluster, api: cluster.api(), namespace: "kube-system".to_owned(), user, name }
}

async fn ride_out(cluster: &Cluster, subjects: &[Subject<'_>]) {
    let lists = || subjects.iter().map(|s| cluster.lists(&s.fixture.user.name)).collect::<Vec<_>>();
    let terms = async || join_all(subjects.iter().map(|s| s.fixture.term())).await;
    let mut settled = (lists(), Instant::now());
    until("every informer has started", async || {
        if settled.0 != lists() {
            settled = (lists(), Instant::now());
        }
        settled.1.elapsed() > Duration::from_secs(4)
    })
    .await;
    let (lists_before, terms_before) = (settled.0, terms().await);
    assert!(!lists_before.contains(&0));

    // With the time to close the gate, this outlasts the controllers' own Leases.
    let outage = async || {
        join_all(subjects.iter().map(|s| s.host.reaches("recovering"))).await;
        holds_for(2 * LEASE_DURATION, "they run", async || {
            subjects.iter().all(|s| s.process.is_running())
        })
        .await;
    };
    let back = async || {
        cluster.ready().await;
        join_all(subjects.iter().map(|s| s.fixture.reconciles(s.work))).await;
        assert_eq!(terms().await, terms_before);
        assert!(subjects.iter().all(|s| s.process.is_running()));
    };
    let no_relist = async || {
        holds_for(Duration::from_secs(3), "nothing is listed again", async || {
            lists() == lists_before
        })
        .await;
    };

    subjects.iter().for_each(|s| s.host.link.partition());
    outage().await;
    subjects.iter().for_each(|s| s.host.link.heal());
    back().await;
    no_relist().await;

    cluster.etcd.freeze();
    outage().await;
    cluster.etcd.thaw();
    back().await;
    no_relist().await;

    cluster.apiserver.kill();
    outage().await;
    cluster.apiserver.restart();
    back().await;
}

#[tokio::test]
async fn the_controller_manager_and_the_scheduler_ride_out_every_outage() {
    let cluster = Cluster::start().await;
    let node = json!({"metadata": {"name": "n"}, "status": {"allocatable": {"pods": "100"}}});
    cluster.api().post("/api/v1/nodes", &node).await.ok();
    let manager = Subject::start(
        stock(&cluster, "kube-controller-manager"),
        Work::Deployment,
        |fixture, config| {
            let args = [&TIMINGS[..], &["--use-service-account-credentials"]].concat();
            fixture.controller_manager(config, &args)
        },
    );
    let scheduler =
        Subject::start(stock(&cluster, "kube-scheduler"), Work::Pod, |fixture, config| {
            fixture.scheduler(config)
        });
    let subjects: [_; 2] = tokio::join!(manager, scheduler).into();
    ride_out(&cluster, &subjects).await;

    // Its tokens were not outranked by the sidecar's certificate.
    let own = cluster.audit("system:serviceaccount:kube-system:deployment-controller");
    assert!(own.iter().any(|event| event.verb == "create" && event.uri.contains("replicasets")));
}

#[tokio::test]
#[ignore = "needs Go"]
async fn controllers_with_streaming_lists_ride_out_every_outage() {
    let (etcd, program) = (go_build("tests/programs/etcd"), go_build("examples/operator"));
    let cluster =
        Cluster::start_with(ClusterOptions { etcd: Some(etcd), ..Default::default() }).await;
    let subjects = [
        Subject::start(Fixture::on(&cluster).await, Work::Echo, |fixture, config| {
            fixture.operator(&program, config, &[])
        })
        .await,
        Subject::start(Fixture::on(&cluster).await, Work::Deployment, |fixture, config| {
            let args =
                ["--controllers=deployment-controller", "--feature-gates=WatchListClient=true"];
            fixture.controller_manager(config, &[&TIMINGS[..], &args].concat())
        })
        .await,
    ];
    for subject in &subjects {
        let requests = cluster.audit(&subject.fixture.user.name);
        assert!(requests.iter().any(|event| event.uri.contains("sendInitialEvents=true")));
        assert!(requests.iter().all(|event| event.verb != "list"), "{requests:?}");
    }
    let labels = &subjects[0].fixture.lease().await["metadata"]["labels"];
    assert_eq!(labels["app.kubernetes.io/name"], "example-operator");
    ride_out(&cluster, &subjects).await;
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
async fn of_three_replicas_the_leader_is_still_the_leader_after_ten_outages() {
    let fixture = Fixture::shared().await;
    let mut replicas = Vec::new();
    for _ in 0..3 {
        let host = fixture.controller_sidecar(&[]).await;
        let manager = crate::lifecycle::idle_manager(&fixture, &host);
        manager.logged("attempting to acquire leader lease").await;
        if replicas.is_empty() {
            host.reaches("leading").await;
        }
        replicas.push((host, manager));
    }
    let (term, leader) = (fixture.term().await, &replicas[0].0);
    for round in 0..10 {
        let fault = [Fault::Partition, Fault::Refuse][round % 2];
        replicas.iter().for_each(|(host, _)| host.link.set(fault));
        tokio::time::sleep(LEASE_DURATION + RETRY_PERIOD * (1 + round as u32 % 3)).await;
        // The standbys get a head start, and find the Lease long expired.
        replicas[1..].iter().for_each(|(host, _)| host.link.heal());
        tokio::time::sleep(RETRY_PERIOD).await;
        leader.link.heal();
        fixture.can_write(leader).await;
        assert_eq!(fixture.term().await, term, "after outage {round}");
    }
    assert!(replicas.iter().all(|(_, manager)| manager.is_running()));
}

#[tokio::test]
async fn the_stock_node_controller_condemns_only_the_dead_node_after_an_outage() {
    const GRACE: Duration = Duration::from_secs(6);
    let cluster = Cluster::start().await;
    let fixture = Fixture::on(&cluster).await;
    let (api, nodes) = (&fixture.api, ["dead", "healthy-1", "healthy-2", "healthy-3"]);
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
    let story = async {
        let host = fixture.controller_sidecar(&["--node-status-settle=12s"]).await;
        let args = [
            "--controllers=node-lifecycle-controller",
            "--node-monitor-period=500ms",
            "--node-monitor-grace-period=6s",
        ];
        let _manager =
            fixture.controller_manager(&host.kubeconfig(), &[&TIMINGS[..], &args].concat());
        until("it knows the nodes", async || {
            api.get("/api/v1/events").await.text().contains("RegisteredNode")
        })
        .await;
        let mut changes = api.stream(&api.watch_path("/api/v1/nodes").await).await;

        reporting.set(&[]);
        host.link.set(Fault::Refuse);
        host.reaches("recovering").await;
        tokio::time::sleep(GRACE).await;
        host.link.heal();
        // The controller is back before the kubelets are, and sets about condemning them all.
        host.reaches("leading").await;
        let rejected = || host.metric("leader_election_write_gate_rejections_total");
        let before = rejected().await;
        until("it tries", async || rejected().await > before + 4.0).await;
        reporting.set(&nodes[1..]);

        loop {
            let node = changes.event().await["object"].take();
            if node["status"]["conditions"][0]["status"] == "Unknown" {
                break assert_eq!(node["metadata"]["name"], "dead");
            }
        }
        let condemned =
            async || api.get("/api/v1/nodes").await.text().matches("NodeStatusUnknown").count();
        holds_for(GRACE / 2, "no other follows", async || condemned().await == 1).await;
    };
    tokio::select! {
        () = kubelets => panic!("the dead node was never marked"),
        () = story => {}
    }
}
