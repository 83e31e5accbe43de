//! The probe that the detector sends to `kubelet-proxy`, and its answer.
//!
//! Each answer carries a token, which the leading detector sends back in its next probe. That
//! proves that it hears the answers. The proxy absorbs heartbeats only until [`ABSORB_PERIODS`]
//! after it issued the newest token that has come back.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) const PATH: &str = "/liveness";
/// A token comes back one period after it was issued, so this is two periods without a probe.
pub(crate) const ABSORB_PERIODS: u32 = 3;
/// With a longer period, a node could be without heartbeats for a whole default grace period.
pub(crate) const MAX_PERIOD: Duration = Duration::from_secs(15);

/// Only the proxy that issued it can interpret it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Token(pub(crate) u64);

/// What a leading detector puts into a probe's query. Other probes have no query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Echo {
    pub(crate) token: Token,
    /// The time between two probes.
    pub(crate) period: Duration,
}

impl Echo {
    pub(crate) fn to_query(self) -> String {
        format!("token={}&periodMillis={}", self.token.0, self.period.as_millis())
    }

    pub(crate) fn from_query(query: &str) -> Option<Self> {
        let number = |wanted: &str| -> Option<u64> {
            let mut pairs = form_urlencoded::parse(query.as_bytes());
            pairs.find(|(name, _)| name == wanted)?.1.parse().ok()
        };
        let period = Duration::from_millis(number("periodMillis")?);
        (period <= MAX_PERIOD).then_some(Self { token: Token(number("token")?), period })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Answer {
    pub(crate) node: String,
    /// `None` if the kubelet has sent no heartbeat since the proxy started.
    pub(crate) heartbeat_age_millis: Option<u64>,
    pub(crate) reaches_apiserver: bool,
    /// For how long it has not reached the apiserver. `None` if it does, or if it never has.
    pub(crate) apiserver_lost_millis: Option<u64>,
    /// Heartbeats are being absorbed, and one will be sent at once if the probes stop.
    pub(crate) absorbing: bool,
    pub(crate) token: Token,
}

impl Answer {
    /// The time since the kubelet was last alive and able to reach the apiserver, if that is known.
    pub(crate) fn silence(&self) -> Option<Duration> {
        let apiserver_lost = if self.reaches_apiserver { 0 } else { self.apiserver_lost_millis? };
        Some(Duration::from_millis(self.heartbeat_age_millis?.max(apiserver_lost)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_query_with_a_short_period_is_an_echo() {
        let echo = Echo { token: Token(u64::MAX), period: MAX_PERIOD };
        assert_eq!(Echo::from_query(&echo.to_query()), Some(echo));
        for query in ["", "token=1", "token=x&periodMillis=1", "token=1&periodMillis=15001"] {
            assert_eq!(Echo::from_query(query), None, "{query}");
        }
    }
}
