//! Finds the cluster as kubectl does, but with an error where kubectl would use a default.

mod proxy;

use std::{
    env, fs, io,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use base64::prelude::*;
use encoding_rs::UTF_8;
use kube::config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError};
use rustls::pki_types::CertificateDer;

pub(crate) use self::proxy::{Login, Proxy};
use crate::{BoxError, support::tls};

/// Where in-cluster clients look for the service account's files.
pub(crate) const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(
        "no cluster is configured; pass --kubeconfig, set KUBECONFIG, or run in a pod \
         (KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set)"
    )]
    NoCluster,
    #[error("--context needs a kubeconfig; pass --kubeconfig, or set KUBECONFIG")]
    NoKubeconfig,
    #[error("cannot read the kubeconfig {path:?}; check --kubeconfig and KUBECONFIG")]
    Read { path: PathBuf, source: io::Error },
    /// Omits the parser's error, because that quotes the file and the file holds secrets.
    #[error("{path:?} is not a valid kubeconfig{detail}; fix it, or change --kubeconfig")]
    Parse { path: PathBuf, detail: String },
    #[error("the kubeconfig has no current-context; set one with `kubectl config use-context`")]
    NoContext,
    #[error("the kubeconfig refers to the {kind} {name:?} but does not define it; add it")]
    Undefined { kind: &'static str, name: String },
    #[error("the kubeconfig is not usable; fix it, or change --kubeconfig")]
    Unusable(#[source] BoxError),
    /// Does not quote the URL, which may hold a password.
    #[error(
        "{0} is not usable; write it as SCHEME://[USER:PASSWORD@]HOST[:PORT], with the scheme http, https or socks5"
    )]
    Proxy(&'static str),
}

impl Error {
    fn unusable(cause: impl Into<BoxError>) -> Self {
        Self::Unusable(cause.into())
    }
}

/// Where the cluster's address and the credentials for it come from.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Files(Vec<PathBuf>),
    InCluster { server: String },
}

/// The current context's cluster and user.
pub(crate) struct Profile {
    pub(crate) cluster: Cluster,
    pub(crate) user: AuthInfo,
    pub(crate) namespace: Option<String>,
}

impl Source {
    /// `--kubeconfig` if given, then `KUBECONFIG`, then the pod's service account.
    pub(crate) fn find(flag: Option<&Path>) -> Result<Self, Error> {
        if let Some(path) = flag {
            return Ok(Self::Files(vec![path.to_owned()]));
        }
        let list = env::var_os("KUBECONFIG").unwrap_or_default();
        let paths: Vec<_> = env::split_paths(&list).filter(|p| !p.as_os_str().is_empty()).collect();
        if !paths.is_empty() {
            return Ok(Self::Files(paths));
        }
        let var = |name| env::var(name).ok().filter(|v| !v.is_empty()).ok_or(Error::NoCluster);
        let host = var("KUBERNETES_SERVICE_HOST")?;
        let port = var("KUBERNETES_SERVICE_PORT")?;
        let host = if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]") } else { host };
        Ok(Self::InCluster { server: format!("https://{host}:{port}") })
    }

    /// Reads the current context from the files, on every call.
    pub(crate) fn profile(&self) -> Result<Profile, Error> {
        self.profile_of(None)
    }

    fn profile_of(&self, context: Option<&str>) -> Result<Profile, Error> {
        match self {
            Self::Files(paths) => {
                let mut config = merge(paths)?;
                config.current_context = context.map(str::to_owned).or(config.current_context);
                current_context(config)
            }
            Self::InCluster { .. } if context.is_some() => Err(Error::NoKubeconfig),
            Self::InCluster { server } => Ok(Profile {
                cluster: Cluster {
                    server: Some(server.clone()),
                    certificate_authority: Some(format!("{SERVICE_ACCOUNT}/ca.crt")),
                    ..Cluster::default()
                },
                user: AuthInfo {
                    token_file: Some(format!("{SERVICE_ACCOUNT}/token")),
                    ..AuthInfo::default()
                },
                namespace: fs::read_to_string(format!("{SERVICE_ACCOUNT}/namespace")).ok(),
            }),
        }
    }

    /// Settings for a kube-rs client. kube-rs could make them from a kubeconfig, but it would read
    /// `NO_PROXY` by rules of its own, and fail on values that client-go accepts.
    pub(crate) fn client_config(&self) -> Result<kube::Config, Error> {
        self.client_config_of(None)
    }

    /// The same for `context`, if that is given, in place of the current one.
    pub(crate) fn client_config_of(&self, context: Option<&str>) -> Result<kube::Config, Error> {
        let Profile { cluster, mut user, namespace } = self.profile_of(context)?;
        if let Some(exec) = &mut user.exec
            && exec.provide_cluster_info
        {
            exec.cluster = Some((&cluster).try_into().map_err(Error::unusable)?);
        }
        let server = cluster.server.ok_or_else(|| Error::unusable("its server is not set"))?;
        let mut config = kube::Config::new(server.parse().map_err(Error::unusable)?);
        config.auth_info = user;
        if let Some(namespace) = namespace {
            config.default_namespace = namespace;
        }
        config.accept_invalid_certs = cluster.insecure_skip_tls_verify == Some(true);
        config.disable_compression = cluster.disable_compression == Some(true);
        config.tls_server_name = cluster.tls_server_name;

        if let Some(data) = cluster.certificate_authority_data {
            let pem = decode_data(&data).map_err(Error::unusable)?;
            config.root_cert = Some(der_certificates(&pem));
        } else if let Some(path) = cluster.certificate_authority {
            let unreadable =
                |error| Error::unusable(format!("cannot read its CA {path:?}: {error}"));
            config.root_cert = Some(der_certificates(&fs::read(&path).map_err(unreadable)?));
            // Given the path as well, kube-rs follows changes to the file.
            config.root_cert_file = Some(path.into());
        }

        if let Some(proxy) = Proxy::for_server(&config.cluster_url, cluster.proxy_url.as_deref())? {
            config.proxy_url = Some(proxy.url_with_login().ok_or(Error::Proxy("the proxy's URL"))?);
        }
        Ok(config)
    }
}

/// Decodes a field such as `certificate-authority-data`, which may be wrapped over several lines.
pub(crate) fn decode_data(data: &str) -> Result<Vec<u8>, base64::DecodeError> {
    let one_line: String = data.split_ascii_whitespace().collect();
    BASE64_STANDARD.decode(one_line)
}

fn der_certificates(pem: &[u8]) -> Vec<Vec<u8>> {
    tls::pem_blocks::<CertificateDer<'_>>(pem).iter().map(|der| der.to_vec()).collect()
}

impl Profile {
    /// A kubeconfig that holds this context alone.
    pub(crate) fn into_kubeconfig(self) -> Kubeconfig {
        use kube::config::{Context, NamedAuthInfo, NamedCluster, NamedContext};
        let name = || "writegate".to_owned();
        let context = Context {
            cluster: name(),
            user: Some(name()),
            namespace: self.namespace,
            ..Context::default()
        };
        Kubeconfig {
            api_version: Some("v1".to_owned()),
            kind: Some("Config".to_owned()),
            current_context: Some(name()),
            clusters: vec![NamedCluster {
                name: name(),
                cluster: Some(self.cluster),
                ..NamedCluster::default()
            }],
            auth_infos: vec![NamedAuthInfo {
                name: name(),
                auth_info: Some(self.user),
                ..NamedAuthInfo::default()
            }],
            contexts: vec![NamedContext {
                name: name(),
                context: Some(context),
                ..NamedContext::default()
            }],
            ..Kubeconfig::default()
        }
    }
}

/// The first file to define a name wins. kubectl skips a missing file in a list; we do not, since
/// that could pick another cluster than the one that was meant.
fn merge(paths: &[PathBuf]) -> Result<Kubeconfig, Error> {
    let mut merged = Kubeconfig::default();
    for path in paths {
        merged = merged.merge(read(path)?).map_err(Error::unusable)?;
    }
    Ok(merged)
}

fn read(path: &Path) -> Result<Kubeconfig, Error> {
    let bytes = fs::read(path).map_err(|source| Error::Read { path: path.to_owned(), source })?;
    let (text, _encoding, malformed) = UTF_8.decode(&bytes);
    if malformed {
        return Err(Error::Parse { path: path.to_owned(), detail: " (not UTF-8 text)".to_owned() });
    }
    let mut config = Kubeconfig::from_yaml(&text).map_err(|error| match error {
        KubeconfigError::Parse(error) => {
            let line = error.location().map(|at| format!(" (line {})", at.line()));
            Error::Parse { path: path.to_owned(), detail: line.unwrap_or_default() }
        }
        other => Error::unusable(other),
    })?;
    // kubectl writes `current-context: ""` into a file that has none.
    config.current_context.take_if(|name| name.is_empty());
    resolve_paths(&mut config, path.parent().unwrap_or(Path::new("")));
    Ok(config)
}

/// Makes the paths in a kubeconfig relative to its `folder`. An empty path counts as absent.
fn resolve_paths(config: &mut Kubeconfig, folder: &Path) {
    let resolve = |field: &mut Option<String>| {
        field.take_if(|path| path.is_empty());
        if let Some(path) = field {
            *path = folder.join(&path).display().to_string();
        }
    };
    for cluster in config.clusters.iter_mut().filter_map(|entry| entry.cluster.as_mut()) {
        resolve(&mut cluster.certificate_authority);
    }
    for user in config.auth_infos.iter_mut().filter_map(|entry| entry.auth_info.as_mut()) {
        resolve(&mut user.client_certificate);
        resolve(&mut user.client_key);
        resolve(&mut user.token_file);
        // A command without a slash is looked up in PATH.
        if let Some(exec) = &mut user.exec
            && exec.command.as_ref().is_some_and(|command| command.contains('/'))
        {
            resolve(&mut exec.command);
        }
    }
}

fn current_context(config: Kubeconfig) -> Result<Profile, Error> {
    let undefined = |kind, name: &str| Error::Undefined { kind, name: name.to_owned() };
    let name = config.current_context.ok_or(Error::NoContext)?;
    let context = config.contexts.into_iter().find(|entry| entry.name == name);
    let context = context.and_then(|entry| entry.context);
    let context = context.ok_or_else(|| undefined("context", &name))?;

    let cluster = config.clusters.into_iter().find(|entry| entry.name == context.cluster);
    let cluster = cluster.and_then(|entry| entry.cluster);
    let cluster = cluster.ok_or_else(|| undefined("cluster", &context.cluster))?;

    let user = match context.user {
        Some(name) if !name.is_empty() => {
            let entry = config.auth_infos.into_iter().find(|entry| entry.name == name);
            entry.ok_or_else(|| undefined("user", &name))?.auth_info.unwrap_or_default()
        }
        _ => AuthInfo::default(),
    };
    Ok(Profile { cluster, user, namespace: context.namespace })
}
