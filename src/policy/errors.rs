//! Which denials the operator counts as errors.

use std::ops::RangeInclusive;

use regex_lite::Regex;

#[derive(Clone, Debug, Default)]
pub(crate) struct Errors {
    pub codes: Codes,
    pub messages: Option<Regex>,
}

impl Errors {
    /// One that matches any text would turn every denial into an allow, and is more likely a slip, such as a last `|`.
    pub fn parse_messages(text: &str) -> Result<Regex, String> {
        let pattern = Regex::new(text).map_err(|error| format!("is not a regular expression: {error}"))?;
        if pattern.is_match("") {
            Err("matches the empty message, and so perhaps every denial".to_owned())
        } else {
            Ok(pattern)
        }
    }
}

/// Status codes and ranges, such as `500,502-504`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Codes(Vec<RangeInclusive<i64>>);

impl Codes {
    pub fn parse(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            let code = |text: &str| text.trim().parse::<i64>().ok().filter(|code| (100..=599).contains(code));
            let range = code(low).zip(code(high)).map(|(low, high)| low..=high).filter(|range| !range.is_empty());
            range.ok_or_else(|| format!("{:?} is not a code from 100 to 599, or a range such as 502-504", part.trim()))
        };
        text.split(',').filter(|part| !part.trim().is_empty()).map(range).collect::<Result<_, _>>().map(Self)
    }

    pub fn contains(&self, code: i64) -> bool {
        self.0.iter().any(|range| range.contains(&code))
    }
}
