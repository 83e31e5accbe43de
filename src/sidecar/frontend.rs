//! The side that faces the client: our certificate, its kubeconfig, and the two ports.

use std::{
    convert::Infallible,
    env, fs,
    net::{Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use base64::prelude::*;
use kube::config::{AuthInfo, Cluster};
use rcgen::{CidrSubnet, GeneralSubtree, NameConstraints};
use ring::rand::{SecureRandom, SystemRandom};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::{ServerConfig, sign::SingleCertAndKey};
use serde::{Deserialize, Serialize};
use tracing::info;

use super::{admin::Admin, options::Common};
use crate::{
    BoxError,
    k8s::kubeconfig::{Profile, Source},
    proxy::Proxy,
    support::{
        server::Server,
        state_dir::{
            StateDir, {self},
        },
        tls::{
            PemPair, {self},
        },
    },
    upstream::Upstream,
};

const STATE_FILE: &str = "state.json";
/// Clients read the CA once, so it must outlast any of them.
const LIFETIME: Duration = Duration::from_secs(20 * 365 * 24 * 3600);
const MAX_CONNECTIONS: u64 = 16_384;

/// What a running client relies on, and so must survive our restart.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Secrets {
    ca_cert: String,
    ca_key: String,
    token: String,
}

/// Everything that can be wrong with the settings has been found by the time this exists.
pub(crate) struct Frontend {
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) state_dir: StateDir,
    secrets: Secrets,
    tls: ServerConfig,
}

impl Frontend {
    /// `folder` names the default state folder.
    pub(crate) async fn prepare(options: &Common, folder: &str) -> Result<Self, BoxError> {
        let upstream = Upstream::load(Source::find(options.kubeconfig.as_deref())?).await?;
        let path = options.state_dir.clone().or_else(|| Some(state_home()?.join(folder)));
        let state_dir = StateDir::open(path.ok_or("there is no home folder; pass --state-dir")?)?;
        let secrets = match state_dir.load(STATE_FILE)? {
            Some(secrets) => secrets,
            None => Secrets::generate()?,
        };
        let damaged = |_| state_dir::Error::Damaged(state_dir.path(STATE_FILE));
        let tls = secrets.server_config(options.listen).map_err(damaged)?;
        if upstream.endpoint().is(options.listen) || upstream.trusts(&secrets.ca_cert) {
            return Err(format!(
                "the upstream {} is this proxy itself; point --kubeconfig at the real apiserver, \
                 and give the generated kubeconfig to the controller alone",
                upstream.endpoint().url(),
            )
            .into());
        }
        state_dir.save(STATE_FILE, &secrets)?;

        let mut bundle = secrets.ca_cert.clone().into_bytes();
        if let Some(path) = &options.extra_ca_file {
            let unreadable = |error| format!("cannot read --extra-ca-file {path:?}: {error}");
            bundle.extend(fs::read(path).map_err(unreadable)?);
        }
        state_dir.write("ca.crt", &bundle, state_dir::PUBLIC)?;
        Ok(Self { upstream: Arc::new(upstream), state_dir, secrets, tls })
    }

    pub(crate) fn token(&self) -> &str {
        &self.secrets.token
    }

    /// Binds both ports and writes the kubeconfig. Nothing is answered until the result is polled.
    pub(crate) fn bind(
        self,
        options: &Common,
        proxy: Proxy,
        admin: Admin,
    ) -> Result<impl Future<Output = Infallible> + use<>, BoxError> {
        let api = Server::bind("--listen", options.listen)?;
        let admin_port = Server::bind("--admin-listen", options.admin_listen)?;
        let mode = if options.shared_state { state_dir::PUBLIC } else { state_dir::PRIVATE };
        self.state_dir.write("kubeconfig", self.kubeconfig(api.address())?.as_bytes(), mode)?;
        options.log.init();
        info!(
            listen = %api.address(),
            admin = %admin_port.address(),
            upstream = %self.upstream.endpoint().url(),
            kubeconfig = ?self.state_dir.path("kubeconfig"),
            "serving",
        );
        let api = api.tls(self.tls).max_connections(connection_limit());
        Ok(async move {
            let _in_use = self.state_dir;
            tokio::select! {
                never = proxy.serve(api) => never,
                never = admin.serve(admin_port) => never,
                never = self.upstream.keep_fresh() => never,
            }
        })
    }

    fn kubeconfig(&self, address: SocketAddr) -> Result<String, BoxError> {
        let profile = Profile {
            cluster: Cluster {
                server: Some(format!("https://{address}")),
                certificate_authority_data: Some(BASE64_STANDARD.encode(&self.secrets.ca_cert)),
                ..Cluster::default()
            },
            user: AuthInfo {
                token: Some(self.secrets.token.clone().into()),
                ..AuthInfo::default()
            },
            namespace: self.upstream.namespace().map(|name| name.trim().to_owned()),
        };
        // JSON is YAML too, and has no way to fold or retype a string.
        Ok(serde_json::to_string_pretty(&profile.into_kubeconfig())? + "\n")
    }
}

impl Secrets {
    fn generate() -> Result<Self, BoxError> {
        let loopback_only = NameConstraints {
            permitted_subtrees: vec![
                GeneralSubtree::DnsName("localhost".to_owned()),
                GeneralSubtree::IpAddress(CidrSubnet::from_v4_prefix([127, 0, 0, 0], 8)),
                GeneralSubtree::IpAddress(CidrSubnet::from_v6_prefix(
                    Ipv6Addr::LOCALHOST.octets(),
                    128,
                )),
            ],
            excluded_subtrees: Vec::new(),
        };
        let ca = PemPair::authority("writegate local CA", LIFETIME, Some(loopback_only))?;
        let mut random = [0; 32];
        SystemRandom::new().fill(&mut random).map_err(|_| "the system has no randomness")?;
        let token = format!("writegate-{}", BASE64_URL_SAFE_NO_PAD.encode(random));
        Ok(Self { ca_cert: ca.cert, ca_key: ca.key, token })
    }

    fn server_config(&self, listen: SocketAddr) -> Result<ServerConfig, BoxError> {
        let ca = PemPair { cert: self.ca_cert.clone(), key: self.ca_key.clone() };
        ca.certified_key()?;
        if self.token.len() < 32 {
            return Err("the token is too short".into());
        }
        let ip = listen.ip().to_string();
        let mut names = vec!["localhost", "127.0.0.1", "::1"];
        if !names.contains(&ip.as_str()) {
            names.push(&ip);
        }
        let leaf = ca.issue(&names, LIFETIME)?.certified_key()?;
        Ok(tls::server_config(Arc::new(SingleCertAndKey::from(leaf)))?)
    }
}

fn state_home() -> Option<PathBuf> {
    let xdg = env::var_os("XDG_STATE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    Some(xdg.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("writegate"))
}

/// Leaves file descriptors for an upstream connection per client, and some for the election.
fn connection_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 4).min(MAX_CONNECTIONS) as usize
}
