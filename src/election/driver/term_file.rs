//! `term.json`, which lets the controller's term survive a restart of the sidecar.

use tracing::warn;

use crate::{
    election::machine::StoredTerm,
    support::{
        state_dir::{self, StateDir},
        telemetry::{ErrorChain, LogThrottle},
    },
};

const NAME: &str = "term.json";

pub(super) struct TermFile {
    state_dir: StateDir,
    /// A term that could not be written.
    unsaved: Option<StoredTerm>,
    failures: LogThrottle,
}

impl TermFile {
    pub(super) fn new(state_dir: StateDir) -> Self {
        Self { state_dir, unsaved: None, failures: LogThrottle::default() }
    }

    pub(super) fn load(&self) -> Result<Option<StoredTerm>, state_dir::Error> {
        self.state_dir.load(NAME)
    }

    pub(super) fn save(&mut self, term: StoredTerm) {
        self.unsaved = None;
        let Err(error) = self.state_dir.save(NAME, &term) else { return };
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
