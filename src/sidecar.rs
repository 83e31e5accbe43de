//! `writegate proxy`: wires the proxy, the gate and the elector together.

pub(crate) mod admin;
pub(crate) mod frontend;
mod leader;
pub(crate) mod options;

use std::{sync::Arc, thread, time::Duration};

use futures::FutureExt;
use prometheus::Registry;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use self::{admin::Admin, frontend::Frontend, leader::LeaderPage, options::Mode};
pub(crate) use self::{
    leader::Leader,
    options::{DEFAULT_ADMIN, Options, check_args},
};
use crate::{
    BoxError,
    election::driver::{Candidate, Elector, VirtualLease},
    gate,
    proxy::{
        Gating, LocalLease, Observer, Proxy, {self},
    },
    support::server,
};

/// Time for the answers to held and cut writes to reach the controller before we exit.
const RESPONSE_FLUSH_TIME: Duration = Duration::from_millis(200);

pub(crate) async fn run(options: Options) -> Result<(), BoxError> {
    let (mode, timings) = options.check()?;
    let termination = server::termination()?;
    let lease = mode.lease().clone();
    let folder = format!("{}_{}", lease.namespace, lease.name);
    let frontend = Frontend::prepare(&options.common, &folder).await?;

    let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let (candidate, local_lease) = match &mode {
        Mode::Lease(_) => (options.candidate(&host_name), None),
        Mode::ControllerLease(_) => {
            let host =
                VirtualLease::new(lease.clone(), timings, host_name, frontend.state_dir.clone())?;
            let (local_lease, calls) = LocalLease::new(lease.clone());
            (Candidate::Controller { host: Box::new(host), calls }, Some(local_lease))
        }
    };
    let expected = local_lease.is_some().then(|| lease.clone());
    let observer = Arc::new(Observer::new(expected, 2 * timings.lease_duration()));

    let (registry, upstream) = (Registry::new(), frontend.upstream.clone());
    let (control, gate) = gate::new();
    let metrics = proxy::Metrics::new(&registry)?;
    let proxy = Proxy::new(proxy::Settings {
        upstream: upstream.clone(),
        local_token: frontend.token().to_owned(),
        gating: Some(Gating::new(gate.clone(), options.policy(lease.clone(), timings), &registry)?),
        local_lease,
        observer: observer.clone(),
        metrics: metrics.clone(),
    });
    let elector = Elector::new(lease.clone(), timings, candidate, upstream, control, &registry)?;
    let page = LeaderPage::new(
        gate.clone(),
        lease,
        timings,
        observer.clone(),
        metrics,
        options.audit,
        &registry,
    )?;

    let serving = frontend.bind(&options.common, proxy, Admin::new(registry, Some(page))?)?;
    if options.audit {
        warn!("{}", leader::AUDIT_WARNING);
    }
    let shutdown = CancellationToken::new();
    let elected = spawn(elector, shutdown.clone())?;
    tokio::spawn(gate.enforce());
    tokio::spawn(async move { observer.warn_if_no_traffic().await });
    tokio::spawn(serving);
    tokio::spawn(termination.map(move |()| shutdown.cancel()));
    let outcome = elected.await.unwrap_or_else(|_| Err("the election has crashed".into()));
    tokio::time::sleep(RESPONSE_FLUSH_TIME).await;
    outcome
}

/// Gives the election a thread of its own, so that no load on the proxy can delay a renewal.
fn spawn(
    elector: Elector,
    shutdown: CancellationToken,
) -> std::io::Result<oneshot::Receiver<Result<(), BoxError>>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("election".to_owned()).spawn(move || {
        let outcome = runtime.block_on(elector.run(shutdown));
        let _ = sender.send(outcome.map_err(Into::into));
    })?;
    Ok(receiver)
}
