//! Automatic mode, call by call. Real programs are in `tests/pods/label_alone.rs`.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use lab::{
    Attempt, Elector, Fault, Fixture, REJECTIONS, Replica, holds_for, http::lease_time, until,
};
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

const DECLARED: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(300);

fn elector(fixture: &Fixture<'_>, sidecar: &Replica, lease: &str) -> Elector {
    Elector::new(sidecar.api(), format!("{}/{lease}", fixture.leases()), "controller", DECLARED)
}

/// An elector that makes an attempt every [`RETRY`].
struct Campaign {
    last_attempt: watch::Receiver<Attempt>,
    _task: AbortOnDropHandle<()>,
}

impl Campaign {
    fn start(mut elector: Elector) -> Self {
        let (sender, last_attempt) = watch::channel(Attempt::Failed);
        let task = tokio::spawn(async move {
            loop {
                sender.send_replace(elector.attempt().await);
                sleep(RETRY).await;
            }
        });
        Self { last_attempt, _task: AbortOnDropHandle::new(task) }
    }

    async fn win(fixture: &Fixture<'_>, sidecar: &Replica, lease: &str) -> Self {
        let campaign = Self::start(elector(fixture, sidecar, lease));
        campaign.reaches(Attempt::Leads).await;
        campaign
    }

    fn is(&self, attempt: Attempt) -> bool {
        *self.last_attempt.borrow() == attempt
    }

    async fn reaches(&self, attempt: Attempt) {
        until(&format!("an attempt ends with {attempt:?}"), async || self.is(attempt)).await;
    }
}

/// The states in `/leader`, in the order of the Leases' names.
async fn states(sidecar: &Replica) -> Vec<String> {
    let leader = sidecar.leader().await;
    let leases = leader["leases"].as_array().unwrap().iter();
    leases.map(|lease| lease["state"].as_str().unwrap().to_owned()).collect()
}

/// Waits as long as a rival must. Until then, the late answer to a renewal may still open the gate.
async fn partition_until_expiry(sidecar: &Replica) {
    sidecar.link.partition();
    sleep(DECLARED).await;
}

async fn give_to_rival(fixture: &Fixture<'_>, lease: &str) {
    let spec = json!({"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 600}});
    fixture.api.patch(&format!("{}/{lease}", fixture.leases()), &spec).await.ok();
}

#[tokio::test]
async fn a_won_election_is_adopted_and_survives_an_outage() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let api = sidecar.api();
    fixture.create(&api, "before-the-campaign").await.ok();
    let version = api.get("/version").await.ok();
    let campaign = Campaign::win(&fixture, &sidecar, fixture.name).await;
    let leader = sidecar.leader().await;
    assert_eq!(leader["lease"], fixture.lease_name());
    assert_eq!(leader["identity"], "controller");
    assert_eq!(leader["state"], "leading");
    let term = fixture.term().await;

    sidecar.link.partition();
    sidecar.reaches("recovering").await;
    fixture.cannot_write(&sidecar).await;
    assert_eq!(api.get("/version").await.ok(), version);
    holds_for(DECLARED, "the renewals succeed", async || campaign.is(Attempt::Leads)).await;

    sidecar.link.heal();
    fixture.can_write(&sidecar).await;
    assert_eq!(fixture.term().await, term);
}

#[tokio::test]
async fn after_a_loss_writes_are_refused_for_a_lease_duration_from_the_first_refused_call() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let campaign = Campaign::win(&fixture, &sidecar, fixture.name).await;
    partition_until_expiry(&sidecar).await;
    sidecar.reaches("recovering").await;

    // The process is stopped here, believing that it leads, and sleeps through the loss.
    drop(campaign);
    // Its last call is still answered with a success.
    sleep(DECLARED / 5).await;
    give_to_rival(&fixture, fixture.name).await;
    sidecar.link.heal();
    holds_for(2 * DECLARED, "the gate is closed", async || sidecar.leader().await["open"] == false)
        .await;
    fixture.cannot_write(&sidecar).await;
    let review = json!({"spec": {"token": "unknown"}});
    sidecar.api().post("/apis/authentication.k8s.io/v1/tokenreviews", &review).await.ok();

    let told = Instant::now();
    let campaign = Campaign::start(elector(&fixture, &sidecar, fixture.name));
    campaign.reaches(Attempt::Refused).await;
    fixture.can_write(&sidecar).await;
    assert!(told.elapsed() >= DECLARED, "a write passed after {:?}", told.elapsed());
    assert_eq!(fixture.holder().await, "rival");
    until("it is a standby", async || states(&sidecar).await == ["standby"]).await;
    let status = sidecar.leader().await;
    for lease in [&status, &status["leases"][0]] {
        assert_eq!(lease["lastTermEnded"], "the Lease changed hands");
    }
}

#[tokio::test]
async fn after_a_policy_has_denied_all_renewals_the_holder_comes_back_first() {
    const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
    let fixture = Fixture::shared().await;
    let (leader, standby) =
        (fixture.automatic_sidecar(&[]).await, fixture.automatic_sidecar(&[]).await);
    let _leading = Campaign::win(&fixture, &leader, fixture.name).await;
    let term = fixture.term().await;
    let rival =
        Campaign::start(Elector::new(standby.api(), fixture.lease_path(), "rival", DECLARED));

    let name = &fixture.namespace;
    let policy = json!({"metadata": {"name": name}, "spec": {
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
            "resourceRules": [{
                "apiGroups": ["coordination.k8s.io"], "apiVersions": ["*"],
                "operations": ["UPDATE"], "resources": ["leases"],
            }],
        },
        "validations": [{"expression": "false", "reason": "Forbidden", "message": "change freeze"}],
    }});
    let binding = json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    let bindings = format!("{ADMISSION}/validatingadmissionpolicybindings");
    fixture.api.post(&format!("{ADMISSION}/validatingadmissionpolicies"), &policy).await.ok();
    fixture.api.post(&bindings, &binding).await.ok();
    leader.reaches("recovering").await;
    // The policy denies its first claim, and its sidecar the next ones.
    rival.reaches(Attempt::Failed).await;
    rival.reaches(Attempt::Refused).await;

    assert!(leader.leader().await["reason"].to_string().contains("change freeze"));
    for sidecar in [&leader, &standby] {
        let said = format!("{}{}", sidecar.leader().await, sidecar.process.log());
        assert!(!said.contains("verbs") && !said.contains("service account"), "{said}");
    }
    fixture.api.delete(&format!("{bindings}/{name}")).await.ok();
    fixture.can_write(&leader).await;
    assert_eq!(fixture.term().await, term);
}

#[tokio::test]
async fn a_process_that_was_stopped_past_its_lease_cannot_write_when_it_wakes() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let mut stopped = elector(&fixture, &sidecar, fixture.name);
    stopped.acquire().await;
    Elector::new(fixture.api.clone(), fixture.lease_path(), "rival", 100 * DECLARED)
        .acquire()
        .await;
    sleep(DECLARED).await;

    let api = sidecar.api();
    let (write, renewal) = tokio::join!(fixture.create(&api, "late"), stopped.attempt());
    assert!(write.is_rejection(), "{write:?}");
    assert_eq!(renewal, Attempt::Refused);
    fixture.cannot_write(&sidecar).await;
}

/// The gate resets the connections for writes when it closes, and then rejects node status for a while.
#[tokio::test]
async fn neither_a_win_nor_the_release_of_one_of_several_leases_closes_the_gate() {
    for flag in ["--standby-writes=allow", "--standby-writes=reject"] {
        let fixture = Fixture::shared().await;
        let sidecar = fixture.automatic_sidecar(&[flag]).await;
        let api = sidecar.api();
        let _first = Campaign::win(&fixture, &sidecar, "first").await;
        let write_without_pause = async {
            loop {
                fixture.create(&api, &lab::unique("cm")).await.ok();
            }
        };
        let win_and_release = async {
            for lease in ["a", "b", "c"] {
                let mut elector = elector(&fixture, &sidecar, lease);
                elector.acquire().await;
                elector.release().await;
            }
        };
        tokio::select! {
            () = write_without_pause => {}
            () = win_and_release => {}
        }
        let verdict = api.patch("/api/v1/nodes/absent/status", &json!({})).await;
        assert_eq!(verdict.status, 404, "{flag}: {verdict:?}");
    }
}

#[tokio::test]
async fn a_heartbeat_is_never_adopted() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let api = sidecar.api();
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Member", "name": "m", "uid": "1"});
    let spec =
        json!({"holderIdentity": "me", "leaseDurationSeconds": 40, "renewTime": lease_time()});
    let mut owned =
        json!({"metadata": {"name": "owned", "ownerReferences": [owner]}, "spec": spec});
    owned["spec"]["acquireTime"] = lease_time();
    let mut heartbeats = Vec::new();
    for lease in [json!({"metadata": {"name": "never-acquired"}, "spec": spec}), owned] {
        let mut lease = api.post(&fixture.leases(), &lease).await.ok();
        let path = format!("{}/{}", fixture.leases(), lease["metadata"]["name"].as_str().unwrap());
        lease["spec"]["renewTime"] = lease_time();
        heartbeats.push((api.put(&path, &lease).await.ok(), path));
    }
    assert_eq!(sidecar.leader().await["leases"], json!([]));

    sidecar.link.set(Fault::Refuse);
    for (lease, path) in heartbeats {
        assert!(api.put(&path, &lease).await.status >= 500, "a heartbeat seems to have arrived");
    }
    assert_eq!(sidecar.leader().await["open"], true);
}

#[tokio::test]
async fn an_edit_of_somebody_elses_lease_is_not_a_win() {
    let fixture = Fixture::shared().await;
    let _rival = fixture.leader(&["--identity=rival"]).await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let api = sidecar.api();
    api.patch(&fixture.lease_path(), &json!({"metadata": {"labels": {"a": "1"}}})).await.ok();
    until("an update succeeds", async || {
        let mut lease = fixture.lease().await;
        lease["metadata"]["labels"]["a"] = "2".into();
        api.put(&fixture.lease_path(), &lease).await.status == 200
    })
    .await;
    assert_eq!(states(&sidecar).await, ["standby"]);

    // This patch repeats a renewal that the sidecar has not seen.
    let seen = api.get(&fixture.lease_path()).await.ok();
    until("the rival renews", async || fixture.lease().await["spec"] != seen["spec"]).await;
    api.patch(&fixture.lease_path(), &json!({"spec": fixture.lease().await["spec"]})).await.ok();
    assert_eq!(states(&sidecar).await, ["standby"]);
}

/// The elector may have read that version before the sidecar restarted, or may have it from an informer.
#[tokio::test]
async fn a_claim_on_a_version_that_the_sidecar_has_not_seen_is_adopted_before_its_answer() {
    for (method, has_seen_older_version) in
        [("PUT", false), ("PUT", true), ("PATCH", false), ("PATCH", true)]
    {
        let fixture = Fixture::shared().await;
        let sidecar = fixture.automatic_sidecar(&[]).await;
        let mut rival = Elector::new(fixture.api.clone(), fixture.lease_path(), "rival", DECLARED);
        rival.acquire().await;
        if has_seen_older_version {
            sidecar.api().get(&fixture.lease_path()).await.ok();
        }
        rival.release().await;
        fixture.edit_lease(json!({"leaseTransitions": 7})).await;

        let mut claim = if method == "PUT" { fixture.lease().await } else { json!({}) };
        claim["spec"]["holderIdentity"] = "controller".into();
        claim["spec"]["leaseDurationSeconds"] = 600.into();
        claim["spec"]["renewTime"] = lease_time();
        sidecar.api().try_call(method, &fixture.lease_path(), &claim).await.unwrap().ok();
        assert_eq!(states(&sidecar).await, ["leading"], "{method}, {has_seen_older_version}");
    }
}

#[tokio::test]
async fn a_start_up_lock_costs_no_write_whether_it_is_released_or_left_to_expire() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let api = sidecar.api();
    let write = async || fixture.create(&api, &lab::unique("cm")).await.status == 201;

    let mut released = elector(&fixture, &sidecar, fixture.name);
    released.acquire().await;
    released.release().await;
    assert!(write().await);
    assert_eq!(fixture.holder().await, "");

    elector(&fixture, &sidecar, "abandoned").acquire().await;
    assert_eq!(states(&sidecar).await, ["leading"]);
    until("the adoption is over", async || {
        assert!(write().await);
        !states(&sidecar).await.contains(&"leading".to_owned())
    })
    .await;
    holds_for(DECLARED, "writes pass", write).await;
}

#[tokio::test]
async fn of_several_leases_one_may_be_taken_and_all_must_be_confirmed() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let mut campaigns = Vec::new();
    for lease in ["a", "b", "c"] {
        campaigns.push(Campaign::win(&fixture, &sidecar, lease).await);
    }
    assert_eq!(states(&sidecar).await, ["leading"; 3]);
    assert_eq!(sidecar.metric(r#"leader_election_master_status{name="b"}"#).await, 1.0);
    let mut status = fixture.cluster.sandbox.command(lab::writegate());
    let status = status.arg("status").arg(format!("--admin-listen={}", sidecar.admin()));
    let status = String::from_utf8(status.output().unwrap().stdout).unwrap();
    assert_eq!(status.matches("leading").count(), 3, "{status}");

    give_to_rival(&fixture, "a").await;
    campaigns[0].reaches(Attempt::Refused).await;
    fixture.create(&sidecar.api(), "other-work").await.ok();

    // This loss comes after renewals that only the sidecar has answered.
    partition_until_expiry(&sidecar).await;
    until("both recover", async || states(&sidecar).await[..2] == ["recovering"; 2]).await;
    give_to_rival(&fixture, "b").await;
    let healed = Instant::now();
    sidecar.link.heal();
    fixture.can_write(&sidecar).await;
    assert!(healed.elapsed() >= DECLARED, "a write passed after {:?}", healed.elapsed());
    assert!(campaigns[1].is(Attempt::Refused) && campaigns[2].is(Attempt::Leads));

    let free = json!({"spec": {"holderIdentity": ""}});
    fixture.api.patch(&format!("{}/b", fixture.leases()), &free).await.ok();
    campaigns[1].reaches(Attempt::Leads).await;
    assert_eq!(states(&sidecar).await[..2], ["leading"; 2]);
}

#[tokio::test]
async fn a_restarted_sidecar_starts_closed_and_resumes_each_term() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let first = Campaign::win(&fixture, &sidecar, fixture.name).await;
    let second = Campaign::win(&fixture, &sidecar, "second").await;
    let term = fixture.term().await;

    sidecar.link.partition();
    sidecar.process.restart();
    sidecar.ready().await;
    fixture.cannot_write(&sidecar).await;
    assert_eq!(states(&sidecar).await, ["recovering"; 2]);
    sleep(2 * RETRY).await;
    first.reaches(Attempt::Leads).await;
    second.reaches(Attempt::Leads).await;

    sidecar.link.heal();
    fixture.can_write(&sidecar).await;
    assert_eq!(fixture.term().await, term);
}

#[tokio::test]
async fn a_sidecar_that_is_terminated_before_its_controller_keeps_the_lease_and_restarts_closed() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    elector(&fixture, &sidecar, fixture.name).acquire().await;
    sidecar.process.terminate();
    sidecar.process.exited().await;
    assert_eq!(fixture.holder().await, "controller");

    give_to_rival(&fixture, fixture.name).await;
    sidecar.process.restart();
    sidecar.ready().await;
    fixture.cannot_write(&sidecar).await;
}

#[tokio::test]
async fn after_an_outage_a_standby_waits_for_the_holder() {
    let fixture = Fixture::shared().await;
    let (leader, standby) =
        tokio::join!(fixture.automatic_sidecar(&[]), fixture.automatic_sidecar(&[]));
    let _leading = Campaign::win(&fixture, &leader, fixture.name).await;
    let waiting =
        Campaign::start(Elector::new(standby.api(), fixture.lease_path(), "standby", DECLARED));
    waiting.reaches(Attempt::Refused).await;
    fixture.create(&standby.api(), "from-the-standby").await.ok();
    let term = fixture.term().await;

    leader.link.set(Fault::Refuse);
    leader.reaches("recovering").await;
    until("the standby has seen the last renewal", async || {
        standby.leader().await["lastContactAgeSeconds"].as_f64().is_some_and(|age| age < 1.0)
    })
    .await;
    standby.link.set(Fault::Refuse);
    waiting.reaches(Attempt::Failed).await;
    sleep(DECLARED).await;

    // By the standby's own clock, the Lease has expired.
    standby.link.heal();
    waiting.reaches(Attempt::Refused).await;
    leader.link.heal();
    fixture.can_write(&leader).await;
    assert_eq!(fixture.term().await, term);
}

#[tokio::test]
async fn a_standby_whose_reads_hang_reports_that_the_apiserver_is_away() {
    let fixture = Fixture::shared().await;
    let standby = fixture.automatic_sidecar(&[]).await;
    let api = standby.api();
    let is_up_after_read = async || {
        let _ = tokio::time::timeout(Duration::from_secs(1), api.get(&fixture.lease_path())).await;
        standby.metric("writegate_upstream_up").await == 1.0
    };
    until("it is connected", async || api.get(&fixture.lease_path()).await.status == 404).await;
    standby.link.partition();
    until("it is down", async || !is_up_after_read().await).await;
    standby.link.heal();
    until("it is up", &is_up_after_read).await;
}

#[tokio::test]
async fn an_ignored_lease_is_not_adopted_and_passes_a_closed_gate() {
    let fixture = Fixture::shared().await;
    let ignore = format!("--ignore-lease={}/chore", fixture.namespace);
    let sidecar = fixture.automatic_sidecar(&[&ignore, "--standby-writes=reject"]).await;
    let _chore = Campaign::win(&fixture, &sidecar, "chore").await;
    assert_eq!(sidecar.leader().await["leases"], json!([]));
    fixture.cannot_write(&sidecar).await;
}

#[tokio::test]
async fn standby_writes_can_be_rejected_here_and_allowed_with_a_named_lease() {
    let fixture = Fixture::shared().await;
    let strict = fixture.automatic_sidecar(&["--standby-writes=reject"]).await;
    fixture.cannot_write(&strict).await;
    assert_eq!(strict.metric(REJECTIONS).await, 1.0);
    let mut winner = elector(&fixture, &strict, fixture.name);
    winner.acquire().await;
    fixture.create(&strict.api(), "as-the-leader").await.ok();
    winner.release().await;
    fixture.cannot_write(&strict).await;

    let lenient = fixture.following_sidecar(&["--standby-writes=allow"]).await;
    fixture.create(&lenient.api(), "as-a-standby").await.ok();
    let _other = Campaign::win(&fixture, &lenient, "other").await;
    let _named = Campaign::win(&fixture, &lenient, fixture.name).await;
    assert_eq!(states(&lenient).await, ["leading"]);
    assert_eq!(lenient.leader().await["lease"], fixture.lease_name());
}

#[tokio::test]
async fn a_program_that_never_campaigns_is_told_that_it_gains_nothing() {
    let fixture = Fixture::shared().await;
    let timings = [
        "--leader-elect-lease-duration=3s",
        "--leader-elect-renew-deadline=1s",
        "--leader-elect-retry-period=300ms",
    ];
    let sidecar = fixture.automatic_sidecar(&timings).await;
    // A program that starts in an outage has had no chance to campaign.
    sidecar.link.set(Fault::Refuse);
    assert_eq!(sidecar.api().get(&fixture.config_maps()).await.status, 503);
    sleep(Duration::from_secs(7)).await;
    assert!(!sidecar.leader().await["warnings"].to_string().contains("gains nothing"));
    sidecar.link.heal();
    until("it is answered", async || fixture.create(&sidecar.api(), "a").await.status == 201).await;
    sidecar.process.logged("gains nothing").await;
    assert!(sidecar.leader().await["warnings"].to_string().contains("gains nothing"));
    fixture.create(&sidecar.api(), "b").await.ok();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "keeps two cores busy for a minute"]
async fn past_the_limit_an_election_runs_as_it_would_without_the_sidecar() {
    const LIMIT: usize = 4096;
    let cluster = lab::Cluster::start().await;
    let fixture = Fixture::on(&cluster).await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let api = sidecar.api();
    let claims = stream::iter(0..=LIMIT).for_each_concurrent(16, async |index| {
        let path = format!("{}/service-{index}", fixture.leases());
        Elector::new(api.clone(), path, "controller", Duration::from_secs(3600)).acquire().await;
    });
    claims.await;

    let leader = sidecar.leader().await;
    let is_leading = |lease: &&Value| lease["state"] == "leading";
    assert_eq!(leader["leases"].as_array().unwrap().iter().filter(is_leading).count(), LIMIT);
    assert!(leader["warnings"].to_string().contains("the limit"), "{}", leader["warnings"]);
    fixture.can_write(&sidecar).await;
    println!("{LIMIT} Leases take {} kB", sidecar.process.kilobytes("VmHWM"));
}

#[tokio::test]
async fn a_lock_that_is_released_in_an_outage_is_not_reported_as_an_exit() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.automatic_sidecar(&[]).await;
    let mut lock = elector(&fixture, &sidecar, fixture.name);
    lock.acquire().await;
    sidecar.link.partition();
    until("the gate closes", async || {
        assert_eq!(lock.attempt().await, Attempt::Leads);
        sidecar.is("recovering").await
    })
    .await;
    lock.release().await;
    let is_released =
        async || sidecar.leader().await["lastTermEnded"] == "the controller released its Lease";
    until("its term has ended", is_released).await;
    assert_eq!(sidecar.metric(r#"writegate_warnings{kind="ExitedInOutage"}"#).await, 0.0);
}
