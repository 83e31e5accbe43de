//! The logging flags that every long-running command has.

use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub(super) struct LogOptions {
    /// How log lines are written to standard error
    #[arg(long, env = "WRITEGATE_LOG_FORMAT", value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,

    /// The least severe level that is logged: error, warn, info or debug
    #[arg(long, env = "WRITEGATE_LOG_LEVEL", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl LogOptions {
    pub(super) fn init(&self) {
        // Libraries stay at warnings whatever the level: their debug output can hold headers.
        let filter = Targets::new()
            .with_default(self.log_level.min(Level::WARN))
            .with_target("writegate", self.log_level);
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .log_internal_errors(false)
            .with_target(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines.with_filter(filter)).init();
    }
}
