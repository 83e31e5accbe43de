//! Makes one connection to the apiserver.

use std::{io, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use http::Uri;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use super::{
    Identity,
    endpoint::{Endpoint, Io, host, port},
    trust::Tls,
};
use crate::{BoxError, gate::OpenPeriod, support::telemetry::ErrorChain};

/// The kernel waits a second and more before it repeats a lost SYN; we send a new one sooner.
const SYN_INTERVAL: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// How a connection's socket treats data that it has not yet delivered.
#[derive(Clone, Debug, Default)]
pub(crate) struct SocketPolicy {
    /// Data is dropped when the socket closes, or goes unacknowledged for this long.
    pub(crate) retransmit_limit: Option<Duration>,
    /// The socket is reset when this period closes.
    pub(crate) period: Option<OpenPeriod>,
}

/// Nothing was sent. Cloned to everybody who waited for the same connection.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot reach the apiserver: {message}")]
pub(crate) struct DialError {
    message: String,
    /// A server answered, but we could not agree on TLS.
    pub(crate) answered: bool,
}

impl From<BoxError> for DialError {
    fn from(error: BoxError) -> Self {
        let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        let answered = inner.is_some_and(|inner| inner.is::<rustls::Error>());
        Self { message: ErrorChain(&*error).to_string(), answered }
    }
}

impl Endpoint {
    pub(super) async fn dial(
        &self,
        tls: &Tls,
        identity: Identity,
        protocols: &[&[u8]],
        policy: &SocketPolicy,
    ) -> Result<TlsStream<Box<dyn Io>>, DialError> {
        let dial = async {
            let socket = tcp(self.first_hop()).await?;
            self.handshake(policy.apply(socket)?, tls, identity, protocols).await
        };
        // Boxed, or every request's future would be as large as a handshake.
        let outcome = Box::pin(tokio::time::timeout(DIAL_TIMEOUT, dial)).await;
        Ok(outcome.unwrap_or_else(|_| Err("the handshake timed out".into()))?)
    }
}

impl SocketPolicy {
    fn apply(&self, socket: TcpStream) -> io::Result<Box<dyn Io>> {
        // For tunnels and HTTP/1.1, which have no pings.
        let second = Duration::from_secs(1);
        let probes =
            TcpKeepalive::new().with_time(3 * second).with_interval(second).with_retries(4);
        SockRef::from(&socket).set_tcp_keepalive(&probes)?;
        if self.retransmit_limit.is_some() {
            socket.set_zero_linger()?;
            #[cfg(target_os = "linux")]
            SockRef::from(&socket).set_tcp_user_timeout(self.retransmit_limit)?;
        }
        Ok(match &self.period {
            Some(period) => Box::new(period.attach(socket)?),
            None => Box::new(socket),
        })
    }
}

/// Connects to `url`'s host, trying its addresses in turn without waiting for the slow ones.
pub(crate) async fn tcp(url: &Uri) -> io::Result<TcpStream> {
    let addresses: Vec<_> = tokio::net::lookup_host((host(url), port(url))).await?.collect();
    let (mut pending, mut failures) = (FuturesUnordered::new(), 0);
    let race = async {
        for address in addresses.iter().cycle() {
            pending.push(TcpStream::connect(address));
            match tokio::time::timeout(SYN_INTERVAL, pending.next()).await {
                Ok(Some(Ok(socket))) => return socket.set_nodelay(true).map(|()| socket),
                Ok(Some(Err(error))) if failures + 1 >= addresses.len() => return Err(error),
                Ok(_) => failures += 1,
                Err(_still_pending) => {}
            }
        }
        Err(io::Error::other("its name has no address"))
    };
    tokio::time::timeout(CONNECT_TIMEOUT, race).await?
}
