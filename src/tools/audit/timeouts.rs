//! A request's time covers each mutating hook in turn, each `IfNeeded` hook again, and the slowest validating hook.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use indexmap::{IndexMap, IndexSet};

use super::context::Context;
use super::hook::AuditedHook;
use super::report::{Audit, Conclusion, Id, Statement};
use super::sidecar::Sample;
use crate::policy::deadline::REQUEST_TIMEOUT;
use crate::tools::manifest::{Definition, Kind, Match, Namespace, PODS, Resource, is_cluster_scoped};
use crate::tools::shell::abbreviate;
use crate::verdict::Selector;
use crate::verdict::types::Table;

/// How many hooks of one resource are tried as the first of a chain.
const STARTS: usize = 16;
const OPERATIONS: [&str; 3] = ["CREATE", "UPDATE", "DELETE"];

/// Hooks that one request can meet, and that together use up its time.
struct Chain<'s> {
    audience: Audience,
    resource: Resource<'s>,
    operation: &'static str,
    hooks: Vec<&'s AuditedHook<'s>>,
    total: Duration,
}

/// Which requests meet all the hooks of a chain. Ordered from the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Audience {
    Everyone,
    /// Those with the labels that the hooks ask for.
    Labelled,
    /// Those for which their `matchConditions` hold, if there are any.
    Conditional,
}

pub(super) fn check<'s>(context: &Context<'s>, all: &'s [AuditedHook<'s>], audit: &mut Audit) {
    // The hooks whose rules name each resource, and under `*` those that have a wildcard.
    let mut by_name = HashMap::<_, BTreeSet<_>>::new();
    for (index, audited) in all.iter().enumerate() {
        audited.hook.resource_names().for_each(|name| _ = by_name.entry(name).or_default().insert(index));
    }
    let definitions = context.topology.within("", Kind::Definition).into_iter();
    let definitions = definitions.map(|id| Definition(context.topology.object(id).0));
    let scopes: HashMap<_, _> = definitions.map(|it| ((it.group(), it.plural()), it.is_namespaced())).collect();
    let chain_on = |resource: Resource<'s>| {
        let plural = resource.name.split('/').next().unwrap_or_default();
        let named: BTreeSet<_> = [plural, "*"].iter().filter_map(|name| by_name.get(name)).flatten().collect();
        let mut hooks: Vec<_> = named.into_iter().filter_map(|&index| all.get(index)).collect();
        hooks.sort_by_key(|it| std::cmp::Reverse(it.hook.timeout_seconds()));
        let is_namespaced = if Table::embedded().has_group(resource.group) {
            !is_cluster_scoped(plural)
        } else {
            scopes.get(&(resource.group, plural)).copied().unwrap_or_else(|| seems_namespaced(resource, &hooks))
        };
        let chains = OPERATIONS.into_iter().filter_map(|it| Chain::find(&hooks, resource, it, is_namespaced));
        chains.min_by_key(|chain| chain.audience)
    };
    // A wildcard matches pods, if nothing else is named.
    let resources: IndexSet<_> = [PODS].into_iter().chain(all.iter().flat_map(|it| it.hook.resources())).collect();
    let mut chains: Vec<_> = resources.into_iter().filter_map(chain_on).collect();
    chains.sort_by_key(|chain| chain.audience);
    // A chart often has the same pair of hooks on each of its resources, which is one finding.
    let mut by_webhooks = IndexMap::<_, Vec<_>>::new();
    for chain in chains {
        let webhook =
            |it: &&AuditedHook<'_>| it.hook.service().map_or(it.hook.configuration.name().into(), |it| it.to_string());
        let key = (chain.audience == Audience::Conditional, chain.hooks.iter().map(webhook).collect::<BTreeSet<_>>());
        by_webhooks.entry(key).or_default().push(chain);
    }
    for (chain, others) in by_webhooks.values().filter_map(|chains| chains.split_first()) {
        chain
            .hooks
            .iter()
            .take(1)
            .for_each(|first| first.report(audit, Id::TimeoutsAddUp, Some(chain.conclude(others))));
    }
}

/// For a custom resource whose definition is not in the input. It has namespaces, unless a rule that names it says not.
fn seems_namespaced(resource: Resource<'_>, hooks: &[&AuditedHook<'_>]) -> bool {
    let has_rule =
        |it: &AuditedHook<'_>, scope| OPERATIONS.iter().any(|verb| it.hook.has_rule_for(resource, verb, scope));
    let mut naming = hooks.iter().filter(|it| it.hook.resource_names().all(|name| name != "*"));
    !naming.any(|it| has_rule(it, false) && !has_rule(it, true))
}

impl<'s> Chain<'s> {
    /// The chain that most requests meet. `hooks` has the longest timeout first.
    fn find(
        hooks: &[&'s AuditedHook<'s>],
        resource: Resource<'s>,
        operation: &'static str,
        is_namespaced: bool,
    ) -> Option<Self> {
        // A namespaceSelector passes any object that has no namespace, but for a Namespace itself.
        let namespace = (is_namespaced || resource.name == "namespaces").then_some(Namespace::ORDINARY);
        let audience = |it: &AuditedHook<'_>| match it.matcher.selects(namespace, |_| Some(None)) {
            _ if it.hook.has_conditions() => Audience::Conditional,
            Match::Yes => Audience::Everyone,
            _ => Audience::Labelled,
        };
        let called = hooks.iter().filter(|it| it.hook.has_rule_for(resource, operation, is_namespaced));
        let called: Vec<_> = called.map(|&it| (audience(it), it)).collect();
        let sample = Sample { resource, operation, namespace: "", labels: None };
        [Audience::Everyone, Audience::Labelled, Audience::Conditional].into_iter().find_map(|audience| {
            let links: Vec<_> = called.iter().filter(|(own, _)| *own <= audience).map(|(_, it)| *it).collect();
            let (hooks, total) = too_long(&links, &sample, namespace.is_some())?;
            Some(Self { audience, resource, operation, hooks, total })
        })
    }

    /// `others` are the chains of the same webhooks on other resources.
    fn conclude(&self, others: &[Self]) -> Conclusion {
        let Self { audience, resource, operation, hooks, total } = self;
        let name = |it: &&AuditedHook<'_>| {
            let note = match it.hook.is_mutating() {
                true if is_called_twice(it, hooks) => " twice",
                true => "",
                _ => " (validating)",
            };
            format!("{}/{}{note}", it.hook.configuration.name(), it.hook.name())
        };
        let names = hooks.iter().map(name).collect::<Vec<_>>().join(", ");
        let which = if *audience == Audience::Labelled { " with the labels that they ask for" } else { "" };
        let mut fact = format!("a {operation} of {}{which} may wait {total:?}, for {names}", resource.name);
        let others = abbreviate(others.iter().map(|it| it.resource.name).filter(|&name| name != resource.name));
        fact.extend((!others.is_empty()).then(|| format!("; these webhooks also add up on {others}")));
        let problem =
            format!("Hooks that one request meets in turn may take the {REQUEST_TIMEOUT:?} that it has in all");
        if *audience == Audience::Conditional {
            let problem = format!("{problem}, if their matchConditions can hold together");
            return Conclusion::Unknown(Statement::new(problem).with_fact(fact));
        }
        let problem = format!("{problem}, and then it fails whatever their failurePolicy");
        Conclusion::Found(Statement::new(problem).with_fact(fact).with_cure("Lower their timeoutSeconds"))
    }
}

/// Some charts have several hooks for one resource, with selectors that exclude each other.
fn too_long<'s>(
    links: &[&'s AuditedHook<'s>],
    sample: &Sample<'_>,
    has_namespace: bool,
) -> Option<(Vec<&'s AuditedHook<'s>>, Duration)> {
    if total(links, |link| Duration::from_secs(link.hook.timeout_seconds())) < REQUEST_TIMEOUT {
        return None;
    }
    (0..links.len().min(STARTS)).find_map(|start| {
        let mut chain: Vec<&AuditedHook<'_>> = Vec::new();
        for &link in links.iter().cycle().skip(start).take(links.len()) {
            let matchers = || chain.iter().chain([&link]).map(|it| &it.matcher);
            // Validating hooks run side by side, so one stands for all.
            let adds_time = link.hook.is_mutating() || chain.iter().all(|it| it.hook.is_mutating());
            if adds_time
                && Selector::can_all_match(matchers().map(|it| &it.objects))
                && (!has_namespace || Selector::can_all_match(matchers().map(|it| &it.namespaces)))
            {
                chain.push(link);
                let total = total(&chain, |link| link.wait(sample));
                if total >= REQUEST_TIMEOUT {
                    chain.sort_by_key(|link| !link.hook.is_mutating());
                    return Some((chain, total));
                }
            }
        }
        None
    })
}

fn total(chain: &[&AuditedHook<'_>], wait: impl Fn(&AuditedHook<'_>) -> Duration) -> Duration {
    let (mutating, validating): (Vec<&AuditedHook<'_>>, Vec<_>) = chain.iter().partition(|it| it.hook.is_mutating());
    let in_turn = mutating.iter().map(|link| wait(link) * if is_called_twice(link, &mutating) { 2 } else { 1 });
    in_turn.chain(validating.into_iter().map(&wait).max()).sum()
}

/// The second call comes only if another hook has changed the object.
fn is_called_twice(link: &AuditedHook<'_>, chain: &[&AuditedHook<'_>]) -> bool {
    link.hook.is_reinvoked() && chain.iter().filter(|it| it.hook.is_mutating()).nth(1).is_some()
}
