//! `failopen status`: `/status` for a person.

use super::admin;
use super::process::{Failure, print};
use crate::telemetry::admin::Status;
use crate::telemetry::{Incident, Splicing};

pub(super) fn run() -> Result<(), Failure> {
    print(render(&admin::status()?).as_bytes())
}

fn render(status: &Status) -> String {
    let reach = if status.webhook_unreachable { "; the webhook is unreachable" } else { "" };
    let mut lines = vec![format!("failopen {}: {}{reach}", status.version, status.state)];
    for Splicing { cause, open, total, advice } in &status.splicing {
        lines.extend([
            String::new(),
            format!("Spliced for {cause}: {open} open, {total} in all"),
            format!("  {advice}"),
        ]);
    }
    lines.extend([String::new(), "Settings".to_owned()]);
    for (name, value) in &status.settings {
        lines.extend(
            value
                .lines()
                .enumerate()
                .map(|(index, line)| format!("  {:30} {line}", if index == 0 { name } else { "" })),
        );
    }
    lines.push(String::new());
    lines.push(if status.faults.is_empty() { "No faults" } else { "Last faults, oldest first" }.to_owned());
    for Incident { time, path, outcome, reason, policy, rule, uid, operation, resource, namespace, name, message } in
        &status.faults
    {
        let object = if namespace.is_empty() { name.clone() } else { format!("{namespace}/{name}") };
        let by = rule.map_or_else(String::new, |index| format!(" by rule {index}"));
        lines.push(format!("  {time}  {outcome} ({reason}), policy {policy}{by}"));
        lines.push(format!("    {path}  {operation} {resource} {object}  uid {uid}"));
        lines.push(format!("    {message}"));
    }
    lines.iter().map(|line| line.replace(char::is_control, " ") + "\n").collect()
}
