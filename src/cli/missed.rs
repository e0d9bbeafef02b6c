//! `failopen missed`.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::Args;
use tokio::signal::unix::SignalKind;

use super::live;
use super::output::{Output, table};
use super::process::{Failure, Progress, listen, tell};
use crate::policy::{MARK, duration};
use crate::tools::live::Restart;
use crate::tools::missed::{Missed, OwnerName, Unknown, WorkloadRow};
use crate::tools::shell::abbreviate;

#[derive(Args)]
pub(super) struct Arguments {
    /// Evict the pods that it finds, one at a time, of every workload or only of these. It spares bare pods and Jobs
    #[arg(long, value_name = "KIND/NAME", num_args = 0..)]
    restart: Option<Vec<OwnerName>>,
    /// How long --restart waits for one pod to be evicted and replaced, before it gives up on that workload
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, default_value = "5m", requires = "restart")]
    timeout: Duration,
    /// The format
    #[arg(long, short, value_enum, ignore_case = true, default_value_t)]
    output: Output,
    #[command(flatten)]
    cluster: live::Flags,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let missed = find(arguments)?;
    arguments.output.print(&missed, || render(&missed))?;
    match (&missed.workloads[..], &missed.unknowns[..]) {
        ([], []) => Ok(()),
        ([], _) => Err(Failure::Unusable(Vec::new())),
        _ => Err(Failure::Failed(Vec::new())),
    }
}

/// With `--restart`, what is left afterwards.
fn find(Arguments { restart, timeout, cluster, .. }: &Arguments) -> Result<Missed, Failure> {
    // kubectl takes 0 for no limit. Here it would evict a pod of every workload, and wait for none.
    if timeout.is_zero() {
        return Err(Failure::unusable("--timeout must be more than 0"));
    }
    let (flags, cluster, progress) = (cluster.for_kubectl(), cluster.connect()?, Progress::new());
    let Some(only) = restart else { return Ok(cluster.find_missed(&flags, &|line| progress.show(line))?) };
    let mut interrupt = cluster.in_runtime(|| listen(SignalKind::interrupt()))?;
    let mut terminate = cluster.in_runtime(|| listen(SignalKind::terminate()))?;
    let stop = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let say = |line: &str| {
        progress.clear();
        tell(line);
    };
    let restart = Restart { only, timeout: *timeout, say: &say };
    Ok(cluster.restart_missed(&restart, &flags, &|line| progress.show(line), stop)?)
}

fn render(Missed { checked, workloads, unknowns, marked_and_whole }: &Missed) -> Vec<String> {
    let row = |WorkloadRow { namespace, owner, pods, missing, hooks, .. }: &WorkloadRow| {
        [namespace.clone(), owner.clone(), pods.len().to_string(), abbreviate(missing), abbreviate(hooks)]
    };
    let mut lines = Vec::new();
    if !workloads.is_empty() {
        let mut rows = table(["NAMESPACE", "OWNER", "PODS", "MISSING", "HOOKS"], workloads.iter().map(row)).into_iter();
        lines.extend(rows.next());
        lines.extend(rows.zip(workloads).flat_map(|(row, workload)| [row, format!("  {}", workload.cure)]));
        lines.push(String::new());
    }
    // A webhook that is down makes the same unknown of every workload.
    let mut by_message = BTreeMap::<_, Vec<_>>::new();
    for Unknown { namespace, owner, message, .. } in unknowns {
        let workload =
            namespace.as_ref().zip(owner.as_ref()).map(|(namespace, owner)| format!("{owner} in {namespace}"));
        by_message.entry(message).or_default().extend(workload);
    }
    for (message, workloads) in by_message {
        lines.push(format!("unknown: {message}"));
        lines.extend((!workloads.is_empty()).then(|| format!("  {}", abbreviate(&workloads))));
        lines.push(String::new());
    }
    if *marked_and_whole > 0 {
        lines.push(format!("Pods with the label {MARK} that the webhooks would not have changed: {marked_and_whole}"));
    }
    let found: usize = workloads.iter().map(|workload| workload.pods.len()).sum();
    lines.push(match (found, unknowns.is_empty()) {
        (0, true) => format!("Nothing is missing. Pods checked: {checked}"),
        (_, true) => format!("Pods that lack something: {found} of {checked}"),
        (_, false) => format!("Pods that lack something: {found} of {checked}, and the unknowns may hide more"),
    });
    lines
}
