//! `failopen missed`.

use std::collections::BTreeMap;

use clap::Args;

use super::live;
use super::output::{Output, table};
use super::process::{Failure, Progress};
use crate::tools::missed::{Missed, Unknown, WorkloadRow};

/// How many items of a list the text shows. The JSON has them all.
const SHOWN: usize = 3;

#[derive(Args)]
pub(super) struct Arguments {
    #[arg(long, short, value_enum, ignore_case = true, default_value_t)]
    output: Output,
    #[command(flatten)]
    cluster: live::Flags,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let progress = Progress::new();
    let missed =
        arguments.cluster.connect()?.find_missed(&arguments.cluster.for_kubectl(), &|line| progress.show(line))?;
    drop(progress);
    arguments.output.print(&missed, || render(&missed))?;
    match (&missed.workloads[..], &missed.unknowns[..]) {
        ([], []) => Ok(()),
        ([], _) => Err(Failure::Unusable(Vec::new())),
        _ => Err(Failure::Failed(Vec::new())),
    }
}

fn render(Missed { checked, workloads, unknowns }: &Missed) -> Vec<String> {
    let row = |WorkloadRow { namespace, owner, pods, missing, cure }: &WorkloadRow| {
        [namespace.clone(), owner.clone(), pods.len().to_string(), some_of(missing), cure.clone()]
    };
    let mut lines = Vec::new();
    if !workloads.is_empty() {
        lines.extend(table(["NAMESPACE", "OWNER", "PODS", "MISSING", "CURE"], workloads.iter().map(row)));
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
        lines.extend((!workloads.is_empty()).then(|| format!("  {}", some_of(&workloads))));
        lines.push(String::new());
    }
    let found: usize = workloads.iter().map(|workload| workload.pods.len()).sum();
    lines.push(match (found, unknowns.is_empty()) {
        (0, true) => format!("Nothing is missing. Pods checked: {checked}"),
        (_, true) => format!("Pods that lack something: {found} of {checked}"),
        (_, false) => format!("Pods that lack something: {found} of {checked}, and the unknowns may hide more"),
    });
    lines
}

fn some_of(items: &[String]) -> String {
    match items.split_at_checked(SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{}, and {} more", shown.join(", "), rest.len()),
        _ => items.join(", "),
    }
}
