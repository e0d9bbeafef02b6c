//! `failopen check`: the server's verdict, on files.

mod report;
mod subject;

use std::path::PathBuf;
use std::sync::Arc;

use clap::{ArgGroup, Args, ValueEnum};
use serde_json::json;

use super::{Failure, environment, print, runtime, tell, unknown_variables};
use crate::cluster;
use crate::config::{Judging, Kubeconfig};
use crate::policy::Finding;
use crate::verdict::Schemas;
use crate::verdict::review::{Gvk, Reach, Review};
use crate::verdict::schema::Published;
use crate::verdict::types::Table;
use report::Report;

const AFTER_HELP: &str = "\
A FILE is JSON or YAML, or - for standard input. FAILOPEN_POLICY, FAILOPEN_RULES, FAILOPEN_ERROR_CODES,
FAILOPEN_CHECKS, FAILOPEN_REPAIR and FAILOPEN_KUBECONFIG apply as they do when serving.";

#[derive(Args)]
#[command(
    group(ArgGroup::new("subject").required(true).args(["review", "object"])),
    after_help = AFTER_HELP
)]
pub(super) struct Arguments {
    /// The AdmissionReview that the apiserver sent
    #[arg(long, value_name = "FILE", requires = "response")]
    review: Option<PathBuf>,
    /// The AdmissionReview that the webhook answered with
    #[arg(long, value_name = "FILE", requires = "review", conflicts_with = "object")]
    response: Option<PathBuf>,
    /// An object, as the webhook gets it
    #[arg(long, value_name = "FILE", requires = "patch")]
    object: Option<PathBuf>,
    /// A JSON patch for it
    #[arg(long, value_name = "FILE", requires = "object", conflicts_with = "review")]
    patch: Option<PathBuf>,
    /// The stored object, which makes the request an update
    #[arg(long, value_name = "FILE", requires = "object", conflicts_with = "review")]
    old_object: Option<PathBuf>,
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
    let judging = Judging::parse(&environment).map_err(Failure::Unusable)?;
    let (request, envelope) = subject::read(arguments)?;
    let too_large = || Failure::unusable("the input is nested too deeply, or has too many values, to check");
    let review = Review::read(&request, Reach::BothObjects).map_err(|_| too_large())?;
    let choice = judging.policies.choose(&arguments.path, &review);
    if judging.kubeconfig.is_none() && Table::embedded().kind(&review.gvk()).is_none() {
        tell("failopen: warning: this kind is not built in: without FAILOPEN_KUBECONFIG, only its metadata is checked");
    }

    let source = judging.kubeconfig.as_ref().filter(|_| !envelope.patch().is_empty());
    let schemas = source.map(|source| Fetched::now(source, &review.gvk())).transpose()?;
    let schemas = schemas.as_ref().map(|schemas| schemas as &dyn Schemas);
    let finding = judging.policies.examine(choice, request.as_bytes(), envelope, schemas);
    if matches!(finding, Finding::Unjudged(_)) {
        return Err(too_large());
    }
    let report = Report::new(&finding, choice);
    match arguments.output {
        Output::Text => print(report.text(choice.policy.action(&finding)).as_bytes())?,
        Output::Json => print(format!("{:#}\n", json!(report)).as_bytes())?,
    }
    finding.fault().map_or(Ok(()), |_| Err(Failure::Failed(Vec::new())))
}

/// The one schema that a check needs.
struct Fetched(Option<Arc<Published>>);

impl Fetched {
    fn now(source: &Kubeconfig, gvk: &Gvk<'_>) -> Result<Self, Failure> {
        match runtime(1)?.block_on(cluster::fetch(source, &gvk.group, &gvk.version, None)) {
            Ok(fetched) => Ok(Self(fetched.map(|fetched| Arc::new(fetched.published)))),
            Err(error) => {
                tell(&format!(
                    "failopen: warning: FAILOPEN_KUBECONFIG: {error}; checking without the cluster's schema"
                ));
                Ok(Self(None))
            }
        }
    }
}

impl Schemas for Fetched {
    fn lookup(&self, _: &Gvk<'_>) -> Option<Arc<Published>> {
        self.0.clone()
    }

    fn doubt(&self, _: &Gvk<'_>) {}
}
