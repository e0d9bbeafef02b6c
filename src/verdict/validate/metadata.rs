//! Metadata, for every kind that is stored.

use std::collections::HashMap;

use crate::verdict::json::{Json, Kind};
use crate::verdict::names::{is_label_value, is_qualified_name, *};
use crate::verdict::rule::{Check, Rule, Seen, rule};
use crate::verdict::selector::Selector;

const MAX_ANNOTATION_BYTES: usize = 256 * 1024;

/// Rules that hold in a pod template too.
pub(super) const LABELS: &[Rule] = &[
    rule("label-key", "a label key must be [prefix/]name, with a name of at most 63 characters", label_key),
    rule(
        "label-value",
        "a label value must be at most 63 letters, digits, -, _ or ., alphanumeric at both ends",
        label_value,
    )
    .hint("Shorten or hash the value, or put it in an annotation."),
    rule(
        "annotation-key",
        "an annotation key must be [prefix/]name, with a name of at most 63 characters",
        annotation_key,
    ),
    rule("annotations-size", "annotations may total 256 KiB at most", annotations_size),
];

const NAME: Rule = rule("name", "the object needs a name or generateName of the form that its kind takes", name);

/// Rules that hold on a Pod's subresources too.
pub(super) const IDENTITY: &[Rule] = &[
    rule("namespace", "the namespace must be the request's", namespace),
    rule("resource-version", "resourceVersion is the apiserver's to set", resource_version),
    rule("identity-immutable", "an update cannot change the name or the uid", identity_immutable).on_update(),
];

pub(super) const RULES: &[Rule] = &[
    NAME,
    rule("finalizer-name", "a finalizer must be a qualified name, such as example.com/cleanup", finalizer_name),
    rule("finalizer-conflict", "the finalizers orphan and foregroundDeletion exclude each other", finalizer_conflict),
    rule("finalizer-added", "no finalizer may be added to an object that is being deleted", finalizer_added)
        .hint("Add no finalizer once metadata.deletionTimestamp is set."),
    rule("owner-reference", "an owner reference needs an apiVersion, kind, name and uid", owner_reference),
    rule("owner-controller", "only one owner may be the controller", owner_controller),
    rule("deletion-immutable", "only a delete can set the fields of a deletion", deletion_immutable).on_update(),
];

pub(super) fn check<'a>(check: &mut Check<'a>, object: Json<'a>, tables: &[&'static [Rule]]) {
    let metadata = object.get("metadata");
    if metadata.kind() != Kind::Map {
        return check.flag(&NAME, object, "metadata");
    }
    tables.iter().for_each(|table| check.run(table, metadata));
}

/// Whether the patch changed metadata that an update may not change freely.
pub(super) fn compares_with_old(after: Json<'_>, before: Json<'_>) -> bool {
    ["name", "uid", "resourceVersion", "finalizers", "deletionTimestamp", "deletionGracePeriodSeconds"]
        .into_iter()
        .any(|field| after.get(field).touched() || after.has(field) != before.has(field))
        || [after, before]
            .into_iter()
            .flat_map(|metadata| metadata.get("annotations").members())
            .any(|(key, _)| key.raw().starts_with("container."))
}

/// A custom resource's labels, annotations and finalizers are not validated at all unless each value is a string.
fn strings<'a>(check: &Check<'a>, metadata: Json<'a>, field: &str) -> Json<'a> {
    let all = metadata.get(field);
    let mut values = all.items().chain(all.members().map(|(_, value)| value));
    if check.case.is_built_in || values.all(|value| value.kind() == Kind::String) { all } else { Json::ABSENT }
}

fn label_key<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    for (key, value) in check.each_member(strings(check, metadata, "labels")) {
        check.require(is_qualified_name(&key.text()), value, "");
    }
}

fn label_value<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    for (_, value) in check.each_member(strings(check, metadata, "labels")) {
        check.require(is_label_value(&value.text()), value, "");
    }
}

fn annotation_key<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    for (key, value) in check.each_member(strings(check, metadata, "annotations")) {
        check.require(is_annotation_key(&key.text()), value, "");
    }
}

fn annotations_size<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let annotations = strings(check, metadata, "annotations");
    let total = |size: fn(Json<'_>) -> usize| annotations.members().map(|(key, value)| size(key) + size(value)).sum();
    // Resolving escapes only ever shortens a string, so the first sum usually settles it.
    let fits = MAX_ANNOTATION_BYTES >= total(|text| text.raw().len())
        || MAX_ANNOTATION_BYTES >= total(|text| text.text().len());
    check.require(fits, metadata, "annotations");
}

fn name<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let valid: fn(&str) -> bool = match (&*check.case.gvk.group, check.kind()) {
        ("", "Service" | "Namespace") | ("apps", "StatefulSet") => is_dns_label,
        ("batch", "CronJob") if !check.is_update() => |name| name.len() <= 52 && is_dns_subdomain(name),
        ("", "Pod" | "ConfigMap" | "Secret" | "ServiceAccount" | "PersistentVolumeClaim" | "Node")
        | ("", "ReplicationController" | "PodTemplate")
        | ("apps" | "batch", _) => is_dns_subdomain,
        _ if !check.case.is_built_in => is_dns_subdomain,
        _ => is_path_segment,
    };
    let prefix = metadata.get("generateName").text();
    match &*metadata.get("name").text() {
        "" if !prefix.is_empty() => {
            // The apiserver keeps 58 bytes of the prefix, and adds five letters or digits.
            let generated = format!("{}xxxxx", prefix.get(..58).unwrap_or(&prefix));
            check.require(valid(&generated), metadata, "generateName");
        }
        name => check.require(!name.is_empty() && valid(name), metadata, "name"),
    }
}

/// An absent namespace is filled in, and one on a cluster-scoped object is cleared.
fn namespace<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let requested = check.case.review.field("namespace").text();
    if !requested.is_empty() && check.kind() != "Namespace" {
        check.optional_text(metadata, "namespace", |namespace| namespace == requested);
    }
}

fn finalizer_name<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    // Custom resources and the newer built-in groups do without a domain.
    let needs_domain = matches!(
        (&*check.case.gvk.group, check.kind()),
        ("", "Pod" | "ConfigMap" | "Secret" | "Service") | ("apps" | "batch", _)
    );
    for finalizer in check.each(strings(check, metadata, "finalizers")) {
        let name = finalizer.text();
        let standard = name.contains('/') || matches!(&*name, "kubernetes" | "orphan" | "foregroundDeletion");
        check.require(is_qualified_name(&name) && (standard || !needs_domain), finalizer, "");
    }
}

fn finalizer_conflict<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let finalizers = strings(check, metadata, "finalizers");
    let has = |name| finalizers.items().any(|finalizer| finalizer.is(name));
    check.require(!(has("orphan") && has("foregroundDeletion")), metadata, "finalizers");
}

fn finalizer_added<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let old = check.old.get("metadata");
    if old.has("deletionTimestamp") {
        let known: Seen<_> = old.get("finalizers").items().map(Json::text).collect();
        for finalizer in strings(check, metadata, "finalizers").items() {
            check.require(known.contains(&finalizer.text()), finalizer, "");
        }
    }
}

fn owners<'a>(metadata: Json<'a>) -> Json<'a> {
    let owners = metadata.get("ownerReferences");
    if owners.items().all(|owner| owner.kind() == Kind::Map) { owners } else { Json::ABSENT }
}

fn owner_reference<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    for owner in check.each(owners(metadata)) {
        check.text(owner, "apiVersion", |text| {
            text.matches('/').count() < 2 && !text.is_empty() && !text.ends_with('/')
        });
        for field in ["kind", "name", "uid"] {
            check.present(owner, field);
        }
    }
}

/// The apiserver drops an owner that repeats another exactly.
fn owner_controller<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let mut controllers = owners(metadata).items().filter(|owner| owner.get("controller").is_true());
    let Some(first) = controllers.next() else { return };
    for other in controllers {
        let same = ["uid", "name", "kind", "apiVersion"]
            .iter()
            .all(|field| other.get(field).text() == first.get(field).text());
        check.require(same, other, "controller");
    }
}

/// Storage refuses a version on a new object, and takes another than the stored one for a conflict.
fn resource_version<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let version =
        |metadata: Json<'_>| metadata.get("resourceVersion").text().parse::<u64>().ok().filter(|&version| version > 0);
    let holds = match (version(metadata), check.old.get("metadata")) {
        (None, old) => {
            let is_unset = matches!(metadata.get("resourceVersion").text().trim_start_matches('0'), "");
            version(old).is_none() || (is_unset && check.case.is_built_in)
        }
        (new, old) if old.exists() => new == version(old),
        _ => check.is_update() || check.case.review.field("dryRun").is_true(),
    };
    check.require(holds, metadata, "resourceVersion");
}

/// The apiserver puts back a uid that is missing.
fn identity_immutable<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let old = check.old.get("metadata");
    if old.exists() {
        check.text(metadata, "name", |name| old.get("name").is(name));
        check.optional_text(metadata, "uid", |uid| old.get("uid").is(uid));
    }
}

/// Once a deletion has begun, the apiserver overrides its timestamp, and puts back a grace period that is missing.
fn deletion_immutable<'a>(check: &mut Check<'a>, metadata: Json<'a>) {
    let old = check.old.get("metadata");
    if old.exists() && check.case.is_built_in {
        check.require(
            old.has("deletionTimestamp") || !metadata.has("deletionTimestamp"),
            metadata,
            "deletionTimestamp",
        );
        let grace = |metadata: Json<'_>| metadata.get("deletionGracePeriodSeconds").int();
        check.require(
            grace(metadata).is_none() || grace(metadata) == grace(old),
            metadata,
            "deletionGracePeriodSeconds",
        );
    }
}

// Label maps and selectors, wherever they appear.

pub(super) fn labels<'a>(check: &mut Check<'a>, labels: Json<'a>) {
    for (key, value) in check.each_member(labels) {
        check.require(is_qualified_name(&key.text()) && is_label_value(&value.text()), value, "");
    }
}

/// The values in expressions are left alone: whether they must be label values depends on the place and the version.
pub(super) fn label_selector<'a>(check: &mut Check<'a>, selector: Json<'a>) {
    labels(check, selector.get("matchLabels"));
    for expression in check.each(selector.get("matchExpressions")) {
        check.one_of(expression, "operator", &["In", "NotIn", "Exists", "DoesNotExist"]);
        requirement(check, expression);
    }
}

/// The key of an expression, and the number of values that its operator takes.
pub(super) fn requirement<'a>(check: &mut Check<'a>, expression: Json<'a>) {
    check.text(expression, "key", is_qualified_name);
    let values = expression.get("values").items().count();
    let fits = match &*expression.get("operator").text() {
        "In" | "NotIn" => values > 0,
        "Exists" | "DoesNotExist" => values == 0,
        "Gt" | "Lt" => values == 1,
        _ => true,
    };
    check.require(fits, expression, "values");
}

pub(super) fn has_labels(wanted: Json<'_>, labels: Json<'_>) -> bool {
    matches(&Selector::of_labels(wanted), labels)
}

pub(super) fn selects(selector: Json<'_>, labels: Json<'_>) -> bool {
    matches(&Selector::read(selector), labels)
}

fn matches(selector: &Selector, labels: Json<'_>) -> bool {
    let labels: HashMap<_, _> = labels.members().map(|(key, value)| (key.text(), value.text())).collect();
    selector.matches(|key| labels.get(key))
}
