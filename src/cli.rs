//! The command lines of both binaries. Not part of the library's supported API.

mod frontend;
mod inject;
mod injector;
mod kubelet_proxy;
mod log;
mod node_lifecycle;
pub(crate) mod proxy;
mod status;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::{BoxError, support::telemetry::ErrorChain};

/// Lets any Kubernetes controller ride out an apiserver outage, without a second writer.
#[derive(Parser)]
#[command(name = "writegate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the sidecar: an election, and a proxy that lets writes through only while it leads
    Proxy(Box<proxy::Options>),
    /// Show a running sidecar's state
    Status(status::Options),
    /// An injected sidecar's exec probe
    #[command(hide = true)]
    Probe {
        path: String,
        #[command(flatten)]
        options: status::Options,
    },
    /// Stand between a kubelet and the apiserver, to switch its Lease heartbeats off
    KubeletProxy(kubelet_proxy::Options),
    #[command(flatten)]
    Inject(inject::Command),
    /// Run the webhook that injects labelled pods as they are created
    Injector(injector::Options),
}

/// Runs `writegate`.
pub fn writegate() -> ExitCode {
    finish(match Cli::parse().command {
        Command::Proxy(options) => block_on(proxy::run(*options)),
        Command::Status(options) => block_on(status::run(options)),
        Command::Probe { path, options } => block_on(status::probe(options, &path)),
        Command::KubeletProxy(options) => block_on(kubelet_proxy::run(options)),
        Command::Inject(command) => command.run(),
        Command::Injector(options) => block_on(injector::run(options)),
    })
}

/// Runs `writegate-node-lifecycle`.
pub fn node_lifecycle() -> ExitCode {
    finish(node_lifecycle::Cli::parse().run())
}

/// Runs a command on one thread, and returns without waiting for a DNS lookup that is still blocked.
fn block_on(command: impl Future<Output = Result<(), BoxError>>) -> Result<(), BoxError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    runtime.shutdown_background();
    result
}

fn finish(result: Result<(), BoxError>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    if tracing::dispatcher::has_been_set() {
        tracing::error!(error = ErrorChain(&*error).to_string(), "exiting");
    } else {
        eprintln!("error: {}", ErrorChain(&*error));
    }
    ExitCode::FAILURE
}
