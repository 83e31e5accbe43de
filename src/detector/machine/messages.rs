//! What the machine asks the driver to do, and what it is told in return.

use std::{net::IpAddr, sync::Arc};

use serde_json::Value;
use strum::{EnumIter, IntoStaticStr};

use crate::{
    nodes::{
        objects::Name,
        probe::{Answer, Echo},
    },
    support::clock::Instant,
};

#[derive(Clone, Debug)]
pub(crate) struct NodeIdentity {
    pub(crate) name: Name,
    pub(super) uid: Arc<str>,
}

#[derive(Debug)]
pub(crate) enum Action {
    Probe(Probe),
    /// Read the node's Lease from the apiserver, and not from a cache.
    ReadLease(NodeIdentity),
}

#[derive(Clone, Debug)]
pub(crate) struct Probe {
    pub(crate) node: NodeIdentity,
    pub(crate) address: IpAddr,
    pub(crate) echo: Option<Echo>,
    pub(super) sent_at: Instant,
}

#[derive(Debug, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum ProbeOutcome {
    Answered(Answer),
    /// The address now belongs to another node, or the proxy has a wrong `--node-name`.
    OtherNode,
    /// Nothing came back from the node's address, not even a refusal.
    Silent,
    /// Any other failure. The machine may well be running.
    Failed,
}

impl ProbeOutcome {
    pub(crate) fn of_answer(answer: Answer, probe: &Probe) -> Self {
        if answer.node == *probe.node.name { Self::Answered(answer) } else { Self::OtherNode }
    }
}

#[derive(Debug)]
pub(crate) struct Verdict {
    pub(crate) cause: Cause,
    /// A JSON patch of the node's status.
    pub(crate) patch: Value,
}

/// Why a node is marked. The name is the `reason` of its Ready condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
pub(crate) enum Cause {
    /// The quick verdict.
    NodeSilent,
    GracePeriodExpired,
}

impl Cause {
    pub(super) fn message(self) -> &'static str {
        match self {
            Self::NodeSilent => "The node stopped answering probes, and sent no heartbeat.",
            Self::GracePeriodExpired => {
                "The kubelet has not been alive and able to reach the apiserver for the grace period."
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum NodeState {
    /// Its last answer said that its heartbeats are absorbed.
    Absorbing,
    /// It answers probes, and its heartbeats are not absorbed.
    Answering,
    /// Its last probe failed, so only heartbeats can show that it is alive.
    NotAnswering,
    /// It is never marked, because it has not been seen to give regular signs of life.
    Unjudged,
    /// Its Ready condition is Unknown.
    Unknown,
}
