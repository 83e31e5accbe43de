//! `--allow` and `--audit`.

use lab::Fixture;
use serde_json::{Value, json};

const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";

fn review() -> Value {
    json!({"spec": {"token": "whatever"}})
}

#[tokio::test]
async fn only_what_is_allowed_passes_a_closed_gate() {
    let fixture = Fixture::shared().await;
    let _leader = fixture.leader(&[]).await;
    let events = format!("/api/v1/namespaces/{}/events", fixture.namespace);
    let event =
        json!({"metadata": {"name": "e"}, "involvedObject": {"namespace": fixture.namespace}});

    let strict = fixture.standby(&[]).await;
    assert!(strict.api().post(TOKEN_REVIEWS, &review()).await.is_rejection());
    assert!(strict.api().post(&events, &event).await.is_rejection());

    let rule = format!("verb=patch,resource=configmaps,namespace={},name=ours", fixture.namespace);
    let lenient = fixture.standby(&["--allow=reviews;events", "--allow", &rule]).await;
    let api = lenient.api();
    api.post(TOKEN_REVIEWS, &review()).await.ok();
    api.post(&events, &event).await.ok();
    for (name, status) in [("ours", 200), ("theirs", 503)] {
        fixture.create(&fixture.api, name).await.ok();
        let reply = api.patch(&format!("{}/{name}", fixture.config_maps()), &json!({})).await;
        assert_eq!(reply.status, status);
    }
    fixture.cannot_write(&lenient).await;
}

#[tokio::test]
async fn audit_blocks_nothing_and_reports_rules_that_suffice() {
    let fixture = Fixture::shared().await;
    let _leader = fixture.leader(&[]).await;
    let make_writes = async |api: lab::http::Api| {
        api.post(TOKEN_REVIEWS, &review()).await.ok();
        fixture.create(&api, "cm").await.ok();
        api.delete(&format!("{}/cm", fixture.config_maps())).await.ok();
    };

    let audited = fixture.standby(&["--audit"]).await;
    make_writes(audited.api()).await;
    let page = audited.leader().await;
    let rules: Vec<String> = serde_json::from_value(page["neededRules"].clone()).unwrap();
    assert_eq!(rules.len(), 3, "{rules:?}");
    assert!(page["warnings"].to_string().contains("NO WRITE IS BLOCKED"));
    let log = audited.process.log();
    assert!(log.contains("NO WRITE IS BLOCKED"));
    assert!(rules.iter().all(|rule| log.contains(&format!("--allow {rule}"))), "{log}");

    make_writes(fixture.standby(&["--allow", &rules.join(";")]).await.api()).await;
}
