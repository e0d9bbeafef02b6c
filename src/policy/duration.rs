//! Durations as Go writes them.

use std::time::Duration;

/// A Go duration, such as `1500ms` or `1m30s`, of at most a year.
pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    go_duration(&text.to_lowercase()).ok_or_else(|| format!("{text:?} is not a duration such as 1500ms, 5s or 1m30s"))
}

fn go_duration(text: &str) -> Option<Duration> {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = Some(text.strip_prefix('+').unwrap_or(text)).filter(|rest| !rest.is_empty())?;
    let mut nanos = 0.0;
    while !rest.is_empty() && text != "0" {
        let (number, tail) = rest.split_at(rest.find(|c| !is_number(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_number).unwrap_or(tail.len()));
        let scale = match unit.trim() {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        nanos += number.parse::<f64>().ok()? * scale;
        rest = tail;
    }
    (nanos <= 366.0 * 86400e9).then(|| Duration::from_nanos(nanos.round() as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_gos() {
        for (text, millis) in [("1500ms", 1500), ("1m30s", 90_000), ("1.5S", 1500), ("0", 0), (".5s", 500)] {
            assert_eq!(parse(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["5", "-1s", "1d", "s", "1..2s", "99999999999h", "+"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
