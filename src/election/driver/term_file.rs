//! The files that let the controller's terms survive a restart of the sidecar: `term.json` for a
//! named Lease, and `adopted-HASH.json` for each Lease in automatic mode.

use base64::prelude::*;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::{
    election::machine::StoredTerm,
    k8s::lease::LeaseName,
    support::{
        state_dir::{self, StateDir},
        telemetry::{ErrorChain, LogThrottle},
    },
};

const NAME: &str = "term.json";
const ADOPTED_PREFIX: &str = "adopted-";

/// The contents of an adopted Lease's file.
#[derive(Serialize, Deserialize)]
pub(in crate::election) struct AdoptedTerm {
    pub(in crate::election) lease: LeaseName,
    #[serde(flatten)]
    pub(in crate::election) term: StoredTerm,
}

impl AdoptedTerm {
    pub(in crate::election) fn load_all(
        state_dir: &StateDir,
    ) -> Result<Vec<Self>, state_dir::Error> {
        let mut terms = Vec::new();
        for name in state_dir.file_names()? {
            if name.starts_with(ADOPTED_PREFIX) && name.ends_with(".json") {
                terms.extend(state_dir.load(&name)?);
            }
        }
        Ok(terms)
    }
}

pub(super) struct TermFile {
    state_dir: StateDir,
    /// `None` for a named Lease.
    adopted_lease: Option<LeaseName>,
    /// A term that could not be written.
    unsaved: Option<StoredTerm>,
    failures: LogThrottle,
}

impl TermFile {
    pub(super) fn new(state_dir: StateDir) -> Self {
        Self { state_dir, adopted_lease: None, unsaved: None, failures: LogThrottle::default() }
    }

    pub(super) fn for_adopted(state_dir: StateDir, lease: LeaseName) -> Self {
        Self { adopted_lease: Some(lease), ..Self::new(state_dir) }
    }

    pub(super) fn load(&self) -> Result<Option<StoredTerm>, state_dir::Error> {
        self.state_dir.load(&self.name())
    }

    pub(super) fn remove(&self) {
        if let Err(error) = self.state_dir.remove(&self.name()) {
            let error = ErrorChain(&error).to_string();
            warn!(error, "after a restart, the sidecar will wait out a term that is over");
        }
    }

    fn name(&self) -> String {
        let Some(lease) = &self.adopted_lease else { return NAME.to_owned() };
        // A Lease's own name may be too long for a file.
        let digest = ring::digest::digest(&ring::digest::SHA256, lease.to_string().as_bytes());
        format!("{ADOPTED_PREFIX}{}.json", BASE64_URL_SAFE_NO_PAD.encode(digest))
    }

    pub(super) fn save(&mut self, term: StoredTerm) {
        self.unsaved = None;
        let saved = match self.adopted_lease.clone() {
            Some(lease) => {
                self.state_dir.save(&self.name(), &AdoptedTerm { lease, term: term.clone() })
            }
            None => self.state_dir.save(NAME, &term),
        };
        let Err(error) = saved else { return };
        self.unsaved = Some(term);
        if self.failures.count_if_due().is_some() {
            let error = ErrorChain(&error).to_string();
            warn!(
                error,
                "the controller's term will not survive a restart of the sidecar, or an outage"
            );
        }
    }

    pub(super) fn is_saved(&self) -> bool {
        self.unsaved.is_none()
    }

    pub(super) fn retry_failed_save(&mut self) {
        if let Some(term) = self.unsaved.take() {
            self.save(term);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_written_byte_for_byte() {
        const FORMAT_1: &str = r#"{"version":1,"tenure":{"uid":"u","term":{"holder":"a","transitions":3,"acquired":7}},"declaredSeconds":15,"ended":false}"#;
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(NAME);
        let mut file = TermFile::new(StateDir::open(folder.path().to_owned()).unwrap());

        std::fs::write(&path, FORMAT_1).unwrap();
        let stored = file.load().unwrap().unwrap();
        assert_eq!(stored.term.acquisition.holder, "a");
        std::fs::remove_file(&path).unwrap();
        file.save(stored);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), FORMAT_1);
    }
}
