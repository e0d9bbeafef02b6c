//! `failopen check --url`: sends objects to a running webhook, and judges what it answers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;

use super::report::Summary;
use crate::cli::output::Output;
use crate::cli::process::{Failure, runtime, tell, warn};
use crate::policy::{Judge, duration};
use crate::sidecar::config::values::Origin;
use crate::sidecar::tls::Authority;
use crate::tools::check::objects::{self, Source};
use crate::tools::check::{Assumed, Definitions, Outcome, Sequence, Step, WebhookClient};
use crate::tools::input::Input;
use crate::verdict::Checks;
use crate::verdict::cluster_view::Level;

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
    /// Send only objects of these kinds, as your hook's rules would. A workload also gives its Pod
    #[arg(long, value_delimiter = ',', requires = "url")]
    kind: Vec<String>,
    /// It is a fault if no answer changes an object
    #[arg(long, requires = "url")]
    expect_patch: bool,
    /// First wait up to this long for the webhook to listen
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, requires = "url")]
    wait: Option<Duration>,
    /// How long each call may take
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, default_value = "10s")]
    timeout: Duration,
}

pub(super) fn run(url: &str, arguments: &Arguments, mut judge: Judge, output: Output) -> Result<(), Failure> {
    let (client, path) = client(url, arguments)?;
    let level = arguments.pod_security.as_ref().and_then(|level| Level::parse(&level.to_lowercase()));
    let (sources, definitions) = match &arguments.objects[..] {
        [] => {
            let samples = objects::samples(level.is_some()).into_iter().map(|object| Source::new("built in", object));
            (objects::of_kinds(samples.collect(), &arguments.kind)?, Definitions::default())
        }
        paths => objects::read(paths, &arguments.kind, warn)?,
    };
    let definitions = Arc::new(definitions);
    judge.checks = if level.is_some() { Checks::Admit } else { judge.checks };
    judge.cluster = Some(Arc::new(Assumed { level, definitions: definitions.clone(), cluster: judge.cluster.take() }));
    let (judge, definitions, skipped) = (judge.into(), &*definitions, &*arguments.skip);
    let mut sequence = Sequence { judge, path, definitions, skipped, client, runtime: runtime(1)?, calls: 0 };
    for Source { file, name, object } in &sources {
        let dropped = sequence.vet(object).map_err(|fault| Failure::unusable(format!("{file}: {name}: {fault}")))?;
        dropped.iter().for_each(|pointer| warn(&format!("{file}: {name}: {pointer} is unknown, and is not sent")));
    }
    if let Some(limit) = arguments.wait {
        sequence.runtime.block_on(sequence.client.wait_until_listening(limit));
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
    let summary = Summary::new(&outcomes, arguments.expect_patch);
    let summary = summary.ok_or_else(|| Failure::unusable("--skip leaves nothing to send"))?;
    output.print(&summary, || summary.lines())?;
    if summary.has_fault() { Err(Failure::Failed(Vec::new())) } else { Ok(()) }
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
