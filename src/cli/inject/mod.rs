//! `failopen inject` and `failopen uninject`.

mod amend;
mod arguments;
mod command_line;
mod source;
mod summary;

use std::path::Path;

use super::process::{Failure, print, tell};
use crate::tools::inject::{self, Cover, Injected, Pipeline, Refusal, Report, Restored, SecondStep};
use crate::tools::input::{Input, is_stdin};
use crate::tools::shell::to_shell;
use amend::Amendment;
pub(super) use arguments::{Arguments, Manifest};
use command_line::CommandLine;
use source::Source;
use summary::Summary;

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    check_paths(arguments)?;
    let save = |summary: &Summary| arguments.report.as_deref().map_or(Ok(()), |path| summary.save(path));
    let (summary, output) =
        plan(arguments).inspect_err(|(Failure::Failed(problems) | Failure::Unusable(problems))| {
            // A pipeline must not find an earlier run's report. If this fails too, the first problem is the one to tell.
            let _ = save(&Summary { problems: problems.clone(), ..Summary::default() });
        })?;
    save(&summary)?;
    print(&output)?;
    summary.tell();
    if summary.written { Ok(()) } else { Err(Failure::Failed(Vec::new())) }
}

pub(super) fn undo(manifest: &Manifest) -> Result<(), Failure> {
    let (input, documents) = Input::read_manifests(&manifest.file)?;
    let Restored { output, report } =
        inject::uninject(&input.text, &documents).map_err(|refusal| Failure::Failed(refusal.reasons))?;
    print(&input.encoding.encode(&output))?;
    report.iter().for_each(|line| tell(line));
    Ok(())
}

fn check_paths(Arguments { manifest, rules, report, live, .. }: &Arguments) -> Result<(), Failure> {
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

/// The report, and the bytes for standard output, of which a refusal has none.
fn plan(arguments: &Arguments) -> Result<(Summary, Vec<u8>), Failure> {
    let rules = arguments.rules.as_deref().map(Input::read).transpose()?.map(|rules| rules.text);
    let request = arguments.request(rules.as_deref())?;
    let source = Source::read(arguments, &request)?;
    let typed = CommandLine::read(std::env::args_os().skip(1)).ok_or_else(|| Failure::unusable("unusable flags"))?;
    let amend = |refusal: &Refusal| {
        amend::follow(&typed, refusal, |amended| Some(source.inject(amended.request(rules.as_deref()).ok()?)))
    };
    let refuse = |refusal: Refusal, report: Report| {
        let mut summary = amended(&typed, amend(&refusal), report);
        summary.problems.splice(0..0, source.unknowns.iter().cloned().chain(refusal.reasons));
        Ok((summary, Vec::new()))
    };
    let Injected { output, mut report, gap, pending, steps } = match source.inject(request) {
        Ok(injected) => injected,
        Err(refusal) => return refuse(refusal, Report::default()),
    };
    source.unknowns.iter().chain(&source.warnings).for_each(|warning| report.notes.warn("", warning));
    let summary = match gap {
        // What could not be read may be the very reason for the gap.
        Some(gap) if arguments.strict || !source.unknowns.is_empty() => {
            report.services.retain(|coverage| coverage.state.outcome == Cover::Skipped);
            return refuse(gap, Report { services: report.services, ..Report::default() });
        }
        Some(gap) => amended(&typed, amend(&gap), report),
        None => Summary { report, ..Summary::default() },
    };
    // What was skipped comes first: a command that covers it and also switches Services would switch it too soon.
    let summary = match pending.filter(|_| summary.next_command.is_none()) {
        Some(SecondStep { checks, changes }) => Summary {
            checks: checks.iter().map(|words| to_shell(words)).collect(),
            next_command: Some(typed.with(&changes).to_shell()),
            is_second_step: true,
            ..summary
        },
        None => summary,
    };
    let line = |pipeline: &Pipeline| pipeline.iter().map(|words| to_shell(words)).collect::<Vec<_>>().join(" | ");
    let [activate, undo] = [steps.activate, steps.undo].map(|steps| steps.iter().map(line).collect());
    Ok((Summary { written: true, activate, undo, ..summary }, source.encoding.encode(&output)))
}

fn amended(typed: &CommandLine, Amendment { mut later_reasons, command, works }: Amendment, report: Report) -> Summary {
    let added = Some(command.added_to(typed)).filter(|flags| !works && !flags.is_empty());
    later_reasons.extend(added.map(|flags| format!("once that is settled, also give {flags}")));
    Summary { report, problems: later_reasons, next_command: works.then(|| command.to_shell()), ..Summary::default() }
}
