//! The command that gets past a refusal, found by trying it.
//!
//! One cure may only lead to the next refusal. Following them all means that the operator is refused once, and that a
//! command is printed only if it has worked on this very input.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches};
use indexmap::IndexSet;

use super::coverage::Gap;
use super::options::Options;
use super::refusal::Cure;
use crate::tools::shell::to_shell;

/// Each round plans everything again, and a chart has far fewer webhooks than this.
const MAX_ROUNDS: usize = 100;

/// A flag's name less the dashes, and its value. The file has no name.
type Word = (String, Option<String>);

/// The command as it was typed, in a form that can be amended, parsed again, and printed for a shell.
#[derive(Clone)]
pub(crate) struct CommandLine {
    definition: Command,
    words: Vec<Word>,
}

impl CommandLine {
    /// `definition` has all arguments of `inject`, and `typed` starts with that word.
    pub fn read(definition: Command, typed: impl IntoIterator<Item = OsString>) -> Option<Self> {
        let matches = definition.clone().try_get_matches_from(typed).ok()?;
        let mut words: Vec<_> = definition.get_arguments().flat_map(|it| uses(it, &matches)).collect();
        words.sort_by_key(|(index, (name, _))| (!name.is_empty(), *index));
        Some(Self { definition, words: words.into_iter().map(|(_, word)| word).collect() })
    }

    /// Returns the reasons of the refusals that came after the `first`, and the command if one would write its output.
    /// `attempt` gives what stands in the way of that, and `None` for flags that are unusable together.
    pub(super) fn search(
        &self,
        first: &Gap,
        attempt: impl Fn(Options) -> Option<Option<Gap>>,
    ) -> (Vec<String>, Option<String>) {
        let (mut command, mut cure) = (self.clone(), first.cure.clone());
        let (mut tried, mut reasons) = (vec![self.words.clone()], IndexSet::<_>::from_iter(first.reasons.clone()));
        let known = reasons.len();
        while tried.len() <= MAX_ROUNDS {
            let amended = command.with(&cure);
            let Some(result) = amended.parse().filter(|_| !tried.contains(&amended.words)).and_then(&attempt) else {
                break;
            };
            tried.push(amended.words.clone());
            command = amended;
            let Some(gap) = result else {
                return (reasons.into_iter().skip(known).collect(), Some(command.to_shell()));
            };
            reasons.extend(gap.reasons);
            cure = gap.cure;
        }
        let added = to_shell(&command.arguments(command.words.iter().filter(|word| !self.words.contains(word))));
        reasons.extend((!added.is_empty()).then(|| format!("once that is settled, also give {added}")));
        (reasons.into_iter().skip(known).collect(), None)
    }

    pub(super) fn with(&self, cure: &[Cure]) -> Self {
        let mut words = self.words.clone();
        for change in IndexSet::<_>::from_iter(cure) {
            let added = match change {
                Cure::Add(flag, value) => {
                    let is_repeatable =
                        self.argument(flag.name()).is_some_and(|it| matches!(it.get_action(), ArgAction::Append));
                    let word = (flag.name().to_owned(), value.clone());
                    let opposite = format!("no-{}", flag.name());
                    words.retain(|it| is_repeatable || *it == word || (it.0 != word.0 && it.0 != opposite));
                    Some(word)
                }
                Cure::Remove(flag, value) => {
                    let count = words.len();
                    words.retain(|(name, own)| name != flag.name() || (value.is_some() && own != value));
                    (words.len() == count && value.is_none()).then(|| (format!("no-{}", flag.name()), None))
                }
            };
            words.extend(added.filter(|word| !words.contains(word)));
        }
        Self { words, ..self.clone() }
    }

    pub(super) fn to_shell(&self) -> String {
        format!("failopen inject {}", to_shell(&self.arguments(&self.words)))
    }

    fn parse(&self) -> Option<Options> {
        let words = ["inject".to_owned()].into_iter().chain(self.arguments(&self.words));
        Options::from_arg_matches(&self.definition.clone().try_get_matches_from(words).ok()?).ok()
    }

    fn argument(&self, name: &str) -> Option<&Arg> {
        self.definition.get_arguments().find(|it| it.get_long() == Some(name))
    }

    fn arguments<'w>(&self, words: impl IntoIterator<Item = &'w Word>) -> Vec<String> {
        let arguments = |(name, value): &Word| match value {
            None => vec![format!("--{name}")],
            Some(file) if name.is_empty() && file.starts_with('-') && file != "-" => vec![format!("./{file}")],
            Some(file) if name.is_empty() => vec![file.clone()],
            Some(value) if value.starts_with('-') || self.argument(name).is_some_and(Arg::is_require_equals_set) => {
                vec![format!("--{name}={value}")]
            }
            Some(value) => vec![format!("--{name}"), value.clone()],
        };
        words.into_iter().flat_map(arguments).collect()
    }
}

/// Each use of an argument, with its position.
fn uses(argument: &Arg, matches: &ArgMatches) -> Vec<(usize, Word)> {
    let id = argument.get_id().as_str();
    if matches.value_source(id) != Some(ValueSource::CommandLine) {
        return Vec::new();
    }
    let word = |raw: &std::ffi::OsStr| {
        let has_value = argument.get_action().takes_values() && !(argument.is_require_equals_set() && raw.is_empty());
        (argument.get_long().unwrap_or_default().to_owned(), has_value.then(|| raw.to_string_lossy().into_owned()))
    };
    matches.indices_of(id).into_iter().flatten().zip(matches.get_raw(id).into_iter().flatten().map(word)).collect()
}
