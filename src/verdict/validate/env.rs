//! A container's environment, and the downward API that it shares with volumes.

use crate::verdict::json::Json;
use crate::verdict::names::{is_annotation_key, is_config_key, is_dns_subdomain, is_env_name, is_qualified_name};
use crate::verdict::rule::{Check, Rule, rule};

const SOURCES: &[&str] = &["fieldRef", "resourceFieldRef", "configMapKeyRef", "secretKeyRef"];

pub(super) const VARIABLE: &[Rule] =
    &[rule("env-name", "a variable needs a name of printable ASCII, without =", |check, variable| {
        check.text(variable, "name", is_env_name)
    })];

/// Rules that are run on a variable that has a `valueFrom`.
pub(super) const SOURCED: &[Rule] = &[
    rule("env-source", "a variable takes a value, or a valueFrom with exactly one source", env_source),
    rule("env-field-ref", "this is not a field or a resource that a variable can refer to", env_field_ref),
    rule("env-key-ref", "a key reference needs the name of an object, and a valid key", env_key_ref),
];

pub(super) const FROM: &[Rule] = &[rule(
    "env-from",
    "envFrom needs either a configMapRef or a secretRef with a valid name, and a valid prefix",
    env_from,
)];

pub(super) fn check<'a>(check: &mut Check<'a>, container: Json<'a>) {
    for variable in check.each(container.get("env")) {
        check.run(VARIABLE, variable);
        if variable.has("valueFrom") {
            check.run(SOURCED, variable);
        }
    }
    check.each(container.get("envFrom")).for_each(|source| check.run(FROM, source));
}

fn env_source<'a>(check: &mut Check<'a>, variable: Json<'a>) {
    let from = variable.get("valueFrom");
    check.exactly_one(from, SOURCES, &[]);
    check.require(
        variable.get("value").is_empty() || !SOURCES.iter().any(|source| from.has(source)),
        variable,
        "valueFrom",
    );
}

fn env_field_ref<'a>(check: &mut Check<'a>, variable: Json<'a>) {
    const FIELDS: &[&str] = &[
        "spec.nodeName",
        "spec.host",
        "spec.serviceAccountName",
        "status.hostIP",
        "status.hostIPs",
        "status.podIP",
        "status.podIPs",
    ];
    field_ref(check, variable.at(&["valueFrom", "fieldRef"]), FIELDS);
    resource_field_ref(check, variable.at(&["valueFrom", "resourceFieldRef"]));
}

/// `extra` lists the fields beyond those that both variables and volumes can use.
pub(super) fn field_ref<'a>(check: &mut Check<'a>, reference: Json<'a>, extra: &[&str]) {
    check.one_of(reference, "apiVersion", &["", "v1"]);
    check.text(reference, "fieldPath", |path| match path.strip_suffix("']").and_then(|path| path.split_once("['")) {
        Some(("metadata.labels", key)) => is_qualified_name(key),
        Some(("metadata.annotations", key)) => is_annotation_key(key),
        _ => matches!(path, "metadata.name" | "metadata.namespace" | "metadata.uid") || extra.contains(&path),
    });
}

/// Resources are still being added here, so only the form, as in `limits.cpu`, is held to.
pub(super) fn resource_field_ref<'a>(check: &mut Check<'a>, reference: Json<'a>) {
    check.text(reference, "resource", |resource| resource.contains('.'));
}

fn env_key_ref<'a>(check: &mut Check<'a>, variable: Json<'a>) {
    for reference in ["configMapKeyRef", "secretKeyRef"].map(|source| variable.at(&["valueFrom", source])) {
        check.text(reference, "name", is_dns_subdomain);
        check.text(reference, "key", is_config_key);
    }
}

fn env_from<'a>(check: &mut Check<'a>, source: Json<'a>) {
    check.exactly_one(source, &["configMapRef", "secretRef"], &["prefix"]);
    check.optional_text(source, "prefix", is_env_name);
    for reference in [source.get("configMapRef"), source.get("secretRef")] {
        // The apiserver checks this name as if it were a prefix, and so lets a last dash pass.
        check.text(reference, "name", |name| is_dns_subdomain(name) || (name.len() > 1 && name.ends_with('-')));
    }
}
