//! ConfigMaps and Secrets.

use crate::verdict::envelope::bytes;
use crate::verdict::json::Json;
use crate::verdict::names::is_config_key;
use crate::verdict::rule::{Check, Rule, Seen, rule};

const MAX_BYTES: usize = 1024 * 1024;

pub(super) const RULES: &[Rule] = &[
    rule("data-key", "a key must be letters, digits, -, _ or ., and not start with ..", data_key),
    rule("data-key-repeated", "a key may not be in both data and binaryData", data_key_repeated),
    rule("data-size", "the data may total 1 MiB at most", data_size),
    rule("data-immutable", "an immutable object's data, and a Secret's type, cannot be updated", immutable).on_update(),
];

/// The field that holds text, and the one that holds base64.
fn fields(check: &Check<'_>) -> [&'static str; 2] {
    if check.kind() == "Secret" { ["stringData", "data"] } else { ["data", "binaryData"] }
}

fn data_key<'a>(check: &mut Check<'a>, object: Json<'a>) {
    for field in fields(check) {
        for (key, value) in check.each_member(object.get(field)) {
            check.require(is_config_key(&key.text()), value, "");
        }
    }
}

fn data_key_repeated<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let (text, binary) = (object.get("data"), object.get("binaryData"));
    if check.kind() == "ConfigMap" && binary.exists() && (check.covers(text) || check.covers(binary)) {
        let keys: Seen<_> = text.members().map(|(key, _)| key.text()).collect();
        for (key, value) in binary.members() {
            check.require(!keys.contains(&key.text()), value, "");
        }
    }
}

fn data_size<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let [text, binary] = fields(check).map(|field| object.get(field));
    // stringData overwrites keys of data, so the two do not add up.
    let binary = if check.kind() == "Secret" && text.exists() { Json::ABSENT } else { binary };
    let written: usize = text.0.iter().chain(binary.0).map(|token| token.text.len()).sum();
    if (check.covers(text) || check.covers(binary)) && written > MAX_BYTES {
        let text = text.members().map(|(_, value)| value.text().len());
        let binary = binary.members().map(|(_, value)| bytes(value).map_or(0, |bytes| bytes.len()));
        check.require(text.chain(binary).sum::<usize>() <= MAX_BYTES, object, "data");
    }
}

fn immutable<'a>(check: &mut Check<'a>, object: Json<'a>) {
    let old = check.old;
    if old.exists() && check.kind() == "Secret" {
        let ty = |secret: Json<'a>| Some(secret.get("type").text()).filter(|ty| !ty.is_empty() && ty != "Opaque");
        check.require(ty(object) == ty(old), object, "type");
    }
    if old.get("immutable").is_true() && !object.has("stringData") {
        check.require(object.get("immutable").is_true(), object, "immutable");
        let [text, binary] = fields(check);
        let entries = |object: Json<'a>| {
            let text =
                object.get(text).members().map(|(key, value)| (key.text(), Some(value.text().as_bytes().to_vec())));
            let binary = object.get(binary).members().map(|(key, value)| (key.text(), bytes(value)));
            text.chain(binary).collect::<std::collections::BTreeMap<_, _>>()
        };
        check.require(entries(object) == entries(old), object, "data");
    }
}
