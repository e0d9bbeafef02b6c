//! An audit as text: a row for each workload, and each finding's advice once, above all that it applies to.

use indexmap::{IndexMap, IndexSet};
use textwrap::{Options, WordSeparator, WordSplitter};

use super::output::{table, word};
use crate::policy::Policy;
use crate::tools::audit::{Audit, Finding, Row, Severity, Statement};
use crate::tools::calls::Calls;

const WIDTH: usize = 120;
/// How many hooks a finding names in all, though at least one of each workload. The JSON has every one.
const HOOKS_NAMED: usize = 12;

pub(super) fn render(Audit { hooks, findings, unknowns, notes }: &Audit, if_empty: &str) -> Vec<String> {
    let mut lines = if hooks.is_empty() { vec![if_empty.to_owned()] } else { overview(hooks) };
    let all = || findings.iter().chain(notes).chain(unknowns);
    let alike = group(all(), |it| (it.severity, it.id, &it.statement.problem, &it.statement.cure));
    lines.extend(alike.values().flat_map(|findings| paragraph(findings)));
    let count = |severity: Severity| counted(all().filter(|it| it.severity == severity).count(), &word(severity));
    let counts = match all().next() {
        None => "No findings".to_owned(),
        Some(_) => [Severity::Error, Severity::Warning, Severity::Note, Severity::Unknown].map(count).join(", "),
    };
    if !hooks.is_empty() || all().next().is_some() {
        lines.extend([String::new(), format!("{counts}, in {}", counted(hooks.len(), "hook"))]);
    }
    lines
}

fn overview(hooks: &[Row]) -> Vec<String> {
    let mut workloads = IndexMap::<_, Vec<_>>::new();
    for hook in hooks {
        let fallback = hook.workloads.is_empty().then(|| place(hook.service.as_ref(), &hook.configuration));
        for name in hook.workloads.iter().cloned().chain(fallback) {
            workloads.entry(name).or_default().push(hook);
        }
    }
    let has_calls = hooks.iter().any(|hook| hook.calls.is_some());
    let [calls, failed, blocked, mean] = if has_calls { ["CALLS", "FAILED", "BLOCKED", "MEAN"] } else { [""; 4] };
    let heading = ["WORKLOAD", "FAIL", "IGNORE", "TIMEOUT", "COVERED", calls, failed, blocked, mean];
    let mut lines = table(heading, workloads.iter().map(|(name, hooks)| row(name, hooks)));

    let mut remarks = IndexMap::<_, Vec<_>>::new();
    for (name, hooks) in &workloads {
        let covered = || hooks.iter().filter(|hook| hook.covered);
        let images = covered().filter_map(|hook| Some(format!("Covered by the image {}:", hook.image.as_ref()?)));
        let conditions = covered().flat_map(|hook| &hook.conditions).map(|it| format!("Covered if {}:", it.condition));
        IndexSet::<_>::from_iter(images.chain(conditions))
            .into_iter()
            .for_each(|it| remarks.entry(it).or_default().push(&**name));
    }
    lines.extend((!remarks.is_empty()).then(String::new));
    lines.extend(remarks.iter().flat_map(|(remark, names)| wrap(&format!("{remark} {}", names.join(", ")), "", "  ")));
    lines
}

fn row(workload: &str, hooks: &[&Row]) -> [String; 9] {
    let having = |policy: &str| hooks.iter().filter(|hook| hook.failure_policy == policy).count().to_string();
    let timeout = hooks.iter().map(|hook| hook.timeout_seconds).max().unwrap_or_default();
    let mut covered = match hooks.iter().filter(|hook| hook.covered).count() {
        0 => "no".to_owned(),
        count if count == hooks.len() => "yes".to_owned(),
        count => format!("{count} of {}", hooks.len()),
    };
    covered.extend(hooks.iter().any(|hook| !hook.conditions.is_empty()).then_some(", if"));
    // A bad patch that cannot be mended still blocks.
    covered.extend(hooks.iter().any(|hook| hook.policy == Some(Policy::Repair.name())).then_some(" (Repair)"));
    // The apiserver counts hooks of one name and kind together.
    let calls: IndexMap<_, _> = hooks.iter().filter_map(|hook| Some(((&hook.name, hook.kind), hook.calls?))).collect();
    let sum = |count: fn(&Calls) -> u64| calls.values().map(count).reduce(|a, b| a + b).map(|it| it.to_string());
    let slowest = calls.values().map(|it| it.mean_seconds).reduce(f64::max).map(|it| format!("{it:.3}s"));
    let [total, failed, blocked, mean] =
        [sum(|it| it.total), sum(|it| it.failed), sum(|it| it.blocked), slowest].map(Option::unwrap_or_default);
    [
        workload.to_owned(),
        having("Fail"),
        having("Ignore"),
        format!("{timeout}s"),
        covered,
        total,
        failed,
        blocked,
        mean,
    ]
}

/// `findings` share their problem and its cure.
fn paragraph(findings: &[&Finding]) -> Vec<String> {
    let Some(Finding { id, severity, statement: Statement { problem, cure, command, .. }, .. }) = findings.first()
    else {
        return Vec::new();
    };
    let subjects = group(findings.iter().copied(), |Finding { subject, .. }| {
        subject.workload.clone().or_else(|| Some(place(subject.service.as_ref(), subject.configuration.as_ref()?)))
    });
    let cure = cure.as_ref().map(|cure| format!(". {cure}")).unwrap_or_default();
    let advice =
        format!("{}: {}: {problem}{cure}{}", word(severity), word(id), if command.is_some() { ":" } else { "." });
    let mut lines = [vec![String::new()], wrap(&advice, "", "  ")].concat();
    // A command is never wrapped, so that it can be copied.
    let is_shared = findings.iter().all(|it| it.statement.command == *command);
    lines.extend(command.iter().filter(|_| is_shared).map(|command| format!("      {command}")));
    for (subject, findings) in &subjects {
        let facts = IndexSet::<_>::from_iter(findings.iter().filter_map(|it| it.statement.fact.as_deref()));
        let Some(subject) = subject else {
            lines.extend(facts.iter().flat_map(|fact| wrap(fact, "  - ", "    ")));
            continue;
        };
        let hooks = name_hooks(findings, (HOOKS_NAMED / subjects.len()).max(1));
        lines.extend(wrap(&format!("{subject}: {hooks}"), "  - ", "    "));
        lines.extend(facts.iter().flat_map(|fact| wrap(fact, "      ", "        ")));
        let commands = findings.iter().filter_map(|it| it.statement.command.as_ref()).filter(|_| !is_shared);
        lines.extend(IndexSet::<_>::from_iter(commands).iter().map(|command| format!("      {command}")));
        for opening in findings.iter().map(|it| &it.subject.opening) {
            lines.extend(opening.break_glass.iter().map(|command| format!("      To open it:  {command}")));
            lines.extend(opening.undo.iter().map(|command| format!("      To close it: {command}")));
        }
    }
    lines
}

/// The first few hooks, each after its configuration, since the names of hooks repeat.
fn name_hooks(findings: &[&Finding], most: usize) -> String {
    let named = group(findings.iter().copied().take(most), |it| it.subject.configuration.as_deref());
    let of_configuration = |(configuration, findings): (&Option<&str>, &Vec<&Finding>)| {
        let hooks = Vec::from_iter(IndexSet::<_>::from_iter(findings.iter().map(|it| &*it.subject.hook))).join(", ");
        configuration.filter(|&it| it != hooks).map(|it| format!("{it} ({hooks})")).unwrap_or(hooks)
    };
    let names = named.iter().map(of_configuration).collect::<Vec<_>>().join(", ");
    if findings.len() > most { format!("{names} and {} more", findings.len() - most) } else { names }
}

/// What stands for a workload that is not known.
fn place(service: Option<&String>, configuration: &str) -> String {
    service.cloned().unwrap_or_else(|| format!("A URL in {configuration}"))
}

/// In the order in which each key first comes.
fn group<'f, K: Eq + std::hash::Hash>(
    findings: impl Iterator<Item = &'f Finding>,
    key: impl Fn(&'f Finding) -> K,
) -> IndexMap<K, Vec<&'f Finding>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    findings.for_each(|finding| groups.entry(key(finding)).or_default().push(finding));
    groups
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Only a space ends a line, so that no name is cut in two.
fn wrap(text: &str, first_indent: &str, later_indent: &str) -> Vec<String> {
    let options = Options::new(WIDTH).initial_indent(first_indent).subsequent_indent(later_indent).break_words(false);
    let options = options.word_separator(WordSeparator::AsciiSpace).word_splitter(WordSplitter::NoHyphenation);
    textwrap::wrap(text, options).into_iter().map(Into::into).collect()
}
