//! The classifier against the real apiserver: nothing that passes a closed gate has an effect.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use bytes::Bytes;
use http::Request;
use lab::{
    Fixture, Replica,
    http::Api,
    mock::{Mock, reply},
    within,
};
use serde_json::json;

#[tokio::test]
async fn no_odd_path_reaches_a_container_through_a_closed_gate() {
    let fixture = Fixture::shared().await;
    let sessions = Arc::new(AtomicUsize::new(0));
    let _kubelet = pod_on_a_node(&fixture, sessions.clone()).await;
    let standby = standby(&fixture).await;

    let mut tried = 0;
    let mut effective = 0;
    for subresource in ["exec", "attach", "portforward"] {
        for path in odd_paths(&fixture.namespace, subresource) {
            for upgrade in [false, true] {
                let before = sessions.load(SeqCst);
                get(&standby.api(), &path, upgrade).await;
                assert_eq!(sessions.load(SeqCst), before, "{path} passed the gate");
                get(&fixture.api, &path, upgrade).await;
                if sessions.load(SeqCst) > before {
                    effective += 1;
                }
                tried += 1;
            }
        }
    }
    println!("{effective} of {tried} requests open a session when sent directly");
    assert!(effective >= 12, "only {effective} would have had an effect anyway");
}

#[tokio::test]
async fn no_method_override_turns_a_read_into_a_write() {
    let fixture = Fixture::shared().await;
    let before = fixture.create(&fixture.api, "subject").await.ok();
    let standby = standby(&fixture).await;
    let api = standby.api();
    let subject = format!("{}/subject", fixture.config_maps());
    let mut passed = 0;
    for method in ["GET", "HEAD", "OPTIONS", "TRACE", "get", "delete"] {
        for tail in ["", "/", "?_method=DELETE", "?verb=delete&watch=false", "/../subject"] {
            let request = (Request::builder().method(method).uri(format!("{subject}{tail}")))
                .header("x-http-method-override", "DELETE")
                .header("x-method-override", "DELETE")
                .header("content-type", "application/merge-patch+json")
                .body(Bytes::from(r#"{"data":{"changed":"yes"}}"#));
            let response = within("it is answered", api.send(request.unwrap())).await;
            if response.is_ok_and(|response| response.status() == 200) {
                passed += 1;
            }
        }
    }
    assert!(passed > 0);
    assert_eq!(fixture.api.get(&subject).await.ok(), before);
}

/// A standby behind a Lease that will not expire.
async fn standby(fixture: &Fixture<'_>) -> Replica {
    let spec = json!({"holderIdentity": "rival", "leaseDurationSeconds": 3600});
    fixture
        .api
        .post(&fixture.leases(), &json!({"metadata": {"name": fixture.name}, "spec": spec}))
        .await;
    fixture.standby(&[]).await
}

fn odd_paths(namespace: &str, subresource: &str) -> Vec<String> {
    let escaped = format!("%{:02x}{}", subresource.as_bytes()[0], &subresource[1..]);
    let pods = format!("namespaces/{namespace}/pods");
    let upper = subresource.to_uppercase();
    let paths = [
        format!("/api/v1/{pods}/p/{subresource}"),
        format!("/api/v1/{pods}/p/{subresource}/"),
        format!("/api/v1/{pods}/p/{subresource}//"),
        format!("/api/v1/{pods}/p/{subresource}/."),
        format!("/api/v1/{pods}/p/{subresource}/log"),
        format!("/api/v1/{pods}/p/{subresource}/../log"),
        format!("/api/v1/{pods}/p/{subresource};log"),
        format!("/api/v1/{pods}/p/{subresource}%00"),
        format!("/api/v1/{pods}/p/{subresource}%20"),
        format!("/api/v1/{pods}/p/{subresource}%3Flog"),
        format!("/api/v1/{pods}/p/{subresource}:log"),
        format!("/api/v1/{pods}/p/{upper}"),
        format!("/api/v1/{pods}/p/{escaped}"),
        format!("/api/v1/{pods}/p/%25{}", &escaped[1..]),
        format!("/api/v1/{pods}/p%2F{subresource}"),
        format!("/api/v1/{pods}/p%5C{subresource}"),
        format!("/api/v1/{pods}/p//{subresource}"),
        format!("/api/v1/{pods}/p/log/../{subresource}"),
        format!("/api/v1/{pods}/p/log/%2e%2e/{subresource}"),
        format!("/api/v1/watch/{pods}/p/{subresource}"),
        format!("/api/v1/proxy/{pods}/p/{subresource}"),
        format!("//api/v1/{pods}/p/{subresource}"),
        format!("/%61pi/v1/{pods}/p/{subresource}"),
        format!("/apis/../api/v1/{pods}/p/{subresource}"),
        format!("/apis//v1/{pods}/p/{subresource}"),
    ];
    paths.map(|path| path + "?watch=true&command=true&stdout=true&ports=80").into()
}

async fn get(api: &Api, path: &str, upgrade: bool) {
    if upgrade {
        api.upgrade("GET", path, "SPDY/3.1").await;
    } else {
        api.get(path).await;
    }
}

/// Creates the pod `p`, on a node whose kubelet counts every call but those for logs.
async fn pod_on_a_node(fixture: &Fixture<'_>, sessions: Arc<AtomicUsize>) -> Mock {
    let pem = fixture.cluster.ca.issue("kubelet", None, &["127.0.0.1"]);
    let kubelet = Mock::serve(Some((&pem, "http/1.1")), move |request| {
        if !request.uri().path().starts_with("/containerLogs/") {
            sessions.fetch_add(1, SeqCst);
        }
        async { reply(400, "no such container") }
    })
    .await;
    let node = json!({"metadata": {"name": fixture.namespace}, "status": {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.address.port()}},
    }});
    fixture.api.post("/api/v1/nodes", &node).await.ok();
    let spec =
        json!({"nodeName": fixture.namespace, "containers": [{"name": "c", "image": "none"}]});
    let pods = format!("/api/v1/namespaces/{}/pods", fixture.namespace);
    fixture.api.post(&pods, &json!({"metadata": {"name": "p"}, "spec": spec})).await.ok();
    kubelet
}
