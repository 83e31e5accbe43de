//! The companion node-lifecycle controller.

fn main() -> std::process::ExitCode {
    writegate::cli::node_lifecycle()
}
