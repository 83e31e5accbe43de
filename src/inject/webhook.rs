//! The mutating webhook that injects labelled pods.

mod admission;
mod authority;
mod certificate;

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use tracing::info;

use self::{admission::Admission, authority::Authority, certificate::Certificate};
use crate::{
    BoxError,
    inject::pod::Settings,
    k8s::{duration, kubeconfig::Source},
    support::{server, tls},
};

const PORT: u16 = 8443;
/// How long to go on after SIGTERM, until every apiserver has heard that this pod is leaving.
const DRAIN: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("certificate").required(true))]
pub(crate) struct Options {
    /// Where to serve /inject and /readyz over TLS [default: port 8443 of every address]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,

    /// Serve tls.crt and tls.key from this folder, rereading them when they change
    #[arg(long, value_name = "DIR", group = "certificate")]
    tls_dir: Option<PathBuf>,

    /// Keep a CA in this Secret, which must exist in the injector's own namespace
    #[arg(long, value_name = "NAME", group = "certificate", requires = "webhook_configuration")]
    ca_secret: Option<String>,

    /// Publish that CA in this MutatingWebhookConfiguration, and serve the names that it calls
    #[arg(long, value_name = "NAME", requires = "ca_secret")]
    webhook_configuration: Option<String>,

    /// How long that CA is valid; it is replaced halfway through
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = parse_lifetime)]
    ca_lifetime: Duration,

    #[command(flatten)]
    settings: Settings,
}

fn parse_lifetime(text: &str) -> Result<Duration, String> {
    match duration::parse(text)? {
        lifetime if lifetime < Duration::from_secs(10) => Err("it must be 10s or more".to_owned()),
        lifetime => Ok(lifetime),
    }
}

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    let termination = server::termination()?;
    let bind = |address| server::Server::bind("--listen", address);
    let server = match options.listen {
        Some(address) => bind(address)?,
        // The first takes IPv4 too, but a kernel may have been built without IPv6.
        None => bind((Ipv6Addr::UNSPECIFIED, PORT).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, PORT).into()))?,
    };
    let certificate = Arc::new(Certificate::default());
    let admission = Arc::new(Admission::new(options.settings));

    let renew = async {
        match (options.tls_dir, options.ca_secret.zip(options.webhook_configuration)) {
            (Some(folder), _) => certificate.follow(&folder).await,
            (None, Some((secret, webhooks))) => {
                let client = Source::find(None)?.client_config()?.try_into()?;
                let authority = Authority::new(client, secret, webhooks, options.ca_lifetime);
                Ok(authority.maintain(&certificate).await)
            }
            (None, None) => Err("pass --tls-dir or --ca-secret".into()),
        }
    };
    info!(address = %server.address(), "listening");
    let serve = server.tls(tls::server_config(certificate.clone())?).serve(|| {
        let admission = admission.clone();
        move |request| admission.clone().handle(request)
    });
    let stop = async {
        termination.await;
        info!("draining");
        admission.drain();
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        failed = renew => failed.map(|never| match never {}),
        never = serve => match never {},
        () = stop => Ok(()),
    }
}
