//! Manifests in, manifests out. No network.
//!
//! `inject` first undoes what an earlier run did, and then plans afresh with that run's options under the new ones. So a
//! second run changes nothing, and a new option needs no code for updating.

mod access;
mod certificate;
mod conditions;
mod container;
mod coverage;
mod earlier;
mod kustomize;
mod manifests;
mod next_command;
mod options;
mod plan;
mod planning;
mod policy;
mod ports;
mod ranking;
mod record;
mod refusal;
mod report;
mod routes;
mod settings;
mod sidecar;
mod standalone;

use std::collections::HashSet;

use crate::policy::yaml::Document;
use crate::tools::manifest::{Id, Kind, Manifests, Topology};
pub(crate) use conditions::of_installed as conditions;
use coverage::Gap;
use earlier::Earlier;
use manifests::Objects;
pub(crate) use next_command::CommandLine;
pub(crate) use options::{Form, Options, object_name};
use planning::{NO_LONGER_NEEDED, Planned};
pub(crate) use policy::{FEATURE_FLAGS, api_version as policy_api_version};
use record::Record;
pub(crate) use record::generated_for;
use refusal::{Problem, Refusal, Result};
use report::Notes;
pub(crate) use report::{Condition, Outcome, Report};
pub(crate) use settings::margin_paths;

/// What to plan from: a file, or what was read from a cluster.
#[derive(Default)]
pub(crate) struct Source {
    pub text: String,
    pub documents: Vec<Document>,
    /// The cluster's version.
    pub kube_minor: Option<u32>,
    /// What could not be read, which may be why a webhook cannot be covered.
    pub unknowns: Vec<String>,
    pub warnings: Vec<String>,
}

/// Returns the output, unless the report says that none was written. `check` makes options of amended flags.
pub(crate) fn run(
    source: &Source,
    options: Options,
    typed: &CommandLine,
    check: impl Fn(Options) -> Option<Options>,
) -> (String, Report) {
    let search =
        |gap: &Gap| typed.search(gap, |amended| Some(attempt(source, check(amended)?).err().map(|(gap, _)| gap)));
    let (output, Planned { plan, gap, second_step, .. }) = match attempt(source, options) {
        Ok(written) => written,
        Err((gap, mut report)) => {
            let (later, next_command) = search(&gap);
            report.services.retain(|coverage| coverage.state.outcome == Outcome::Skipped);
            let problems = [source.unknowns.clone(), gap.reasons, later].concat();
            return (String::new(), Report { services: report.services, problems, next_command, ..Report::default() });
        }
    };
    let mut report = Report { written: true, ..plan.report };
    source.unknowns.iter().chain(&source.warnings).for_each(|warning| report.notes.warn("", warning));
    (report.problems, report.next_command) = gap.as_ref().map(search).unwrap_or_default();
    // What was skipped comes first: a command that covers it and also switches Services would switch it too soon.
    match second_step.filter(|_| report.next_command.is_none()) {
        Some(flags) => (report.next_command, report.is_second_step) = (Some(typed.with(&flags).to_shell()), true),
        None => report.checks.clear(),
    }
    (output, report)
}

/// The output of a first run with these options, or why there is none.
pub(crate) fn output(source: &Source, options: Options) -> Result<String, String> {
    attempt(source, options).map(|(output, _)| output).map_err(|(gap, _)| gap.reasons.join("\n"))
}

/// The error is what stands in the way of any output, with as much of a report as there is.
fn attempt(source: &Source, options: Options) -> Result<(String, Planned), (Gap, Box<Report>)> {
    let options = Options { kube_minor: options.kube_minor.or(source.kube_minor), ..options };
    let as_gap = |it: Refusal| Gap { reasons: vec![it.to_string()], cure: it.problem.cure(), is_fatal: true };
    let (output, mut planned) = inject(source, &options).map_err(|refusal| (as_gap(refusal), Box::default()))?;
    // What could not be read may be the very reason for the gap.
    match planned.gap.take_if(|gap| gap.is_fatal || options.strict || !source.unknowns.is_empty()) {
        Some(gap) => Err((gap, planned.plan.report.into())),
        None => Ok((output, planned)),
    }
}

fn inject(source: &Source, options: &Options) -> Result<(String, Planned)> {
    if options.form == Form::AdmissionPolicy {
        policy::check_options(options)?;
    }
    let (manifests, earlier, notes) = as_the_chart_has_it(source, options)?;
    let topology = Topology::of(&manifests);
    let (mut routes, mut skipped) = routes::find(&topology, options, &earlier)?;
    certificate::check_scopes(&topology, options, &routes)?;
    loop {
        let planned = planning::plan(&topology, options, &earlier, &routes, &skipped).and_then(|mut planned| {
            planned.plan.report.notes.extend(&notes);
            Ok((write(source, &topology, options, &earlier, &mut planned)?, planned))
        });
        let refusals = match planned {
            Ok(written) => return Ok(written),
            Err(refusals) => refusals,
        };
        let count = skipped.len();
        for refusal in refusals.iter().filter(|_| planning::may_skip(options)) {
            for service_port in refusal.services.iter().flat_map(|&service| topology.ports_of(service)) {
                skipped.entry(service_port).or_insert_with(|| refusal.clone());
            }
        }
        routes.retain(|route| !skipped.contains_key(&route.service_port));
        if let Some(first) = refusals.into_iter().next().filter(|_| skipped.len() == count) {
            return Err(first);
        }
    }
}

/// The objects with every earlier run undone, and what those runs were given, less what this one takes back.
fn as_the_chart_has_it(source: &Source, options: &Options) -> Result<(Manifests, Earlier, Notes)> {
    let (mut manifests, mut notes) = (read(&source.documents), Notes::default());
    manifests.check_names().map_err(Problem::Unusable)?;
    let mut earlier = Earlier::undo(&mut manifests)?;
    earlier.assume_labels(&mut manifests);
    manifests.assume_labels_of_pods();
    if !earlier.records.is_empty() || manifests.has_any(Kind::AdmissionPolicy) {
        let topology = Topology::of(&manifests);
        earlier.keep_rules_of_others(&topology, options.live);
        policy::read_options(&topology, &mut earlier);
        earlier.take_back(&topology, options, &mut notes)?;
        earlier.assume_labels(&mut manifests);
    }
    if options.takes_back(options::Flag::Workload) {
        manifests.forget_assumed_labels();
    }
    routes::assume_workload(&mut manifests, options)?;
    Ok((manifests, earlier, notes))
}

fn write(
    source: &Source,
    topology: &Topology<'_>,
    options: &Options,
    earlier: &Earlier,
    Planned { plan, replaced, .. }: &mut Planned,
) -> Result<String, Vec<Refusal>> {
    match options.form {
        Form::Yaml => {
            let mut objects = Objects::restored(topology, replaced.iter().copied());
            objects.apply(topology, plan, &earlier.generated);
            Ok(if options.live {
                objects.into_stream()
            } else {
                objects.write_over(&source.text, &source.documents, topology)
            })
        }
        Form::Kustomize => {
            for &id in replaced
                .iter()
                .filter(|&&id| topology.kind(id) == Some(Kind::Workload) && !topology.object(id).0.is_null())
            {
                plan.report
                    .notes
                    .warn(topology.object(id), "it has failopen here, and the component is for a base without it");
            }
            Ok(kustomize::write(topology, plan))
        }
        Form::AdmissionPolicy => {
            let (stream, names) = policy::write(topology, options, plan)?;
            let planned: HashSet<Id> = plan.edits.iter().map(|(id, _)| *id).collect();
            let superseded =
                earlier.records.iter().filter(|(id, record)| planned.contains(id) || record.sidecars.is_empty());
            for old in superseded
                .filter_map(|(_, record)| record.policy)
                .map(|id| topology.object(id))
                .filter(|it| !names.contains(it.name()))
            {
                plan.report.notes.warn(old, NO_LONGER_NEEDED);
            }
            Ok(stream)
        }
    }
}

/// Returns the output, and lines for the operator.
pub(crate) fn uninject(text: &str, documents: &[Document]) -> Result<(String, Vec<String>), String> {
    let (given, mut manifests) = (read(documents), read(documents));
    let Earlier { records, .. } = Earlier::undo(&mut manifests).map_err(|refusal| refusal.to_string())?;
    let names = |is_it: &dyn Fn(Id) -> bool, is_generated: bool| {
        let found = records.iter().filter(|(id, record)| record.generated_for.is_some() == is_generated && is_it(**id));
        Some(found.map(|(&id, _)| given.object(id).to_string()).collect::<Vec<_>>().join(", "))
            .filter(|it| !it.is_empty())
    };
    let of_kind = |kind| names(&|id| given.kind(id) == Some(kind), false);
    let steps = [
        ("apply the Service first", of_kind(Kind::Service), "so that callers no longer depend on failopen"),
        ("apply", of_kind(Kind::Workload), "and wait for the rollout"),
        ("apply the NetworkPolicy last", of_kind(Kind::NetworkPolicy), "once no pod with failopen is left"),
        ("delete", names(&|_| true, true), "which kubectl apply leaves in the cluster"),
    ];
    let heading =
        if records.is_empty() { "nothing here was injected" } else { "restored the originals; in this order:" };
    let mut report = vec![heading.to_owned()];
    for (action, names, why) in steps {
        report.extend(names.map(|names| format!("{}. {action}: {names}, {why}", report.len())));
    }
    report.extend(names(&|id| manifests::resists_apply(given.object(id)), false).map(|names| {
        format!(
            "warning: use kubectl replace -f - for {names}: kubectl apply removes only what it added itself, and would \
             leave failopen in place"
        )
    }));
    Ok((Objects::restored(&manifests, records.keys().copied()).write_over(text, documents, &manifests), report))
}

/// Gives each workload the labels that `--workload` said its pods give themselves.
pub(crate) fn assume_recorded_labels(manifests: &mut Manifests) -> Result<(), String> {
    for id in manifests.within("", Kind::Workload) {
        let record = Record::read(manifests.object(id)).map_err(|refusal| refusal.to_string())?;
        record.iter().for_each(|record| manifests.assume_labels(id, &record.runtime_labels));
    }
    Ok(())
}

fn read(documents: &[Document]) -> Manifests {
    Manifests::read(documents.iter().map(|document| &document.value))
}
