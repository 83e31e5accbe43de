//! `writegate::pause::Gate`, which `--gate-url` follows.

use std::{net::SocketAddr, time::Duration};

use lab::{Fixture, holds_for, mock, within};
use serde_json::json;
use writegate::pause::Gate;

fn connect(admin: SocketAddr) -> Gate {
    Gate::connect(&format!("http://{admin}")).unwrap()
}

async fn stays_closed(gate: &Gate) {
    let what = "it is closed without a Lease";
    holds_for(Duration::from_secs(2), what, async || !gate.is_open()).await;
}

#[tokio::test]
async fn behind_a_sidecar_with_no_lease_flag_it_is_open_only_in_a_term() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let gate = connect(sidecar.admin());
    assert_eq!(lab::http::get(sidecar.admin(), "/leader").await.unwrap().status, 200);
    stays_closed(&gate).await;

    let duration = Duration::from_secs(3600);
    let mut elector = lab::Elector::new(sidecar.api(), fixture.lease_path(), "a", duration);
    elector.acquire().await;
    within("it opens in the term", gate.opened()).await;
    elector.release().await;
    // The sidecar's own gate stays open, so its long poll lasts for 30 s.
    let closing = tokio::time::timeout(Duration::from_secs(20), gate.closed());
    closing.await.expect("it is still open after the release");
}

#[tokio::test]
async fn only_a_body_that_says_leading_opens_it() {
    let serve = async |body: String| {
        let server =
            mock::Mock::serve(None, move |_| std::future::ready(mock::reply(200, body.clone())))
                .await;
        (connect(server.address), server)
    };
    // Version 0.1.0 sends no list of Leases.
    let (gate, _server) = serve(json!({"state": "leading", "open": true}).to_string()).await;
    within("it opens", gate.opened()).await;
    for body in ["ok".to_owned(), json!({"state": "standby", "open": true}).to_string()] {
        let (gate, _server) = serve(body).await;
        stays_closed(&gate).await;
    }
}
