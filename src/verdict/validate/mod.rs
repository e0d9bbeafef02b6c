//! Whether the apiserver's validation would refuse the patched object, for a reason that the patch brought in.
//!
//! To add a rule, write one function, name it in its file's table, and give it a case in `tests/cases/rules.txt`.
//! It must hold on every Kubernetes from 1.29 on, or run only where the review shows that the cluster has it.

mod blame;
mod claim;
mod config;
mod container;
mod custom;
mod difference;
mod env;
mod incomplete;
mod kinds;
mod meaning;
mod metadata;
mod mirror;
mod plugins;
mod pod;
mod pod_resources;
mod probe;
mod resource_claims;
mod resources;
mod scheduling;
mod security;
mod selector;
mod service;
mod update;
mod volume;
mod workload;

use super::case::Case;
use super::fault::Located;
use super::json::{Json, ScanError};
use super::mirror::is_mirror;
use super::rule::Extent;
pub(super) use difference::{Comparison, differences};
use kinds::violations;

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
    let Some((violation, is_incomplete)) = blame::first_new(case, after, Json(&old)) else {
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
            env::FROM,
            env::SOURCED,
            env::VARIABLE,
            metadata::IDENTITY,
            metadata::LABELS,
            metadata::RULES,
            mirror::RULES,
            pod::POD,
            pod::SPEC,
            pod_resources::RULES,
            probe::LIVENESS_OR_STARTUP,
            probe::PROBE,
            resource_claims::RULES,
            resources::RULES,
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
