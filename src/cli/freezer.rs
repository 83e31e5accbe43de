//! `writegate freezer`: the helper processes of `writegate run` and of freezing. No user types these.

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use k8s_openapi::api::core::v1::Probe;

use super::block_on;
use crate::{
    BoxError,
    freeze::{
        child, container,
        probe::{self, WhileFrozen},
    },
};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// In a pod: the controller's postStart hook
    Start {
        #[arg(last = true)]
        own_hook: Vec<OsString>,
    },
    /// In a pod: the freezer
    #[command(name = container::FREEZER_COMMAND)]
    HoldDeadline,
    /// In a pod: kills the controller if the freezer dies
    Guard,
    /// In a pod: one of the controller's probes
    Probe {
        #[arg(long, value_enum)]
        while_frozen: WhileFrozen,
        #[arg(value_parser = parse_probe)]
        probe: Box<Probe>,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Under `writegate run`: the freezer
    Supervise {
        state_dir: PathBuf,
        #[arg(last = true)]
        command_line: Vec<OsString>,
    },
    /// Under `writegate run`: becomes the program
    Exec {
        freezer_pid: i32,
        #[arg(last = true)]
        command_line: Vec<OsString>,
    },
}

fn parse_probe(json: &str) -> serde_json::Result<Box<Probe>> {
    serde_json::from_str(json)
}

impl Command {
    pub(super) fn run(self) -> Result<ExitCode, BoxError> {
        match self {
            Self::Start { own_hook } => container::start(&own_hook)?,
            Self::HoldDeadline => block_on(container::hold_deadline())?,
            Self::Guard => container::guard()?,
            Self::Probe { while_frozen, probe, command } => {
                block_on(probe::run(&probe, &command, while_frozen))?;
            }
            Self::Supervise { state_dir, command_line } => {
                return block_on(child::supervise(&state_dir, &command_line));
            }
            Self::Exec { freezer_pid, command_line } => {
                return Ok(child::exec(freezer_pid, &command_line));
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
