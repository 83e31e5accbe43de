//! The sidecar and its tools.

fn main() -> std::process::ExitCode {
    writegate::cli::writegate()
}
