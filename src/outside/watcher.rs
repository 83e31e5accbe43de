//! The thread that looks at the sockets, and switches recovery off at the first outside connection.

use std::{
    fs, io,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, Thread},
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::sync::watch;
use tracing::warn;

use super::{
    PodLayout, RecoveryStatus,
    connections::{OwnDials, Sorter},
    owners::{Finding, Owners},
    processes::ClientProcesses,
    sock_diag::{SockDiag, TcpSocket, TcpState},
};
use crate::{
    gate::{Gate, State},
    support::{
        state_dir::{self, StateDir},
        telemetry::ErrorChain,
    },
    upstream::Upstream,
};

const FILE: &str = "outside.json";
const DNS_PORT: u16 = 53;
/// The pause between two looks is this many times their processor time, so they take 0.25% of a core.
const USUAL_PAUSE_FACTOR: u32 = 400;
const SHORTEST_USUAL_PAUSE: Duration = Duration::from_millis(50);
/// The same after a new client, and during a recovery if a short connection could be missed.
const URGENT_PAUSE_FACTOR: u32 = 20;
/// A client is identified while it is connected. One that we have missed this often is too quick for us.
const MAX_MISSED_CLIENTS: u32 = 5;
/// How long the kernel may take to announce a socket that we have closed as a test.
const ANNOUNCEMENT_WAIT: Duration = Duration::from_secs(5);

/// The contents of [`FILE`].
#[derive(Serialize, Deserialize)]
struct Stored {
    seen: String,
}

pub(crate) struct Watcher {
    pub(crate) proxy: SocketAddr,
    pub(crate) admin_port: u16,
    /// `None` unless the sidecar was injected.
    pub(crate) pod: Option<PodLayout>,
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) gate: Gate,
    pub(crate) state_dir: StateDir,
    pub(crate) status: watch::Sender<RecoveryStatus>,
    pub(crate) new_clients: Arc<NewClients>,
}

/// How the proxy has the watcher look at a client while that is still connected.
#[derive(Default)]
pub(crate) struct NewClients {
    count: AtomicU32,
    watcher: OnceLock<Thread>,
}

/// Everything that one look at the sockets needs from the earlier ones.
struct Observer {
    sockets: SockDiag,
    /// Only in a pod's own network namespace. On a node, others close sockets all the time.
    closed: Option<mpsc::Receiver<io::Result<TcpSocket>>>,
    sorter: Sorter,
    owners: Owners,
    /// Only outside a pod.
    processes: Option<ClientProcesses>,
}

impl NewClients {
    pub(crate) fn note_one(&self) {
        if let Some(watcher) = self.watcher.get() {
            self.count.fetch_add(1, Relaxed);
            watcher.unpark();
        }
    }
}

impl Watcher {
    /// Every connection that is begun after this returns is watched, or recovery is off.
    pub(crate) fn start(self) -> Result<(), state_dir::Error> {
        if let Some(Stored { seen }) = self.state_dir.load(FILE)? {
            self.switch_off(&seen);
            return Ok(());
        }
        let watcher = Arc::new(self);
        let spawned = Observer::new(&watcher).and_then(|observer| {
            let watcher = watcher.clone();
            spawn("connections", move || watcher.run(observer))
        });
        match spawned {
            Ok(thread) => _ = watcher.new_clients.watcher.set(thread),
            Err(error) => watcher.switch_off_unseeing(&error),
        }
        Ok(())
    }

    fn run(&self, observer: Observer) {
        let seen = match self.wait_for_finding(observer) {
            Ok(finding) => finding.to_string(),
            Err(error) => return self.switch_off_unseeing(&error),
        };
        self.switch_off(&seen);
        if let Err(error) = self.state_dir.save(FILE, &Stored { seen }) {
            let error = ErrorChain(&error).to_string();
            warn!(error, "after a restart, recovery will be on until the next outside connection");
        }
    }

    fn wait_for_finding(&self, mut observer: Observer) -> io::Result<Finding> {
        let can_miss =
            self.pod.as_ref().is_none_or(|pod| !pod.has_own_network || pod.shares_volume);
        let mut average_cost = Duration::ZERO;
        let mut used = processor_time();
        loop {
            let clients_so_far = self.new_clients.count.load(Relaxed);
            if let Some(finding) = observer.look(&self.upstream)? {
                return Ok(finding);
            }
            if clients_so_far > MAX_MISSED_CLIENTS && !observer.knows_controller() {
                return Err(io::Error::other("its own sockets close too quickly to be found"));
            }
            let used_before = std::mem::replace(&mut used, processor_time());
            average_cost = (average_cost * 15 + (used - used_before)) / 16;

            thread::sleep(average_cost * URGENT_PAUSE_FACTOR);
            let is_urgent = can_miss && self.gate.status().state == State::Recovering;
            if !is_urgent {
                thread::park_timeout(SHORTEST_USUAL_PAUSE.max(average_cost * USUAL_PAUSE_FACTOR));
            }
        }
    }

    fn switch_off_unseeing(&self, error: &io::Error) {
        self.switch_off(&format!(
            "the sidecar cannot see what the controller connects to ({error})"
        ));
    }

    fn switch_off(&self, cause: &str) {
        self.status.send_replace(RecoveryStatus::off_because(cause, self.pod.is_some()));
    }
}

/// Recovery must not stay on if the thread panics.
impl Drop for Watcher {
    fn drop(&mut self) {
        let is_on = self.status.borrow().enabled;
        if is_on {
            self.switch_off_unseeing(&io::Error::other("its thread has stopped"));
        }
    }
}

impl Observer {
    fn new(watcher: &Watcher) -> io::Result<Self> {
        let has_own_network = watcher.pod.as_ref().is_some_and(|pod| pod.has_own_network);
        let closed = has_own_network.then(follow_closed_sockets).transpose()?;
        let mut sockets = SockDiag::for_lists()?;
        let earlier = sockets.list_tcp()?;
        let own_listener = earlier.iter().find_map(|socket| match socket.state {
            TcpState::Listening(end) if socket.local == watcher.proxy => Some(end),
            _ => None,
        });
        let own_listener = own_listener.ok_or(io::Error::other("the kernel lists no sockets"))?;
        let pod = watcher.pod.clone();
        // The containers of a pod have the same file.
        let name_servers = name_servers(&fs::read("/etc/resolv.conf").unwrap_or_default());
        Ok(Self {
            sockets,
            closed,
            sorter: Sorter::new(watcher.proxy, watcher.admin_port, pod, name_servers, &earlier),
            owners: Owners::new(own_listener.owner),
            processes: watcher.pod.is_none().then(ClientProcesses::default),
        })
    }

    fn knows_controller(&self) -> bool {
        self.owners.knows_controller()
            || self.processes.as_ref().is_some_and(ClientProcesses::knows_controller)
    }

    fn look(&mut self, upstream: &Upstream) -> io::Result<Option<Finding>> {
        let closed = self.closed.iter().flat_map(mpsc::Receiver::try_iter);
        let closed: Vec<_> = closed.collect::<io::Result<_>>()?;
        let open = self.sockets.list_tcp()?;
        let sorted = self.sorter.sort(&closed, &open, self.sockets.list_unix()?, upstream);
        if self.closed.is_none() {
            self.sorter.forget_all_but(&open);
        }
        let Some(processes) = &mut self.processes else {
            let clients: Vec<_> = sorted.clients.iter().map(|client| client.owner).collect();
            return Ok(self.owners.find(&clients, &sorted.others));
        };
        let hidden_clients = processes.identify(&sorted.clients)?;
        let by_process = processes.find(&sorted)?;
        Ok(by_process.or_else(|| self.owners.find(&hidden_clients, &sorted.others)))
    }
}

impl OwnDials for Upstream {
    fn has_made(&self, cookie: u64) -> bool {
        self.has_dialled_with(cookie)
    }

    fn is_apiserver(&self, address: SocketAddr) -> bool {
        let is_same = |known: &SocketAddr| {
            known.ip() == address.ip() && [0, known.port()].contains(&address.port())
        };
        self.apiserver_addresses().iter().any(is_same)
    }
}

/// If `resolv_conf` names no server, a resolver asks localhost.
pub(super) fn name_servers(resolv_conf: &[u8]) -> Vec<SocketAddr> {
    let (config, _errors) = resolv_conf::Config::parse_with_errors(resolv_conf);
    let servers = config.get_nameservers_or_local().into_iter();
    servers.map(|server| SocketAddr::new(server.into(), DNS_PORT)).collect()
}

/// The kernel has room for only a few hundred announcements, so a thread of their own reads them.
fn follow_closed_sockets() -> io::Result<mpsc::Receiver<io::Result<TcpSocket>>> {
    let mut announcements = SockDiag::for_closed_sockets()?;
    let (sender, receiver) = mpsc::channel();
    let forward = move || while sender.send(announcements.wait_for_closed()).is_ok() {};
    spawn("closed sockets", forward)?;
    // A sandbox's kernel may accept the subscription, and then announce nothing.
    drop(Socket::new(Domain::IPV4, Type::STREAM, None)?);
    let silence = |_| io::Error::other("the kernel announces no closed sockets");
    receiver.recv_timeout(ANNOUNCEMENT_WAIT).map_err(silence)??;
    Ok(receiver)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    Ok(thread::Builder::new().name(name.to_owned()).spawn(work)?.thread().clone())
}

/// How much the calling thread has used.
fn processor_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}
