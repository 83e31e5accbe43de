//! The companion node-lifecycle controller.

fn main() -> std::process::ExitCode {
    writegate::commands::node_lifecycle()
}
