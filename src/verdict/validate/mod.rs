//! Whether the apiserver's validation would refuse the patched object, for a reason that the patch brought in.
//!
//! To add a rule, write one function, name it in its file's table, and give it a case in `tests/cases/rules.txt`.
//! It must hold on every Kubernetes from 1.29 on, or run only where the review shows that the cluster has it.

mod claim;
mod config;
mod container;
mod custom;
mod difference;
mod metadata;
mod mirror;
mod plugins;
mod pod;
mod scheduling;
mod security;
mod service;
mod update;
mod volume;
mod workload;

use std::borrow::Cow;
use std::collections::HashMap;

use crate::verdict::case::Case;
use crate::verdict::fault::Located;
use crate::verdict::json::{Json, ScanError, Step};
use crate::verdict::mirror::is_mirror;
use crate::verdict::names::is_dns_label;
use crate::verdict::rule::{Addition, Check, Extent, MAX_VIOLATIONS, Seen, Violation, all_containers};
pub(super) use difference::{Comparison, differences};

/// A patched object, with the first violation that the patch is to blame for.
pub(super) enum Validity<'a> {
    Valid,
    /// A later webhook can mend every violation, by adding to the object.
    Incomplete(Located<'a>),
    Invalid(Located<'a>),
}

pub(super) fn check<'a>(case: &'a Case<'a>, after: Json<'a>) -> Result<Validity<'a>, ScanError> {
    // Most patches touch nothing that is compared with the old object, and that object can be large.
    let compares = case.review.field("oldObject").exists() && compares_with_old(after, case.review.field("object"));
    let old = if compares { Some(case.review.scan_old_object()?) } else { None };
    if violations(case, after, old.as_deref().map_or(Json::ABSENT, Json), Extent::Touched).is_empty() {
        return Ok(Validity::Valid);
    }
    let old = old.map_or_else(|| case.review.scan_old_object(), Ok)?;
    let Some((violation, is_incomplete)) = first_new(case, after, Json(&old)) else {
        return Ok(Validity::Valid);
    };
    let located = Located { value: after.own(violation.value), ..violation.located() };
    Ok(if is_incomplete { Validity::Incomplete(located) } else { Validity::Invalid(located) })
}

fn compares_with_old(after: Json<'_>, before: Json<'_>) -> bool {
    after.members().any(|(key, value)| value.touched() && !key.is("metadata"))
        || after.members().count() != before.members().count()
        || is_mirror(after)
        || is_mirror(before)
        || metadata::compares_with_old(after.get("metadata"), before.get("metadata"))
}

// Which tables apply to which kind and subresource.

fn violations<'a>(case: &'a Case<'a>, object: Json<'a>, old: Json<'a>, extent: Extent) -> Vec<Violation<'a>> {
    let mut check = Check::new(case, old, extent);
    let subresource = case.review.field("subResource").text();
    match (&*case.gvk.group, &*case.gvk.kind, &*subresource) {
        // These are questions or commands. Nothing is stored, and their metadata is not validated.
        ("authentication.k8s.io" | "authorization.k8s.io", ..) | ("", "Binding", _) => {}
        ("", "Pod", "status") => metadata::check(&mut check, object, &[metadata::LABELS, metadata::IDENTITY]),
        ("", "Pod", "ephemeralcontainers") => {
            metadata::check(&mut check, object, &[metadata::IDENTITY]);
            pod::check_ephemeral_containers(&mut check, object);
        }
        ("", "Pod", "resize") => pod::check_resize(&mut check, object.get("spec")),
        (group, kind, "") if !case.review.field("operation").is("CONNECT") => {
            metadata::check(&mut check, object, &[metadata::LABELS, metadata::RULES, metadata::IDENTITY]);
            match (group, kind) {
                ("", "Pod") => pod::check_pod(&mut check, object),
                ("", "ConfigMap" | "Secret") => check.run(config::RULES, object),
                ("", "Service") => {
                    for rules in [service::RULES, service::TYPE, service::UPDATE] {
                        check.run(rules, object.get("spec"));
                    }
                }
                ("", "PersistentVolumeClaim") => {
                    check.run(claim::RULES, object);
                    check.run(claim::UPDATE, object.get("spec"));
                }
                _ if case.is_built_in => workload::check(&mut check, object),
                _ => custom::check(&mut check, object, false),
            }
        }
        (_, _, "status") => custom::check(&mut check, object, true),
        _ => {}
    }
    check.finish()
}

// Tells a violation that the patch brought in from those that were there before it.

/// What makes two violations the same one: the rule, the keys that lead to it, and whether a later webhook can mend it.
/// A patch shifts list indices.
type ViolationKey = (&'static str, Vec<String>, bool);

/// The first violation that the patch brought in, and whether a later webhook can mend all that it did.
fn first_new<'a>(case: &'a Case<'a>, after: Json<'a>, old: Json<'a>) -> Option<(Violation<'a>, bool)> {
    let before = case.review.field("object");
    let stored = if old.exists() { violations(case, old, old, Extent::Everything) } else { Vec::new() };
    let given = violations(case, before, old, Extent::Everything);
    // With this many, some have gone uncounted.
    if stored.len().max(given.len()) >= MAX_VIOLATIONS {
        return None;
    }
    let requested = Requested::of(case);
    let can_be_completed =
        |violation: &Violation<'a>| requested.as_ref().is_some_and(|it| it.can_be_completed(violation));
    let key = |object, violation: &Violation<'a>| -> ViolationKey {
        (violation.rule.name, keys_to(object, violation), can_be_completed(violation))
    };
    // What the request already had is not the patch's doing.
    let mut excused: HashMap<ViolationKey, usize> = HashMap::new();
    given.iter().for_each(|violation| *excused.entry(key(before, violation)).or_default() += 1);

    let mut found = violations(case, after, old, Extent::Everything);
    // For an object that was stored under looser rules, the apiserver turns off a rule that it breaks.
    found.retain(|violation| stored.iter().all(|old| old.rule.name != violation.rule.name));
    // What no later webhook can mend comes first. Then, those that the patch left alone are the likeliest to have been
    // there before.
    found.sort_by_key(|violation| (can_be_completed(violation), violation.value.touched()));
    let first = found.into_iter().find(|violation| match excused.get_mut(&key(after, violation)) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    })?;
    let is_incomplete = can_be_completed(&first);
    Some((first, is_incomplete))
}

fn keys_to(object: Json<'_>, violation: &Violation<'_>) -> Vec<String> {
    let keys = object.steps_to(violation.value).into_iter().filter_map(|step| match step {
        Step::Key(key) => Some(key.into_owned()),
        Step::Index(_) => None,
    });
    let field = (!violation.field.is_empty()).then(|| violation.field.to_owned());
    keys.chain(field).collect()
}

// Tells the violations that a later webhook can mend by adding something. Validation comes after the last webhook.

type Names<'a> = Seen<Cow<'a, str>>;

/// What the pod had before the patch. If one of these is missing now, the patch took it away.
struct Requested<'a> {
    volumes: Names<'a>,
    claims: Names<'a>,
    containers: Names<'a>,
}

impl<'a> Requested<'a> {
    /// `None` where no patch may add to the pod's spec: in a stored Pod or Job, and in a subresource.
    pub fn of(case: &'a Case<'a>) -> Option<Self> {
        let is_fixed = !case.review.field("operation").is("CREATE") && matches!(&*case.gvk.kind, "Pod" | "Job");
        if is_fixed || !case.review.field("subResource").is_empty() {
            return None;
        }
        let object = case.review.field("object");
        let (spec, name) = (case.pod_in(object).get("spec"), |item: Json<'a>| item.get("name").text());
        let claim_templates = object.at(&["spec", "volumeClaimTemplates"]).items().map(|claim| claim.get("metadata"));
        Some(Self {
            volumes: spec.get("volumes").items().chain(claim_templates).map(name).collect(),
            claims: spec.get("resourceClaims").items().map(name).collect(),
            containers: all_containers(spec).map(name).collect(),
        })
    }

    pub fn can_be_completed(&self, violation: &Violation<'a>) -> bool {
        let names = match violation.rule.mended_by {
            Some(Addition::Volume) => &self.volumes,
            Some(Addition::Claim) => &self.claims,
            Some(Addition::Image) => &self.containers,
            None => return false,
        };
        let name = violation.value.get("name").text();
        is_dns_label(&name) && !names.contains(&name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_has_a_case() {
        let cases =
            concat!(include_str!("../../../tests/cases/rules.txt"), include_str!("../../../tests/cases/mirror.txt"));
        let tables = [
            claim::RULES,
            claim::UPDATE,
            config::RULES,
            container::RULES,
            container::EPHEMERAL,
            container::INIT,
            container::FROM,
            container::SOURCED,
            container::VARIABLE,
            metadata::IDENTITY,
            metadata::LABELS,
            metadata::RULES,
            mirror::RULES,
            pod::POD,
            pod::SPEC,
            pod::OWN_RESOURCE_RULES,
            container::LIVENESS_OR_STARTUP,
            container::PROBE,
            pod::CLAIM_RULES,
            container::RESOURCE_RULES,
            scheduling::RULES,
            security::ANNOTATIONS,
            security::CONTAINER,
            security::POD,
            service::RULES,
            service::TYPE,
            service::UPDATE,
            update::EPHEMERAL,
            update::POD,
            volume::RULES,
            workload::CRON_JOB,
            workload::JOB,
            workload::LONG_RUNNING,
            workload::TEMPLATE,
        ];
        let names = tables.into_iter().flatten().chain(custom::RULES).map(|rule| rule.name);
        let missing: Vec<_> = names.filter(|name| !cases.contains(&format!("\n[{name}] "))).collect();
        assert!(missing.is_empty(), "no case for {missing:?}");
    }
}
