//! What a write gets in each state, and how that shows from outside.

use lab::{Fault, Fixture, REJECTIONS, RENEW_DEADLINE, holds_for, http, until, within};
use serde_json::{Value, json};

#[tokio::test]
async fn a_standby_reads_but_does_not_write() {
    let fixture = Fixture::shared().await;
    let _leader = fixture.leader(&["--identity=the \"leader\"\n"]).await;
    let standby = fixture.standby(&[]).await;

    let rejection = fixture.cannot_write(&standby).await;
    let status = rejection.json();
    assert_eq!(rejection.header("retry-after"), None);
    assert_eq!(status["kind"], "Status");
    assert_eq!(status["code"], 503);
    assert_eq!(status["reason"], "ServiceUnavailable");
    assert_eq!(status["details"]["causes"][0]["reason"], "WriteGateClosed");
    let expected =
        format!("Lease {}, state standby, holder the \"leader\"\n", fixture.lease_name());
    assert!(status["message"].as_str().unwrap().contains(&expected), "{status}");

    for api in [standby.api(), standby.api().http1()] {
        assert_eq!(api.get(&fixture.config_maps()).await.ok()["kind"], "ConfigMapList");
        for method in ["HEAD", "OPTIONS", "TRACE"] {
            let direct = fixture.api.call(method, "/version", &Value::Null).await;
            assert_eq!(api.call(method, "/version", &Value::Null).await.status, direct.status);
        }
        let large = json!({"data": "x".repeat(2 << 20)});
        for method in ["PUT", "PATCH", "DELETE", "PURGE"] {
            assert!(
                api.call(method, &fixture.config_maps(), &large).await.is_rejection(),
                "{method}"
            );
        }
    }
    for (method, count) in [("POST", 1.0), ("PUT", 2.0), ("other", 2.0), ("GET", 0.0)] {
        let series = format!("{REJECTIONS}{{method=\"{method}\",name=\"{}\"}}", fixture.name);
        assert_eq!(standby.metric(&series).await, count);
    }
    let log = standby.process.log();
    assert_eq!(log.matches("rejecting writes").count(), 1, "{log}");
    // The newline in the holder's identity must not start a line: each begins with a timestamp.
    assert!(log.lines().all(|line| line.starts_with("20")), "{log}");
}

#[tokio::test]
async fn closing_cuts_the_write_in_flight_and_reopening_lets_the_next_pass() {
    let fixture = Fixture::shared().await;
    let leader = fixture.leader(&["--log-format=json"]).await;
    let api = leader.api();
    until("a write passes", async || fixture.create(&api, "before").await.status != 503).await;

    leader.link.partition();
    let cut = fixture.create(&api, "in-flight").await;
    assert_eq!((cut.status, cut.header("retry-after")), (504, None), "{cut:?}");
    assert!(cut.text().contains("the gate closed"), "{cut:?}");
    assert_eq!(fixture.cannot_write(&leader).await.header("retry-after"), Some("1"));

    leader.link.heal();
    fixture.can_write(&leader).await;
    holds_for(RENEW_DEADLINE / 2, "it is not resent", async || !fixture.exists("in-flight").await)
        .await;
    assert!(fixture.exists("before").await);
    assert_eq!(leader.metric("writegate_writes_cut_total").await, 1.0);

    let log = leader.process.log();
    let mut states = Vec::new();
    for line in log.lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        if entry["lease"].is_string() && entry["state"].is_string() {
            states.push(entry["state"].clone());
        }
    }
    assert_eq!(states[..4], ["standby", "leading", "recovering", "leading"]);
}

#[tokio::test]
async fn a_write_that_was_never_sent_gets_retry_after() {
    let fixture = Fixture::shared().await;
    let timings = ["--leader-elect-lease-duration=2h", "--leader-elect-renew-deadline=1h"];
    let leader = fixture.leader(&timings).await;
    leader.link.set(Fault::Refuse);
    let reply = fixture.create(&leader.api(), "unsent").await;
    assert_eq!((reply.status, reply.header("retry-after")), (503, Some("1")));
    assert!(!reply.is_rejection());
}

#[tokio::test]
async fn the_leader_endpoint_the_metrics_and_the_status_command_agree() {
    let fixture = Fixture::shared().await;
    let leader = fixture.leader(&["--identity=me"]).await;
    let admin = leader.admin();
    let status = || {
        let mut command = fixture.cluster.sandbox.command(lab::writegate());
        command
            .env("PATH", "")
            .args(["status", "--admin-listen", &admin.to_string()])
            .output()
            .unwrap()
    };
    let open = http::get(admin, "/leader?wait=open").await.unwrap();
    assert_eq!(open.status, 200);
    assert_eq!(open.json()["holder"], "me");
    assert_eq!(open.json()["identity"], "me");

    let closed = tokio::spawn(http::get(admin, "/leader?wait=closed"));
    leader.link.partition();
    let closed = within("the poll returns", closed).await.unwrap().unwrap();
    assert_eq!(closed.status, 503);
    assert_eq!(closed.json()["state"], "recovering");
    let renewal_age = closed.json()["lastRenewalAgeSeconds"].as_f64().unwrap();
    assert!(renewal_age >= RENEW_DEADLINE.as_secs_f64());
    assert!(closed.json()["reason"].is_string());
    assert_eq!(leader.metric("leader_election_master_status").await, 0.0);
    let state = format!("writegate_state{{name=\"{}\",state=\"recovering\"}}", fixture.name);
    assert_eq!(leader.metric(&state).await, 1.0);
    let printed = String::from_utf8(status().stdout).unwrap();
    assert!(printed.contains("State:     recovering (the gate is closed)\n"), "{printed}");
    assert!(printed.contains("Holder:    me (seen "), "{printed}");

    leader.link.heal();
    assert_eq!(http::get(admin, "/leader?wait=open").await.unwrap().status, 200);
    until("the gauge follows", async || {
        leader.metric("leader_election_master_status").await == 1.0
    })
    .await;
    assert_eq!(http::get(admin, "/leader?wait=invalid").await.unwrap().status, 400);

    leader.process.kill();
    let gone = status();
    assert!(!gone.status.success());
    assert!(String::from_utf8_lossy(&gone.stderr).contains("--admin-listen"));
}

#[tokio::test]
async fn node_status_is_rejected_without_retry_after_until_the_settle_time_has_passed() {
    let fixture = Fixture::shared().await;
    let node = format!("/api/v1/nodes/{}", fixture.namespace);
    fixture.api.post("/api/v1/nodes", &json!({"metadata": {"name": fixture.namespace}})).await.ok();
    let leader = fixture.leader(&["--pause-writes", "--node-status-settle=8s"]).await;
    let api = leader.api();
    let status = format!("{node}/status");
    let status_patch = json!({"status": {"phase": "Running"}});
    let is_refused = async || {
        let reply = api.patch(&status, &status_patch).await;
        reply.is_rejection() && reply.header("retry-after").is_none()
    };
    until("node status passes", async || api.patch(&status, &status_patch).await.status == 200)
        .await;

    leader.link.partition();
    leader.reaches("recovering").await;
    assert!(is_refused().await);
    leader.link.heal();
    api.patch(&node, &json!({"metadata": {"labels": {"other": "writes"}}})).await.ok();
    assert!(is_refused().await);
    until("node status passes", async || api.patch(&status, &status_patch).await.status == 200)
        .await;
}
