//! The form of the renewals and releases that the sidecar makes by itself, for a controller.
//!
//! They use the controller's verb, because its Role may grant no other. They use its field manager,
//! because its next apply would conflict with any other.

use http::{Method, StatusCode};
use serde_json::Value;

use super::record::Request;
use crate::k8s::lease::{self, Change, Write, WriteOptions};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct OwnWrites {
    /// The controller's last claim or renewal.
    last: Option<Write>,
    uses_patch: bool,
    /// A Lease whose metadata the controller wrote, but the apiserver has not stored yet.
    unsent_metadata: Option<Value>,
    /// The request in flight carries `unsent_metadata` as it is now.
    is_metadata_in_flight: bool,
}

impl OwnWrites {
    pub(super) fn follow(&mut self, write: &Write) {
        self.uses_patch = write.change.method() == Method::PATCH;
        self.last = Some(write.clone());
    }

    /// Has the next write carry the metadata of `lease`.
    pub(super) fn send_metadata_later(&mut self, lease: &Value) {
        self.unsent_metadata = Some(lease.clone());
        self.is_metadata_in_flight = false;
    }

    pub(super) fn has_unsent_metadata(&self) -> bool {
        self.unsent_metadata.is_some()
    }

    pub(super) fn forget_unsent_metadata(&mut self) {
        self.unsent_metadata = None;
    }

    /// The form for `request`, or `None` if it needs no special one.
    pub(super) fn form_of(&mut self, request: &Request) -> Option<Write> {
        let last = self.last.as_ref()?;
        let mut options = WriteOptions { force: false, ..last.options.clone() };
        let change = match (request, &last.change) {
            (Request::Create(_) | Request::Update(_), Change::Apply(_)) => {
                options.force = true;
                last.change.clone()
            }
            (Request::Update(record), _) => {
                let mut wanted = Value::clone(&record.document);
                if let Some(unsent) = &self.unsent_metadata {
                    lease::copy_metadata(unsent, &mut wanted);
                }
                if self.uses_patch {
                    Change::JsonPatch(json_patch::diff(&record.document, &wanted))
                } else {
                    Change::Update(wanted)
                }
            }
            _ => return None,
        };
        self.is_metadata_in_flight = true;
        Some(Write { change, options })
    }

    /// `status` answers a request whose form came from [`Self::form_of`].
    pub(super) fn note_status(&mut self, status: StatusCode) {
        // A controller that has only created the Lease has not shown us its verb yet.
        if status == StatusCode::FORBIDDEN {
            self.uses_patch = !self.uses_patch;
        }
        // Invalid metadata is dropped, or no renewal would ever succeed again.
        let is_invalid =
            [StatusCode::BAD_REQUEST, StatusCode::UNPROCESSABLE_ENTITY].contains(&status);
        if self.is_metadata_in_flight && (status.is_success() || is_invalid) {
            self.unsent_metadata = None;
        }
    }
}
