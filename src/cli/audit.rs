//! `failopen audit`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

use super::live;
use super::output::{Output, table, word};
use super::process::Failure;
use crate::policy::Policy;
use crate::sidecar::tls;
use crate::tools::audit::{self, Audit, Finding, Row, Severity};
use crate::tools::input::Input;
use crate::tools::live::Read;
use crate::tools::manifest::Manifests;

const AFTER_HELP: &str = "\
For a whole cluster:
  failopen audit --live
Or from a dump, which shows less:
  kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations,namespaces,services,\\
deployments,statefulsets,daemonsets,horizontalpodautoscalers,customresourcedefinitions -A -o yaml | failopen audit";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub(super) struct Arguments {
    /// YAML or JSON manifests, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    #[arg(long, short, value_enum, ignore_case = true, default_value_t)]
    output: Output,
    /// The least severity of a finding that makes it exit 1
    #[arg(long, value_name = "SEVERITY", value_enum, ignore_case = true, default_value = "error")]
    fail_on: FailOn,
    /// Read the cluster in place of a file. It changes nothing there
    #[arg(long, conflicts_with = "file", help_heading = "Reading a cluster")]
    live: bool,
    #[command(flatten)]
    cluster: live::Flags,
}

#[derive(Clone, Copy, ValueEnum)]
enum FailOn {
    Error,
    Warning,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    arguments.cluster.check(arguments.live)?;
    let (audit, has_every_hook) =
        if arguments.live { of_cluster(&arguments.cluster)? } else { (of_file(&arguments.file)?, true) };
    let if_empty = match arguments.live {
        _ if !has_every_hook => "The webhook configurations could not be read.",
        true => "No admission webhook was found.",
        _ => "The input has no hook. One that a webhook registers at run time shows only in a cluster.",
    };
    arguments.output.print(&audit, || render(&audit, if_empty))?;
    let least = match arguments.fail_on {
        FailOn::Error => Severity::Error,
        FailOn::Warning => Severity::Warning,
    };
    match audit.reaches(least) {
        true => Err(Failure::Failed(Vec::new())),
        _ if has_every_hook => Ok(()),
        _ => Err(Failure::unusable(
            "you lack the permission to list mutatingwebhookconfigurations or validatingwebhookconfigurations",
        )),
    }
}

fn of_file(path: &Path) -> Result<Audit, Failure> {
    let (input, documents) = Input::read_manifests(path)?;
    documents.iter().try_for_each(|document| input.objects(document.line, &document.value).map(drop))?;
    let manifests = Manifests::read(documents.iter().map(|document| &document.value));
    Ok(audit::audit(manifests, tls::now(), None).map_err(|problem| input.unusable(problem))?)
}

/// With whether every hook could be listed.
fn of_cluster(flags: &live::Flags) -> Result<(Audit, bool), Failure> {
    let Read { objects, live, has_every_hook } = flags.connect()?.read_for_audit(flags.for_kubectl())?;
    Ok((audit::audit(Manifests::read(&objects), tls::now(), Some(&live)).map_err(Failure::unusable)?, has_every_hook))
}

fn render(Audit { hooks, findings, unknowns, notes }: &Audit, if_empty: &str) -> Vec<String> {
    let mut lines = if hooks.is_empty() { vec![if_empty.to_owned()] } else { overview(hooks) };
    if findings.is_empty() && !hooks.is_empty() {
        lines.extend([String::new(), "No findings".to_owned()]);
    }
    for finding in alike(findings) {
        lines.extend(paragraph(&finding));
    }
    for note in alike(notes) {
        let configurations = hooks.iter().filter(|hook| note.1.contains(&*hook.name)).map(|it| &*it.configuration);
        let names = Vec::from_iter(configurations.collect::<BTreeSet<_>>()).join(", ");
        lines.extend([String::new(), format!("note: {}: {}: {names}", word(note.0.id), note.0.message)]);
    }
    lines.extend(alike(unknowns).iter().flat_map(paragraph));
    lines
}

/// One webhook often serves many hooks, which then share a finding.
fn alike(findings: &[Finding]) -> Vec<(&Finding, BTreeSet<&str>)> {
    let runs = findings.chunk_by(|a, b| (a.id, &a.message) == (b.id, &b.message));
    runs.filter_map(|run| Some((run.first()?, run.iter().map(|it| &*it.hook).collect()))).collect()
}

fn paragraph((Finding { id, severity, message, .. }, hooks): &(&Finding, BTreeSet<&str>)) -> [String; 3] {
    let heading = format!("{}: {}: {}", word(severity), word(id), Vec::from_iter(hooks.clone()).join(", "));
    [String::new(), heading.trim_end_matches([':', ' ']).to_owned(), format!("  {message}")]
}

fn overview(hooks: &[Row]) -> Vec<String> {
    let row = |hook: &Row| {
        let workloads = if hook.workloads.is_empty() { "-".to_owned() } else { hook.workloads.join(", ") };
        let timeout = format!("{}s", hook.timeout_seconds);
        let covered = match (hook.covered, &hook.conditions[..]) {
            (false, _) => "no",
            (true, []) => "yes",
            (true, _) => "yes, if",
        };
        // A bad patch that cannot be mended still blocks.
        let covered = if hook.policy == Some(Policy::Repair.name()) { &format!("{covered} (Repair)") } else { covered };
        [&*hook.name, hook.kind, hook.failure_policy, &timeout, &workloads, covered].map(str::to_owned)
    };
    let mut lines = table(["HOOK", "KIND", "FAILURE POLICY", "TIMEOUT", "WORKLOAD", "COVERED"], hooks.iter().map(row));
    let conditions = hooks.iter().flat_map(|hook| &hook.conditions).map(|it| it.condition.as_str());
    for condition in conditions.collect::<BTreeSet<_>>() {
        let depending = hooks.iter().filter(|hook| hook.conditions.iter().any(|it| it.condition == condition));
        let names = Vec::from_iter(depending.map(|hook| hook.name.as_str()).collect::<BTreeSet<_>>());
        lines.extend([String::new(), format!("{}: covered if {condition}", names.join(", "))]);
    }
    lines
}
