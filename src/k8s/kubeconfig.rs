//! Finds the cluster as kubectl does, but with an error where kubectl would use a default.

use std::{
    env, io,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use kube::config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(
        "no cluster is configured; pass --kubeconfig, set KUBECONFIG, or run in a pod \
         (KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set)"
    )]
    NoCluster,
    #[error("cannot read the kubeconfig {path:?}; check --kubeconfig and KUBECONFIG")]
    Read { path: PathBuf, source: io::Error },
    /// Omits the parser's error, because that quotes the file and the file holds secrets.
    #[error("{path:?} is not a valid kubeconfig{place}; fix it, or change --kubeconfig")]
    Parse { path: PathBuf, place: String },
    #[error("the kubeconfig has no current-context; set one with `kubectl config use-context`")]
    NoContext,
    #[error("the kubeconfig refers to the {kind} {name:?} but does not define it; add it")]
    Undefined { kind: &'static str, name: String },
    #[error("the kubeconfig is not usable; fix it, or change --kubeconfig")]
    Unusable(#[source] Box<KubeconfigError>),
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
        match self {
            Self::Files(paths) => current_context(merge(paths)?),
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
                namespace: std::fs::read_to_string(format!("{SERVICE_ACCOUNT}/namespace")).ok(),
            }),
        }
    }

    /// Settings for a kube-rs client.
    pub(crate) fn client_config(&self) -> Result<kube::Config, Error> {
        let profile = self.profile()?;
        // Given the CA's path, kube-rs follows changes to the file.
        let ca_file = match profile.cluster.certificate_authority_data {
            Some(_) => None,
            None => profile.cluster.certificate_authority.as_ref().map(PathBuf::from),
        };
        let single = profile.into_kubeconfig();
        let mut config =
            kube::Config::try_from(single).map_err(|e| Error::Unusable(Box::new(e)))?;
        config.root_cert_file = ca_file;
        Ok(config)
    }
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
        merged = merged.merge(read(path)?).map_err(|error| Error::Unusable(Box::new(error)))?;
    }
    Ok(merged)
}

fn read(path: &Path) -> Result<Kubeconfig, Error> {
    let mut config = Kubeconfig::read_from(path).map_err(|error| match error {
        KubeconfigError::ReadConfig(source, path) => Error::Read { path, source },
        KubeconfigError::Parse(error) => {
            let place = error.location().map(|at| format!(" (line {})", at.line()));
            Error::Parse { path: path.to_owned(), place: place.unwrap_or_default() }
        }
        other => Error::Unusable(Box::new(other)),
    })?;
    // kubectl writes `current-context: ""` into a file that has none.
    config.current_context.take_if(|name| name.is_empty());
    Ok(config)
}

fn current_context(config: Kubeconfig) -> Result<Profile, Error> {
    let undefined = |kind, name: &str| Error::Undefined { kind, name: name.to_owned() };
    let name = config.current_context.ok_or(Error::NoContext)?;
    let context = config.contexts.into_iter().find(|entry| entry.name == name);
    let context = context.and_then(|entry| entry.context);
    let context = context.ok_or_else(|| undefined("context", &name))?;

    let cluster = config.clusters.into_iter().find(|entry| entry.name == context.cluster);
    let cluster = cluster.and_then(|entry| entry.cluster);
    let mut cluster = cluster.ok_or_else(|| undefined("cluster", &context.cluster))?;

    let mut user = match context.user {
        Some(name) if !name.is_empty() => {
            let entry = config.auth_infos.into_iter().find(|entry| entry.name == name);
            entry.ok_or_else(|| undefined("user", &name))?.auth_info.unwrap_or_default()
        }
        _ => AuthInfo::default(),
    };

    // kubectl treats an empty path as absent. kube-rs has resolved it against the kubeconfig's
    // folder, which leaves that folder with a trailing slash.
    let AuthInfo { client_certificate, client_key, token_file, .. } = &mut user;
    for path in [&mut cluster.certificate_authority, client_certificate, client_key, token_file] {
        path.take_if(|path| path.is_empty() || path.ends_with('/'));
    }
    Ok(Profile { cluster, user, namespace: context.namespace })
}
