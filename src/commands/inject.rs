//! `writegate inject`, `uninject` and `injector`.

use crate::BoxError;

#[derive(clap::Subcommand)]
pub(super) enum Command {}

impl Command {
    pub(super) fn run(self) -> Result<(), BoxError> {
        match self {}
    }
}
