//! A container's requests and limits.

use std::borrow::Cow;
use std::collections::HashMap;

use super::plugins;
use crate::verdict::json::Json;
use crate::verdict::names::is_qualified_name;
use crate::verdict::quantity::Quantity;
use crate::verdict::rule::{Check, Rule, rule};

pub(super) const RULES: &[Rule] = &[
    NAME,
    AMOUNT,
    REQUEST_ABOVE_LIMIT,
    rule("resource-overcommit", "huge pages and extended resources need a limit equal to the request", overcommit),
    rule("huge-pages-alone", "a container with huge pages needs cpu or memory too", huge_pages_alone),
];

/// Those of the rules that also hold for a pod's own resources.
pub(super) const OF_POD: &[Rule] = &[NAME, AMOUNT, REQUEST_ABOVE_LIMIT];

const NAME: Rule = rule(
    "resource-name",
    "a resource must be cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/NAME",
    resource_name,
);
const AMOUNT: Rule =
    rule("resource-amount", "an amount may not be negative, and that of an extended resource must be whole", amount);
const REQUEST_ABOVE_LIMIT: Rule =
    rule("request-above-limit", "a request may not exceed its limit", request_above_limit)
        .hint("When the webhook sets one of the two, have it look at the other.");

/// Names and amounts, of both requests and limits.
fn entries(resources: Json<'_>) -> impl Iterator<Item = (Cow<'_, str>, Json<'_>)> {
    let members = resources.get("requests").members().chain(resources.get("limits").members());
    members.map(|(name, amount)| (name.text(), amount))
}

/// Each request, with its limit if it has one.
fn requests(resources: Json<'_>) -> impl Iterator<Item = (Cow<'_, str>, Json<'_>, Option<Json<'_>>)> {
    let limits = resources.get("limits");
    let index: Option<HashMap<_, _>> =
        (limits.0.len() > 32).then(|| limits.members().map(|(name, limit)| (name.text(), limit)).collect());
    resources.get("requests").members().map(move |(name, request)| {
        let name = name.text();
        let limit = index.as_ref().map_or_else(|| Some(limits.member(&name)), |index| index.get(&name).copied());
        (name, request, limit.filter(|limit| limit.exists()))
    })
}

fn millis(amount: Json<'_>) -> Option<i128> {
    Quantity::from_json(amount)?.millis()
}

fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

fn resource_name<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (name, amount) in entries(resources) {
        // KEP-5359 adds a limit on swap, and no request for it.
        let is_swap_limit = name == "swap" && !resources.get("requests").has("swap");
        let standard = matches!(&*name, "cpu" | "memory" | "ephemeral-storage") || is_swap_limit;
        let other = || is_qualified_name(&name) && (name.contains('/') || name.starts_with("hugepages-"));
        check.require(standard || other(), amount, "");
    }
}

fn amount<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (name, amount) in entries(resources) {
        let sound = |millis: i128| millis >= 0 && (millis % 1000 == 0 || !is_extended(&name));
        check.require(millis(amount).is_none_or(sound), amount, "");
    }
}

fn request_above_limit<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (_, request, limit) in requests(resources) {
        let both = limit.and_then(millis).zip(millis(request));
        check.require(both.is_none_or(|(limit, request)| request <= limit), request, "");
    }
}

fn overcommit<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    for (name, request, limit) in requests(resources) {
        if is_extended(&name) || name.starts_with("hugepages-") {
            let equal = |limit| millis(limit).zip(millis(request)).is_none_or(|(limit, request)| limit == request);
            check.require(limit.map_or_else(|| plugins::may_default(check, "limits", &name), equal), request, "");
        }
    }
}

fn huge_pages_alone<'a>(check: &mut Check<'a>, resources: Json<'a>) {
    let has = |is_it: fn(&str) -> bool| entries(resources).any(|(name, _)| is_it(&name));
    if has(|name| name.starts_with("hugepages-")) && !has(|name| matches!(name, "cpu" | "memory")) {
        let is_mended = ["cpu", "memory"].iter().any(|name| plugins::may_default(check, "requests", name));
        check.require(is_mended, resources, "");
    }
}
