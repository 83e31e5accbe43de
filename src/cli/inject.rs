//! `writegate inject`, its inverse `uninject`, and the hook that an injected sidecar runs.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::ResourceRequirements;
use serde_json::Value;

use crate::{
    BoxError,
    inject::{
        manifest::{self, workload::Editor},
        pod::{self, Settings, Stage},
    },
    support::telemetry::ErrorChain,
};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print a manifest with a sidecar in each pod that is labelled writegate.io/inject: "true"
    Inject {
        /// YAML or JSON; - for standard input
        file: PathBuf,
        #[command(flatten)]
        sidecar: SidecarOptions,
    },
    /// Print a manifest with its sidecars taken out again
    Uninject {
        /// YAML or JSON; - for standard input
        file: PathBuf,
    },
    /// An injected sidecar's postStart hook
    #[command(hide = true)]
    LinkServiceAccount,
}

/// What all sidecars have in common.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Sidecar")]
pub(super) struct SidecarOptions {
    /// The sidecar's image, such as registry.example.com/writegate:0.1.0
    #[arg(long, env = "WRITEGATE_IMAGE", value_parser = parse_image)]
    image: String,

    /// When the kubelet pulls that image
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent")]
    #[arg(value_parser = ["Always", "IfNotPresent", "Never"])]
    image_pull_policy: String,

    /// The sidecar's requests and limits
    #[arg(long, value_name = "JSON", value_parser = parse_resources)]
    #[arg(default_value = r#"{"requests":{"cpu":"10m","memory":"16Mi"}}"#)]
    resources: Value,
}

impl SidecarOptions {
    pub(super) fn into_settings(self) -> Settings {
        let Self { image, image_pull_policy, resources } = self;
        Settings {
            image,
            image_pull_policy,
            resources,
            check_proxy_args: crate::sidecar::check_args,
        }
    }
}

fn parse_image(image: &str) -> Result<String, &'static str> {
    let valid = !image.is_empty() && !image.contains(char::is_whitespace);
    valid
        .then(|| image.to_owned())
        .ok_or("write an image such as registry.example.com/writegate:0.1.0")
}

fn parse_resources(text: &str) -> Result<Value, String> {
    const HINT: &str =
        r#"write JSON such as {"requests":{"cpu":"10m"},"limits":{"memory":"256Mi"}}"#;
    let refuse = |error| format!("{error}; {HINT}");
    let resources: serde_json::Map<_, _> = serde_json::from_str(text).map_err(refuse)?;
    if let Some(key) = resources.keys().find(|key| !["requests", "limits"].contains(&key.as_str()))
    {
        return Err(format!("{key:?} is unknown; {HINT}"));
    }
    let mut resources = Value::from(resources);
    // Kubernetes takes `cpu: 0.5` for `cpu: "0.5"`.
    let groups = resources.as_object_mut().into_iter().flat_map(|groups| groups.values_mut());
    for quantity in groups.filter_map(Value::as_object_mut).flat_map(|group| group.values_mut()) {
        if quantity.is_number() {
            *quantity = quantity.to_string().into();
        }
    }
    serde_json::from_value::<ResourceRequirements>(resources.clone()).map_err(refuse)?;
    Ok(resources)
}

impl Command {
    pub(super) fn run(self) -> Result<(), BoxError> {
        match self {
            Self::Inject { file, sidecar } => {
                let settings = sidecar.into_settings();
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
            Self::LinkServiceAccount => pod::link_service_account().map_err(|error| {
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
