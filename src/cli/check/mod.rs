//! `failopen check`: the server's verdict, on files or on a webhook's own answers.

mod report;
mod url;

use std::sync::Arc;

use clap::{ArgGroup, Args};

use super::output::Output;
use super::process::{Failure, environment, runtime, unknown_variables, warn};
use crate::policy::{Assessment, Rules};
use crate::sidecar::config::Judging;
use crate::sidecar::server::reload;
use crate::tools::check::{OnDemand, review};
use crate::verdict::envelope::Answer;
use crate::verdict::review::{Reach, Review};
use crate::verdict::types::Table;
use report::Report;

const AFTER_HELP: &str = "\
A FILE is JSON or YAML, or - for standard input. The FAILOPEN_* settings for the policy, the rules, errors, the checks
and the cluster apply as they do when serving.";

#[derive(Args)]
#[command(
    group(ArgGroup::new("subject").required(true).args(["review", "object", "url"])),
    after_help = AFTER_HELP
)]
pub(super) struct Arguments {
    #[command(flatten)]
    files: review::Files,
    /// The webhook's path, for rules that name paths
    #[arg(long, default_value = "/")]
    path: String,
    /// The format
    #[arg(long, short, value_enum, ignore_case = true, default_value = "text")]
    output: Output,
    #[command(flatten)]
    live: url::Arguments,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    unknown_variables().iter().for_each(|warning| warn(warning));
    let Judging { mut judge, kubeconfig, rules_file, .. } = Judging::parse(&environment).map_err(Failure::Unusable)?;
    if let Some(path) = rules_file {
        let rules = reload::read(&path).and_then(|text| Rules::parse(&text).map_err(|errors| errors.join("; ")));
        judge
            .file_rules
            .store(rules.map_err(|error| Failure::unusable(format!("FAILOPEN_RULES_FILE: {error}")))?.into());
    }
    let has_cluster = kubeconfig.is_some();
    if let Some(kubeconfig) = kubeconfig {
        judge.cluster = OnDemand::new(kubeconfig, runtime(1)?, warn).map(|cluster| Arc::new(cluster) as _);
    }
    if let Some(url) = &arguments.live.url {
        return url::run(url, &arguments.live, judge, arguments.output);
    }
    let (request, answer) = review::read(&arguments.files)?;
    let too_large = || Failure::unusable("the input is nested too deeply, or has too many values, to check");
    let review = Review::read(&request, Reach::BothObjects).map_err(|_| too_large())?;
    if !has_cluster && Table::embedded().kind(&review.gvk()).is_none() {
        warn("this kind is not built in: without FAILOPEN_KUBECONFIG, only its metadata is checked");
    }
    let judged = Arc::new(judge).judge(&arguments.path, request.as_bytes(), Answer::ok(answer.as_bytes()));
    let (choice, assessment) = judged.ok_or_else(too_large)?;
    if matches!(assessment, Assessment::Unjudged(_)) {
        return Err(too_large());
    }
    let report = Report::new(&assessment, &choice);
    arguments.output.print(&report, || report.lines(choice.policy.action(&assessment)))?;
    if report.is_fault() { Err(Failure::Failed(Vec::new())) } else { Ok(()) }
}
