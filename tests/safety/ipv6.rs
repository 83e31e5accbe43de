//! A kubeconfig whose server is an IPv6 address.

use lab::Scene;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

#[tokio::test]
async fn the_certificate_is_checked_against_the_address_without_its_brackets() {
    let scene = Scene::shared().await;
    let listener = TcpListener::bind("[::1]:0").await.expect("this test needs IPv6 on loopback");
    let kubeconfig = scene.cluster.kubeconfig(&scene.user, listener.local_addr().unwrap());
    let apiserver = scene.cluster.address();
    let _relay = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut server = TcpStream::connect(apiserver).await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    }));
    scene.can_write(&scene.sidecar_with(&kubeconfig, &[]).await).await;
}
