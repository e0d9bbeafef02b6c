//! `failopen inject` and `failopen uninject`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use clap::{Arg, Args, Command};

use super::live;
use super::output::to_json;
use super::process::{Failure, print, tell};
use crate::policy::yaml::Encoding;
use crate::tools::inject::{self, CommandLine, Form, Options, Outcome, RELEASE_IMAGE, Report, Source, TakenBack};
use crate::tools::input::{Input, is_stdin};
use crate::tools::shell::program;

#[derive(Args)]
pub(super) struct Manifest {
    /// YAML or JSON manifests, or - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

#[derive(Args)]
#[command(after_help = example(), after_long_help = format!("{}\n\n{}", TakenBack::help(), example()))]
#[command(mut_args = hide_unless_common)]
pub(super) struct Arguments {
    #[command(flatten)]
    manifest: Manifest,
    /// Also write the report to this file, as JSON, even if inject refuses
    #[arg(long, value_name = "FILE", help_heading = inject::OUTPUT)]
    report: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    cluster: live::Flags,
}

fn example() -> String {
    let image = if RELEASE_IMAGE.is_some() { "" } else { " --image IMAGE" };
    format!(
        "Example:\n  helm template RELEASE CHART | {} inject{image} \\\n    \
         --strict --mark --events --rules-configmap failopen-rules |\n    kubectl apply -f -",
        program()
    )
}

/// `-h` fits one screen, so it has only the flags that are in no group.
fn hide_unless_common(flag: Arg) -> Arg {
    let is_grouped = flag.get_help_heading().is_some();
    flag.hide_short_help(is_grouped)
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    check_paths(arguments)?;
    let save = |report: &Report| {
        let Some(path) = &arguments.report else { return Ok(()) };
        std::fs::write(path, to_json(report)).map_err(|error| format!("--report {}: {error}", path.display()))
    };
    let (output, report) =
        plan(arguments).inspect_err(|(Failure::Failed(problems) | Failure::Unusable(problems))| {
            // A pipeline must not find an earlier run's report. If this fails too, the first problem is the one to tell.
            let _ = save(&Report { problems: problems.clone(), ..Report::default() });
        })?;
    save(&report)?;
    print(&output)?;
    tell_report(&report);
    if report.written { Ok(()) } else { Err(Failure::Failed(Vec::new())) }
}

pub(super) fn undo(manifest: &Manifest) -> Result<(), Failure> {
    let (input, documents) = Input::read_manifests(&manifest.file)?;
    let (output, report) = inject::uninject(&input.text, &documents).map_err(Failure::failed)?;
    print(&input.encoding.encode(&output))?;
    report.iter().for_each(|line| tell(line));
    Ok(())
}

fn check_paths(
    Arguments { manifest, report, options: Options { rules, live, .. }, .. }: &Arguments,
) -> Result<(), Failure> {
    if rules.as_deref().is_some_and(is_stdin) && is_stdin(&manifest.file) && !live {
        return Err(Failure::unusable("only one file can be standard input"));
    }
    let Some(report) = report else { return Ok(()) };
    let real = |path: &Path| path.canonicalize().ok();
    let is_input = [Some(&manifest.file), rules.as_ref()].into_iter().flatten().any(|input| {
        let input = if is_stdin(input) { Path::new("/dev/stdin") } else { input };
        real(report).is_some_and(|report| report.is_file() && Some(report) == real(input))
    });
    if is_stdin(report) || is_input {
        return Err(Failure::unusable(
            "--report needs a file of its own, which is neither an input nor standard output",
        ));
    }
    Ok(())
}

/// The bytes for standard output, of which a refusal has none, and the report.
fn plan(Arguments { manifest, options, cluster, .. }: &Arguments) -> Result<(Vec<u8>, Report), Failure> {
    let rules = options.rules.as_deref().map(Input::read).transpose()?.map(|rules| rules.text);
    let options = options.clone().checked(rules.as_deref()).map_err(Failure::Unusable)?;
    cluster.check(options.live)?;
    let (source, encoding) = if options.live {
        (cluster.connect()?.read_for_inject(&options).map_err(Failure::Unusable)?, Encoding::Utf8)
    } else {
        let (Input { text, encoding, .. }, documents) = Input::read_manifests(&manifest.file)?;
        (
            Source { text, documents, ..Source::default() },
            if options.form == Form::Yaml { encoding } else { Encoding::Utf8 },
        )
    };
    let typed = CommandLine::read(Arguments::augment_args(Command::new("inject")), std::env::args_os().skip(1));
    let typed = typed.ok_or_else(|| Failure::unusable("unusable flags"))?;
    let (output, report) = inject::run(&source, options, &typed, |amended| amended.checked(rules.as_deref()).ok());
    Ok((if report.written { encoding.encode(&output) } else { Vec::new() }, report))
}

fn tell_report(report: &Report) {
    let mut advised = HashSet::new();
    for coverage in report.services.iter().filter(|_| report.written) {
        tell(&coverage.to_string());
        let new = coverage.state.conditions.iter().filter(|condition| advised.insert(condition.advice));
        new.for_each(|condition| tell(&format!("  {}", condition.advice)));
    }
    report.notes.notes.lines().for_each(|note| tell(&format!("note: {note}")));
    report.notes.warnings.lines().for_each(|warning| tell(&format!("warning: {warning}")));
    tell_commands("Only new pods get the sidecar. Apply this output, and then run:", &report.activate);
    tell_commands("To undo it, run these in order:", &report.undo);
    let prefix = if report.written { "warning" } else { "failopen" };
    report.problems.iter().for_each(|problem| tell(&format!("{prefix}: {problem}")));

    let Some(command) = &report.next_command else { return };
    tell_commands("Apply this output, and see that these succeed:", &report.checks);
    let is_skipping = report.services.iter().any(|it| it.state.outcome == Outcome::Skipped);
    tell(match (report.is_second_step, report.written) {
        (true, _) if report.checks.is_empty() => "When what is pending has been done, run this:",
        (true, _) => "Then run this, on the same input:",
        (false, true) if is_skipping => "To cover what was skipped, run this on the same input:",
        (false, _) => "Run this instead, on the same input:",
    });
    tell(command);
}

fn tell_commands(heading: &str, commands: &[String]) {
    if !commands.is_empty() {
        tell(heading);
        commands.iter().for_each(|command| tell(&format!("  {command}")));
    }
}
