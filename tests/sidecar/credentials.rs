//! Every way to reach the upstream, and who gets to use it.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    sync::{Arc, Mutex},
};

use base64::prelude::*;
use hyper_util::rt::TokioIo;
use lab::{
    Ca, Cluster, Fault, Fixture, Sidecar, User,
    http::Api,
    mock::{
        Mock, {self},
    },
    unique, until,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};

/// Lets the question "who am I?" through, so that these tests need no rights on the Lease.
const REVIEWS: &[&str] = &["--allow=reviews", "--log-level=debug"];

async fn whoami(api: &Api) -> String {
    let reply = api.post("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({})).await;
    let name = reply.json()["status"]["userInfo"]["username"].as_str().map(str::to_owned);
    name.unwrap_or_else(|| reply.text())
}

async fn becomes(sidecar: &Sidecar, name: &str) {
    until(&format!("the sidecar is {name}"), async || whoami(&sidecar.api()).await == name).await;
}

/// Starts a sidecar whose kubeconfig has `auth` for its user, and `cluster` merged into its cluster.
async fn start(fixture: &Fixture<'_>, auth: Value, cluster: Value) -> Sidecar {
    let user = User { name: String::new(), auth };
    let mut kubeconfig = fixture.cluster.kubeconfig_json(&user, fixture.cluster.address());
    json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &cluster);
    let path = fixture.cluster.sandbox.write(unique("config"), kubeconfig.to_string());
    fixture.sidecar_with(&path, REVIEWS).await
}

fn token(user: &User) -> &str {
    user.auth["token"].as_str().unwrap()
}

#[tokio::test]
async fn only_the_local_token_borrows_the_sidecars_certificate() {
    let fixture = Fixture::shared().await;
    let account = fixture.cluster.service_account(&fixture.namespace, "caller").await;
    let sidecar = fixture.leader(REVIEWS).await;
    for api in [sidecar.api(), sidecar.api().http1()] {
        assert_eq!(whoami(&api).await, fixture.user.name);
        assert_eq!(whoami(&api.with_token(Some(token(&account)))).await, account.name);
        assert!(whoami(&api.with_token(None)).await.contains("system:anonymous"));
        assert_eq!(api.with_token(Some("guess")).get("/api").await.status, 401);
        let watch = format!("{}?watch=true", fixture.config_maps());
        assert_eq!(api.with_token(None).upgrade("GET", &watch, "websocket").await.status(), 403);
        until("a stranger's write is refused upstream", async || {
            fixture.create(&api.with_token(None), "stranger").await.status == 403
        })
        .await;
    }

    let state: Value =
        serde_json::from_slice(&fs::read(sidecar.state_dir.join("state.json")).unwrap()).unwrap();
    let metrics = lab::http::get(sidecar.admin(), "/metrics").await.unwrap().text();
    let public = sidecar.process.log() + &metrics + &sidecar.leader().await.to_string();
    for secret in [state["token"].as_str().unwrap(), token(&account), "PRIVATE KEY"] {
        assert!(!public.contains(secret));
    }
}

#[tokio::test]
async fn kubectl_works_through_the_generated_kubeconfig_across_a_restart() {
    let fixture = Fixture::shared().await;
    let (cluster, leader) = (fixture.cluster, fixture.leader(&["--identity=first"]).await);
    let mode =
        |name| fs::metadata(leader.state_dir.join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["kubeconfig", "state.json", "ca.crt"].map(mode), [0o600, 0o600, 0o644]);
    let kubeconfig = cluster.sandbox.write(unique("copy"), fs::read(leader.kubeconfig()).unwrap());
    let create = ["create", "configmap", "made", "--namespace", &fixture.namespace];
    let output = cluster.kubectl(&kubeconfig, &create).await;
    assert!(output.status.success() && fixture.exists("made").await, "{output:?}");

    leader.process.kill();
    fixture.edit_lease(json!({"holderIdentity": "rival", "leaseDurationSeconds": 3600})).await;
    leader.process.restart();
    leader.ready().await;
    let output =
        cluster.kubectl(&kubeconfig, &["get", "configmaps", "-n", &fixture.namespace]).await;
    assert!(String::from_utf8_lossy(&output.stdout).contains("made"), "{output:?}");
    let output = cluster.kubectl(&kubeconfig, &create).await;
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("the write gate is closed"),
        "{output:?}"
    );
}

#[tokio::test]
async fn a_token_swapped_by_symlink_in_mid_outage_is_used_by_the_election() {
    let fixture = Fixture::shared().await;
    let (cluster, link) = (fixture.cluster, fixture.cluster.link());
    let rule = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "update"]}]);
    let current = cluster.sandbox.path(unique("token"));
    let swap_to = async |name| {
        let account = cluster.service_account(&fixture.namespace, name).await;
        cluster.grant(&account.name, rule.clone()).await;
        let file = cluster.sandbox.write(unique("token"), format!("{}\r\n", token(&account)));
        let draft = cluster.sandbox.path(unique("link"));
        symlink(file, &draft).unwrap();
        fs::rename(draft, &current).unwrap();
        account
    };
    swap_to("old").await;
    let server = json!({"server": format!("https://{}", link.address())});
    let sidecar = start(&fixture, json!({"tokenFile": current}), server).await;
    sidecar.reaches("leading").await;

    link.set(Fault::Refuse);
    sidecar.reaches("recovering").await;
    let new = swap_to("new").await;
    link.heal();
    becomes(&sidecar, &new.name).await;
    until("it renews as the new one", async || {
        cluster.audit(&new.name).iter().any(|e| e.verb == "update")
    })
    .await;
}

#[tokio::test]
async fn a_new_client_certificate_and_a_new_cluster_ca_are_picked_up() {
    let cluster = Cluster::start().await;
    let (fixture, sandbox) = (Fixture::on(&cluster).await, &cluster.sandbox);
    let issue = |name| {
        let pem = cluster.ca.issue(name, Some("system:masters"), &[]);
        sandbox.write("client.pem", pem.cert + &pem.key);
    };
    issue("old");
    sandbox.write("trusted.crt", &cluster.ca.pem.cert);
    // The paths are relative to the kubeconfig.
    let auth = json!({"client-certificate": "client.pem", "client-key": "client.pem"});
    let trust = json!({"certificate-authority-data": null, "certificate-authority": "trusted.crt"});
    let sidecar = start(&fixture, auth, trust).await;
    sidecar.reaches("leading").await;
    becomes(&sidecar, "old").await;

    sandbox.write("client.pem", "half written");
    sidecar.process.logged("keeping the last good credentials").await;
    assert_eq!(whoami(&sidecar.api()).await, "old");
    issue("new");
    becomes(&sidecar, "new").await;

    let next_ca = Ca::generate();
    let serving = next_ca.issue("apiserver", None, &["127.0.0.1"]);
    cluster.apiserver.kill();
    sandbox.write("apiserver.crt", serving.cert);
    sandbox.write("apiserver.key", serving.key);
    cluster.apiserver.restart();
    until("it distrusts the server", async || {
        sidecar.leader().await["reason"].to_string().contains("certificate")
    })
    .await;
    sandbox.write("trusted.crt", &next_ca.pem.cert);
    fixture.can_write(&sidecar).await;
}

#[tokio::test]
async fn an_exec_plugin_gives_tokens_and_certificates_and_runs_again_when_they_fail() {
    let fixture = Fixture::shared().await;
    let cluster = fixture.cluster;
    let (file, version) = (unique("credential"), "client.authentication.k8s.io/v1");
    let answer = |status| {
        let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
        cluster.sandbox.write(&file, credential.to_string())
    };
    let path = answer(
        json!({"token": cluster.admin_token, "expirationTimestamp": "2020-01-01T00:00:00Z"}),
    );
    let script = r#"case "$KUBERNETES_EXEC_INFO" in *'"server":"https://'*) cat "$ANSWER";; esac"#;
    let exec = json!({
        "apiVersion": version, "command": "sh", "args": ["-c", script], "provideClusterInfo": true,
        "env": [{"name": "ANSWER", "value": path}], "interactiveMode": "Never",
    });
    let sidecar = start(&fixture, json!({"exec": exec}), json!({})).await;
    assert_eq!(whoami(&sidecar.api()).await, "admin");

    answer(json!({"token": "revoked, and good for ever"}));
    until("the expired one is replaced", async || sidecar.api().get("/api").await.status == 401)
        .await;
    let pem = cluster.ca.issue("from-plugin", None, &[]);
    answer(json!({"clientCertificateData": pem.cert, "clientKeyData": pem.key}));
    becomes(&sidecar, "from-plugin").await;
}

#[tokio::test]
async fn the_kubeconfigs_tls_settings_and_impersonation_are_obeyed() {
    let fixture = Fixture::shared().await;
    let admin = || fixture.cluster.admin().auth;
    let by_name = format!("https://localhost:{}", fixture.cluster.address().port());
    let other_ca = BASE64_STANDARD.encode(Ca::generate().pem.cert);
    for cluster in [json!({"server": by_name}), json!({"certificate-authority-data": other_ca})] {
        let sidecar = start(&fixture, admin(), cluster).await;
        assert!(whoami(&sidecar.api()).await.contains("invalid peer certificate"));
    }
    for cluster in [
        json!({"server": by_name, "tls-server-name": "kubernetes"}),
        json!({"certificate-authority-data": null, "insecure-skip-tls-verify": true}),
    ] {
        assert_eq!(whoami(&start(&fixture, admin(), cluster).await.api()).await, "admin");
    }
    let disguised =
        json!({"token": fixture.cluster.admin_token, "as": "someone", "as-groups": ["a"]});
    assert_eq!(whoami(&start(&fixture, disguised, json!({})).await.api()).await, "someone");
}

#[tokio::test]
async fn the_upstream_is_reached_through_a_proxy_url() {
    let fixture = Fixture::shared().await;
    let (cluster, apiserver) = (fixture.cluster, fixture.cluster.address());
    // Only the proxies know where this is.
    let through = async |proxy_url: String| {
        let settings = json!({"server": "https://127.0.0.1:1", "proxy-url": proxy_url});
        whoami(&start(&fixture, cluster.admin().auth, settings).await.api()).await
    };

    let cert = cluster.ca.issue("proxy", None, &["127.0.0.1"]);
    for (scheme, tls) in [("http", None), ("https", Some((&cert, "http/1.1")))] {
        let asked = Arc::new(Mutex::new(String::new()));
        let record = asked.clone();
        let proxy = Mock::serve(tls, move |request| {
            *record.lock().unwrap() =
                format!("{} {:?}", request.uri(), request.headers()["proxy-authorization"]);
            tokio::spawn(async move {
                let mut client = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                copy_bidirectional(&mut client, &mut TcpStream::connect(apiserver).await?).await
            });
            std::future::ready(mock::reply(200, ""))
        })
        .await;
        assert_eq!(through(format!("{scheme}://a:b@{}", proxy.address)).await, "admin");
        assert_eq!(*asked.lock().unwrap(), "127.0.0.1:1 \"Basic YTpi\"");
    }

    let socks = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("socks5://{}", socks.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = socks.accept().await {
            tokio::spawn(async move {
                client.read_exact(&mut [0; 3]).await?;
                client.write_all(&[5, 0]).await?;
                client.read_exact(&mut [0; 10]).await?;
                client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
                copy_bidirectional(&mut client, &mut TcpStream::connect(apiserver).await?).await
            });
        }
    });
    assert_eq!(through(url).await, "admin");
}

#[tokio::test]
async fn kubeconfigs_load_as_people_have_them() {
    let fixture = Fixture::shared().await;
    let (cluster, sandbox) = (fixture.cluster, &fixture.cluster.sandbox);
    let folder = unique("with space");
    let file = |name: &str, text: String| sandbox.write(format!("{folder}/{name}"), text);
    file("pki/ca.crt", cluster.ca.pem.cert.replace('\n', "\r\n"));
    file("token", format!("{}\n", cluster.admin_token));
    let paths = [
        file("empty", "apiVersion: v1\nkind: Config\nclusters: null\ncurrent-context: \"\"\n".into()),
        file("context", "\u{feff}# mine\r\ncurrent-context: 'c'\r\ncontexts:\r\n- name: c\r\n  context: {cluster: k, user: u, namespace: ns}\r\n".into()),
        file("rest.json", json!({
            "current-context": "loses",
            "clusters": [{"name": "k", "cluster": {"server": cluster.address(), "certificate-authority": "pki/ca.crt"}}],
            "users": [{"name": "u", "user": {"tokenFile": "./token", "client-certificate": ""}}],
        }).to_string()),
    ];
    let mut command = sandbox.command(lab::writegate());
    command.env("KUBECONFIG", std::env::join_paths(paths).unwrap());
    command
        .env("WRITEGATE_LEASE", fixture.lease_name())
        .env("WRITEGATE_ALLOW", "events;reviews")
        .arg("proxy");
    let sidecar = Sidecar::launch(sandbox, command).await;
    assert_eq!(whoami(&sidecar.api()).await, "admin");
    assert!(fs::read_to_string(sidecar.kubeconfig()).unwrap().contains("\"namespace\": \"ns\""));
}

#[tokio::test]
async fn text_that_cannot_be_decoded_is_refused_by_name() {
    let fixture = Fixture::shared().await;
    let (cluster, sandbox) = (fixture.cluster, &fixture.cluster.sandbox);
    let token_file = sandbox.write(unique("token"), b"caf\xe9");
    let user = User { name: String::new(), auth: json!({"tokenFile": token_file}) };
    let truncated_utf_16 = sandbox.write(unique("config"), b"\xff\xfe{\0}");
    for (kubeconfig, culprit) in [
        (&cluster.kubeconfig(&user, cluster.address()), &token_file),
        (&truncated_utf_16, &truncated_utf_16),
    ] {
        let mut command = sandbox.command(lab::writegate());
        command.args([
            "proxy",
            "--lease=a/b",
            "--listen=127.0.0.1:0",
            "--admin-listen=127.0.0.1:0",
        ]);
        command.arg("--state-dir").arg(unique("state")).arg("--kubeconfig").arg(kubeconfig);
        let sidecar = sandbox.spawn("writegate", command);
        assert_eq!(sidecar.exited().await.code(), Some(1));
        let said = sidecar.log();
        assert!(said.contains("not UTF-8") && said.contains(culprit.to_str().unwrap()), "{said}");
    }
}
