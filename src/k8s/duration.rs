//! Durations in Go's syntax, as every Kubernetes flag has them.

use std::time::Duration;

/// Longer than any sensible setting, and short enough that no arithmetic on it overflows.
const MAX: Duration = Duration::from_secs(365 * 24 * 3600);

/// Parses `1m30s` and the like. Shaped to be a clap value parser.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    const HINT: &str = "write a duration such as 500ms, 15s or 1m30s";
    if !text.contains(|c: char| c.is_ascii_digit()) {
        return Err(HINT.to_owned());
    }
    let parsed: kube::core::Duration = text.parse().map_err(|error| format!("{error}; {HINT}"))?;
    if parsed.is_negative() {
        return Err(format!("it must not be negative; {HINT}"));
    }
    match Duration::from(parsed) {
        duration if duration > MAX => Err("it must be a year or less".to_owned()),
        duration => Ok(duration),
    }
}

/// Like [`parse`], but refuses zero.
pub(crate) fn positive(text: &str) -> Result<Duration, String> {
    let duration = parse(text)?;
    if duration.is_zero() {
        return Err("it must be above zero".to_owned());
    }
    Ok(duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_go_syntax() {
        assert_eq!(parse("1m30s"), Ok(Duration::from_secs(90)));
        assert_eq!(parse("1.5s"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse("0"), Ok(Duration::ZERO));
    }

    #[test]
    fn refuses_what_would_be_misread() {
        for text in ["", "+", "-5s", "15", "s", "5 s", "1d", "99999999h", "1e400s"] {
            assert!(parse(text).is_err(), "{text:?} was accepted");
        }
    }
}
