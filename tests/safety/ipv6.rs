//! IPv6 addresses, for the apiserver and for the admin port.

use lab::Fixture;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

#[tokio::test]
async fn the_certificate_is_checked_against_the_address_without_its_brackets() {
    let fixture = Fixture::shared().await;
    let listener = TcpListener::bind("[::1]:0").await.expect("this test needs IPv6 on loopback");
    let kubeconfig = fixture.cluster.kubeconfig(&fixture.user, listener.local_addr().unwrap());
    let apiserver = fixture.cluster.address();
    let _relay = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(apiserver).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    }));
    fixture.can_write(&fixture.sidecar_with(&kubeconfig, &[]).await).await;
}

/// An injected sidecar listens there, and its kubelet probes the pod's first address.
#[tokio::test]
#[ignore = "needs root"]
async fn an_admin_port_on_the_unspecified_ipv6_address_serves_both_families() {
    if !lab::netns::in_namespace(
        "ipv6::an_admin_port_on_the_unspecified_ipv6_address_serves_both_families",
    ) {
        return;
    }
    // The listener must not depend on this default.
    std::fs::write("/proc/sys/net/ipv6/bindv6only", "1").unwrap();
    let sandbox = lab::Sandbox::new();
    let cluster = serde_json::json!({"server": "https://127.0.0.1:1"});
    let kubeconfig = serde_json::json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "t"}}],
    });
    let mut command = sandbox.command(lab::writegate());
    command.args(["proxy", "--admin-listen=[::]:16444", "--state-dir=state", "--kubeconfig"]);
    command.arg(sandbox.write("kubeconfig", kubeconfig.to_string()));
    let _sidecar = sandbox.spawn("writegate", command);
    for address in ["[::1]:16444", "127.0.0.1:16444"] {
        lab::until(&format!("{address} answers"), async || {
            let reply = lab::http::get(address.parse().unwrap(), "/livez").await;
            reply.is_ok_and(|reply| reply.status == 200)
        })
        .await;
    }
}
