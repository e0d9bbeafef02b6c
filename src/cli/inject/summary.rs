//! The report of one run, as text for standard error and as JSON for `--report`.

use std::path::Path;

use serde::Serialize;

use crate::cli::process::{Failure, tell};
use crate::tools::inject::{Cover, Report};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    /// Whether the output was written.
    pub written: bool,
    #[serde(flatten)]
    pub report: Report,
    /// Why it was not, and what else stands between this command and the next.
    pub problems: Vec<String>,
    /// For admission policies: the commands that put them into effect once they are applied, and those that undo them.
    pub activate: Vec<String>,
    pub undo: Vec<String>,
    /// Commands that must succeed before the next one.
    pub checks: Vec<String>,
    pub next_command: Option<String>,
    /// The next command is a second step, and so must wait until this output has been applied.
    #[serde(skip)]
    pub is_second_step: bool,
}

impl Summary {
    pub fn save(&self, path: &Path) -> Result<(), Failure> {
        let written = std::fs::write(path, format!("{:#}\n", serde_json::json!(self)));
        written.map_err(|error| Failure::unusable(format!("--report {}: {error}", path.display())))
    }

    pub fn tell(&self) {
        if self.written {
            self.tell_report();
        }
        let prefix = if self.written { "warning" } else { "failopen" };
        self.problems.iter().for_each(|problem| tell(&format!("{prefix}: {problem}")));
        let Some(command) = &self.next_command else { return };
        tell_commands("Apply this output, and see that these succeed:", &self.checks);
        let is_skipping = self.report.services.iter().any(|it| it.state.outcome == Cover::Skipped);
        tell(match (self.is_second_step, self.written) {
            (true, _) if self.checks.is_empty() => "When what is pending has been done, run this:",
            (true, _) => "Then run this, on the same input:",
            (false, true) if is_skipping => "To cover what was skipped, run this on the same input:",
            (false, _) => "Run this instead, on the same input:",
        });
        tell(command);
    }

    fn tell_report(&self) {
        let Report { services, notes } = &self.report;
        let mut given = Vec::new();
        for coverage in services {
            tell(&coverage.to_string());
            for condition in &coverage.state.conditions {
                if !given.contains(&condition.advice) {
                    given.push(condition.advice);
                    tell(&format!("  {}", condition.advice));
                }
            }
        }
        notes.notes.iter().for_each(|note| tell(&format!("note: {note}")));
        notes.warnings.iter().for_each(|warning| tell(&format!("warning: {warning}")));
        tell_commands("Only new pods get the sidecar. Apply this output, and then run:", &self.activate);
        tell_commands("To undo it, run these in order:", &self.undo);
    }
}

fn tell_commands(heading: &str, commands: &[String]) {
    if !commands.is_empty() {
        tell(heading);
        commands.iter().for_each(|command| tell(&format!("  {command}")));
    }
}
