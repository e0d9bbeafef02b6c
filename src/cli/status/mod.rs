//! `failopen status`: `/status` for a person, of one replica or of several, or the newest capture.

mod merge;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;

use super::admin;
use super::input::Input;
use super::output::{Output, table};
use super::process::{Failure, environment, print};
use crate::sidecar::telemetry::admin::Status;
use crate::sidecar::telemetry::{About, Group, Incident, Key, Splicing, Tally, captures};

#[derive(Args)]
pub(super) struct Arguments {
    /// Ask no server, and merge what `failopen status -o json` printed for several replicas. - is standard input
    #[arg(conflicts_with_all = ["capture", "dial"])]
    files: Vec<PathBuf>,
    /// Print the newest bad patch in FAILOPEN_CAPTURE_DIR with its review, for `failopen check --review`
    #[arg(long)]
    capture: bool,
    /// Only have failopen dial the webhook, and exit 1 if that fails. Run this before inject --switch-service
    #[arg(long, conflicts_with_all = ["capture", "output"])]
    dial: bool,
    #[arg(long, short, value_enum, ignore_case = true, default_value_t)]
    output: Output,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    if arguments.capture {
        return print(&newest_capture()?);
    }
    if arguments.dial {
        let dialled = admin::dial()?;
        let line = describe_dial(&dialled);
        return if dialled.is_ok() { print(format!("{line}\n").as_bytes()) } else { Err(Failure::failed(line)) };
    }
    if !arguments.files.is_empty() {
        let all: Vec<_> = arguments.files.iter().map(|path| read(path)).collect::<Result<_, _>>()?;
        let all: Vec<_> = all.into_iter().flatten().collect();
        let status = merge::merge(&all);
        return arguments
            .output
            .print(&status, || [vec![format!("Replicas: {}", all.len())], render(&status, None)].concat());
    }
    let status = admin::status()?;
    // An older failopen cannot be asked to dial, and its status is still worth reading.
    arguments.output.print(&status, || render(&status, admin::dial().ok()))
}

/// One status after another, or a list of them.
fn read(path: &Path) -> Result<Vec<Status>, Failure> {
    let (input, mut all) = (Input::read(path)?, Vec::new());
    for document in input.documents()?.into_iter().filter(|document| !document.value.is_null()) {
        for value in document.value.as_array().map_or(std::slice::from_ref(&document.value), Vec::as_slice) {
            let problem = |cause: &dyn Display| {
                input.unusable(format!("line {}: this is not from failopen status -o json: {cause}", document.line))
            };
            let status = Status::deserialize(value).map_err(|error| problem(&error))?;
            all.push(Some(status).filter(Status::is_whole).ok_or_else(|| problem(&"it has no state"))?);
        }
    }
    // An empty pipe means that no replica answered, which must not read as "No faults".
    if all.is_empty() { Err(input.unusable("there is no status here")) } else { Ok(all) }
}

fn describe_dial(dialled: &Result<(), String>) -> String {
    match dialled {
        Ok(()) => "A dial to the webhook succeeds".to_owned(),
        Err(why) => format!("A dial to the webhook fails: {why}"),
    }
}

fn newest_capture() -> Result<Vec<u8>, Failure> {
    let folder = environment("FAILOPEN_CAPTURE_DIR").filter(|folder| !folder.trim().is_empty());
    let folder = folder.ok_or_else(|| Failure::unusable("FAILOPEN_CAPTURE_DIR is not set: give inject --capture"))?;
    let newest =
        captures::list(Path::new(folder.trim())).and_then(|paths| paths.first().map(std::fs::read).transpose());
    let newest = newest.map_err(|error| Failure::failed(format!("FAILOPEN_CAPTURE_DIR: {error}")))?;
    newest.ok_or_else(|| Failure::failed("no bad patch has been captured here"))
}

pub(crate) fn render(status: &Status, dialled: Option<Result<(), String>>) -> Vec<String> {
    let reach = if status.webhook_unreachable { "; the webhook is unreachable" } else { "" };
    let mut lines = vec![format!("failopen {}: {}{reach}", status.version, status.state)];
    let mut section = |heading: &str, body: Vec<String>| {
        if !body.is_empty() {
            lines.extend(
                [String::new(), heading.to_owned()].into_iter().chain(body.iter().map(|line| format!("  {line}"))),
            );
        }
    };
    section("Workloads with faults", workloads(status));
    for Splicing { cause, open, total, advice } in &status.splicing {
        section(&format!("Spliced for {cause}: {open} open, {total} in all"), vec![advice.clone()]);
    }
    section("The webhook", dialled.iter().map(describe_dial).collect());
    section("The rules file is unusable", status.rules_file_error.iter().cloned().collect());
    section("Rules from the file", status.file_rules.clone());
    let setting = |(name, value): (&String, &String)| {
        let line = |(index, line)| format!("{:30} {line}", if index == 0 { name } else { "" });
        value.lines().enumerate().map(line).collect::<Vec<_>>()
    };
    section("Settings", status.settings.iter().flat_map(setting).collect());
    section("Last faults, oldest first", status.faults.iter().flat_map(fault).collect());
    if status.faults.is_empty() {
        lines.extend([
            String::new(),
            "No faults since failopen started. For older pods, run failopen missed".to_owned(),
        ]);
    }
    lines
}

fn workloads(status: &Status) -> Vec<String> {
    if status.workloads.is_empty() {
        return Vec::new();
    }
    let row = |Group {
                   key: Key { namespace, owner, resource, path, reason, outcome },
                   tally: Tally { count, first, last },
               }: &Group| {
        let [first, last] = [first, last].map(|time| format!("{time:.19}Z"));
        [&count.to_string(), namespace, owner, resource, path, reason, outcome, &first, &last].map(String::clone)
    };
    let heading = ["COUNT", "NAMESPACE", "OWNER", "RESOURCE", "PATH", "REASON", "OUTCOME", "FIRST", "LAST"];
    let mut lines = table(heading, status.workloads.iter().map(row));
    lines.extend(
        (status.workloads_dropped > 0).then(|| format!("{} older groups have been dropped", status.workloads_dropped)),
    );
    lines
}

fn fault(Incident { time, outcome, reason, policy, rule, file_rule, about, message }: &Incident) -> [String; 3] {
    let About { path, uid, operation, resource, namespace, user, dry_run, .. } = about;
    let name = if about.name.is_empty() { about.workload() } else { &about.name };
    let object = if namespace.is_empty() { name.to_owned() } else { format!("{namespace}/{name}") };
    let by = rule
        .map(|index| format!(" by rule {index}"))
        .or(file_rule.map(|index| format!(" by rule {index} of the file")));
    [
        format!("{time}  {outcome} ({reason}), policy {policy}{}", by.unwrap_or_default()),
        format!(
            "  {path}  {operation} {resource} {object}  uid {uid}  user {user}{}",
            if *dry_run { "  dry run" } else { "" }
        ),
        format!("  {message}"),
    ]
}
