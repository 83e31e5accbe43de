//! The program's command line and environment, pointed at the sidecar.

use std::{
    ffi::{OsStr, OsString},
    io,
    path::{self, Path, PathBuf},
};

use tokio::process::Command;
use tracing::warn;

use crate::{
    freeze::child::OWN_BINARY,
    k8s::flags::{self, FlagValue},
    sidecar::SidecarHandle,
};

/// The program's name, and then its arguments.
pub(crate) struct Program(pub(crate) Vec<OsString>);

impl Program {
    pub(super) fn name(&self) -> &OsStr {
        self.0.first().map_or(OsStr::new(""), OsString::as_os_str)
    }

    /// The value of its own `--kubeconfig`.
    pub(crate) fn kubeconfig(&self) -> Option<PathBuf> {
        self.flag("kubeconfig").last().map(|found| found.value.into())
    }

    pub(super) fn log_warnings(&self) {
        if self.words().any(flags::hides_kubeconfig) {
            warn!(
                "the command names a kubeconfig inside a script, and requests that use it are not \
                 gated; take it out, and give it to `writegate run --kubeconfig`"
            );
        }
        let is_manager = Path::new(self.name()).ends_with("kube-controller-manager");
        if is_manager && self.flag("root-ca-file").is_empty() {
            warn!(
                "without --root-ca-file, kube-controller-manager publishes the sidecar's CA to \
                 every namespace; give it the cluster's CA with that flag"
            );
        }
    }

    /// The freezer, which passes its environment on to the program.
    pub(super) fn freezer_command(&self, sidecar: &SidecarHandle) -> io::Result<Command> {
        let state_dir = path::absolute(&sidecar.state_dir)?;
        let kubeconfig = state_dir.join("kubeconfig");
        let mut command_line = self.0.clone();
        for found in self.flag("kubeconfig") {
            let word = &mut command_line[found.word_index];
            *word = found.replace_in(word.to_str().unwrap_or_default(), "").into();
            word.push(&kubeconfig);
        }
        let mut command = Command::new(OWN_BINARY);
        command.arg0("writegate").args(["freezer", "supervise"]).arg(state_dir);
        command.arg("--").args(command_line).process_group(0);
        command.env("KUBECONFIG", kubeconfig);
        // An in-cluster client then fails to verify the sidecar, instead of going round it.
        command.env("KUBERNETES_SERVICE_HOST", sidecar.address.ip().to_string());
        command.env("KUBERNETES_SERVICE_PORT", sidecar.address.port().to_string());
        Ok(command)
    }

    fn flag(&self, name: &str) -> Vec<FlagValue<'_>> {
        flags::values(self.words(), name)
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|word| word.to_str().unwrap_or_default())
    }
}
