//! Fail hooks on pods: those that keep their own from starting, each other's, or nearly everyone's.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::backend::Reach;
use super::hook::AuditedHook;
use super::report::{Audit, Conclusion, Id, Statement};
use super::sidecar::Sample;
use crate::policy::Policy;
use crate::tools::manifest::{self, GENERATED_LABELS, Match, Namespace, PODS, Resource, Workload};

/// The scheduler's request, without which a pod stays Pending.
const BINDING: Resource<'_> = Resource { name: "pods/binding", ..PODS };

/// A Fail hook with a rule for new pods, or for their binding.
struct Blocker<'b> {
    audited: &'b AuditedHook<'b>,
    on_creation: bool,
    on_binding: bool,
}

/// A workload that answers such hooks.
struct Server<'b> {
    id: manifest::Id,
    workload: Workload<'b>,
    namespace: Namespace<'b>,
    answers: Vec<&'b Blocker<'b>>,
}

/// A hook that may refuse a workload's pods.
#[derive(Clone, Copy)]
struct Block {
    matched: Match,
    is_of_binding: bool,
}

/// How sure a block must be to count.
#[derive(Clone, Copy)]
enum Certainty {
    Certain,
    Possible,
}

/// The groups of workloads in which each needs every other in order to start, however indirectly.
struct Circles<'b> {
    certainty: Certainty,
    groups: Vec<Vec<&'b Server<'b>>>,
    group_of: HashMap<manifest::Id, usize>,
}

pub(super) fn check<'b>(all: &'b [AuditedHook<'b>], audit: &mut Audit) {
    let failing = || all.iter().filter(|it| !it.hook.ignores());
    for audited in failing().filter(|it| !it.hook.has_rules()) {
        let problem = "It has no rules yet, and its controller may fill them in at run time";
        audited.report(audit, Id::SelfLock, Some(Conclusion::Unknown(Statement::new(problem))));
    }
    let blockers: Vec<_> = failing().filter_map(Blocker::new).collect();
    let mut servers = BTreeMap::new();
    for blocker @ Blocker { audited, .. } in &blockers {
        for id in audited.all_workloads() {
            let (workload, namespace) = (audited.context.topology.workload(id), &audited.namespace);
            let namespace = audited.context.topology.namespace(namespace);
            servers.entry(id).or_insert(Server { id, workload, namespace, answers: Vec::new() }).answers.push(blocker);
        }
    }
    let circles = [Certainty::Certain, Certainty::Possible].map(|it| Circles::find(servers.values().collect(), it));
    for blocker @ Blocker { audited, .. } in &blockers {
        audited.report(audit, Id::SelfLock, self_lock(blocker, &servers));
        audited.report(audit, Id::MutualLock, circles.iter().find_map(|circles| mutual_lock(blocker, circles)));
        audited.report(audit, Id::AllPods, all_pods(blocker));
    }
}

impl<'b> Blocker<'b> {
    fn new(audited: &'b AuditedHook<'b>) -> Option<Self> {
        let [on_creation, on_binding] = [PODS, BINDING].map(|it| audited.hook.has_rule_for(it, "CREATE", true));
        (on_creation || on_binding).then_some(Self { audited, on_creation, on_binding })
    }

    /// Whether it is called when a workload's pod is created or bound.
    fn block(&self, namespace: Namespace<'_>, workload: Workload<'_>) -> Option<Block> {
        let (matcher, namespace) = (&self.audited.matcher, Some(namespace));
        let label = |key: &str| (!GENERATED_LABELS.contains(&key)).then(|| workload.pod_label(key));
        let created = if self.on_creation { matcher.selects(namespace, label) } else { Match::No };
        let is_bound = self.on_binding && workload.pod().field("nodeName").is_none_or(|it| it == "" || it.is_null());
        // An objectSelector sees the Binding, which has none of the pod's labels.
        let bound = if is_bound { matcher.selects(namespace, |_| Some(None)) } else { Match::No };
        Some(Block { matched: created.max(bound), is_of_binding: bound > created }).filter(|it| it.matched != Match::No)
    }

    /// The workloads that must be up for the blocked pods to start. A standalone failopen outlives the webhook, and can
    /// let pods in while that is down.
    fn needs(&self, server: &Server<'_>, block: Block) -> impl Iterator<Item = manifest::Id> {
        let (Self { audited, .. }, namespace) = (self, server.namespace.name);
        let (resource, labels) =
            if block.is_of_binding { (BINDING, None) } else { (PODS, server.workload.pod_labels()) };
        let sample = Sample { resource, operation: "CREATE", namespace, labels };
        let is_let_in =
            !audited.standalone.is_empty() && audited.choose(&sample).is_some_and(|it| it.policy == Policy::Ignore);
        audited.workloads.iter().filter(move |_| !is_let_in).chain(&audited.standalone).copied()
    }

    /// Its block of a workload that does not answer it.
    ///
    /// A namespace that a chart does not render is made with no labels. A webhook's manual may say to label its own, but
    /// nothing gives that of another webhook the label that would exempt it.
    fn block_of_other(&self, server: &Server<'_>, certainty: Certainty) -> Option<Block> {
        let Self { audited, .. } = self;
        let is_new = server.namespace.object.is_none() && audited.context.live.is_none();
        let namespace = match certainty {
            Certainty::Certain if is_new && server.namespace.name != audited.namespace => {
                Namespace::unlabelled(server.namespace.name)
            }
            _ => server.namespace,
        };
        let counts = |block: &Block| block.matched == Match::Yes || matches!(certainty, Certainty::Possible);
        self.block(namespace, server.workload)
            .filter(|it| counts(it) && self.needs(server, *it).all(|id| id != server.id))
    }
}

fn self_lock(
    blocker @ Blocker { audited, .. }: &Blocker<'_>,
    servers: &BTreeMap<manifest::Id, Server<'_>>,
) -> Option<Conclusion> {
    if let (Reach::Unknown(why), []) = (&audited.reach, &audited.workloads[..]) {
        let problem = Statement::new("It is Fail on new pods, and its own cannot be found");
        return Some(Conclusion::Unknown(problem.with_fact(why)));
    }
    let own = audited.all_workloads().filter_map(|id| servers.get(&id));
    let blocks = own.filter_map(|server| Some((server, blocker.block(server.namespace, server.workload)?)));
    let blocks = blocks.filter(|(server, block)| blocker.needs(server, *block).any(|id| id == server.id));
    let (server, block) = blocks.max_by_key(|(_, block)| block.matched)?;
    let exclusion =
        format!("{{key: kubernetes.io/metadata.name, operator: NotIn, values: [{}]}}", server.namespace.name);
    Some(match block.matched {
        Match::Unknown(dependency) => Conclusion::Unknown(
            Statement::new("It may match the pods that answer it")
                .with_fact(format!("that depends on {}", dependency.describe(server.namespace.name))),
        ),
        _ => Conclusion::Found(
            Statement::new("It is Fail, and matches the pods that answer it. Once none is running, none can start")
                .with_detail(format!("it matches {}", block.describe(audited, server)))
                .with_command("Add to the matchExpressions of its namespaceSelector", exclusion),
        ),
    })
}

fn mutual_lock(blocker @ Blocker { audited, .. }: &Blocker<'_>, circles: &Circles<'_>) -> Option<Conclusion> {
    let (server, block) = audited.all_workloads().find_map(|own| {
        circles.groups.get(*circles.group_of.get(&own)?)?.iter().find_map(|&server| {
            let block = blocker.block_of_other(server, circles.certainty)?;
            blocker.needs(server, block).any(|id| id == own).then_some((server, block))
        })
    })?;
    let (blocked, namespace) = (block.describe(audited, server), server.namespace.name);
    Some(match circles.certainty {
        Certainty::Certain => {
            let is_assumed = blocker.block(server.namespace, server.workload).is_none_or(|it| it.matched != Match::Yes);
            let fact = is_assumed
                .then(|| format!("the namespace {namespace} is not in the input, and is taken to have no labels"));
            let problem = "Fail hooks match each other's pods in a circle. Once all are down, none can start";
            Conclusion::Found(
                Statement { fact, ..Statement::new(problem) }
                    .with_detail(format!("it matches {blocked}"))
                    .with_cure("Have each namespaceSelector leave out the namespaces of the others"),
            )
        }
        Certainty::Possible => Conclusion::Unknown(
            Statement::new("Fail hooks may match each other's pods in a circle, by labels or matchConditions")
                .with_detail(format!("it may match {blocked}")),
        ),
    })
}

/// A hook that matches a pod with no labels, in a namespace with none, matches all but those that have opted out.
fn all_pods(blocker: &Blocker<'_>) -> Option<Conclusion> {
    Some(match blocker.block(Namespace::ORDINARY, Workload(&serde_json::Value::Null))?.matched {
        Match::Unknown(dependency) => Conclusion::Unknown(
            Statement::new("It may match nearly every pod")
                .with_fact(format!("that depends on {}", dependency.describe(Namespace::ORDINARY.name))),
        ),
        _ => Conclusion::Found(
            Statement::new(
                "It is Fail on all pods that have not opted out, so while it is down none of them can start",
            )
            .with_cure("Have its namespaceSelector or objectSelector ask for a label, or set failurePolicy to Ignore"),
        ),
    })
}

impl Block {
    fn describe(self, audited: &AuditedHook<'_>, server: &Server<'_>) -> String {
        let event = if self.is_of_binding { "binding to a node" } else { "creation" };
        format!("the {event} of the pods of {}", audited.context.topology.object(server.id))
    }
}

impl<'b> Circles<'b> {
    /// These are the strongly connected components, by Kosaraju's two searches. Where every hook matches every pod, the
    /// edges are the square of the workloads, so none is stored.
    fn find(servers: Vec<&'b Server<'b>>, certainty: Certainty) -> Self {
        let needs = |from: usize, to: usize| {
            servers.get(from).zip(servers.get(to)).is_some_and(|(from, to)| {
                let needs_it = |it: &Blocker<'_>, block| it.needs(from, block).any(|id| id == to.id);
                to.answers.iter().any(|it| it.block_of_other(from, certainty).is_some_and(|block| needs_it(it, block)))
            })
        };
        let finished = search(0..servers.len(), needs).concat();
        let components = search(finished.into_iter().rev(), |from, to| needs(to, from));
        let members = |mut indices: Vec<usize>| {
            indices.sort_unstable();
            indices.into_iter().filter_map(|index| servers.get(index).copied()).collect::<Vec<_>>()
        };
        let groups: Vec<_> = components.into_iter().filter(|it| it.len() > 1).map(members).collect();
        let group_of = groups.iter().enumerate().flat_map(|(index, group)| group.iter().map(move |it| (it.id, index)));
        Self { certainty, group_of: group_of.collect(), groups }
    }
}

/// Searches depth first from each node in turn. Gives the nodes that each search was the first to reach, in the order in
/// which it left them. Only edges to nodes that have not been reached are asked about.
fn search(nodes: impl Iterator<Item = usize> + Clone, has_edge: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let mut unreached: BTreeSet<_> = nodes.clone().collect();
    let from = |start| {
        // Each node on the way, with the first of its neighbours that has not been tried.
        let (mut way, mut left) = (Vec::from_iter(unreached.remove(&start).then_some((start, 0))), Vec::new());
        while let Some((node, untried)) = way.pop() {
            match unreached.range(untried..).copied().find(|&next| has_edge(node, next)) {
                Some(next) => {
                    unreached.remove(&next);
                    way.extend([(node, next + 1), (next, 0)]);
                }
                None => left.push(node),
            }
        }
        left
    };
    nodes.map(from).collect()
}
