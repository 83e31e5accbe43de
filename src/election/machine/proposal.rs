//! What a controller's write to its Lease means for the election.

use serde_json::Value;

use super::record::LeaseRecord;
use crate::k8s::{
    lease::{Change, Write},
    status::Failure,
};

/// The Lease that a write asks for.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Proposal {
    pub(super) intent: Intent,
    pub(super) record: LeaseRecord,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Intent {
    /// It names a holder that does not lead. The Lease must be claimable.
    Claim,
    /// It names the leading controller.
    Renewal,
    /// It removes the leading controller, or deletes its Lease.
    Release,
    /// It names no holder, and the controller does not lead. The Lease must be claimable.
    Clear,
    /// It leaves the spec as it is, and the controller does not lead.
    EditMetadata,
}

impl Proposal {
    /// `current` is the Lease as the controller sees it, and `leader` the identity that it leads under.
    pub(super) fn new(
        write: &Write,
        current: Option<&Value>,
        leader: Option<&str>,
    ) -> Result<Self, Failure> {
        let wanted = write.outcome(current)?;
        let record = LeaseRecord::decode(&wanted).map_err(Failure::invalid)?;
        if record.coordinated {
            return Err(Failure::bad_request("coordinated leader election is not supported"));
        }
        if wanted["spec"]["leaseDurationSeconds"].as_i64().is_some_and(|seconds| seconds <= 0) {
            return Err(Failure::invalid("spec.leaseDurationSeconds must be greater than 0"));
        }
        let keeps_spec = current.is_some_and(|current| current["spec"] == wanted["spec"]);
        let intent = match (record.holder(), leader) {
            (Some(holder), Some(leader)) if holder == leader => Intent::Renewal,
            (None, Some(_)) => Intent::Release,
            (_, None) if keeps_spec && !is_delete(write) => Intent::EditMetadata,
            (None, None) => Intent::Clear,
            (Some(_), _) => Intent::Claim,
        };
        // Some electors renew with a patch that sets only the time, whoever holds the Lease by now.
        if intent == Intent::Claim && !names_holder(write, current) {
            return Err(Failure::conflict("the Lease has another holder"));
        }
        Ok(Self { intent, record })
    }

    /// The whole Lease that the write asks for.
    pub(super) fn wanted(&self) -> &Value {
        &self.record.document
    }
}

/// Whether `write` itself sets the holder, and does not merely leave it in place.
fn names_holder(write: &Write, current: Option<&Value>) -> bool {
    let Some(mut without_holder) = current.cloned() else { return true };
    without_holder["spec"]["holderIdentity"] = "".into();
    let outcome = write.outcome(Some(&without_holder));
    !outcome.is_ok_and(|lease| lease["spec"]["holderIdentity"] == "")
}

pub(super) fn is_delete(write: &Write) -> bool {
    matches!(write.change, Change::Delete(_))
}
