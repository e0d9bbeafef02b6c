//! `failopen check --url`: sends objects to a running webhook, and judges what it answers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use serde::Serialize;

use super::objects::{self, Source};
use super::report::Report;
use crate::cli::input::Input;
use crate::cli::output::Output;
use crate::cli::process::{Failure, runtime, tell};
use crate::config::values::Origin;
use crate::policy::{Judge, duration};
use crate::simulate::{Outcome, Sequence, Step, WebhookClient, samples};
use crate::tls::Authority;
use crate::verdict::facts::{Facts, Level, Security};
use crate::verdict::review::Gvk;
use crate::verdict::schema::Published;
use crate::verdict::{Checks, ClusterView, Reason};

/// After this many objects in a row with no answer, the rest would only take time.
const MAX_UNANSWERED: usize = 3;

#[derive(Args)]
#[group(id = "live")]
#[command(next_help_heading = "Asking a webhook")]
pub(super) struct Arguments {
    /// Send objects to the webhook at this URL, as an apiserver would, and judge its answers
    #[arg(long, conflicts_with = "path")]
    pub url: Option<String>,
    /// Manifests of the objects to send [default: a few awkward pods]
    #[arg(value_name = "FILE-OR-FOLDER", requires = "url", conflicts_with_all = ["review", "object"])]
    objects: Vec<PathBuf>,
    /// Verify the webhook with this PEM file. A loopback URL needs none
    #[arg(long, value_name = "FILE", requires = "url")]
    ca: Option<PathBuf>,
    /// The name in the webhook's certificate, if it is not the URL's host
    #[arg(long, value_name = "NAME", requires = "url")]
    server_name: Option<String>,
    /// A patch is also bad if it makes a pod break this level
    #[arg(long, value_name = "LEVEL", requires = "url", ignore_case = true, value_parser = ["privileged", "baseline", "restricted"])]
    pod_security: Option<String>,
    /// Leave out steps that your hook's rules or selectors would never send it
    #[arg(long, value_name = "STEP", value_enum, value_delimiter = ',', ignore_case = true, requires = "url")]
    skip: Vec<Step>,
    /// How long each call may take
    #[arg(long, value_parser = duration::parse, default_value = "10s")]
    timeout: Duration,
}

/// The fields of `--output json`.
#[derive(Serialize)]
struct Summary<'a> {
    verdict: &'static str,
    results: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    file: &'a str,
    object: &'a str,
    step: Step,
    #[serde(flatten)]
    report: Report<'a>,
    /// Pointers to what the patch adds, and the apiserver would drop.
    unknown: &'a [String],
}

pub(super) fn run(url: &str, arguments: &Arguments, mut judge: Judge, output: Output) -> Result<(), Failure> {
    let (client, path) = client(url, arguments)?;
    let level = arguments.pod_security.as_ref().and_then(|level| Level::parse(&level.to_lowercase()));
    if let Some(level) = level {
        judge.checks = Checks::Admit;
        judge.cluster = Some(Arc::new(Enforcing { level, cluster: judge.cluster.take() }));
    }
    let sources = match &arguments.objects[..] {
        [] => samples(level.is_some()).into_iter().map(|object| Source::new("built in", object)).collect(),
        paths => objects::read(paths)?,
    };
    let mut sequence =
        Sequence { judge: judge.into(), path, skipped: &arguments.skip, client, runtime: runtime(1)?, calls: 0 };
    for Source { file, name, object } in &sources {
        let dropped = sequence.vet(object).map_err(|fault| Failure::unusable(format!("{file}: {name}: {fault}")))?;
        dropped.iter().for_each(|pointer| {
            tell(&format!("failopen: warning: {file}: {name}: {pointer} is unknown, and is not sent"))
        });
    }

    let mut outcomes: Vec<(&Source, Vec<Outcome>)> = Vec::new();
    for source in &sources {
        let unanswered =
            outcomes.iter().rev().take_while(|(_, steps)| steps.first().is_some_and(Outcome::has_no_answer));
        if unanswered.count() == MAX_UNANSWERED {
            tell(&format!(
                "failopen: the webhook does not answer: stopping after {} of {} objects",
                outcomes.len(),
                sources.len()
            ));
            break;
        }
        outcomes.push((source, sequence.run(&source.object)));
    }
    let results: Vec<_> =
        outcomes.iter().flat_map(|(source, steps)| steps.iter().map(|outcome| Entry::new(source, outcome))).collect();
    if results.is_empty() {
        return Err(Failure::unusable("--skip leaves nothing to send"));
    }
    let has_fault = results.iter().any(|entry| entry.report.is_fault());
    let summary = Summary { verdict: if has_fault { "fault" } else { "good" }, results };
    output.print(&summary, || render(&summary.results, outcomes.len()))?;
    if has_fault { Err(Failure::Failed(Vec::new())) } else { Ok(()) }
}

/// A client for the URL, and the URL's path.
fn client<'u>(
    url: &'u str,
    Arguments { ca, server_name, timeout, .. }: &Arguments,
) -> Result<(WebhookClient, &'u str), Failure> {
    let unusable = |problem: &str| Failure::unusable(format!("--url: {problem}"));
    let (origin, path) = Origin::split(url.trim());
    let origin = Origin::parse(origin).ok().filter(|_| !path.contains(['?', '#']));
    let origin = origin.ok_or_else(|| unusable("must be https://host:port/path, with no query"))?;
    if (!origin.is_loopback() && ca.is_none()) || (!origin.tls && ca.is_some()) {
        return Err(unusable("beyond loopback it must be https, with --ca FILE; and --ca needs https"));
    }
    if timeout.is_zero() {
        return Err(Failure::unusable("--timeout must be above zero"));
    }
    let read = |input: Input| Authority::from_pem(input.text.as_bytes()).map_err(|error| input.unusable(error));
    let authority = ca.as_deref().map(|path| Input::read(path).and_then(read)).transpose()?;
    let (name, path) = (server_name.clone().unwrap_or(origin.host.clone()), if path.is_empty() { "/" } else { path });
    Ok((WebhookClient::new(origin, path, &name, authority, *timeout).map_err(|problem| unusable(&problem))?, path))
}

impl<'a> Entry<'a> {
    fn new(Source { file, name, .. }: &'a Source, outcome: &'a Outcome) -> Self {
        let mut report = Report::new(&outcome.assessment, &outcome.choice);
        if let Some(pointer) = &outcome.changed_again {
            report.changes_again(pointer);
        }
        Self { file, object: name, step: outcome.step, report, unknown: &outcome.unknown }
    }
}

/// Only the steps that have something to say.
fn render(results: &[Entry<'_>], objects: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for Entry { file, object, step, report, unknown } in results {
        if report.has_remarks() || !unknown.is_empty() {
            let step = serde_json::json!(step);
            lines.push(format!("{file}: {object}: {}: {}", step.as_str().unwrap_or_default(), report.heading()));
            lines.extend(report.details());
            lines.extend(
                unknown.iter().map(|pointer| format!("  unknown:   {pointer}, which the apiserver would drop")),
            );
            lines.push(String::new());
        }
    }
    let count = |is_it: fn(&Report<'_>) -> bool| results.iter().filter(|entry| is_it(&entry.report)).count();
    let (faults, denials) = (count(|it| it.is_fault()), count(|it| it.reason() == Reason::Denied.label()));
    lines.push(format!("objects: {objects}, calls: {}, faults: {faults}, denials: {denials}", results.len()));
    lines
}

/// A cluster in which every namespace has this level, at the newest version that we know.
struct Enforcing {
    level: Level,
    cluster: Option<Arc<dyn ClusterView>>,
}

impl ClusterView for Enforcing {
    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>> {
        self.cluster.as_ref()?.schema(gvk)
    }

    fn facts(&self, _: &str) -> Option<Facts> {
        Some(Facts::newest(Security { level: self.level, version: None }))
    }
}
