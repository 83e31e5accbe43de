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
    k8s::kubeconfig::Source,
    support::{server, tls},
};

const PORT: u16 = 8443;
/// How long to go on after SIGTERM, until every apiserver has heard that this pod is leaving.
const DRAIN: Duration = Duration::from_secs(5);

pub(crate) struct Config {
    /// `None` stands for port 8443 of every address.
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) certificate: CertificateSource,
    pub(crate) settings: Settings,
}

/// Where the webhook gets the certificate that it serves.
pub(crate) enum CertificateSource {
    /// A folder with `tls.crt` and `tls.key`, which something else renews.
    Folder(PathBuf),
    /// A CA that the webhook keeps in a Secret and publishes in a MutatingWebhookConfiguration.
    OwnCa { secret: String, webhook_configuration: String, lifetime: Duration },
}

pub(crate) async fn run(config: Config) -> Result<(), BoxError> {
    let termination = server::termination()?;
    let bind = |address| server::Server::bind("--listen", address);
    let server = match config.listen {
        Some(address) => bind(address)?,
        // The first takes IPv4 too, but a kernel may have been built without IPv6.
        None => bind((Ipv6Addr::UNSPECIFIED, PORT).into())
            .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, PORT).into()))?,
    };
    let certificate = Arc::new(Certificate::default());
    let admission = Arc::new(Admission::new(config.settings));

    let renew = async {
        match config.certificate {
            CertificateSource::Folder(folder) => certificate.follow(&folder).await,
            CertificateSource::OwnCa { secret, webhook_configuration, lifetime } => {
                let client = Source::find(None)?.client_config()?.try_into()?;
                let authority = Authority::new(client, secret, webhook_configuration, lifetime);
                Ok(authority.maintain(&certificate).await)
            }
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
