//! A kubeconfig whose server is an IPv6 address.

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
