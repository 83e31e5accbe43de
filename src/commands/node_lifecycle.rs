//! `writegate-node-lifecycle`.

use crate::BoxError;

#[derive(clap::Parser)]
#[command(name = "writegate-node-lifecycle", version)]
pub(super) struct Cli {}

impl Cli {
    pub(super) fn run(self) -> Result<(), BoxError> {
        Err("this build has no node-lifecycle controller".into())
    }
}
