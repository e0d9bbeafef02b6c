//! Whether the apiserver's validation would refuse the patched object, for a reason that the patch brought in.
//!
//! To add a rule, write one function, name it in its file's table, and give it a case in `tests/cases/rules.txt`.
//! It must hold on every Kubernetes from 1.29 on.

mod blame;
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

use super::json::{Json, ScanError};
use super::{Case, Fault, Located, Reason};
use check::{Check, Extent, Finding, Rule, rule};

/// The first violation that the patch is to blame for.
pub(super) fn check<'a>(case: &'a Case<'a>, after: Json<'a>) -> Result<Option<Located<'a>>, ScanError> {
    // Most patches touch nothing that is compared with the old object, and that object can be large.
    let compares = case.review.field("oldObject").exists() && compares_with_old(after, case.review.field("object"));
    let old = if compares { Some(case.review.scan_old_object()?) } else { None };
    if findings(case, after, old.as_deref().map_or(Json::ABSENT, Json), Extent::Touched).is_empty() {
        return Ok(None);
    }
    let old = old.map_or_else(|| case.review.scan_old_object(), Ok)?;
    Ok(blame::first_new(case, after, Json(&old)).map(|Finding { rule, value, field }| {
        let fault = Fault::new(Reason::PatchInvalid, rule.name, rule.problem).hint(rule.hint);
        Located { fault: fault.into(), value: after.own(value), field }
    }))
}

fn compares_with_old(after: Json<'_>, before: Json<'_>) -> bool {
    after.members().any(|(key, value)| value.touched() && !key.is("metadata"))
        || after.members().count() != before.members().count()
        || metadata::compares_with_old(after.get("metadata"), before.get("metadata"))
}

/// Runs the tables that apply to this kind and subresource.
fn findings<'a>(case: &'a Case<'a>, object: Json<'a>, old: Json<'a>, extent: Extent) -> Vec<Finding<'a>> {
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
