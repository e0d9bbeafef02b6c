//! A custom resource against its structural schema, after pruning and defaults.

use std::collections::HashSet;

use crate::verdict::json::{Json, Kind};
use crate::verdict::rule::{Check, Rule, rule};
use crate::verdict::schema::{Shape, ShapeType, Unique, canonical};

/// One walk serves all of these, so they have no function of their own.
const fn schema_rule(name: &'static str, problem: &'static str) -> Rule {
    rule(name, problem, |_, _| {}).hint("See what the CustomResourceDefinition allows here with kubectl explain.")
}

const TYPE: Rule = schema_rule("schema-type", "this value does not have the type that the schema gives");
const REQUIRED: Rule = schema_rule("schema-required", "a field that the schema requires is missing here");
const ENUM: Rule = schema_rule("schema-enum", "this value is not one that the schema lists");
const BOUNDS: Rule = schema_rule("schema-bounds", "this number is outside the schema's bounds");
const SIZE: Rule = schema_rule("schema-size", "this string, list or map is longer or shorter than the schema allows");
const PATTERN: Rule = schema_rule("schema-pattern", "this string does not match the schema's pattern");
const UNIQUE: Rule = schema_rule("schema-unique", "this list may not repeat an item or a key").on_repeat();

#[cfg(test)]
pub(super) const RULES: &[Rule] = &[TYPE, REQUIRED, ENUM, BOUNDS, SIZE, PATTERN, UNIQUE];

/// A write to `status` keeps only that field. Where there is such a subresource, any other write discards it.
pub(super) fn check<'a>(check: &mut Check<'a>, object: Json<'a>, status_only: bool) {
    let published = check.case.published.filter(|_| !check.case.is_converted());
    let Some(custom) = published.and_then(|published| published.custom(check.kind())) else { return };
    let kept = |name: &str| match name {
        "metadata" | "kind" | "apiVersion" => false,
        "status" => status_only || !custom.has_status_subresource,
        _ => !status_only,
    };
    members(check, &custom.shape, object, &kept);
}

fn members<'a>(check: &mut Check<'a>, shape: &Shape, map: Json<'a>, kept: &dyn Fn(&str) -> bool) {
    let has_default = |name: &str| shape.properties.get(name).is_some_and(|shape| shape.default.is_some());
    if shape.required.iter().any(|name| kept(name) && !map.member(name).exists() && !has_default(name)) {
        check.flag(&REQUIRED, map, "");
    }
    // A member with no shape is pruned, or kept as it is.
    for (key, member) in check.each_member(map).filter(|(key, _)| kept(&key.text())) {
        if let Some(shape) = shape.child(&key.text()) {
            value(check, shape, member);
        }
    }
}

fn value<'a>(check: &mut Check<'a>, shape: &Shape, json: Json<'a>) {
    let is_integer = || json.float().is_some_and(|number| (number - number.round()).abs() <= 1e-9 * number.abs());
    let fits = match (shape.ty, json.kind()) {
        (_, Kind::Unread) => return,
        (None | Some(ShapeType::IntOrString), Kind::Null) => return,
        (_, Kind::Null) if shape.nullable || shape.default.is_some() => return,
        (Some(ShapeType::Integer | ShapeType::IntOrString), Kind::Number) => is_integer(),
        (None, _)
        | (Some(ShapeType::Object), Kind::Map)
        | (Some(ShapeType::Array), Kind::List)
        | (Some(ShapeType::String | ShapeType::IntOrString), Kind::String)
        | (Some(ShapeType::Number), Kind::Number)
        | (Some(ShapeType::Boolean), Kind::True | Kind::False) => true,
        _ => false,
    };
    if !fits {
        return check.flag(&TYPE, json, "");
    }
    let is_scalar = !matches!(json.kind(), Kind::Map | Kind::List);
    let broken = [
        (&ENUM, is_scalar && !shape.one_of.is_empty() && !shape.one_of.contains(&canonical(json))),
        (&BOUNDS, json.float().is_some_and(|number| is_out_of_bounds(shape, number))),
        (&SIZE, has_wrong_size(shape, json)),
        (
            &PATTERN,
            json.kind() == Kind::String && shape.pattern.as_ref().is_some_and(|it| it.surely_misses(&json.text())),
        ),
        (&UNIQUE, repeats(shape, json)),
    ];
    for (rule, _) in broken.into_iter().filter(|(_, broken)| *broken) {
        check.flag(rule, json, "");
    }
    match (json.kind(), &shape.each) {
        (Kind::Map, _) => members(check, shape, json, &|_| true),
        (Kind::List, Some(item_shape)) => check.each(json).for_each(|item| value(check, item_shape, item)),
        _ => {}
    }
}

fn is_out_of_bounds(shape: &Shape, number: f64) -> bool {
    // Beyond 2^53 a float cannot tell neighbouring integers apart.
    let on = |limit: f64| number == limit && number.abs() < 9e15;
    shape.minimum.is_some_and(|bound| number < bound.limit || (bound.exclusive && on(bound.limit)))
        || shape.maximum.is_some_and(|bound| number > bound.limit || (bound.exclusive && on(bound.limit)))
}

fn has_wrong_size(shape: &Shape, json: Json<'_>) -> bool {
    let size = match json.kind() {
        _ if shape.min_size.is_none() && shape.max_size.is_none() => return false,
        Kind::String => json.text().chars().count(),
        Kind::List => json.items().count(),
        // Pruning and defaults change the size of a map that has named properties.
        Kind::Map if shape.each.is_some() => json.members().count(),
        _ => return false,
    };
    shape.min_size.is_some_and(|min| size < min) || shape.max_size.is_some_and(|max| size > max)
}

fn repeats(shape: &Shape, list: Json<'_>) -> bool {
    let Some(unique) = &shape.unique else { return false };
    let identity = |item: Json<'_>| match unique {
        // Go does not take 1 and 1.0 for the same item.
        Unique::Items if item.kind() == Kind::Number => vec![item.raw().to_owned()],
        Unique::Items => vec![canonical(item)],
        Unique::Keys(keys) => {
            let default = |key: &str| shape.each.as_ref()?.properties.get(key)?.default.clone();
            let part = |key: &String| item.has(key).then(|| canonical(item.get(key))).or_else(|| default(key));
            keys.iter().map(|key| part(key).unwrap_or_default()).collect()
        }
    };
    let mut seen = HashSet::new();
    list.items().any(|item| !seen.insert(identity(item)))
}
