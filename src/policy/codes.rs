//! A list of status codes and ranges, such as `500,502-504`.

use std::ops::RangeInclusive;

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
