//! Whether the apiserver's validation would refuse the patched object, for a reason that the patch brought in.
//!
//! To add a rule, write one function, name it in its file's table, and give it a case in `tests/cases/rules.txt`.
//! It must hold on every Kubernetes from 1.29 on.

mod check;
mod config;
mod container;
mod custom;
mod defaults;
mod difference;
mod env;
mod metadata;
mod pod;
mod probe;
mod resources;
mod scheduling;
mod security;
mod selector;
mod service;
mod update;
mod volume;
mod workload;

use std::collections::HashMap;

use super::json::{Json, ScanError, Step};
use super::{Case, Fault, Located, Reason};
use check::{Check, Finding, MAX_FINDINGS, Rule, rule};

/// The first violation that the patch is to blame for.
pub(super) fn check<'a>(case: &'a Case<'a>, after: Json<'a>) -> Result<Option<Located<'a>>, ScanError> {
    // Most patches touch nothing that is compared with the old object, and that object can be large.
    let compares = after.members().any(|(key, value)| value.touched() && !key.is("metadata"))
        || metadata::compares_with_old(after.get("metadata"), case.review.field("object").get("metadata"))
        || after.members().count() != case.review.field("object").members().count();
    let mut old = if compares { case.review.scan_old_object()? } else { Vec::new() };
    if findings(case, after, Json(&old), false).is_empty() {
        return Ok(None);
    }
    if !compares {
        old = case.review.scan_old_object()?;
    }
    let old = Json(&old);

    // What the request already had is not the patch's doing, and what is already stored is often let through.
    let mut excused: HashMap<_, usize> = HashMap::new();
    for object in [case.review.field("object"), old].into_iter().filter(|object| object.exists()) {
        let found = findings(case, object, old, true);
        if found.len() >= MAX_FINDINGS {
            return Ok(None);
        }
        let mut counts: HashMap<_, usize> = HashMap::new();
        found.iter().for_each(|finding| *counts.entry(identity(object, finding)).or_default() += 1);
        for (key, count) in counts {
            excused.entry(key).and_modify(|most| *most = count.max(*most)).or_insert(count);
        }
    }
    let mut found = findings(case, after, old, true);
    found.sort_by_key(|finding| finding.value.touched());
    let blamed = found.into_iter().find(|finding| match excused.get_mut(&identity(after, finding)) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    });
    // The finding borrows from the old object as well, so look its value up again in the patched one alone.
    Ok(blamed.map(|finding| {
        let start = after.0.iter().position(|token| std::ptr::eq(token, finding.value.0.as_ptr())).unwrap_or(0);
        let value = Json(after.0.get(start..start + finding.value.0.len()).unwrap_or_default());
        let fault = Fault::new(Reason::PatchInvalid, finding.rule.name, finding.rule.problem).hint(finding.rule.hint);
        Located { fault: fault.into(), value, field: finding.field }
    }))
}

/// Runs the tables that apply to this kind and subresource: on `everything`, or on what the patch touched.
fn findings<'a>(case: &'a Case<'a>, object: Json<'a>, old: Json<'a>, everything: bool) -> Vec<Finding<'a>> {
    let mut check = Check::new(case, old, everything);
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
                ("", "Service") => check.run(service::RULES, object.get("spec")),
                _ if case.is_built_in => workload::check(&mut check, object),
                _ => custom::check(&mut check, object, false),
            }
        }
        (_, _, "status") => custom::check(&mut check, object, true),
        _ => {}
    }
    check.finish()
}

/// What makes two findings the same one. List indices are left out, since a patch shifts them.
fn identity(object: Json<'_>, finding: &Finding<'_>) -> (&'static str, Vec<String>) {
    let keys = object.steps_to(finding.value).into_iter().filter_map(|step| match step {
        Step::Key(key) => Some(key.into_owned()),
        Step::Index(_) => None,
    });
    let field = (!finding.field.is_empty()).then(|| finding.field.to_owned());
    (finding.rule.name, keys.chain(field).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_has_a_case() {
        let cases = include_str!("../../../tests/cases/rules.txt");
        let tables = [
            config::RULES,
            container::RULES,
            container::EPHEMERAL,
            container::INIT,
            env::FROM,
            env::SOURCED,
            env::VARIABLE,
            metadata::IDENTITY,
            metadata::LABELS,
            metadata::RULES,
            pod::POD,
            pod::SPEC,
            probe::LIVENESS_OR_STARTUP,
            probe::PROBE,
            resources::RULES,
            scheduling::RULES,
            security::ANNOTATIONS,
            security::CONTAINER,
            security::POD,
            service::RULES,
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
