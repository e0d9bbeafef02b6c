//! Mutating hooks run in turn, and so their timeouts add up.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use super::checks::AuditedHook;
use super::report::{Audit, Conclusion, Id};
use super::sidecar::Sample;
use crate::manifest::PODS;
use crate::policy::deadline::REQUEST_TIMEOUT;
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
        let AuditedHook { webhook, .. } = audited;
        Link { index, selectors: [webhook.namespace_selector(), webhook.object_selector()], audited }
    };
    let mut links: Vec<Link<'_>> =
        audited_hooks.iter().enumerate().filter(|(_, audited)| audited.hook.is_mutating).map(link).collect();
    links.sort_by_key(|link| std::cmp::Reverse(link.audited.hook.timeout_seconds));
    // A wildcard matches pods, if nothing else is named.
    let mut resources: BTreeSet<_> = links.iter().flat_map(|link| link.audited.webhook.resources()).collect();
    resources.insert(PODS);

    let mut reported = HashSet::new();
    for (resource, operation) in
        resources.into_iter().flat_map(|resource| ["CREATE", "UPDATE", "DELETE"].map(|it| (resource, it)))
    {
        let called: Vec<_> =
            links.iter().filter(|link| link.audited.webhook.has_rule_for(resource, operation, true)).collect();
        let certain: Vec<_> = called.iter().copied().filter(|link| !link.audited.webhook.has_conditions()).collect();
        let sample = Sample { resource, operation, namespace: "", labels: None };
        let found = too_long(&certain, &sample)
            .map(|chain| (chain, true))
            .or_else(|| Some((too_long(&called, &sample)?, false)));
        let Some(((chain, total), is_certain)) = found else { continue };
        let names: Vec<_> = chain.iter().map(|link| link.audited.hook.name.as_str()).collect();
        if !reported.insert(chain.iter().map(|link| link.index).collect::<BTreeSet<_>>()) {
            continue;
        }
        let adding_up =
            format!("On a {operation} of {}, {} may take {total:?} in turn", resource.name, names.join(", "));
        let verdict = if is_certain {
            Conclusion::Found(format!(
                "{adding_up}, and the apiserver gives a request {REQUEST_TIMEOUT:?}. If they hang together, it fails whatever \
                 their failurePolicy. Lower their timeoutSeconds."
            ))
        } else {
            Conclusion::Unknown(format!("{adding_up}, if their matchConditions can hold together"))
        };
        audit.add(Id::TimeoutsAddUp, names.first().unwrap_or(&""), verdict);
    }
}

/// Hooks that one request can meet, and that together use up its time. Some charts have several for one resource, with
/// selectors that exclude each other.
fn too_long<'l, 's>(links: &[&'l Link<'s>], sample: &Sample<'_>) -> Option<(Vec<&'l Link<'s>>, Duration)> {
    if links.iter().map(|link| link.audited.hook.timeout_seconds).sum::<u64>() < REQUEST_TIMEOUT.as_secs() {
        return None;
    }
    (0..links.len().min(STARTS)).find_map(|start| {
        let (mut chain, mut total): (Vec<&Link<'_>>, _) = (Vec::new(), Duration::ZERO);
        for &link in links.iter().cycle().skip(start).take(links.len()) {
            let fits = |sort: usize| {
                Selector::can_all_match(chain.iter().chain([&link]).filter_map(|it| it.selectors.get(sort)))
            };
            if fits(0) && fits(1) {
                chain.push(link);
                total += link.audited.wait(sample);
            }
            if total >= REQUEST_TIMEOUT {
                return Some((chain, total));
            }
        }
        None
    })
}
