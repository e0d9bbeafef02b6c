//! How a command prints its result.

use clap::ValueEnum;
use serde::Serialize;

use super::process::{Failure, print};
use crate::tools::shell::is_hidden;

#[derive(Clone, Copy, Default, ValueEnum)]
pub(super) enum Output {
    #[default]
    Text,
    Json,
}

impl Output {
    /// Parts of the lines come from outside, so a terminal gets nothing that it would act on.
    pub fn print(self, value: &impl Serialize, lines: impl FnOnce() -> Vec<String>) -> Result<(), Failure> {
        let text = match self {
            Self::Text => lines().iter().map(|line| line.replace(is_hidden, " ") + "\n").collect(),
            Self::Json => to_json(value),
        };
        print(text.as_bytes())
    }
}

/// A character that a terminal would act on is written as an escape, which reads back the same.
pub(super) fn to_json(value: &impl Serialize) -> String {
    let escape = |letter: char| match letter {
        _ if letter == '\n' || !is_hidden(letter) => letter.to_string(),
        _ => letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    format!("{:#}\n", serde_json::json!(value)).chars().map(escape).collect()
}

/// An enum's name in the JSON output, for the text to use too.
pub(super) fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

/// Lines up columns under a heading.
pub(super) fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = [heading.map(str::to_owned)].into_iter().chain(rows).collect();
    let width =
        |column| rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| cell.chars().count().min(100)).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}
