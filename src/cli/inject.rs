//! `writegate inject`, `uninject` and `injector`.

use std::{
    fs::File,
    io::{
        Read, Write, {self},
    },
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::{
    BoxError,
    inject::{
        manifest,
        manifest::workload::Editor,
        pod,
        pod::{Settings, Stage, service_account},
        webhook,
    },
    support::telemetry::{ErrorChain, LogOptions},
};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print a manifest with a sidecar in each pod that is labelled writegate.io/inject: "true"
    Inject {
        /// YAML or JSON; - for standard input
        file: PathBuf,
        #[command(flatten)]
        settings: Settings,
    },
    /// Print a manifest with its sidecars taken out again
    Uninject {
        /// YAML or JSON; - for standard input
        file: PathBuf,
    },
    /// Run the webhook that injects labelled pods as they are created
    Injector {
        #[command(flatten)]
        options: webhook::Options,
        #[command(flatten)]
        log: LogOptions,
    },
    /// An injected sidecar's postStart hook
    #[command(hide = true)]
    LinkServiceAccount,
}

impl Command {
    pub(super) fn run(self) -> Result<(), BoxError> {
        match self {
            Self::Inject { file, settings } => {
                let inject = |pod: &Value| pod::inject(pod, &settings, Stage::Manifest);
                let mut editor = Editor::new(inject).strict();
                print(&file, &mut editor)?;
                for object in &editor.skipped {
                    eprintln!(
                        "warning: {object} is not a built-in kind; only the webhook can inject its pods"
                    );
                }
                if editor.labelled == 0 && editor.skipped.is_empty() {
                    eprintln!(
                        "warning: no pod is labelled writegate.io/inject, so none was injected"
                    );
                }
                Ok(())
            }
            Self::Uninject { file } => print(&file, &mut Editor::new(pod::uninject)),
            Self::Injector { options, log } => {
                log.init();
                super::block_on(webhook::run(options))
            }
            Self::LinkServiceAccount => service_account::link().map_err(|error| {
                format!("cannot link the service account's files: {error}").into()
            }),
        }
    }
}

/// Prints all of the edited manifest or none of it, since `kubectl apply` may be reading.
fn print<F>(file: &Path, editor: &mut Editor<F>) -> Result<(), BoxError>
where
    F: Fn(&Value) -> Result<Value, pod::Error>,
{
    let (name, input): (_, Box<dyn Read>) = if file == "-" {
        ("standard input".to_owned(), Box::new(io::stdin()))
    } else {
        let refuse =
            |error| format!("cannot open {file:?}: {error}; name a file, or - for standard input");
        (file.display().to_string(), Box::new(File::open(file).map_err(refuse)?))
    };
    let output = manifest::edit(input, |object| editor.edit(object))
        .map_err(|error| format!("{name}: {}", ErrorChain(&error)))?;
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush());
    written.map_err(|error| format!("cannot write the manifest: {error}").into())
}
