//! kubectl's flags, for the commands that look at a whole cluster.

use std::{env, path::PathBuf};

use crate::{BoxError, fleet::Cluster, k8s::kubeconfig::Source};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub(super) struct ClusterOptions {
    /// The cluster, and your credentials [default: KUBECONFIG, then ~/.kube/config, then in-cluster]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The context to use [default: the current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    /// Look only at this namespace
    #[arg(long, short, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,

    /// Look at all namespaces
    #[arg(long, short = 'A')]
    all_namespaces: bool,
}

/// The namespaces to look at if no flag says.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DefaultNamespaces {
    All,
    OfContext,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

impl ClusterOptions {
    pub(super) fn is_any_given(&self) -> bool {
        self.kubeconfig.is_some()
            || self.context.is_some()
            || self.namespace.is_some()
            || self.all_namespaces
    }

    /// Whether the user has named a cluster, by a flag of this command.
    pub(super) fn names_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    /// The beginning of a shell command that has kubectl talk to the same cluster.
    pub(super) fn kubectl(&self) -> Result<String, shlex::QuoteError> {
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.to_string_lossy());
        let mut words = vec!["kubectl"];
        words.extend(kubeconfig.iter().flat_map(|path| ["--kubeconfig", path]));
        words.extend(self.context.iter().flat_map(|name| ["--context", name]));
        shlex::try_join(words)
    }

    /// Reads the kubeconfig, but does not connect.
    pub(super) fn cluster(&self, default: DefaultNamespaces) -> Result<Cluster, BoxError> {
        let has_variable = env::var_os("KUBECONFIG").is_some_and(|list| !list.is_empty());
        let in_home = env::home_dir().map(|home| home.join(".kube/config"));
        let in_home = in_home.filter(|path| !has_variable && path.exists());
        let source = Source::find(self.kubeconfig.as_deref().or(in_home.as_deref()))?;
        let config = source.client_config_of(self.context.as_deref())?;
        let namespace = match &self.namespace {
            _ if self.all_namespaces => None,
            Some(namespace) => Some(namespace.clone()),
            None if default == DefaultNamespaces::All => None,
            None => Some(config.default_namespace.clone()),
        };
        Cluster::new(config, namespace)
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    if text.is_empty() || !text.bytes().all(is_allowed) {
        return Err("a namespace's name has only lower-case letters, digits and `-`");
    }
    Ok(text.to_owned())
}
