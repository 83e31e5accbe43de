//! Bad settings, and the state folder.

use std::{fs, net::TcpListener, sync::Arc};

use lab::{Fault, Fixture, Port, Sandbox, Sidecar, until};
use serde_json::{Value, json};

fn kubeconfig(cluster: Value, user: Value) -> String {
    json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "c", "user": user}],
    })
    .to_string()
}

/// A kubeconfig's cluster entry for a reserved port on which nothing listens.
fn unreachable_cluster(port: &Port) -> Value {
    json!({"server": format!("https://{}", port.address()), "insecure-skip-tls-verify": true})
}

/// Runs a sidecar that must refuse to start, and returns its log. Both of its ports are in use,
/// so a sidecar that bound them before checking its settings would report the wrong error.
async fn startup_error(sandbox: &Arc<Sandbox>, args: &str) -> String {
    let proxy_port = TcpListener::bind("127.0.0.1:0").unwrap();
    let admin_port = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = sandbox.command(lab::writegate());
    command.arg("proxy").args(args.split_whitespace());
    command.env("WRITEGATE_LISTEN", proxy_port.local_addr().unwrap().to_string());
    command.env("WRITEGATE_ADMIN_LISTEN", admin_port.local_addr().unwrap().to_string());
    let process = sandbox.spawn("writegate", command);
    assert!(matches!(process.exited().await.code(), Some(1 | 2)), "{args}");
    process.log()
}

#[tokio::test]
async fn a_bad_flag_is_named_with_its_remedy_before_any_port_is_bound() {
    let sandbox = Sandbox::new();
    let port = Port::reserve();
    sandbox.write("good", kubeconfig(unreachable_cluster(&port), json!({})));
    sandbox.write("file", "");
    let own_address = format!("--listen {}", port.address());
    for (args, flag, remedy) in [
        ("--controller-lease a/b", "--controller-lease", "exactly one"),
        ("--listen 0.0.0.0:16443", "--listen", "use 127.0.0.1"),
        ("--listen 16443", "--listen", "such as 127.0.0.1:16443"),
        (&own_address, "--kubeconfig", "is this proxy itself"),
        (
            "--leader-elect-lease-duration 10.5s",
            "--leader-elect-lease-duration",
            "at least 1s more",
        ),
        ("--leader-elect-retry-period 9s", "--leader-elect-renew-deadline", "1.2 times"),
        ("--leader-elect-retry-period 0", "--leader-elect-retry-period", "positive"),
        ("--leader-elect-renew-deadline=-5s", "--leader-elect-renew-deadline", "negative"),
        ("--leader-elect-recovery-deadline 0", "--leader-elect-recovery-deadline", "`unlimited`"),
        ("--node-status-settle 20", "--node-status-settle", "such as"),
        ("--feature-gates Typo=true", "--feature-gates", "LeaderElectionRecovery"),
        ("--on-loss panic", "--on-loss", "standby"),
        ("--identity=", "--identity", "give a name"),
        ("--app-health-url /healthz", "--app-health-url", "write a URL"),
        ("--allow verb=create", "--allow", "has no resource"),
        ("--state-dir file/below", "--state-dir", "make it writable"),
        ("", "--listen", "free that port"),
    ] {
        let log = startup_error(&sandbox, &format!("--kubeconfig good --lease a/b {args}")).await;
        assert!(log.contains(flag) && log.contains(remedy), "{args}: {log}");
    }
    for (args, expected) in [
        ("--kubeconfig good --on-loss standby", "--on-loss only goes with --lease"),
        ("--kubeconfig good --lease a/b --ignore-lease a/c", "--ignore-lease does nothing"),
        ("--kubeconfig good --lease a/b --standby-writes allow", "would let every replica write"),
        ("--kubeconfig good --lease b", "NAMESPACE/NAME"),
        ("--kubeconfig good --lease a/B", "not a Lease's name"),
        (
            "--kubeconfig good --controller-lease a/b --identity me",
            "--identity only goes with --lease",
        ),
        ("--kubeconfig missing --lease a/b", "cannot read the kubeconfig \"missing\""),
        ("--lease a/b", "pass --kubeconfig"),
    ] {
        let log = startup_error(&sandbox, args).await;
        assert!(log.contains(expected), "{args}: {log}");
    }
}

#[tokio::test]
async fn a_bad_kubeconfig_is_explained_without_quoting_its_secrets() {
    let sandbox = Sandbox::new();
    let port = Port::reserve();
    let with_user = |user| kubeconfig(unreachable_cluster(&port), user);
    let with_cluster = |cluster| kubeconfig(cluster, json!({}));
    let plugin = |script| json!({"exec": {"command": "sh", "args": ["-c", script]}});
    let server = format!("https://{}", port.address());
    for (text, expected) in [
        ("users:\n- token: SECRET\n  name: [".to_owned(), "not a valid kubeconfig (line "),
        (String::new(), "no current-context"),
        ("current-context: gone".to_owned(), "the context \"gone\""),
        (with_cluster(json!({})), "it is not set"),
        (with_cluster(json!({"server": server.replace("https", "http")})), "https://HOST"),
        (with_cluster(json!({"server": "https://127.0.0.1:99999"})), "server is not usable"),
        (
            with_cluster(json!({"server": server, "certificate-authority": "gone"})),
            "cannot read the cluster CA",
        ),
        (
            with_cluster(json!({"server": server, "certificate-authority-data": "AAAA"})),
            "not a PEM",
        ),
        (
            with_cluster(json!({"server": server, "proxy-url": "ftp://SECRET@127.0.0.1:1"})),
            "proxy-url",
        ),
        (with_user(json!({"tokenFile": "gone"})), "cannot read the token file"),
        (with_user(json!({"token": "SECRET\nSECRET"})), "cannot go into a header"),
        (with_user(json!({"client-key-data": "SECRET!"})), "not base64"),
        (with_user(json!({"auth-provider": {"name": "oidc"}})), "exec plugins"),
        (with_user(plugin("echo SECRET")), "did not print an ExecCredential"),
        (with_user(plugin("echo log in first >&2; exit 3")), "log in first"),
    ] {
        sandbox.write("config", &text);
        let log = startup_error(&sandbox, "--kubeconfig config --lease a/b").await;
        assert!(log.contains(expected) && !log.contains("SECRET"), "{text}: {log}");
    }
}

#[tokio::test]
async fn the_state_folder_is_never_shared_overwritten_or_looped_back_to() {
    let sandbox = Sandbox::new();
    let port = Port::reserve();
    let config = sandbox.write("config", kubeconfig(unreachable_cluster(&port), json!({})));
    let sidecar = Sidecar::start(&sandbox, &config, &["--lease=a/b"]).await;
    let folder = format!("--controller-lease a/b --state-dir {}", sidecar.state_dir.display());
    let again = format!("{folder} --kubeconfig config");
    assert!(startup_error(&sandbox, &again).await.contains("another sidecar is using"));
    sidecar.process.kill();

    let looped = format!("{folder} --kubeconfig {}", sidecar.kubeconfig().display());
    assert!(startup_error(&sandbox, &looped).await.contains("is this proxy itself"));

    for (name, contents, expected) in [
        ("term.json", "{\"version\":1}", "is damaged"),
        ("state.json", "{\"version\":1,\"caCe", "is damaged"),
        (
            "state.json",
            "{\"version\":1,\"caCert\":\"\",\"caKey\":\"\",\"token\":\"\"}",
            "is damaged",
        ),
        ("state.json", "{\"version\":2}", "newer writegate"),
    ] {
        let path = sandbox.write(sidecar.state_dir.join(name), contents);
        let log = startup_error(&sandbox, &again).await;
        assert!(log.contains(expected) && log.contains(name), "{log}");
        assert_eq!(fs::read_to_string(path).unwrap(), contents);
    }
}

/// The files are spelt out here, so that a change to the stored format fails this test.
#[tokio::test]
async fn a_state_folder_of_format_1_keeps_its_ca_token_and_term() {
    let fixture = Fixture::shared().await;
    let sidecar = fixture.controller_sidecar(&[]).await;
    sidecar.process.kill();
    let spec = json!({
        "holderIdentity": "old", "leaseDurationSeconds": 3600, "leaseTransitions": 4,
        "acquireTime": "1970-01-01T00:00:01.000002Z",
    });
    let lease = json!({"metadata": {"name": fixture.name}, "spec": spec});
    let uid = fixture.api.post(&fixture.leases(), &lease).await.ok()["metadata"]["uid"].clone();
    let ca = lab::Ca::generate().pem;
    let token = "t".repeat(40);
    let term = json!({"holder": "old", "transitions": 4, "acquired": 1_000_002});
    for (name, contents) in [
        ("state.json", json!({"version": 1, "caCert": ca.cert, "caKey": ca.key, "token": token})),
        (
            "term.json",
            json!({"version": 1, "tenure": {"uid": uid, "term": term}, "declaredSeconds": 600, "ended": false}),
        ),
    ] {
        fixture.cluster.sandbox.write(sidecar.state_dir.join(name), contents.to_string());
    }
    sidecar.process.restart();
    sidecar.ready().await;
    let api = lab::http::Api::new(sidecar.address(), &ca.cert, Some(&token));
    api.put(&fixture.lease_path(), &fixture.lease().await).await.ok();
    sidecar.reaches("leading").await;
    assert_eq!(fixture.lease().await["spec"]["leaseTransitions"], 4);
}

#[tokio::test]
async fn an_apiserver_that_is_down_is_waited_for_on_ports_of_the_systems_choosing() {
    let fixture = Fixture::shared().await;
    let cluster = fixture.cluster;
    let link = cluster.link();
    link.set(Fault::Refuse);
    let mut command = cluster.sandbox.command(lab::writegate());
    command.args(["proxy", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--lease"]);
    command
        .arg(fixture.lease_name())
        .env("KUBECONFIG", cluster.kubeconfig(&fixture.user, link.address()));
    let process = cluster.sandbox.spawn("writegate", command);
    process.logged("cannot reach the apiserver").await;
    link.heal();
    until("it leads", async || !fixture.holder().await.is_empty()).await;

    let folder =
        format!(".local/state/writegate/{}_{}/kubeconfig", fixture.namespace, fixture.name);
    let output = cluster.kubectl(&cluster.sandbox.path(folder), &["get", "--raw=/api"]).await;
    assert!(output.status.success(), "{output:?}");
}
