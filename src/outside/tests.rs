//! Which sockets of a pod count as the controller's calls to the outside.

use std::net::SocketAddr;

use super::{
    PodLayout,
    connections::{OwnDials, Sorter},
    owners::{Owner, Owners},
    sock_diag::{End, TcpSocket, TcpState, UnixConnection},
    watcher::name_servers,
};

const PROXY: &str = "127.0.0.1:16443";
const APISERVER: &str = "10.96.0.1:443";
const CLOUD: &str = "192.0.2.7:443";
const NAME_SERVER: &str = "10.96.0.10:53";
const OWN_COOKIE: u64 = 1;
const SIDECAR: Owner = container(10);
const CONTROLLER: Owner = container(11);
const NEIGHBOUR: Owner = container(12);

/// All containers have the same user.
const fn container(cgroup: u64) -> Owner {
    Owner { cgroup: Some(cgroup), uid: Some(1000) }
}

struct Dials;

impl OwnDials for Dials {
    fn has_made(&self, cookie: u64) -> bool {
        cookie == OWN_COOKIE
    }

    fn is_apiserver(&self, address: SocketAddr) -> bool {
        address.to_string() == APISERVER
    }
}

struct Pod {
    sorter: Sorter,
    owners: Owners,
}

impl Pod {
    fn new(layout: PodLayout) -> Self {
        let name_servers = vec![NAME_SERVER.parse().unwrap()];
        let sorter = Sorter::new(PROXY.parse().unwrap(), 16444, Some(layout), name_servers, &[]);
        Self { sorter, owners: Owners::new(SIDECAR) }
    }

    fn plain() -> Self {
        Self::new(PodLayout::default())
    }

    fn look(&mut self, sockets: &[TcpSocket], unix: &[UnixConnection]) -> Option<String> {
        let (closed, open): (Vec<TcpSocket>, Vec<TcpSocket>) =
            sockets.iter().partition(|socket| matches!(socket.state, TcpState::Closed { .. }));
        let sorted = self.sorter.sort(&closed, &open, unix.to_vec(), &Dials);
        let clients: Vec<_> = sorted.clients.iter().map(|client| client.owner).collect();
        self.owners.find(&clients, &sorted.others).map(|finding| finding.to_string())
    }

    /// The controller is connected to the sidecar too.
    fn sees(&mut self, sockets: &[TcpSocket]) -> Option<String> {
        self.look(&[sockets, &[open(CONTROLLER, PROXY)]].concat(), &[])
    }
}

fn socket(local: &str, remote: &str, state: TcpState) -> TcpSocket {
    let (local, remote) = (local.parse().unwrap(), remote.parse().unwrap());
    TcpSocket { cookie: fastrand::u64(OWN_COOKIE + 1..), local, remote, state }
}

fn open(owner: Owner, remote: &str) -> TcpSocket {
    socket("10.0.0.2:40000", remote, TcpState::Open(End { inode: 1, owner }))
}

fn listener(owner: Owner, port: u16) -> TcpSocket {
    socket(&format!("0.0.0.0:{port}"), "0.0.0.0:0", TcpState::Listening(End { inode: 2, owner }))
}

fn short(remote: &str) -> TcpSocket {
    socket("10.0.0.2:40000", remote, TcpState::Closed { was_established: true })
}

fn unanswered(remote: &str) -> TcpSocket {
    TcpSocket { state: TcpState::Closed { was_established: false }, ..short(remote) }
}

#[test]
fn a_connection_of_the_controllers_counts_and_a_neighbours_does_not() {
    let mut pod = Pod::plain();
    let kept = open(NEIGHBOUR, CLOUD);
    assert_eq!(pod.sees(&[kept]), None);
    assert_eq!(pod.sees(&[TcpSocket { cookie: kept.cookie, ..short(CLOUD) }]), None);
    let found = pod.sees(&[open(CONTROLLER, CLOUD)]);
    assert_eq!(found.unwrap(), "the controller connects to 192.0.2.7:443");
    assert!(Pod::plain().sees(&[open(CONTROLLER, APISERVER)]).is_some());
}

#[test]
fn a_connection_from_before_the_controller_reached_the_sidecar_counts() {
    let mut pod = Pod::plain();
    assert_eq!(pod.look(&[open(CONTROLLER, CLOUD)], &[]), None);
    assert!(pod.sees(&[]).is_some());
}

#[test]
fn a_connection_that_was_too_short_to_show_its_owner_counts() {
    let aborted = unanswered("192.0.2.7:0");
    for (socket, address) in
        [(short(CLOUD), CLOUD), (unanswered(CLOUD), CLOUD), (aborted, "192.0.2.7")]
    {
        let found = Pod::plain().sees(&[socket]);
        assert_eq!(found.unwrap(), format!("a process in the pod connects to {address}"));
    }
    assert!(Pod::plain().sees(&[short(APISERVER)]).is_some());
    assert!(Pod::plain().sees(&[listener(NEIGHBOUR, 5432), short("127.0.0.1:5432")]).is_some());
}

#[test]
fn probes_lookups_and_the_sidecars_own_dials_do_not_count() {
    let sockets = [
        listener(CONTROLLER, 8081),
        socket("10.0.0.2:8081", "10.0.0.1:50000", TcpState::Closed { was_established: true }),
        short("127.0.0.1:8081"),
        open(CONTROLLER, "10.0.0.2:8081"),
        unanswered("127.0.0.1:9000"),
        short(PROXY),
        short("127.0.0.1:16444"),
        short(NAME_SERVER),
        unanswered("0.0.0.0:0"),
        TcpSocket { cookie: OWN_COOKIE, ..short(APISERVER) },
    ];
    let mut pod = Pod::plain();
    assert_eq!(pod.look(&sockets, &[]), None);
    assert_eq!(pod.sees(&[]), None);
}

#[test]
fn a_connection_to_another_dns_server_than_the_pods_counts() {
    assert!(Pod::plain().sees(&[open(CONTROLLER, "192.0.2.7:53")]).is_some());
    assert!(Pod::plain().sees(&[short("192.0.2.7:53")]).is_some());
    assert_eq!(Pod::plain().sees(&[open(CONTROLLER, NAME_SERVER)]), None);
}

#[test]
fn the_pods_dns_servers_are_those_of_resolv_conf() {
    let servers = |file: &str| {
        Vec::from_iter(name_servers(file.as_bytes()).iter().map(SocketAddr::to_string))
    };
    let file = "# A comment\nsearch svc.cluster.local\nnameserver 10.96.0.10\r\n\
                options ndots:5 unknown\nnameserver no-address\nnameserver fd00::a";
    assert_eq!(servers(file), [NAME_SERVER, "[fd00::a]:53"]);
    assert_eq!(servers(""), ["127.0.0.1:53", "[::1]:53"]);
}

#[test]
fn another_proxys_way_to_the_apiserver_does_not_count() {
    let mesh = PodLayout { has_mesh: true, ..PodLayout::default() };
    let two_sidecars = PodLayout { other_sidecar_ports: vec![16446], ..PodLayout::default() };
    assert_eq!(Pod::new(two_sidecars.clone()).sees(&[short("127.0.0.1:16446")]), None);
    for layout in [mesh, two_sidecars] {
        let mut pod = Pod::new(layout);
        assert_eq!(pod.sees(&[short(APISERVER), unanswered("10.0.0.9:6443")]), None);
        assert!(pod.sees(&[unanswered("192.0.2.7:0")]).is_some());
    }
}

#[test]
fn where_all_containers_have_one_cgroup_the_user_decides() {
    let user = |uid| Owner { uid: Some(uid), ..SIDECAR };
    let mut pod = Pod::plain();
    let own = TcpSocket { cookie: OWN_COOKIE, ..open(user(1000), APISERVER) };
    assert_eq!(pod.look(&[own, open(user(1000), PROXY), open(user(1337), CLOUD)], &[]), None);
    assert!(pod.look(&[open(user(1000), CLOUD)], &[]).is_some());

    let helper_as_root = Owner { uid: Some(0), ..CONTROLLER };
    assert!(Pod::plain().sees(&[open(helper_as_root, CLOUD)]).is_some());
}

#[test]
fn a_unix_socket_counts_if_the_controllers_user_connects_to_it_and_could_reach_it() {
    let counts = |name: &str, uid, shares_volume| {
        let client = End { inode: 3, owner: Owner { cgroup: None, uid } };
        let unix = [UnixConnection { name: name.to_owned(), client, server_inode: 4 }];
        let mut pod = Pod::new(PodLayout { shares_volume, ..PodLayout::default() });
        pod.look(&[open(CONTROLLER, PROXY)], &unix).is_some()
    };
    assert!(counts("/csi/csi.sock", Some(1000), true));
    assert!(counts("/csi/csi.sock", None, true));
    assert!(counts("@agent", Some(1000), false));
    assert!(!counts("/csi/csi.sock", Some(1337), true));
    assert!(!counts("/csi/csi.sock", Some(1000), false));
    assert!(!counts("/run/systemd/journal/stdout", Some(1000), true));
}
