//! Amounts of CPU and memory, such as `100m` and `64Mi`.

use serde_json::Value;

const SUFFIXES: [(&str, f64); 15] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("n", 1e-9),
    ("u", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

/// In thousandths of a core or of a byte, which is how admission compares them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Quantity(pub(crate) u64);

impl Quantity {
    pub(crate) const fn millicores(count: u64) -> Self {
        Self(count)
    }

    pub(crate) const fn mebibytes(count: u64) -> Self {
        Self((count << 20) * 1000)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let split = |&(suffix, factor): &(&str, f64)| Some((text.strip_suffix(suffix)?, factor));
        let (number, factor) = SUFFIXES.iter().find_map(split).unwrap_or((text, 1.0));
        let thousandths = number.parse::<f64>().ok()? * factor * 1000.0;
        (thousandths.is_finite() && thousandths >= 0.0).then(|| Self(thousandths.round() as u64))
    }

    /// A manifest may have a number in place of the string.
    pub(crate) fn from_json(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Self::parse(text),
            other => Self::parse(&other.as_number()?.to_string()),
        }
    }
}

impl std::fmt::Display for Quantity {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mebibyte = Self::mebibytes(1).0;
        match self.0 {
            0 => write!(formatter, "0"),
            amount if amount % mebibyte == 0 => write!(formatter, "{}Mi", amount / mebibyte),
            amount if amount % 1000 == 0 => write!(formatter, "{}", amount / 1000),
            amount => write!(formatter, "{amount}m"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_is_read_and_written_back_as_the_same_amount() {
        for (text, written) in
            [("0.05", "50m"), ("2", "2"), ("1Gi", "1024Mi"), ("1.5k", "1500"), ("12e2", "1200")]
        {
            assert_eq!(Quantity::parse(text).unwrap().to_string(), written);
        }
        for text in ["", "Mi", "-1", "1 Mi", "1MB", "inf", "NaN"] {
            assert_eq!(Quantity::parse(text), None, "{text}");
        }
    }
}
