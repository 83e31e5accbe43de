//! The way to the apiserver: its address, our credentials for it, and connections to it.
//!
//! A request takes a [`Stream`] from a [`Pool`]. Pools make connections through one [`Dialer`], and
//! [`Availability`] replaces them all when the requests for the Lease keep failing.

mod availability;
mod connection;
mod credentials;
mod dial;
mod endpoint;
mod exec;
mod handshake;
mod metrics;
mod observations;
mod payload;
mod pool;
mod resolver;
mod socket;
mod stall;
mod stream;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod transport;
mod trust;

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use http::{HeaderMap, header::AUTHORIZATION};
use rustls::pki_types::CertificateDer;
use tracing::{info, warn};

pub(crate) use self::{
    availability::Availability,
    dial::DialError,
    endpoint::Endpoint,
    handshake::Windows,
    payload::{MAX_BODY, Payload},
    pool::Pool,
    socket::{Keepalive, SocketPolicy},
    stall::StallCheck,
    stream::{SendError, Stream},
    transport::Partition,
};
use self::{
    connection::Registry,
    credentials::{CredentialLoader, Credentials},
    dial::Dialer,
    metrics::UpstreamMetrics,
    observations::Observations,
    resolver::Resolver,
};
use crate::{
    k8s::kubeconfig::{self, Source},
    support::{
        sync::lock,
        telemetry::{ErrorChain, LogThrottle},
        url::{host, port},
    },
};

/// How often the kubeconfig, and every file that it names, is read again.
const RELOAD_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Kubeconfig(#[from] kubeconfig::Error),
    #[error("cannot read the {what} {path:?}; fix that file, or the path in --kubeconfig")]
    File { what: &'static str, path: PathBuf, source: io::Error },
    #[error("the {what} is not usable: {problem}; fix it in --kubeconfig")]
    Invalid { what: &'static str, problem: String },
    #[error("the credential plugin {command:?} {problem}; check users[].exec in --kubeconfig")]
    Exec { command: String, problem: String },
    #[error("the kubeconfig now names another server; restart the sidecar to move to it")]
    Moved,
    #[error(transparent)]
    Metrics(#[from] prometheus::Error),
}

impl Error {
    fn invalid(what: &'static str, problem: impl ToString) -> Self {
        Self::Invalid { what, problem: problem.to_string() }
    }
}

/// In whose name a request goes out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AuthenticateAs {
    Sidecar,
    /// With the caller's own `Authorization`, if any, and never with a client certificate, which
    /// would outrank it.
    Caller,
    /// Like `Caller`, for one who has no token or whose token was refused. The apiserver closes a
    /// connection after each such request, so these get connections of their own.
    UnauthenticatedCaller,
}

pub(crate) struct Upstream {
    endpoint: Endpoint,
    namespace: Option<String>,
    credentials: Mutex<Arc<Credentials>>,
    loader: tokio::sync::Mutex<CredentialLoader>,
    /// The apiserver answered 401 to our credentials.
    rejected: AtomicBool,
    dialer: Dialer,
    connections: Registry,
    keepalive: Keepalive,
    pub(crate) observations: Observations,
    pub(crate) availability: Availability,
    pub(crate) metrics: UpstreamMetrics,
}

impl Upstream {
    /// Reads everything that is needed to connect, but does not connect.
    pub(crate) async fn load(source: Source, keepalive: Keepalive) -> Result<Self, Error> {
        let profile = source.profile()?;
        let endpoint = Endpoint::new(&profile.cluster)?;
        let mut loader = CredentialLoader::new(source, &profile.cluster);
        let credentials = loader.load(false).await?;
        let resolver = Resolver::new(host(endpoint.first_hop()), port(endpoint.first_hop()));
        Ok(Self {
            endpoint,
            namespace: profile.namespace,
            credentials: Mutex::new(credentials),
            loader: loader.into(),
            rejected: AtomicBool::new(false),
            dialer: Dialer::new(resolver),
            connections: Registry::default(),
            keepalive,
            observations: Observations::default(),
            availability: Availability::default(),
            metrics: UpstreamMetrics::new()?,
        })
    }

    pub(crate) fn partition(&self) -> &Partition {
        &self.dialer.partition
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Empty if the apiserver is reached through a proxy, which leads to other servers too.
    pub(crate) fn apiserver_addresses(&self) -> Vec<SocketAddr> {
        if self.endpoint.has_proxy() { Vec::new() } else { self.dialer.resolver.known_addresses() }
    }

    /// Whether one of our latest sockets has this `SO_COOKIE`.
    pub(crate) fn has_dialled_with(&self, cookie: u64) -> bool {
        lock(&self.dialer.cookies).contains(&cookie)
    }

    /// The namespace of the kubeconfig's context, or of the pod.
    pub(crate) fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// Whether `pem` is among the certificates that the apiserver is checked against.
    pub(crate) fn trusts(&self, pem: &str) -> bool {
        self.credentials().trusts(pem)
    }

    /// Puts the sidecar's credentials in place of the caller's.
    fn authorize(&self, headers: &mut HeaderMap) {
        headers.remove(AUTHORIZATION);
        self.credentials().add_to(headers);
    }

    /// Whether `authorization` is what the sidecar itself sends, as in a pod that has one token.
    pub(crate) fn is_own(&self, authorization: &[u8]) -> bool {
        self.credentials().is_own(authorization)
    }

    /// Whether `certificate` is the one that the sidecar itself presents. A kubelet starts to use
    /// a new one as soon as it has stored it, so the files are read again before saying no.
    pub(crate) async fn presents(&self, certificate: &CertificateDer<'_>) -> bool {
        if self.credentials().tls.presents(certificate) {
            return true;
        }
        let reloaded = Box::pin(self.reload()).await;
        reloaded.is_ok() && self.credentials().tls.presents(certificate)
    }

    /// A credential plugin will run again, although its last answer has not expired.
    fn note_rejected(&self) {
        self.rejected.store(true, Ordering::Relaxed);
    }

    /// Follows changes to tokens, client certificates and the cluster's CA.
    pub(crate) async fn keep_fresh(&self) -> Infallible {
        let throttle = LogThrottle::default();
        loop {
            tokio::time::sleep(RELOAD_PERIOD).await;
            if let Err(error) = self.reload().await
                && throttle.count_if_due().is_some()
            {
                warn!(error = ErrorChain(&error).to_string(), "keeping the last good credentials");
            }
        }
    }

    async fn reload(&self) -> Result<(), Error> {
        let rejected = self.rejected.swap(false, Ordering::Relaxed);
        let mut loader = self.loader.lock().await;
        let fresh = loader.load(rejected).await?;
        let old = std::mem::replace(&mut *lock(&self.credentials), fresh.clone());
        if !Arc::ptr_eq(&old, &fresh) {
            info!("reloaded the upstream credentials");
        }
        Ok(())
    }

    /// Whose connections carry a request. Only a client certificate sets the sidecar's apart.
    fn connection_for(&self, authenticate_as: AuthenticateAs) -> AuthenticateAs {
        let has_certificate = || lock(&self.credentials).tls.inputs.cert.is_some();
        match authenticate_as {
            AuthenticateAs::Sidecar if !has_certificate() => AuthenticateAs::Caller,
            other => other,
        }
    }

    fn credentials(&self) -> Arc<Credentials> {
        lock(&self.credentials).clone()
    }
}
