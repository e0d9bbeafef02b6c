//! Manifests in, manifests out: undoes earlier runs, makes one plan, and has it written. No network.
//!
//! `inject` first undoes what an earlier run did, and then plans afresh with that run's options under the new ones. So a
//! second run changes nothing, and a new option needs no code for updating.

mod access;
mod certificate;
mod conditions;
mod container;
mod coverage;
mod earlier;
mod image;
mod kustomize;
mod manifests;
mod options;
mod plan;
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
mod uninject;

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;

use crate::policy::yaml::Document;
use crate::tools::manifest::{Id, Kind, Manifests, Target, Topology};
use certificate::Assignment;
pub(crate) use conditions::of_installed as conditions;
use earlier::Earlier;
pub(crate) use image::RELEASE_IMAGE;
use manifests::Objects;
pub(crate) use options::{Form, OUTPUT, Options, TakenBack, object_name};
pub(crate) use plan::own_selector;
use plan::{Placed, Plan, Planner, Requirement};
pub(crate) use policy::{FEATURE_FLAGS, api_version as policy_api_version};
use ports::Ports;
use record::Record;
pub(crate) use record::generated_for;
pub(crate) use refusal::CommandLine;
use refusal::{Cure, Gap, Problem, Refusal, Result};
use report::Notes;
pub(crate) use report::{Condition, Outcome, Report};
use routes::{Route, Skipped};
pub(crate) use settings::margin_paths;
pub(crate) use uninject::uninject;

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
        let planned = plan(&topology, options, &earlier, &routes, &skipped).and_then(|mut planned| {
            planned.plan.report.notes.extend(&notes);
            Ok((write(source, &topology, options, &earlier, &mut planned)?, planned))
        });
        let refusals = match planned {
            Ok(written) => return Ok(written),
            Err(refusals) => refusals,
        };
        let count = skipped.len();
        for refusal in refusals.iter().filter(|_| may_skip(options)) {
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
    if options.image.is_none() {
        image::check_no_mirror(&manifests, options.image()).map_err(Problem::Unusable)?;
    }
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

// Plans all webhooks of an input, in order, and says what becomes of an earlier run's objects.

const NO_LONGER_NEEDED: &str = "no longer needed. kubectl apply leaves it in the cluster, so delete it afterwards";

struct Planned {
    plan: Plan,
    /// The objects of an earlier run that this plan replaces. The others stay as that run left them.
    replaced: BTreeSet<Id>,
    gap: Option<Gap>,
    /// The flags of a second step, if one is pending.
    second_step: Option<Vec<Cure>>,
}

/// Whether a webhook that cannot be covered is only skipped. A cluster has many, unless they are asked for by name.
fn may_skip(options: &Options) -> bool {
    options.live && options.services.is_empty()
}

/// The error has the first refusal, or all of them if they can be skipped.
fn plan(
    topology: &Topology<'_>,
    options: &Options,
    earlier: &Earlier,
    routes: &[Route],
    skipped: &Skipped,
) -> Result<Planned, Vec<Refusal>> {
    let (mut planner, mut host) = (Planner::new(topology, options, earlier), Ports::of_host(topology));
    let secrets = Assignment::new(&mut planner, routes, !skipped.is_empty());
    let mut refusals = Vec::new();
    let mut check = |result: Result<()>, id: Id, services: Vec<Id>| {
        refusals.extend(result.err().map(|refusal| refusal.of(topology.object(id), services)));
        if may_skip(options) || refusals.is_empty() { Ok(()) } else { Err(refusals.clone()) }
    };
    for &route @ Route { service_port, .. } in routes {
        let result = match topology.unresolved(service_port) {
            Some(unresolved) => Err(Problem::from(unresolved.clone()).into()),
            None if route.is_standalone => standalone::add(&mut planner, route, &secrets, &mut host),
            None => Ok(()),
        };
        check(result, service_port.service, vec![service_port.service])?;
    }
    let beside: Vec<_> = routes.iter().filter(|route| !route.is_standalone).collect();
    let by_port = beside.iter().map(|&&route| (route.service_port, route)).collect();
    for (id, targets) in workloads(topology, earlier, &beside, skipped) {
        check(
            sidecar::add(&mut planner, id, &targets, &by_port, &secrets, &mut host),
            id,
            topology.selecting(id, Kind::Service).collect(),
        )?;
    }
    for &&Route { service_port, .. } in &beside {
        check(sidecar::switch(&mut planner, service_port), service_port.service, vec![service_port.service])?;
    }
    if !refusals.is_empty() {
        return Err(refusals);
    }
    require_hooks(&mut planner);
    let replaced = settle_earlier(&mut planner, routes, skipped).map_err(|refusal| vec![refusal])?;
    let (gap, second_step) = coverage::assess(&mut planner, routes, skipped);
    Ok(Planned { plan: planner.finish().map_err(|refusal| vec![refusal])?, replaced, gap, second_step })
}

/// The ports that are to get a sidecar, by workload. Those that had one come first, and so keep their names and numbers.
fn workloads(
    topology: &Topology<'_>,
    earlier: &Earlier,
    routes: &[&Route],
    skipped: &Skipped,
) -> IndexMap<Id, Vec<Target>> {
    let called: Vec<_> = routes.iter().flat_map(|route| topology.targets(route.service_port)).collect();
    let is_called: HashSet<_> = called.iter().map(|target| target.workload).collect();
    let is_skipped = |id| {
        topology.selecting(id, Kind::Service).flat_map(|it| topology.ports_of(it)).any(|it| skipped.contains_key(&it))
    };
    let mut all = IndexMap::<_, Vec<Target>>::new();
    // A template's sidecar stays even if its Service is not in the input. A policy's may be for a port that has gone.
    for (&workload, record) in
        earlier.records.iter().filter(|(_, it)| it.generated_for.is_none() && it.policy.is_none())
    {
        for sidecar in record.sidecars.iter().filter(|_| is_called.contains(&workload) || !is_skipped(workload)) {
            all.entry(workload).or_default().push(Target {
                workload,
                container: sidecar.container.clone(),
                port: sidecar.port,
            });
        }
    }
    for target in called {
        let targets = all.entry(target.workload).or_default();
        targets.extend((!targets.iter().any(|it| it.port == target.port)).then(|| target.clone()));
        targets.sort_by_key(|it| earlier.sidecar(it).is_none());
    }
    all
}

/// The rules of each sidecar were written for the hooks that call it.
fn require_hooks(planner: &mut Planner<'_>) {
    let topology = planner.topology;
    let opens_paths = |(id, placed): (&(Id, u16), &Placed)| {
        let record = placed.deployment.as_ref().or(planner.records.get(&id.0));
        record.and_then(|it| it.options.as_ref()).is_some_and(|options| options.has_policy("Ignore"))
    };
    let opens_paths = planner.placed.iter().any(opens_paths);
    let mut covered = BTreeSet::new();
    for &(id, port) in planner.placed.keys() {
        let own = topology.ports_of(id).filter(|it| it.port == port);
        let callers = own.chain(topology.service_ports_to(id, port)).flat_map(|it| topology.callers(it));
        covered.extend(callers.map(|(configuration, hook)| (*configuration, hook.index)));
    }
    for (configuration, index) in covered {
        planner.require(
            configuration,
            [Requirement::HookIsUnchanged(index)].into_iter().chain(opens_paths.then_some(Requirement::NoNewHook)),
        );
    }
}

/// Returns the objects of an earlier run that this one replaces, and names those that are no longer needed.
fn settle_earlier(planner: &mut Planner<'_>, routes: &[Route], skipped: &Skipped) -> Result<BTreeSet<Id>> {
    let Planner { topology, earlier, .. } = *planner;
    earlier.kept_rules.iter().try_for_each(|(policy, rule)| access::add_rule(planner, *policy, rule.clone()))?;
    let routed: HashSet<_> = routes.iter().map(|route| route.service_port.service).collect();
    let left_alone: HashSet<_> = skipped.keys().map(|it| it.service).filter(|it| !routed.contains(it)).collect();
    let mut replaced = BTreeSet::new();
    for (&id, record) in &earlier.records {
        // An object that we made goes with the one that it was made for.
        let root = std::iter::successors(Some(id), |id| earlier.owners.get(id).copied()).take(3).last().unwrap_or(id);
        let is_replaced = match topology.kind(root) {
            _ if topology.object(root).0.is_null() => false,
            Some(Kind::Service)
                if !record.target_ports.is_empty() && routes::is_out_of_reach(topology, earlier, id) =>
            {
                false
            }
            Some(Kind::Service) => !left_alone.contains(&root),
            _ => {
                planner.records.contains_key(&root)
                    || !topology.selecting(root, Kind::Service).any(|it| left_alone.contains(&it))
            }
        };
        if record.is_deployment()
            && !left_alone.contains(&root)
            && !topology.ports_of(root).any(|it| planner.placed.contains_key(&(root, it.port)))
        {
            let service = record.generated_for.as_deref().unwrap_or_default().trim_start_matches('/');
            return Err(Problem::StandaloneWithoutService(service.to_owned()).into());
        }
        replaced.extend(is_replaced.then_some(id));
    }
    let generated = earlier.generated.iter().filter(|(_, id)| replaced.contains(id)).map(|(name, _)| name.clone());
    let role = |&id: &Id| {
        let namespace = planner.namespace_of(id, &topology.hooks_of(id))?;
        Some(format!("ClusterRole {}", earlier.records.get(&id)?.role_of(topology.object(id), &namespace)?))
    };
    let roles = replaced
        .iter()
        .filter(|&&id| !topology.object(id).0.is_null())
        .filter_map(role)
        .filter(|it| !earlier.generated.contains_key(it));
    let roles = roles.flat_map(|role| [role.replacen(' ', "Binding ", 1), role]);
    for name in generated.chain(roles).filter(|name| !planner.created.contains(name)).collect::<Vec<_>>() {
        planner.warn(name, NO_LONGER_NEEDED);
    }
    replaced.retain(|id| earlier.records.get(id).is_some_and(|record| record.policy.is_none()));
    Ok(replaced)
}
