//! `failopen audit`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

use super::audit_text::render;
use super::live;
use super::output::Output;
use super::process::Failure;
use crate::sidecar::tls;
use crate::tools::audit::{self, Audit, Severity};
use crate::tools::input::Input;
use crate::tools::live::Read;
use crate::tools::manifest::Manifests;
use crate::tools::shell::program;

fn examples() -> String {
    format!(
        "\
For a whole cluster:
  {0} audit --live
Or from a dump, which shows less:
  kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations,namespaces,services,\\
deployments,statefulsets,daemonsets,horizontalpodautoscalers,customresourcedefinitions -A -o yaml | {0} audit",
        program()
    )
}

#[derive(Args)]
#[command(after_help = examples())]
pub(super) struct Arguments {
    /// YAML or JSON manifests, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    /// The format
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
