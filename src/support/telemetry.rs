//! Logging and metrics, shared by every daemon.

use std::{error::Error, fmt, io::IsTerminal, sync::Mutex, time::Duration};

use prometheus::{Registry, core::Collector};
use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::support::{clock::Instant, sync::lock};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct LogOptions {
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
    pub(crate) fn init(&self) {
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

/// Shows an error followed by its causes, on one line.
pub(crate) struct ErrorChain<'a>(pub(crate) &'a (dyn Error + 'static));

impl fmt::Display for ErrorChain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = self.0.to_string();
        for cause in std::iter::successors(self.0.source(), |&error| error.source()) {
            let cause = cause.to_string();
            // Some libraries repeat an error's cause in its own message.
            if !line.contains(&cause) {
                line = format!("{line}: {cause}");
            }
        }
        f.write_str(&line)
    }
}

/// Limits a repeating event to one log line in 30 seconds.
#[derive(Debug, Default)]
pub(crate) struct LogThrottle(Mutex<Suppressed>);

#[derive(Debug, Default)]
struct Suppressed {
    until: Instant,
    count: u64,
}

impl LogThrottle {
    const PERIOD: Duration = Duration::from_secs(30);

    /// Counts an event. If a log line is due, returns the number of events since the last one.
    pub(crate) fn count_if_due(&self) -> Option<u64> {
        let mut suppressed = lock(&self.0);
        let count = suppressed.count + 1;
        let now = Instant::now();
        if now < suppressed.until {
            suppressed.count = count;
            return None;
        }
        *suppressed = Suppressed { until: now + Self::PERIOD, count: 0 };
        Some(count)
    }
}

/// Registers a freshly built metric and hands it back.
pub(crate) fn register<M: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<M>,
) -> prometheus::Result<M> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
