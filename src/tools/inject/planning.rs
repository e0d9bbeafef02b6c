//! Plans all webhooks of an input, in order, and says what becomes of an earlier run's objects.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;

use super::certificate::Assignment;
use super::coverage::{self, Gap};
use super::earlier::Earlier;
use super::options::Options;
use super::plan::{Placed, Plan, Planner, Requirement};
use super::ports::Ports;
use super::refusal::{Cure, Problem, Refusal, Result};
use super::routes::{self, Route, Skipped};
use super::{access, sidecar, standalone};
use crate::tools::manifest::{Id, Kind, Target, Topology};

pub(super) const NO_LONGER_NEEDED: &str =
    "no longer needed. kubectl apply leaves it in the cluster, so delete it afterwards";

pub(super) struct Planned {
    pub plan: Plan,
    /// The objects of an earlier run that this plan replaces. The others stay as that run left them.
    pub replaced: BTreeSet<Id>,
    pub gap: Option<Gap>,
    /// The flags of a second step, if one is pending.
    pub second_step: Option<Vec<Cure>>,
}

/// Whether a webhook that cannot be covered is only skipped. A cluster has many, unless they are asked for by name.
pub(super) fn may_skip(options: &Options) -> bool {
    options.live && options.services.is_empty()
}

/// The error has the first refusal, or all of them if they can be skipped.
pub(super) fn plan(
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
