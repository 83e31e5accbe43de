//! One row of a table, and the means to run it through kubectl and through the sidecar.

use std::{
    ffi::OsStr,
    fs,
    net::SocketAddr,
    process::Command,
    sync::{Arc, LazyLock},
};

use base64::prelude::*;
use futures::{StreamExt, stream};
use lab::{Port, Sandbox, binaries, http, unique, until, within};
use serde_json::{Value, json};

use crate::{
    pki::Certificate,
    servers::{Identity, ProxyKind, Server},
};

/// What becomes of a request for `/api`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Outcome {
    /// It is answered, and the proxy is not used.
    Accepted,
    /// It is answered, through a tunnel to this `[USER:PASSWORD@]HOST:PORT`.
    Proxied(&'static str),
    /// It fails without a tunnel, and each client's error contains these words.
    Refused { kubectl: &'static str, sidecar: &'static str },
}

/// Strings in `cluster`, `environment` and `Proxied` may contain the placeholders of [`Lab::fill`].
pub(crate) struct Case {
    name: String,
    upstream: Upstream,
    proxy: ProxyKind,
    cluster: Value,
    user: Value,
    environment: Vec<(&'static str, String)>,
    kubectl: Option<Outcome>,
    sidecar: Outcome,
}

enum Upstream {
    Mock(Identity),
    Real(SocketAddr),
}

impl Case {
    /// A case against a mock that presents `chain`. So far, the kubeconfig trusts nothing.
    pub(crate) fn new(name: impl Into<String>, expected: Outcome, chain: &[&Certificate]) -> Self {
        Self::against(Upstream::Mock(Identity::new(chain)), name.into(), expected)
    }

    /// A case against a real apiserver, whose CA the kubeconfig trusts.
    pub(crate) fn real(name: &str, expected: Outcome, cluster: &lab::Cluster) -> Self {
        let case = Self::against(Upstream::Real(cluster.address()), name.into(), expected);
        case.ca_bundle(&cluster.ca.pem.cert).user(cluster.admin().auth)
    }

    fn against(upstream: Upstream, name: String, expected: Outcome) -> Self {
        Self {
            name,
            upstream,
            proxy: ProxyKind::Http,
            cluster: json!({"server": "https://127.0.0.1:{port}"}),
            user: json!({"token": "anything"}),
            environment: Vec::new(),
            kubectl: Some(expected),
            sidecar: expected,
        }
    }

    /// Marks a known difference from kubectl.
    pub(crate) fn but_the_sidecar(self, sidecar: Outcome) -> Self {
        Self { sidecar, ..self }
    }

    /// Leaves kubectl out, for a case whose outcome depends on the Go that built it.
    pub(crate) fn for_the_sidecar_only(self) -> Self {
        Self { kubectl: None, ..self }
    }

    pub(crate) fn trusting(self, certificate: &Certificate) -> Self {
        self.ca_bundle(&certificate.pem())
    }

    pub(crate) fn ca_bundle(self, pem: &str) -> Self {
        self.cluster("certificate-authority-data", BASE64_STANDARD.encode(pem))
    }

    pub(crate) fn cluster(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.cluster[field] = value.into();
        self
    }

    pub(crate) fn user(self, user: Value) -> Self {
        Self { user, ..self }
    }

    pub(crate) fn env(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.environment.push((name, value.into()));
        self
    }

    pub(crate) fn proxy(self, proxy: ProxyKind) -> Self {
        Self { proxy, ..self }
    }

    /// Changes how the mock does TLS.
    pub(crate) fn serving(mut self, change: impl FnOnce(&mut Identity)) -> Self {
        let Upstream::Mock(identity) = &mut self.upstream else { panic!("there is no mock") };
        change(identity);
        self
    }
}

/// Runs the cases, and fails with every one that had another outcome than it states.
pub(crate) async fn check(cases: impl IntoIterator<Item = Case>) {
    let runs = stream::iter(cases).map(compare).buffer_unordered(2);
    let mismatches = runs.concat().await;
    assert!(mismatches.is_empty(), "\n{}", mismatches.join("\n"));
}

async fn compare(case: Case) -> Vec<String> {
    let lab = Lab::start(&case).await;
    let mut mismatches = Vec::new();
    for (client, expected) in
        [(Client::Kubectl, case.kubectl), (Client::Sidecar, Some(case.sidecar))]
    {
        let Some(expected) = expected else { continue };
        let answer = match client {
            Client::Kubectl => lab.ask_kubectl().await,
            Client::Sidecar => lab.ask_sidecar().await,
        };
        let tunnel = lab.proxy.take_request();
        let as_expected = match (expected, &answer, &tunnel) {
            (Outcome::Accepted, Ok(()), None) => true,
            (Outcome::Proxied(target), Ok(()), Some(tunnel)) => lab.fill(target) == *tunnel,
            (Outcome::Refused { kubectl, sidecar }, Err(error), None) => match client {
                Client::Kubectl => error.contains(kubectl),
                Client::Sidecar => error.contains(sidecar),
            },
            _ => false,
        };
        if !as_expected {
            let name = &case.name;
            mismatches.push(format!(
                "{name}: {client:?} gave {answer:?} with the tunnel {tunnel:?}, not {expected:?}"
            ));
        }
    }
    mismatches
}

#[derive(Debug)]
enum Client {
    Kubectl,
    Sidecar,
}

/// The servers and files of one case.
pub(crate) struct Lab<'a> {
    case: &'a Case,
    pub(crate) sandbox: Arc<Sandbox>,
    upstream: SocketAddr,
    pub(crate) mock: Option<Server>,
    pub(crate) proxy: Server,
}

impl<'a> Lab<'a> {
    pub(crate) async fn start(case: &'a Case) -> Self {
        let (upstream, mock) = match &case.upstream {
            Upstream::Real(address) => (*address, None),
            Upstream::Mock(identity) => {
                let mock = Server::apiserver(identity).await;
                (mock.address, Some(mock))
            }
        };
        let proxy = Server::proxy(&case.proxy, upstream).await;
        let lab = Self { case, sandbox: Sandbox::new(), upstream, mock, proxy };
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "case",
            "contexts": [{"name": "case", "context": {"cluster": "case", "user": "case"}}],
            "clusters": [{"name": "case", "cluster": case.cluster}],
            "users": [{"name": "case", "user": case.user}],
        });
        lab.sandbox.write("kubeconfig", lab.fill(&kubeconfig.to_string()));
        lab
    }

    /// Replaces `{port}` with the server's port and `{proxy}` with the proxy's address. `{api}`
    /// becomes a label too long for DNS, so that a name with it fails to resolve without a query.
    fn fill(&self, text: &str) -> String {
        text.replace("{port}", &self.upstream.port().to_string())
            .replace("{proxy}", &self.proxy.address.to_string())
            .replace("{api}", &"a".repeat(64))
    }

    /// A command with the case's kubeconfig and environment, and no other.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Command {
        let mut command = self.sandbox.command(program);
        command.args(args).arg("--kubeconfig").arg(self.sandbox.path("kubeconfig"));
        for (name, value) in &self.case.environment {
            command.env(name, self.fill(value));
        }
        command
    }

    async fn ask_kubectl(&self) -> Result<(), String> {
        static KUBECTL: LazyLock<std::path::PathBuf> = LazyLock::new(|| binaries::find("kubectl"));
        let command = self.command(&*KUBECTL, &["get", "--raw=/api"]);
        let mut command = tokio::process::Command::from(command);
        let output = within("kubectl ends", command.kill_on_drop(true).output()).await.unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8(output.stderr).unwrap())
        }
    }

    async fn ask_sidecar(&self) -> Result<(), String> {
        let [listen, admin] = [Port::reserve(), Port::reserve()];
        let lease = format!("--lease=default/{}", unique("lease"));
        let mut command = self.command(lab::writegate(), &["proxy", &lease, "--state-dir=state"]);
        command.arg(format!("--listen={}", listen.address()));
        command.arg(format!("--admin-listen={}", admin.address()));
        let sidecar = self.sandbox.spawn("writegate", command);
        until("the sidecar serves or exits", async || {
            let ready = http::get(admin.address(), "/readyz").await;
            ready.is_ok_and(|reply| reply.status == 200) || !sidecar.is_running()
        })
        .await;
        if !sidecar.is_running() {
            return Err(sidecar.log());
        }
        let read = |name| fs::read_to_string(self.sandbox.path("state").join(name)).unwrap();
        let generated: Value = serde_json::from_str(&read("kubeconfig")).unwrap();
        let token = generated["users"][0]["user"]["token"].as_str();
        let reply = http::Api::new(listen.address(), &read("ca.crt"), token).get("/api").await;
        if reply.status == 200 { Ok(()) } else { Err(reply.text()) }
    }
}
