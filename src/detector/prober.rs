//! Sends one probe, on a new connection.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use bytes::Bytes;
use http::{Request, header::HOST};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout_at},
};
use tracing::debug;

use super::machine::{Probe, ProbeOutcome};
use crate::{
    BoxError,
    nodes::probe::{Answer, PATH},
};

/// The least that hyper allows for a response's head. An answer's body is far smaller still.
const MAX_ANSWER_BYTES: usize = 8192;

pub(super) async fn send(probe: &Probe, port: u16, limit: Duration) -> ProbeOutcome {
    let deadline = Instant::now() + limit;
    let address = SocketAddr::new(probe.address, port);
    let result = match timeout_at(deadline, TcpStream::connect(address)).await {
        Err(_elapsed) => return ProbeOutcome::Silent,
        // A router says this when the machine no longer answers ARP.
        Ok(Err(error)) if error.kind() == ErrorKind::HostUnreachable => {
            return ProbeOutcome::Silent;
        }
        Ok(Err(error)) => Err(error.into()),
        // Boxed, so that thousands of probes that wait for a connection take little memory.
        Ok(Ok(socket)) => match timeout_at(deadline, Box::pin(ask(socket, address, probe))).await {
            Ok(result) => result,
            Err(elapsed) => Err(elapsed.into()),
        },
    };
    match result {
        Ok(answer) => ProbeOutcome::of_answer(answer, probe),
        Err(error) => {
            debug!(node = &*probe.node.name, %address, %error, "a probe failed");
            ProbeOutcome::Failed
        }
    }
}

async fn ask(socket: TcpStream, address: SocketAddr, probe: &Probe) -> Result<Answer, BoxError> {
    // Closing with a reset leaves no entry in TIME_WAIT, of which there would be thousands.
    socket.set_zero_linger()?;
    let uri = match probe.echo {
        Some(echo) => format!("{PATH}?{}", echo.to_query()),
        None => PATH.to_owned(),
    };
    let request = Request::get(uri).header(HOST, address.to_string()).body(Empty::<Bytes>::new())?;
    let mut http = http1::Builder::new();
    http.max_buf_size(MAX_ANSWER_BYTES);
    let (mut sender, connection) = http.handshake(TokioIo::new(socket)).await?;
    // The connection ends when this has ended, and has thereby dropped `sender`.
    let exchange = async move {
        let response = sender.send_request(request).await?;
        let body = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await?;
        Ok(serde_json::from_slice(&body.to_bytes())?)
    };
    let (answer, _closed) = tokio::join!(exchange, connection);
    answer
}
