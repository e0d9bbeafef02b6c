//! Finds the command that gets past a refusal, by trying it.
//!
//! One cure may only lead to the next refusal. Following them all here means that the operator is refused once, and
//! that a command is printed only if it has worked on this very input.

use super::arguments::Arguments;
use super::command_line::CommandLine;
use crate::tools::inject::{Injected, Refusal};

/// Each round plans everything again, and a chart has far fewer webhooks than this.
const MAX_ROUNDS: usize = 100;

pub(super) struct Amendment {
    /// The reasons of the refusals that came after the first.
    pub later_reasons: Vec<String>,
    /// The last command that was tried, and whether it would write its output.
    pub command: CommandLine,
    pub works: bool,
}

/// `attempt` gives `None` for flags that are unusable together.
pub(super) fn follow(
    typed: &CommandLine,
    first: &Refusal,
    attempt: impl Fn(&Arguments) -> Option<Result<Injected, Refusal>>,
) -> Amendment {
    let (mut command, mut cure) = (typed.clone(), first.cure.clone());
    let (mut tried, mut later_reasons) = (vec![typed.clone()], Vec::new());
    while tried.len() <= MAX_ROUNDS {
        let amended = command.with(&cure);
        let Some(arguments) = amended.parse().filter(|_| !tried.contains(&amended)) else { break };
        let Some(result) = attempt(&arguments) else { break };
        tried.push(amended.clone());
        command = amended;
        let Some(refusal) = result.map_or_else(Some, |injected| injected.gap.filter(|_| arguments.strict)) else {
            return Amendment { later_reasons, command, works: true };
        };
        let is_new = |reason: &String| !first.reasons.contains(reason) && !later_reasons.contains(reason);
        let new: Vec<_> = refusal.reasons.into_iter().filter(is_new).collect();
        later_reasons.extend(new);
        cure = refusal.cure;
    }
    Amendment { later_reasons, command, works: false }
}
