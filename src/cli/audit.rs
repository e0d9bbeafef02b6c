//! `failopen audit`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;

use super::input::Input;
use super::output::{Output, table};
use super::process::Failure;
use crate::audit::{self, Audit, Finding, Row};
use crate::manifest::Manifests;
use crate::policy::Policy;
use crate::tls;

const AFTER_HELP: &str = "\
For a whole cluster:
  kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations,namespaces,services,\\
deployments,statefulsets,daemonsets,horizontalpodautoscalers -A -o yaml | failopen audit";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub(super) struct Arguments {
    /// YAML or JSON manifests, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    #[arg(long, short, value_enum, ignore_case = true, default_value_t)]
    output: Output,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let (input, documents) = Input::read_manifests(&arguments.file)?;
    let values: Vec<_> = documents.into_iter().map(|document| (document.line, document.value)).collect();
    values.iter().try_for_each(|(line, value)| input.objects(*line, value).map(drop))?;
    let audit = audit::audit(Manifests::read(values.iter().map(|(_, value)| value)), tls::now());
    let audit = audit.map_err(|problem| input.unusable(problem))?;
    arguments.output.print(&audit, || render(&audit))?;
    if audit.has_error() { Err(Failure::Failed(Vec::new())) } else { Ok(()) }
}

fn render(Audit { hooks, findings, unknowns }: &Audit) -> Vec<String> {
    if hooks.is_empty() {
        return vec![
            "The input has no webhook configuration. One that a webhook registers at run time shows only in a cluster."
                .to_owned(),
        ];
    }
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
    if findings.is_empty() {
        lines.extend([String::new(), "No findings".to_owned()]);
    }
    // One webhook often serves many hooks, which then share a finding.
    let are_alike = |a: &Finding, b: &Finding| (a.id, &a.message) == (b.id, &b.message);
    let mut unknowns: Vec<_> = unknowns.iter().collect();
    unknowns.sort_by_key(|unknown| unknown.id);
    for list in [findings.iter().collect(), unknowns] {
        for alike in list.chunk_by(|a, b| are_alike(a, b)) {
            let Some(Finding { id, severity, message, .. }) = alike.first() else { continue };
            let hooks = Vec::from_iter(alike.iter().map(|finding| finding.hook.as_str()).collect::<BTreeSet<_>>());
            lines.extend([
                String::new(),
                format!("{severity}: {}: {}", <&str>::from(*id), hooks.join(", ")),
                format!("  {message}"),
            ]);
        }
    }
    lines
}
