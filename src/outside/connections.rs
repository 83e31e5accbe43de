//! Picks out of a namespace's sockets the connections that could be calls to the outside. There is no
//! I/O here, and nothing here knows which process is the controller.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::SocketAddr,
};

use super::{
    PodLayout,
    owners::Owner,
    sock_diag::{End, TcpSocket, TcpState, UnixConnection},
};

/// The Unix sockets through which a Linux program looks names up, or writes its log.
const NAME_AND_LOG_SERVICES: [&str; 5] = [
    "/run/nscd/",
    "/var/run/nscd/",
    "/run/systemd/journal/",
    "/run/systemd/resolve/",
    "/run/systemd/userdb/",
];

/// A connection that was begun in this namespace, by anybody but the sidecar and to anything else.
#[derive(Clone, Debug)]
pub(super) struct Connection {
    pub(super) address: Address,
    /// `None` if it was closed before any list of sockets showed it.
    pub(super) client: Option<End>,
    /// The socket that it leads to, if that is in this namespace.
    pub(super) server_inode: Option<u32>,
    /// That socket's owner, unless it is a Unix socket, whose user does not identify a container.
    pub(super) server_owner: Option<Owner>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Address {
    Tcp(SocketAddr),
    Unix(String),
}

/// What the sidecar knows of its own connections to the apiserver.
pub(super) trait OwnDials {
    fn has_made(&self, cookie: u64) -> bool;
    /// The port of `address` is 0 if it is not known.
    fn is_apiserver(&self, address: SocketAddr) -> bool;
}

/// The result of one look at the sockets.
#[derive(Debug, Default)]
pub(super) struct Sorted {
    /// The sockets that are connected to the sidecar's proxy.
    pub(super) clients: Vec<End>,
    pub(super) others: Vec<Connection>,
}

pub(super) struct Sorter {
    proxy: SocketAddr,
    admin_port: u16,
    /// `None` unless the sidecar was injected.
    pod: Option<PodLayout>,
    /// Connections to these are lookups. One to any other DNS server may update a record.
    name_servers: Vec<SocketAddr>,
    /// By port. They are kept after they close, since the connections that they accepted may remain.
    listeners: HashMap<u16, End>,
    /// By cookie: the sockets that have been listed, and for each whether it is the sidecar's.
    listed: HashMap<u64, bool>,
}

impl Sorter {
    /// The closing of an `earlier` socket is no news, since its connection was made before we began.
    pub(super) fn new(
        proxy: SocketAddr,
        admin_port: u16,
        pod: Option<PodLayout>,
        name_servers: Vec<SocketAddr>,
        earlier: &[TcpSocket],
    ) -> Self {
        let listed = earlier.iter().map(|socket| (socket.cookie, false)).collect();
        Self { proxy, admin_port, pod, name_servers, listeners: HashMap::new(), listed }
    }

    /// `closed` must have been collected before `open` was listed.
    pub(super) fn sort(
        &mut self,
        closed: &[TcpSocket],
        open: &[TcpSocket],
        unix: Vec<UnixConnection>,
        own: &impl OwnDials,
    ) -> Sorted {
        for socket in open {
            if let TcpState::Listening(end) = socket.state {
                self.listeners.insert(socket.local.port(), end);
            }
        }
        let mut sorted = Sorted::default();
        for socket in open {
            let TcpState::Open(end) = socket.state else { continue };
            let is_own =
                *self.listed.entry(socket.cookie).or_insert_with(|| own.has_made(socket.cookie));
            if socket.remote == self.proxy {
                sorted.clients.push(end);
            } else if !is_own && self.leads_elsewhere(socket) {
                sorted.others.push(self.connection(socket, Some(end)));
            }
        }
        for socket in closed {
            let was_listed = self.listed.remove(&socket.cookie).is_some();
            if !was_listed && self.leads_elsewhere(socket) && !self.has_other_cause(socket, own) {
                sorted.others.push(self.connection(socket, None));
            }
        }
        sorted.others.extend(unix.into_iter().filter_map(|unix| self.unix_connection(unix)));
        sorted
    }

    /// Call this after each [`Self::sort`] if closed sockets are not announced.
    pub(super) fn forget_all_but(&mut self, open: &[TcpSocket]) {
        let cookies: HashSet<u64> = open.iter().map(|socket| socket.cookie).collect();
        self.listed.retain(|cookie, _| cookies.contains(cookie));
    }

    fn leads_elsewhere(&self, socket: &TcpSocket) -> bool {
        let was_never_connected = socket.remote.ip().is_unspecified();
        let has_come_in = self.listeners.contains_key(&socket.local.port());
        let is_to_sidecar = is_local(socket) && self.is_sidecar_port(socket.remote.port());
        let is_lookup = self.name_servers.contains(&socket.remote);
        !was_never_connected && !has_come_in && !is_to_sidecar && !is_lookup
    }

    fn is_sidecar_port(&self, port: u16) -> bool {
        let is_others =
            self.pod.as_ref().is_some_and(|pod| pod.other_sidecar_ports.contains(&port));
        is_others || [self.proxy.port(), self.admin_port].contains(&port)
    }

    /// Whether a socket whose owner we never saw is explained by the sidecar, a probe or another proxy.
    fn has_other_cause(&self, socket: &TcpSocket, own: &impl OwnDials) -> bool {
        let is_unanswered = socket.state == TcpState::Closed { was_established: false };
        // A connection that its owner has aborted looks unanswered too, but has lost its port.
        let has_failed = is_unanswered && socket.remote.port() != 0;
        let has_other_proxy = self.pod.as_ref().is_some_and(PodLayout::has_other_proxy);
        own.has_made(socket.cookie)
            || (is_unanswered && is_local(socket))
            || (has_other_proxy && (has_failed || own.is_apiserver(socket.remote)))
    }

    fn connection(&self, socket: &TcpSocket, client: Option<End>) -> Connection {
        let server = self.listeners.get(&socket.remote.port()).filter(|_| is_local(socket));
        Connection {
            address: Address::Tcp(socket.remote),
            client,
            server_inode: server.map(|server| server.inode),
            server_owner: server.map(|server| server.owner),
        }
    }

    /// The kernel gives only the user of a Unix socket, which containers often share. So a path is left
    /// out if the controller has no volume on which it could be.
    fn unix_connection(&self, unix: UnixConnection) -> Option<Connection> {
        let UnixConnection { name, client, server_inode } = unix;
        let is_path = !name.starts_with('@');
        let is_out_of_reach = is_path && self.pod.as_ref().is_some_and(|pod| !pod.shares_volume);
        if is_out_of_reach || NAME_AND_LOG_SERVICES.iter().any(|folder| name.starts_with(folder)) {
            return None;
        }
        Some(Connection {
            address: Address::Unix(name),
            client: Some(client),
            server_inode: Some(server_inode),
            server_owner: None,
        })
    }
}

fn is_local(socket: &TcpSocket) -> bool {
    socket.remote.ip().is_loopback() || socket.remote.ip() == socket.local.ip()
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) if address.port() == 0 => write!(f, "{}", address.ip()),
            Self::Tcp(address) => write!(f, "{address}"),
            Self::Unix(name) => write!(f, "the Unix socket {name:?}"),
        }
    }
}
