//! `failopen check`: the server's verdict, on files.

mod cluster;
mod report;
mod subject;

use std::sync::Arc;

use clap::{ArgGroup, Args, ValueEnum};
use serde_json::json;

use super::process::{Failure, environment, print, tell, unknown_variables};
use crate::config::Judging;
use crate::policy::Finding;
use crate::verdict::envelope::Answer;
use crate::verdict::review::{Reach, Review};
use crate::verdict::types::Table;
use cluster::OnDemand;
use report::Report;

const AFTER_HELP: &str = "\
A FILE is JSON or YAML, or - for standard input. FAILOPEN_POLICY, FAILOPEN_RULES, FAILOPEN_ERROR_CODES,
FAILOPEN_ERROR_MESSAGES, FAILOPEN_CHECKS, FAILOPEN_KEEP, FAILOPEN_REPAIR and FAILOPEN_KUBECONFIG apply
as they do when serving.";

#[derive(Args)]
#[command(
    group(ArgGroup::new("subject").required(true).args(["review", "object"])),
    after_help = AFTER_HELP
)]
pub(super) struct Arguments {
    #[command(flatten)]
    files: subject::Files,
    /// The webhook's path, for rules that name paths
    #[arg(long, default_value = "/")]
    path: String,
    #[arg(long, short, value_enum, ignore_case = true, default_value = "text")]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Text,
    Json,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    unknown_variables().iter().for_each(|warning| tell(&format!("failopen: warning: {warning}")));
    let Judging { mut judge, kubeconfig, .. } = Judging::parse(&environment).map_err(Failure::Unusable)?;
    let (request, answer) = subject::read(&arguments.files)?;
    let too_large = || Failure::unusable("the input is nested too deeply, or has too many values, to check");
    let review = Review::read(&request, Reach::BothObjects).map_err(|_| too_large())?;
    if kubeconfig.is_none() && Table::embedded().kind(&review.gvk()).is_none() {
        tell("failopen: warning: this kind is not built in: without FAILOPEN_KUBECONFIG, only its metadata is checked");
    }
    judge.cluster = kubeconfig.map(OnDemand::new).transpose()?.flatten().map(|cluster| Arc::new(cluster) as _);
    let judged = Arc::new(judge).judge(&arguments.path, request.as_bytes(), Answer::ok(answer.as_bytes()));
    let (choice, finding) = judged.ok_or_else(too_large)?;
    if matches!(finding, Finding::Unjudged(_)) {
        return Err(too_large());
    }
    let report = Report::new(&finding, &choice);
    match arguments.output {
        Output::Text => print(report.text(choice.policy.action(&finding)).as_bytes())?,
        Output::Json => print(format!("{:#}\n", json!(report)).as_bytes())?,
    }
    finding.fault().map_or(Ok(()), |_| Err(Failure::Failed(Vec::new())))
}
