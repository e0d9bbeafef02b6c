//! A request's time covers each mutating hook in turn, each `IfNeeded` hook again, and the slowest validating hook.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use super::hook::AuditedHook;
use super::report::{Audit, Conclusion, Id};
use super::sidecar::Sample;
use crate::policy::deadline::REQUEST_TIMEOUT;
use crate::tools::manifest::PODS;
use crate::verdict::Selector;

/// How many hooks of one resource are tried as the first of a chain.
const STARTS: usize = 16;

/// A hook, with what a request must have for it to be called.
struct Link<'s> {
    index: usize,
    audited: &'s AuditedHook<'s>,
    selectors: [Selector; 2],
}

pub(super) fn check<'s>(audited_hooks: &'s [AuditedHook<'s>], audit: &mut Audit) {
    let link = |(index, audited): (usize, &'s AuditedHook<'s>)| {
        let AuditedHook { hook, .. } = audited;
        Link { index, selectors: [hook.namespace_selector(), hook.object_selector()], audited }
    };
    let mut links: Vec<Link<'_>> = audited_hooks.iter().enumerate().map(link).collect();
    links.sort_by_key(|link| std::cmp::Reverse(link.audited.hook.timeout_seconds()));
    // A wildcard matches pods, if nothing else is named.
    let mut resources: BTreeSet<_> = links.iter().flat_map(|link| link.audited.hook.resources()).collect();
    resources.insert(PODS);

    let mut reported = HashSet::new();
    for (resource, operation) in
        resources.into_iter().flat_map(|resource| ["CREATE", "UPDATE", "DELETE"].map(|it| (resource, it)))
    {
        let called: Vec<_> =
            links.iter().filter(|link| link.audited.hook.has_rule_for(resource, operation, true)).collect();
        let certain: Vec<_> = called.iter().copied().filter(|link| !link.audited.hook.has_conditions()).collect();
        let sample = Sample { resource, operation, namespace: "", labels: None };
        let found = too_long(&certain, &sample)
            .map(|chain| (chain, true))
            .or_else(|| Some((too_long(&called, &sample)?, false)));
        let Some(((chain, total), is_certain)) = found else { continue };
        let names: Vec<_> = chain.iter().map(|link| link.audited.hook.name()).collect();
        if !reported.insert(chain.iter().map(|link| link.index).collect::<BTreeSet<_>>()) {
            continue;
        }
        let again = if chain.iter().any(|link| is_called_twice(link, &chain)) {
            ", with IfNeeded hooks called twice"
        } else {
            ""
        };
        let adding_up =
            format!("On a {operation} of {}, {} may take {total:?} in turn{again}", resource.name, names.join(", "));
        let verdict = if is_certain {
            Conclusion::Found(format!(
                "{adding_up}, and the apiserver gives a request {REQUEST_TIMEOUT:?}. If they hang together, it fails whatever \
                 their failurePolicy. Lower their timeoutSeconds."
            ))
        } else {
            Conclusion::Unknown(format!("{adding_up}, if their matchConditions can hold together"))
        };
        audit.add(Id::TimeoutsAddUp, names.first().unwrap_or(&""), Some(verdict));
    }
}

/// Hooks that one request can meet, and that together use up its time. Some charts have several for one resource, with
/// selectors that exclude each other.
fn too_long<'l, 's>(links: &[&'l Link<'s>], sample: &Sample<'_>) -> Option<(Vec<&'l Link<'s>>, Duration)> {
    if total(links, |link| Duration::from_secs(link.audited.hook.timeout_seconds())) < REQUEST_TIMEOUT {
        return None;
    }
    (0..links.len().min(STARTS)).find_map(|start| {
        let mut chain: Vec<&Link<'_>> = Vec::new();
        for &link in links.iter().cycle().skip(start).take(links.len()) {
            let fits = |sort: usize| {
                Selector::can_all_match(chain.iter().chain([&link]).filter_map(|it| it.selectors.get(sort)))
            };
            // Validating hooks run side by side, so one stands for all.
            let adds_time = link.audited.hook.is_mutating() || chain.iter().all(|it| it.audited.hook.is_mutating());
            if adds_time && fits(0) && fits(1) {
                chain.push(link);
                let total = total(&chain, |link| link.audited.wait(sample));
                if total >= REQUEST_TIMEOUT {
                    chain.sort_by_key(|link| !link.audited.hook.is_mutating());
                    return Some((chain, total));
                }
            }
        }
        None
    })
}

fn total(chain: &[&Link<'_>], wait: impl Fn(&Link<'_>) -> Duration) -> Duration {
    let (mutating, validating): (Vec<&Link<'_>>, Vec<_>) =
        chain.iter().partition(|link| link.audited.hook.is_mutating());
    let in_turn = mutating.iter().map(|link| wait(link) * if is_called_twice(link, chain) { 2 } else { 1 });
    in_turn.chain(validating.into_iter().map(&wait).max()).sum()
}

/// The second call comes only if another hook has changed the object.
fn is_called_twice(link: &Link<'_>, chain: &[&Link<'_>]) -> bool {
    link.audited.hook.is_reinvoked()
        && chain.iter().any(|other| other.index != link.index && other.audited.hook.is_mutating())
}
