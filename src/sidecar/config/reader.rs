//! Reads variables by their short names, and collects the mistakes.

use super::table::{PREFIX, SETTINGS};

/// Gives the value of a variable, by its full name.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(super) struct Reader<'a> {
    lookup: Lookup<'a>,
    errors: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn run<T>(lookup: Lookup<'a>, read: impl FnOnce(&mut Self) -> Option<T>) -> Result<T, Vec<String>> {
        let mut reader = Self { lookup, errors: Vec::new() };
        read(&mut reader).filter(|_| reader.errors.is_empty()).ok_or(reader.errors)
    }

    pub fn given(&self, name: &str) -> Option<String> {
        (self.lookup)(&format!("{PREFIX}{name}")).filter(|text| !text.trim().is_empty())
    }

    pub fn text(&self, name: &str) -> Option<String> {
        let default = SETTINGS.iter().find(|setting| setting.name == name).map(|setting| setting.default);
        self.given(name).as_deref().map(str::trim).or(default).filter(|text| !text.is_empty()).map(str::to_owned)
    }

    pub fn get<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        parse(&self.text(name)?).map_err(|error| self.error(name, &error)).ok()
    }

    pub fn required<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        if self.text(name).is_none() {
            self.error(name, "is required");
        }
        self.get(name, parse)
    }

    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Option<T> {
        self.get(name, |text| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value);
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            chosen.ok_or_else(|| format!("{text:?} is not one of {}", words.join(", ")))
        })
    }

    pub fn error(&mut self, name: &str, problem: &str) {
        self.errors.push(format!("{PREFIX}{name}: {problem}"));
    }
}
