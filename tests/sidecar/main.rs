//! `writegate proxy` against a real control plane.

#[path = "../lab/mod.rs"]
mod lab;

#[tokio::test]
async fn the_lab_starts_a_cluster() {
    let cluster = lab::Cluster::start().await;
    let (user, link) = (cluster.superuser().await, cluster.link());
    let out = cluster.kubectl(&cluster.kubeconfig(&user, link.address()), &["get", "ns"]).await;
    assert!(out.status.success(), "{out:?}");
    assert_eq!(cluster.lists(&user.name), 1);
    cluster.service_account("default", "someone").await;
}
