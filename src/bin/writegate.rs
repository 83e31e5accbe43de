//! The sidecar and its tools.

fn main() -> std::process::ExitCode {
    writegate::commands::writegate()
}
