//! One volume.

use super::container;
use crate::verdict::json::Json;
use crate::verdict::names::{has_no_backsteps, is_descending_path, is_dns_label};
use crate::verdict::quantity::Quantity;
use crate::verdict::rule::{Check, Rule, Seen, rule};
use crate::verdict::types::Table;

const MODES: std::ops::RangeInclusive<i64> = 0..=0o777;

pub(super) const RULES: &[Rule] = &[
    rule("volume-name", "a volume's name must be a DNS label", |check, volume| {
        check.text(volume, "name", is_dns_label)
    }),
    rule("volume-source", "a volume may have only one source", one_source)
        .hint("Replace the whole volume: one with no source has been given an emptyDir by now."),
    rule("volume-reference", "this volume source needs the field that says what to mount", reference),
    rule("host-path", "a hostPath needs a path without .., and a known type", host_path),
    rule("empty-dir-size", "sizeLimit may not be negative", |check, volume| {
        let limit = volume.at(&["emptyDir", "sizeLimit"]);
        check.require(Quantity::from_json(limit).and_then(Quantity::nanos).is_none_or(|size| size >= 0), limit, "");
    }),
    rule("file-mode", "a file mode must be 0 to 0777, which is 511 in JSON", file_mode)
        .hint("JSON has no octal numbers: write 0644 as 420."),
    rule("volume-item", "an item needs its key or field, and a relative path without ..", item),
    rule("projection", "a projection takes one named source, and paths that no other has", projection).on_repeat(),
    rule("token-projection", "a token needs a path, and must last 10 minutes to 2^32 seconds", token),
    rule("ephemeral-claim", "an ephemeral volume needs a claim template with access modes and storage", ephemeral),
];

/// A source that 1.29 lacks may be dropped, and so does not count.
fn one_source<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    let sources = volume.members().filter(|(key, value)| !value.is_null() && !key.is("name"));
    if sources.clone().count() > 1 {
        let fields = Table::embedded().struct_named("Volume").map_or(&[][..], |volume| &volume.fields);
        let known = sources.filter(|(key, _)| fields.iter().any(|field| !field.recent && key.is(&field.name)));
        check.require(known.count() <= 1, volume, "");
    }
}

fn reference<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    check.present(volume.get("configMap"), "name");
    check.present(volume.get("secret"), "secretName");
    check.present(volume.get("persistentVolumeClaim"), "claimName");
    check.text(volume.get("csi"), "driver", |driver| (1..=63).contains(&driver.len()));
    check.present(volume.at(&["csi", "nodePublishSecretRef"]), "name");
    check.present(volume.get("nfs"), "server");
    check.text(volume.get("nfs"), "path", |path| path.starts_with('/'));
}

fn host_path<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    let source = volume.get("hostPath");
    check.text(source, "path", |path| !path.is_empty() && has_no_backsteps(path));
    let types = ["", "DirectoryOrCreate", "Directory", "FileOrCreate", "File", "Socket", "CharDevice", "BlockDevice"];
    check.one_of(source, "type", &types);
}

fn projections(volume: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    volume.at(&["projected", "sources"]).items()
}

/// The items of the volume's sources of these sorts, projected or not.
fn items<'a>(volume: Json<'a>, sorts: &'static [&str]) -> impl Iterator<Item = Json<'a>> {
    let holders = std::iter::once(volume).chain(projections(volume));
    holders.flat_map(move |holder| sorts.iter().flat_map(move |sort| holder.at(&[sort, "items"]).items()))
}

const ALL_SORTS: &[&str] = &["configMap", "secret", "downwardAPI"];

fn file_mode<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    for source in ALL_SORTS.iter().chain(&["projected"]) {
        check.within(volume.get(source), "defaultMode", MODES);
    }
    items(volume, ALL_SORTS).for_each(|item| check.within(item, "mode", MODES));
}

fn is_file_path(path: &str) -> bool {
    !path.is_empty() && is_descending_path(path) && !path.starts_with("..")
}

fn item<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    items(volume, ALL_SORTS).for_each(|item| check.text(item, "path", is_file_path));
    items(volume, &["configMap", "secret"]).for_each(|item| check.present(item, "key"));
    for item in items(volume, &["downwardAPI"]) {
        check.exactly_one(item, &["fieldRef", "resourceFieldRef"], &["path", "mode"]);
        container::field_ref(check, item.get("fieldRef"), &["metadata.labels", "metadata.annotations"]);
        container::resource_field_ref(check, item.get("resourceFieldRef"));
        check.present(item.get("resourceFieldRef"), "containerName");
    }
}

fn projection<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    let mut paths = Seen::default();
    for source in projections(volume) {
        let count = ALL_SORTS.iter().chain(&["serviceAccountToken"]).filter(|sort| source.has(sort)).count();
        check.require(count <= 1, source, "");
        check.present(source.get("configMap"), "name");
        check.present(source.get("secret"), "name");
        for item in ALL_SORTS.iter().flat_map(|sort| source.at(&[sort, "items"]).items()) {
            check.require(paths.insert(item.get("path").text()), item, "path");
        }
    }
}

fn token<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    for token in projections(volume).map(|source| source.get("serviceAccountToken")) {
        check.present(token, "path");
        check.within(token, "expirationSeconds", 600..=1 << 32);
    }
}

fn ephemeral<'a>(check: &mut Check<'a>, volume: Json<'a>) {
    let source = volume.get("ephemeral");
    let spec = source.at(&["volumeClaimTemplate", "spec"]);
    let storage = Quantity::from_json(spec.at(&["resources", "requests", "storage"])).and_then(Quantity::nanos);
    check.require(
        !spec.get("accessModes").is_empty() && storage.is_none_or(|size| size > 0),
        source,
        "volumeClaimTemplate",
    );
}
