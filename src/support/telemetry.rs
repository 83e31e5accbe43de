//! Logging and metrics, shared by every daemon.

use std::{error::Error, fmt, sync::Mutex, time::Duration};

use prometheus::{IntGauge, Opts, Registry, core::Collector};

use crate::support::{clock::Instant, sync::lock};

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

pub(crate) fn register_build_info(registry: &Registry) -> prometheus::Result<()> {
    let build = Opts::new("writegate_build_info", "Always 1. Its label has the version.");
    let build = build.const_label("version", env!("CARGO_PKG_VERSION"));
    register(registry, IntGauge::with_opts(build))?.set(1);
    Ok(())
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
