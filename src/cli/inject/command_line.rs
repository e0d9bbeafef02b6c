//! The command as it was typed, in a form that can be amended, parsed again, and printed for a shell.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::arguments::Arguments;
use crate::tools::inject::{Change, Flag};
use crate::tools::shell::to_shell;

#[derive(Clone, PartialEq)]
pub(super) struct CommandLine {
    file: Option<String>,
    flags: Vec<Flag>,
}

impl CommandLine {
    /// `words` start with `inject`.
    pub fn read(words: impl IntoIterator<Item = OsString>) -> Option<Self> {
        let matches = definition().try_get_matches_from(words).ok()?;
        let mut typed: Vec<_> = definition().get_arguments().flat_map(|it| uses(it, &matches)).collect();
        typed.sort_by_key(|(index, _)| *index);
        let (files, flags): (Vec<_>, _) = typed.into_iter().map(|(_, flag)| flag).partition(|it| it.name.is_empty());
        Some(Self { file: files.into_iter().find_map(|file| file.value), flags })
    }

    pub fn with(&self, changes: &[Change]) -> Self {
        let mut flags = self.flags.clone();
        for change in changes {
            let added = match change {
                Change::Add(flag) => {
                    flags.retain(|it| flag.value.is_some() || it.name != format!("no-{}", flag.name));
                    Some(flag.clone())
                }
                Change::Remove(flag) => {
                    let count = flags.len();
                    flags.retain(|it| it != flag && (flag.value.is_some() || it.name != flag.name));
                    (flags.len() == count && flag.value.is_none()).then(|| Flag::bare(&format!("no-{}", flag.name)))
                }
            };
            flags.extend(added.filter(|flag| !flags.contains(flag)));
        }
        Self { flags, ..self.clone() }
    }

    pub fn parse(&self) -> Option<Arguments> {
        Arguments::from_arg_matches(&definition().try_get_matches_from(self.words()).ok()?).ok()
    }

    pub fn to_shell(&self) -> String {
        format!("failopen {}", to_shell(&self.words()))
    }

    /// The flags that `other` lacks, for a shell.
    pub fn added_to(&self, other: &Self) -> String {
        to_shell(&self.flags.iter().filter(|flag| !other.flags.contains(flag)).flat_map(words).collect::<Vec<_>>())
    }

    fn words(&self) -> Vec<String> {
        let file =
            self.file.iter().map(|it| if it.starts_with('-') && it != "-" { format!("./{it}") } else { it.clone() });
        ["inject".to_owned()].into_iter().chain(file).chain(self.flags.iter().flat_map(words)).collect()
    }
}

fn definition() -> Command {
    Arguments::augment_args(Command::new("inject"))
}

/// Each use of a flag, with its position. The file counts as a flag with no name.
fn uses(argument: &Arg, matches: &ArgMatches) -> Vec<(usize, Flag)> {
    let id = argument.get_id().as_str();
    if matches.value_source(id) != Some(ValueSource::CommandLine) {
        return Vec::new();
    }
    let flag = |raw: &std::ffi::OsStr| {
        let has_value = argument.get_action().takes_values() && !(argument.is_require_equals_set() && raw.is_empty());
        let name = argument.get_long().unwrap_or_default().to_owned();
        Flag { name, value: has_value.then(|| raw.to_string_lossy().into_owned()) }
    };
    matches.indices_of(id).into_iter().flatten().zip(matches.get_raw(id).into_iter().flatten().map(flag)).collect()
}

fn words(Flag { name, value }: &Flag) -> Vec<String> {
    match value {
        None => vec![format!("--{name}")],
        // The value of `--keep-port` is optional, so it counts only after an equals sign.
        Some(value) if name == "keep-port" || value.starts_with('-') => vec![format!("--{name}={value}")],
        Some(value) => vec![format!("--{name}"), value.clone()],
    }
}
