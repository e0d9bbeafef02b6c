//! `failopen status`: `/status` for a person, of one replica or of several, or the newest capture. And `failopen drain`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use rustix::process::{Pid, Signal, kill_process};

use super::output::{Output, table};
use super::process::{Failure, environment, print, runtime};
use crate::sidecar::client::connection::AdminError;
use crate::sidecar::telemetry::admin::Status;
use crate::sidecar::telemetry::{About, Group, Incident, Key, RecentCalls, Splicing, Tally, captures};
use crate::sidecar::{config, tls};
use crate::tools::shell::program;
use crate::tools::status::{dial, fetch, is_failing, last_failure, merge, read};

#[derive(Args)]
pub(super) struct Arguments {
    /// Ask no server, and merge what several replicas printed with -o json. - is standard input
    #[arg(conflicts_with_all = ["capture", "dial"])]
    files: Vec<PathBuf>,
    /// Print the newest bad patch in FAILOPEN_CAPTURE_DIR with its review, for check --review
    #[arg(long)]
    capture: bool,
    /// Only dial the webhook and say what the recent calls show. Exits 1 if either fails
    #[arg(long, conflicts_with_all = ["capture", "output"])]
    dial: bool,
    /// The format
    #[arg(long, short, value_enum, ignore_case = true, default_value_t)]
    output: Output,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    if arguments.capture {
        return print(&newest_capture()?);
    }
    if arguments.dial {
        // Any pod may ask for a dial, and the status may be private.
        let (dialled, status) = (ask(dial)?, ask(fetch).unwrap_or_default());
        let lines = describe_webhook(Some(&dialled), &status);
        let is_well = dialled.is_ok() && !is_failing(&status, tls::now());
        return if is_well { Output::Text.print(&(), || lines) } else { Err(Failure::Failed(lines)) };
    }
    if !arguments.files.is_empty() {
        let all: Vec<_> = arguments.files.iter().map(|path| read(path)).collect::<Result<_, _>>()?;
        let all: Vec<_> = all.into_iter().flatten().collect();
        let status = merge(&all);
        return arguments
            .output
            .print(&status, || [vec![format!("Replicas: {}", all.len())], render(&status, None)].concat());
    }
    let status = ask(fetch)?;
    // An older failopen cannot be asked to dial, and its status is still worth reading.
    arguments.output.print(&status, || render(&status, ask(dial).ok()))
}

/// Asks the failopen that listens on `FAILOPEN_ADMIN_ADDR`, from an image that has no shell and no curl.
fn ask<T>(request: impl AsyncFnOnce(SocketAddr) -> Result<T, AdminError>) -> Result<T, Failure> {
    let admin = config::admin_address(&environment).map_err(Failure::Unusable)?;
    let address =
        SocketAddr::new(admin.ip.filter(|ip| !ip.is_unspecified()).unwrap_or(Ipv4Addr::LOCALHOST.into()), admin.port);
    let answer = runtime(1)?.block_on(async { tokio::time::timeout(Duration::from_secs(5), request(address)).await? });
    answer
        .map_err(|error| Failure::failed(format!("cannot read the status at {address} (FAILOPEN_ADMIN_ADDR): {error}")))
}

/// `failopen drain`. No request may change anything, so the kernel decides who may send the signal.
pub(super) fn drain() -> Result<(), Failure> {
    let program = |process: &str| std::fs::read_link(format!("/proc/{process}/exe")).ok();
    // Through a forwarded port, the number is that of a process on another machine.
    let is_here = |pid: &Pid| program(&pid.as_raw_nonzero().to_string()).is_some_and(|it| Some(it) == program("self"));
    let pid = Pid::from_raw(ask(fetch)?.pid.max(0)).filter(is_here);
    let pid = pid.ok_or_else(|| Failure::failed("that failopen is not in this container"))?;
    kill_process(pid, Signal::TERM).map_err(|error| Failure::failed(format!("cannot signal failopen: {error}")))
}

/// What a dial shows, and what the recent calls do.
fn describe_webhook(dialled: Option<&Result<(), String>>, status: &Status) -> Vec<String> {
    let dial = dialled.map(|dialled| match dialled {
        Ok(()) => "A dial to the webhook succeeds".to_owned(),
        Err(why) => format!("A dial to the webhook fails: {why}"),
    });
    let last = last_failure(status).map(|it| format!(", the newest at {:.19}Z ({})", it.time, it.reason));
    let calls = match status.recent_calls {
        RecentCalls { count: 0, .. } => None,
        RecentCalls { count, failed: 0, .. } => Some(format!("Recent calls: {count}, and none failed")),
        RecentCalls { count, failed, failed_in_a_row } => {
            let since = if failed_in_a_row == 0 { "It has answered since" } else { "It has answered none since" };
            Some(format!("Recent calls: {count}, and {failed} failed{}. {since}", last.unwrap_or_default()))
        }
    };
    dial.into_iter().chain(calls).collect()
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
    section("The webhook", describe_webhook(dialled.as_ref(), status));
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
            format!("No faults since failopen started. For older pods, run {} missed", program()),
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
