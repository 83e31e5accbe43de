//! The faults, and the network path on which they act.

use std::net::SocketAddr;

use lab::{Cluster, Link, PacketFilter, until};
use tokio::net::TcpStream;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Partition,
    RefusedConnections,
    ApiserverKill,
    EtcdStall,
}

/// The controllers' path to the apiserver. The test's own calls do not take it.
pub(crate) struct Network {
    link: Link,
    packets: PacketFilter,
}

impl Network {
    pub(crate) fn to(cluster: &Cluster) -> Self {
        let link = cluster.link();
        Self { packets: PacketFilter::on(link.address().port()), link }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.link.address()
    }

    /// Holds back all traffic until a fault begins. A change that is written in between stays
    /// unknown to the controllers, even if the fault then stops the apiserver.
    pub(crate) fn hold_traffic(&self) {
        self.link.partition();
    }

    fn refuse(&self) {
        self.packets.refuse_connections();
        self.link.set(lab::Fault::Refuse);
    }
}

impl Fault {
    pub(crate) const ALL: [Self; 4] =
        [Self::Partition, Self::RefusedConnections, Self::ApiserverKill, Self::EtcdStall];

    pub(crate) fn leaves_apiserver_working(self) -> bool {
        matches!(self, Self::Partition | Self::RefusedConnections)
    }

    pub(crate) fn begin(self, cluster: &Cluster, network: &Network) {
        match self {
            Self::Partition => {
                network.packets.partition();
                network.link.heal();
            }
            Self::RefusedConnections => network.refuse(),
            Self::ApiserverKill => {
                network.refuse();
                cluster.apiserver.kill();
            }
            Self::EtcdStall => {
                cluster.etcd.freeze();
                network.link.heal();
            }
        }
    }

    /// Ends the fault, and waits until the apiserver is ready.
    pub(crate) async fn end(self, cluster: &Cluster, network: &Network) {
        match self {
            Self::Partition => assert!(network.packets.dropped_packets() > 0, "none was dropped"),
            Self::RefusedConnections => {
                assert!(network.packets.refused_connections() > 0, "none was refused");
            }
            Self::ApiserverKill => {
                // The controllers must meet the apiserver while it starts, before it is ready.
                cluster.apiserver.restart();
                let listens = async || TcpStream::connect(cluster.address()).await.is_ok();
                until("the apiserver listens", listens).await;
            }
            Self::EtcdStall => cluster.etcd.thaw(),
        }
        network.link.heal();
        network.packets.clear();
        cluster.ready().await;
    }
}
