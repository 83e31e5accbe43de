//! The side of a proxy that faces its client: the state folder, the generated kubeconfig, and the
//! two ports. A proxy starts in three steps: [`Frontend::prepare`], [`Frontend::bind`] and
//! [`BoundFrontend::serve`].

use std::{
    env, fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::prelude::*;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use kube::config::{AuthInfo, Cluster};
use rustls::ServerConfig;
use tracing::{info, warn};

use super::{
    Proxy,
    local_secrets::{self, LocalSecrets},
};
use crate::{
    BoxError,
    k8s::kubeconfig::{Profile, Source},
    support::{
        server::{Limits, Server},
        state_dir::{self, StateDir},
        supervisor::Supervisor,
        tcp,
    },
    upstream::{Keepalive, Upstream},
};

const MAX_CONNECTIONS: u64 = 16_384;
/// The descriptors that clients cannot have: for files, the admin port, and the way to the apiserver.
const RESERVED_DESCRIPTORS: u64 = 128;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) listen: SocketAddr,
    pub(crate) admin_listen: SocketAddr,
    pub(crate) state_dir: Option<PathBuf>,
    /// Other users may read the generated kubeconfig.
    pub(crate) shared_state: bool,
    /// The injection has added this proxy, so its kubeconfig and that one's files are the client's.
    pub(crate) is_injected: bool,
    pub(crate) extra_ca_file: Option<PathBuf>,
}

/// Every file has been read and checked, but no port is bound yet.
pub(crate) struct Frontend {
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) state_dir: StateDir,
    config: Config,
    secrets: LocalSecrets,
    /// The credentials in the generated kubeconfig.
    user: AuthInfo,
    /// What the client is to trust: the local CA, and those of `--extra-ca-file`.
    bundle: Vec<u8>,
    tls: ServerConfig,
}

/// Both ports are bound and the kubeconfig is written, but nothing is answered yet.
pub(crate) struct BoundFrontend {
    upstream: Arc<Upstream>,
    state_dir: StateDir,
    api: Server,
    admin: Server,
}

impl Frontend {
    /// Without `--state-dir`, the state folder is `default_folder` in the user's state home.
    pub(crate) async fn prepare(
        config: Config,
        default_folder: &str,
        keepalive: Keepalive,
    ) -> Result<Self, BoxError> {
        let source = Source::find(config.kubeconfig.as_deref())?;
        let upstream = Upstream::load(source.clone(), keepalive).await?;
        let state_dir = StateDir::open(match &config.state_dir {
            Some(path) => path.clone(),
            None => state_home()?.join("writegate").join(default_folder),
        })?;
        let secrets = match state_dir.load(local_secrets::FILE)? {
            Some(secrets) => secrets,
            None => LocalSecrets::generate()?,
        };
        let damaged = |_| state_dir::Error::Damaged(state_dir.path(local_secrets::FILE));
        let tls = secrets.server_config(config.listen).map_err(damaged)?;
        if upstream.endpoint().reaches_listener(config.listen) || upstream.trusts(&secrets.ca_cert)
        {
            return Err(format!(
                "the upstream {} is this proxy itself; point --kubeconfig at the real apiserver, \
                 and give the generated kubeconfig to the controller alone",
                upstream.endpoint().url(),
            )
            .into());
        }
        state_dir.save(local_secrets::FILE, &secrets)?;

        let mut bundle = secrets.ca_cert.clone().into_bytes();
        if let Some(path) = &config.extra_ca_file {
            let unreadable = |error| format!("cannot read --extra-ca-file {path:?}: {error}");
            bundle.extend(fs::read(path).map_err(unreadable)?);
        }
        state_dir.write(state_dir::CA_FILE, &bundle, state_dir::PUBLIC)?;

        let own_user = match source {
            Source::Files(_) if config.is_injected => Some(source.profile()?.user),
            _ => None,
        };
        let user = own_user.filter(has_only_token_file).unwrap_or_else(|| AuthInfo {
            token: Some(secrets.token.clone().into()),
            ..AuthInfo::default()
        });
        Ok(Self { upstream: Arc::new(upstream), state_dir, config, secrets, user, bundle, tls })
    }

    pub(crate) fn token(&self) -> &str {
        &self.secrets.token
    }

    pub(crate) fn bind(self) -> Result<BoundFrontend, BoxError> {
        let api = Server::bind("--listen", self.config.listen)?;
        let admin = Server::bind("--admin-listen", self.config.admin_listen)?;
        let mode = if self.config.shared_state { state_dir::PUBLIC } else { state_dir::PRIVATE };
        self.state_dir.write("kubeconfig", self.kubeconfig(api.address())?.as_bytes(), mode)?;
        let api = api.tls(self.tls).limits(Limits::apiserver(connection_limit()));
        Ok(BoundFrontend { upstream: self.upstream, state_dir: self.state_dir, api, admin })
    }

    fn kubeconfig(&self, address: SocketAddr) -> Result<String, BoxError> {
        let profile = Profile {
            cluster: Cluster {
                server: Some(format!("https://{address}")),
                certificate_authority_data: Some(BASE64_STANDARD.encode(&self.bundle)),
                ..Cluster::default()
            },
            user: self.user.clone(),
            namespace: self.upstream.namespace().map(|name| name.trim().to_owned()),
        };
        // JSON is valid YAML, and its strings cannot be mistaken for numbers or booleans.
        Ok(serde_json::to_string_pretty(&profile.into_kubeconfig())? + "\n")
    }
}

impl BoundFrontend {
    pub(crate) fn address(&self) -> SocketAddr {
        self.api.address()
    }

    pub(crate) fn admin_port(&self) -> u16 {
        self.admin.address().port()
    }

    /// Starts to answer on both ports, in tasks of `supervisor`.
    pub(crate) fn serve<F>(
        self,
        proxy: Proxy,
        admin_routes: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
        supervisor: &mut Supervisor,
    ) where
        F: Future<Output = Response<Full<Bytes>>> + Send + 'static,
    {
        let Self { upstream, state_dir, api, admin } = self;
        info!(
            listen = %api.address(),
            admin = %admin.address(),
            upstream = %upstream.endpoint().url(),
            kubeconfig = ?state_dir.path("kubeconfig"),
            "serving",
        );
        if let Some(error) = state_dir.lock_error() {
            warn!(%error, "cannot lock the state folder; make sure that no other sidecar uses it");
        }
        let proxy = Arc::new(proxy);
        supervisor.spawn("the handling of outages", proxy.clone().follow_outages());
        supervisor.spawn("the proxy", async move {
            // The state folder stays locked for as long as we serve.
            let _locked = state_dir;
            proxy.serve(api).await
        });
        supervisor.spawn("the admin server", admin.serve(move |_| admin_routes.clone()));
        supervisor
            .spawn("the reloading of credentials", async move { upstream.keep_fresh().await });
    }
}

/// A client with such a user keeps it, and so reads and rotates its own token as without a proxy.
fn has_only_token_file(user: &AuthInfo) -> bool {
    let fields = serde_json::json!(user);
    user.token_file.is_some() && fields.as_object().is_some_and(|fields| fields.len() == 1)
}

/// The local token of the proxy whose state folder is `folder`, if this user may read it.
pub(crate) fn read_local_token(folder: &Path) -> Option<String> {
    let bytes = fs::read(folder.join(local_secrets::FILE)).ok()?;
    serde_json::from_slice::<LocalSecrets>(&bytes).ok().map(|secrets| secrets.token)
}

fn state_home() -> Result<PathBuf, &'static str> {
    match env::var_os("XDG_STATE_HOME") {
        Some(folder) if !folder.is_empty() => Ok(folder.into()),
        _ => Ok(env::home_dir()
            .ok_or("there is no home folder; pass --state-dir")?
            .join(".local/state")),
    }
}

/// Raises the limit on file descriptors, and returns how many of them clients may have.
fn connection_limit() -> usize {
    let descriptors = tcp::raise_socket_limit();
    let for_clients = descriptors.saturating_sub(RESERVED_DESCRIPTORS).max(descriptors / 4);
    for_clients.min(MAX_CONNECTIONS) as usize
}
