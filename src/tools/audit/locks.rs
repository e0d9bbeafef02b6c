//! Fail hooks on pods: those that keep their own from starting, each other's, or nearly everyone's.

use std::collections::{BTreeMap, VecDeque};

use super::hook::{AuditedHook, Reach};
use super::report::{Audit, Conclusion, Id};
use super::sidecar::Sample;
use crate::policy::Policy;
use crate::tools::manifest::{self, GENERATED_LABELS, Match, ORDINARY_NAMESPACE, PODS, Request, Resource, Workload};

/// The scheduler's request, without which a pod stays Pending.
const BINDING: Resource<'_> = Resource { name: "pods/binding", ..PODS };

/// A hook that refuses a workload's pods while the workloads that answer it are down.
struct Block {
    /// The workload whose pods are refused, and their namespace.
    pods_of: manifest::Id,
    namespace: String,
    matched: Match,
    resource: Resource<'static>,
    needs: Vec<manifest::Id>,
}

/// For each workload, those that must be up for its pods to start.
type Graph = BTreeMap<manifest::Id, Vec<manifest::Id>>;

pub(super) fn check(all: &[AuditedHook<'_>], audit: &mut Audit) {
    let may_block = |it: &&AuditedHook<'_>| [PODS, BINDING].iter().any(|&on| it.hook.has_rule_for(on, "CREATE", true));
    for audited in all.iter().filter(|it| !it.hook.ignores() && !it.hook.has_rules()) {
        let why = "it has no rules yet, and its controller may fill them in at run time";
        audit.add(Id::SelfLock, audited.hook.name(), Some(Conclusion::Unknown(why.to_owned())));
    }
    let blockers: Vec<_> = all.iter().filter(|it| !it.hook.ignores()).filter(may_block).collect();
    let workloads: BTreeMap<_, _> =
        blockers.iter().flat_map(|it| it.all_workloads().map(|id| (id, &*it.namespace))).collect();
    let blocks_of =
        |it: &&AuditedHook<'_>| workloads.iter().filter_map(|(&id, namespace)| block(it, id, namespace)).collect();
    let blocks: Vec<Vec<Block>> = blockers.iter().map(blocks_of).collect();
    let (certain, possible) = (graph(&blocks, |it| it.matched == Match::Yes), graph(&blocks, |_| true));
    for (audited, blocks) in blockers.iter().zip(&blocks) {
        let name = audited.hook.name();
        audit.add(Id::SelfLock, name, self_lock(audited, blocks));
        audit.add(Id::MutualLock, name, mutual_lock(audited, blocks, &certain, &possible));
        audit.add(Id::AllPods, name, all_pods(audited));
    }
}

fn block(audited: &AuditedHook<'_>, id: manifest::Id, namespace: &str) -> Option<Block> {
    let AuditedHook { context, .. } = audited;
    let workload = context.topology.workload(id);
    let (matched, resource) = refuses(audited, namespace, workload);
    // A standalone failopen outlives the webhook, and can let pods in while that is down.
    let labels = workload.pod_labels().filter(|_| resource == PODS);
    let sample = Sample { resource, operation: "CREATE", namespace, labels };
    let is_let_in = || audited.sidecar.as_ref().is_some_and(|it| it.choose(&sample).policy == Policy::Ignore);
    (matched != Match::No).then(|| {
        let is_spared = !audited.standalone.is_empty() && is_let_in();
        let needs = if is_spared { audited.standalone.clone() } else { audited.all_workloads().collect() };
        Block { pods_of: id, namespace: namespace.to_owned(), matched, resource, needs }
    })
}

/// Whether a hook is called when a workload's pod is created or bound, and for which.
fn refuses(audited: &AuditedHook<'_>, namespace: &str, workload: Workload<'_>) -> (Match, Resource<'static>) {
    let label = |key: &str| (!GENERATED_LABELS.contains(&key)).then(|| workload.pod_label(key));
    let request = Request { resource: PODS, operation: "CREATE", namespace: Some(namespace), label: &label };
    let created = audited.matches(&request);
    // An objectSelector sees the Binding, which has none of the pod's labels.
    let bound = audited.matches(&Request { resource: BINDING, label: &|_| Some(None), ..request });
    let is_scheduled = workload.pod().field("nodeName").is_none_or(|name| name == "" || name.is_null());
    if is_scheduled && bound > created { (bound, BINDING) } else { (created, PODS) }
}

fn self_lock(audited: &AuditedHook<'_>, blocks: &[Block]) -> Option<Conclusion> {
    if let Reach::Unknown(why) = &audited.reach
        && audited.workloads.is_empty()
    {
        return Some(Conclusion::Unknown(format!("it is Fail on new pods, and its own cannot be found: {why}")));
    }
    let block = blocks.iter().filter(|it| it.is_own()).max_by_key(|it| &it.matched)?;
    let who = audited.context.topology.object(block.pods_of);
    Some(match &block.matched {
        Match::Unknown(what) => Conclusion::Unknown(format!("whether it matches the pods of {who} depends on {what}")),
        _ => Conclusion::Found(format!(
            "It is Fail, and matches the {} of the pods of {who}, which answer it. Once none is running, none can start. {}",
            block.event(),
            block.cure()
        )),
    })
}

fn mutual_lock(audited: &AuditedHook<'_>, blocks: &[Block], certain: &Graph, possible: &Graph) -> Option<Conclusion> {
    let others = || blocks.iter().filter(|it| !it.is_own());
    let describe = |circle: &[manifest::Id]| {
        let names = circle.iter().chain(circle.first()).map(|&id| audited.context.topology.object(id).to_string());
        names.collect::<Vec<_>>().join(" needs ")
    };
    let Some((block, circle)) = find_circle(others().filter(|it| it.matched == Match::Yes), certain) else {
        let circle = describe(&find_circle(others(), possible)?.1);
        return Some(Conclusion::Unknown(format!(
            "depending on labels or matchConditions that the input does not show, {circle} in order to start"
        )));
    };
    Some(Conclusion::Found(format!(
        "It is Fail, and matches the {} of the pods of {}, which closes a circle of Fail hooks: {}. Once all of them are \
         down, none can start. {}",
        block.event(),
        audited.context.topology.object(block.pods_of),
        describe(&circle),
        block.cure()
    )))
}

fn graph(blocks: &[Vec<Block>], counts: fn(&Block) -> bool) -> Graph {
    let mut graph = Graph::new();
    for block in blocks.iter().flatten().filter(|it| !it.is_own() && counts(it)) {
        graph.entry(block.pods_of).or_default().extend(&block.needs);
    }
    graph
}

/// The first of one hook's blocks that is part of a circle, with the workloads of the shortest such circle.
fn find_circle<'b>(
    mut blocks: impl Iterator<Item = &'b Block>,
    graph: &Graph,
) -> Option<(&'b Block, Vec<manifest::Id>)> {
    let mut searched = None;
    blocks.find_map(|block| {
        // A hook's blocks nearly always need the same workloads, so one search serves them all.
        searched.take_if(|(starts, _)| *starts != &block.needs);
        let (_, before) = searched.get_or_insert_with(|| (&block.needs, search(graph, &block.needs)));
        let first = before.get(&block.pods_of)?;
        let mut circle: Vec<_> = std::iter::successors(*first, |id| *before.get(id)?).chain([block.pods_of]).collect();
        circle.reverse();
        Some((block, circle))
    })
}

/// Each workload that `starts` need, however indirectly, with the one before it on a shortest way there.
fn search(graph: &Graph, starts: &[manifest::Id]) -> BTreeMap<manifest::Id, Option<manifest::Id>> {
    let mut before: BTreeMap<_, _> = starts.iter().map(|&id| (id, None)).collect();
    let mut queue = VecDeque::from_iter(starts.iter().copied());
    while let Some(id) = queue.pop_front() {
        for &next in graph.get(&id).into_iter().flatten() {
            before.entry(next).or_insert_with(|| {
                queue.push_back(next);
                Some(id)
            });
        }
    }
    before
}

/// A hook that matches a pod with no labels, in a namespace with none, matches all but those that have opted out.
fn all_pods(audited: &AuditedHook<'_>) -> Option<Conclusion> {
    match refuses(audited, ORDINARY_NAMESPACE, Workload(&serde_json::Value::Null)).0 {
        Match::No => None,
        Match::Unknown(what) => {
            Some(Conclusion::Unknown(format!("whether it matches nearly every pod depends on {what}")))
        }
        Match::Yes => Some(Conclusion::Found(
            "It is Fail on the pods of every namespace that has not opted out, so while it is down none of them can \
             start. Have its namespaceSelector or objectSelector ask for a label, or set failurePolicy to Ignore."
                .to_owned(),
        )),
    }
}

impl Block {
    fn is_own(&self) -> bool {
        self.needs.contains(&self.pods_of)
    }

    fn event(&self) -> &'static str {
        if self.resource == BINDING { "binding to a node" } else { "creation" }
    }

    fn cure(&self) -> String {
        let namespace = &self.namespace;
        format!(
            "Add to its namespaceSelector: {{key: kubernetes.io/metadata.name, operator: NotIn, values: [{namespace}]}}."
        )
    }
}
