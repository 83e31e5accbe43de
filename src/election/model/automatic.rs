//! What automatic mode adds to a sidecar: the gate of all Leases, and the calls that pass through
//! while the Lease is not adopted. In that time the controller is client-go's own elector.

use std::time::Duration;

use serde_json::json;

use super::{
    client_go::ClientGo,
    vocabulary::{Finding, Violation},
};
use crate::{
    election::machine::{
        CallId, Input, Instruction, Leases, PassingCall, PassingInput, Refusal, Reply, Request,
    },
    gate::{Admission, GateMove, GateStatus, State},
    k8s::lease::{Change, LeaseName, Write, WriteOptions},
    support::clock::Instant,
};

/// The elector makes one call at a time.
const CALL: CallId = CallId(0);

/// It is lost when the sidecar restarts, apart from the controller's elector.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Automatic {
    pub(super) gate: GateStatus,
    pub(super) is_adopted: bool,
    elector: ClientGo,
    in_flight: InFlight,
    /// The gate's term number, and the true term, when a write began to wait for the gate.
    held_write: Option<(u64, u32)>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
enum InFlight {
    Nothing,
    /// The elector's call. `is_unread` says that the sidecar's read before it has failed.
    Call {
        request: Request,
        is_unread: bool,
    },
    /// The sidecar's own read, which the elector's `write` waits for.
    ReadBefore {
        write: Request,
    },
    /// A request whose sender is gone. The model's network carries one request at a time.
    Unawaited,
}

impl Automatic {
    pub(super) fn start(elector: ClientGo, leases: &Leases, now: Instant) -> Self {
        let mut gate = GateStatus::default();
        gate.apply(leases.gate_at_start(now), now);
        Self {
            gate,
            is_adopted: leases.elector(&name()).is_some(),
            elector,
            in_flight: InFlight::Nothing,
            held_write: None,
        }
    }

    pub(super) fn restart(&mut self, leases: &Leases, now: Instant) {
        if !matches!(self.in_flight, InFlight::Nothing | InFlight::Unawaited) {
            self.elector.handle_reply(now, Reply::Unreachable);
        }
        *self = Self::start(self.elector.clone(), leases, now);
    }

    /// From now on `elector` makes the calls. `is_busy` says that a request is on the network. Returns
    /// the input that ends an earlier call, if one is open.
    pub(super) fn pass_through(&mut self, elector: ClientGo, is_busy: bool) -> Input {
        self.is_adopted = false;
        self.elector = elector;
        self.in_flight = if is_busy { InFlight::Unawaited } else { InFlight::Nothing };
        Input::Passing(CALL, PassingInput::Abandoned)
    }

    pub(super) fn next_attempt(&self) -> Option<Instant> {
        self.elector.wake_at().filter(|_| self.in_flight == InFlight::Nothing)
    }

    /// The elector's next call, if it gets through to the sidecar.
    pub(super) fn poll_call(&mut self, now: Instant, is_sidecar_running: bool) -> Option<Input> {
        let request = self.elector.poll_request(now)?;
        if !is_sidecar_running {
            self.elector.handle_reply(now, Reply::Unreachable);
            return None;
        }
        let write = as_write(&request);
        self.in_flight = InFlight::Call { request, is_unread: false };
        let call = PassingCall { lease: name(), write, has_sidecars_credentials: true };
        Some(Input::Passing(CALL, PassingInput::Begin(call.into())))
    }

    /// Does what the proxy does. Returns the request that it sends, if any.
    pub(super) fn follow(
        &mut self,
        instruction: Instruction,
        now: Instant,
        findings: &mut Vec<Finding>,
    ) -> Option<Request> {
        // The elector has had its answer with the reply.
        let InFlight::Call { request, .. } = self.in_flight.clone() else { return None };
        match instruction {
            Instruction::Send { .. } => Some(request),
            Instruction::Read => {
                self.in_flight = InFlight::ReadBefore { write: request };
                Some(Request::Read)
            }
            Instruction::Refuse(Refusal::TooEarly) => {
                findings.push(Finding::TakeoverDelayed);
                self.in_flight = InFlight::Nothing;
                self.elector.handle_reply(now, Reply::Conflict);
                None
            }
            _ => unreachable!(
                "{instruction:?} without a freezer, and with the sidecar's credentials"
            ),
        }
    }

    /// Returns the input for the machine, and whether that must adopt the Lease for it.
    pub(super) fn handle_reply(&mut self, reply: Reply, now: Instant) -> Option<(Input, bool)> {
        let must_adopt = match std::mem::replace(&mut self.in_flight, InFlight::Nothing) {
            InFlight::Call { request, is_unread } => {
                // The model can restart a process in the microsecond of its last renewal. Its next write
                // then leaves `renewTime` as it is, which the sidecar does not take for a win.
                let has_won = request != Request::Read
                    && matches!(&reply, Reply::Found(after) if !self.elector.has_observed(after));
                self.elector.handle_reply(now, reply.clone());
                // After a failed read the controller leads as without a sidecar, until it next renews.
                has_won && !is_unread
            }
            InFlight::ReadBefore { write } => {
                let is_unread = !matches!(reply, Reply::Found(_) | Reply::Missing);
                self.in_flight = InFlight::Call { request: write, is_unread };
                false
            }
            InFlight::Nothing | InFlight::Unawaited => return None,
        };
        Some((Input::Passing(CALL, PassingInput::Reply(Some(reply.into()))), must_adopt))
    }

    /// If its elector leads without an adoption, the `uid` of its Lease.
    pub(super) fn writes_as_stock_under(&self, now: Instant) -> Option<usize> {
        self.elector.writes_under(now).filter(|_| !self.is_adopted)
    }

    pub(super) fn renew_deadline(&self) -> Duration {
        self.elector.renew_deadline()
    }

    /// `true_term` is the term in which the Lease's own gate last opened.
    pub(super) fn move_gate(
        &mut self,
        gate_move: GateMove,
        true_term: Option<u32>,
        now: Instant,
    ) -> Option<Finding> {
        self.gate.apply(gate_move, now);
        self.gate.recovered_at = None;
        if let (State::Recovering, Some(true_term)) = (self.gate.state, true_term) {
            self.held_write.get_or_insert((self.gate.term_number, true_term));
        }
        let (term_number, held_in) = self.held_write.take_if(|_| self.gate.is_open())?;
        let is_same_term = self.gate.holds_lease() && true_term == Some(held_in);
        let is_sent = self.gate.admission(term_number) == Admission::Forward;
        (is_sent && !is_same_term).then_some(Finding::Violation(Violation::HeldWriteCrossedTerms))
    }

    pub(super) fn forget_held_write(&mut self) {
        self.held_write = None;
    }
}

/// It is empty, so that a copy of a state allocates nothing for it.
pub(super) fn name() -> LeaseName {
    LeaseName { namespace: String::new(), name: String::new() }
}

pub(super) fn as_write(request: &Request) -> Option<Write> {
    let change = match request {
        Request::Read | Request::Delete(_) => return None,
        Request::Create(record) => Change::Create(json!({"spec": record.spec()})),
        Request::Update(record) => {
            let metadata = json!({"uid": record.uid, "resourceVersion": record.version});
            Change::Update(json!({"metadata": metadata, "spec": record.spec()}))
        }
    };
    Some(Write { change, options: WriteOptions::default() })
}
