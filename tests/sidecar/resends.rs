//! A write is sent again if the server says that it did not process it, and in no other case.
//! A real apiserver cannot be made to fail a chosen request, so a relay before it does that.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use bytes::Bytes;
use h2::{Reason, RecvStream, server::SendResponse};
use http::{Request, Response};
use lab::{
    Fixture, Sidecar,
    http::{Api, Reply},
    mock,
};
use serde_json::json;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

/// What the relay does once it has read the whole of a write.
#[derive(Clone, Copy, Debug)]
enum Failure {
    Reset(Reason),
    /// Closes the connection with a GOAWAY whose last stream is the write's.
    GoAway(Reason),
    /// Sends the head and the first byte of an answer, and then a reset.
    BreakAnswer,
}

#[derive(Default)]
struct Script {
    failures: VecDeque<Failure>,
    /// The body of each write to a ConfigMap that arrived.
    writes: Vec<Bytes>,
}

struct Relay {
    script: Arc<Mutex<Script>>,
    _task: AbortOnDropHandle<()>,
}

impl Relay {
    /// Returns a relay, and a leading sidecar that goes through it.
    async fn with_leader(fixture: &Fixture<'_>) -> (Self, Sidecar) {
        let pem = fixture.cluster.ca.issue("relay", None, &["127.0.0.1"]);
        let tls = mock::tls_acceptor(&pem, "h2");
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let script = Arc::<Mutex<Script>>::default();
        let apiserver = fixture.api.with_token(None);
        let shared = script.clone();
        let task = tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, tls.clone(), apiserver.clone(), shared.clone()));
            }
        });
        let kubeconfig = fixture.cluster.kubeconfig(&fixture.cluster.admin(), address);
        let sidecar = fixture.sidecar_with(&kubeconfig, &[]).await;
        sidecar.reaches("leading").await;
        (Self { script, _task: AbortOnDropHandle::new(task) }, sidecar)
    }

    fn plan(&self, failures: &[Failure]) {
        let failures = failures.iter().copied().collect();
        *self.script.lock().unwrap() = Script { failures, writes: Vec::new() };
    }

    fn writes(&self) -> Vec<Bytes> {
        self.script.lock().unwrap().writes.clone()
    }
}

async fn serve(
    socket: tokio::net::TcpStream,
    tls: TlsAcceptor,
    apiserver: Api,
    script: Arc<Mutex<Script>>,
) -> Result<()> {
    socket.set_nodelay(true)?;
    let mut connection = h2::server::handshake(tls.accept(socket).await?).await?;
    let (go_away, mut go_aways) = mpsc::unbounded_channel();
    loop {
        tokio::select! {
            Some(reason) = go_aways.recv() => connection.abrupt_shutdown(reason),
            accepted = connection.accept() => {
                let Some((request, respond)) = accepted.transpose()? else { return Ok(()) };
                tokio::spawn(relay(request, respond, apiserver.clone(), script.clone(), go_away.clone()));
            }
        }
    }
}

async fn relay(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    apiserver: Api,
    script: Arc<Mutex<Script>>,
    go_away: mpsc::UnboundedSender<Reason>,
) -> Result<()> {
    let (mut head, mut chunks) = request.into_parts();
    let mut body = Vec::new();
    while let Some(chunk) = chunks.data().await.transpose()? {
        chunks.flow_control().release_capacity(chunk.len())?;
        body.extend(chunk);
    }
    let body = Bytes::from(body);
    let failure = if head.uri.path().ends_with("/configmaps") {
        let mut script = script.lock().unwrap();
        script.writes.push(body.clone());
        script.failures.pop_front()
    } else {
        None
    };
    match failure {
        Some(Failure::Reset(reason)) => respond.send_reset(reason),
        Some(Failure::GoAway(reason)) => {
            go_away.send(reason)?;
            go_away.closed().await;
        }
        Some(Failure::BreakAnswer) => {
            let mut answer = respond.send_response(Response::new(()), false)?;
            answer.send_data("{".into(), false)?;
            // A reset would discard the frames that have not left yet.
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            answer.send_reset(Reason::INTERNAL_ERROR);
        }
        None => {
            head.uri = head.uri.path_and_query().unwrap().clone().into();
            let reply = Reply::read(apiserver.send(Request::from_parts(head, body)).await?).await?;
            let response = Response::builder().status(reply.status).body(())?;
            respond.send_response(response, false)?.send_data(reply.body, true)?;
        }
    }
    Ok(())
}

const REFUSED: Failure = Failure::Reset(Reason::REFUSED_STREAM);

#[tokio::test]
async fn a_refused_write_is_sent_again_whole() {
    let fixture = Fixture::shared().await;
    let (relay, sidecar) = Relay::with_leader(&fixture).await;
    for (name, api) in [("http2", sidecar.api()), ("http1", sidecar.api().http1())] {
        relay.plan(&[REFUSED; 2]);
        let data: String = std::iter::repeat_with(fastrand::alphanumeric).take(500_000).collect();
        let object = json!({"metadata": {"name": name}, "data": {"a": data}});
        let created = api.post(&fixture.config_maps(), &object).await.ok();
        assert!(created["data"] == object["data"]);
        assert!(relay.writes() == vec![object.to_string(); 3]);
    }
}

#[tokio::test]
async fn a_write_that_the_server_may_have_processed_is_never_sent_again() {
    let fixture = Fixture::shared().await;
    let (relay, sidecar) = Relay::with_leader(&fixture).await;
    for failure in [
        Failure::Reset(Reason::INTERNAL_ERROR),
        Failure::Reset(Reason::CANCEL),
        Failure::GoAway(Reason::NO_ERROR),
        Failure::GoAway(Reason::INTERNAL_ERROR),
        Failure::GoAway(Reason::REFUSED_STREAM),
        Failure::BreakAnswer,
    ] {
        relay.plan(&[failure]);
        let reply = fixture.create(&sidecar.api(), "once").await;
        assert_eq!((reply.status, reply.header("retry-after")), (504, None), "{failure:?}");
        assert_eq!(relay.writes().len(), 1, "{failure:?}");
    }
}

#[tokio::test]
async fn a_read_whose_small_answer_breaks_is_sent_again() {
    let fixture = Fixture::shared().await;
    let (relay, sidecar) = Relay::with_leader(&fixture).await;
    relay.plan(&[Failure::BreakAnswer]);
    assert_eq!(sidecar.api().get(&fixture.config_maps()).await.ok()["kind"], "ConfigMapList");
}

#[tokio::test]
async fn the_client_is_asked_to_resend_a_body_over_3_mib_and_one_that_is_always_refused() {
    let fixture = Fixture::shared().await;
    let (relay, sidecar) = Relay::with_leader(&fixture).await;
    for (size, tries) in [(3 << 20, 1), (10, 8)] {
        relay.plan(&[REFUSED; 20]);
        let reply = sidecar.api().post(&fixture.config_maps(), &json!("x".repeat(size))).await;
        assert_eq!((reply.status, reply.header("retry-after")), (503, Some("1")));
        assert_eq!(relay.writes().len(), tries);
    }
}
