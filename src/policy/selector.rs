//! A rule's `objectSelector`, which is read more strictly than a manifest's.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::verdict::Selector;
use crate::verdict::json::Json;
use crate::verdict::names::{is_label_value, is_qualified_name};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a map with matchLabels or matchExpressions")]
struct Written {
    #[serde(default)]
    match_labels: BTreeMap<String, String>,
    #[serde(default)]
    match_expressions: Vec<Requirement>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a map with key, operator and values")]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

pub(super) fn parse(value: &Value) -> Result<Selector, String> {
    // serde would read a list as a struct's fields in order, and an empty one as a selector of everything.
    let is_map = value.is_object()
        && value.get("matchExpressions").and_then(Value::as_array).into_iter().flatten().all(Value::is_object);
    let map = is_map.then_some(value).ok_or("must be a map with matchLabels or matchExpressions")?;
    let written = Written::deserialize(map).map_err(|error| error.to_string())?;
    let labels = written.match_labels.into_iter();
    let labels = labels.map(|(key, value)| Requirement { key, operator: Operator::In, values: vec![value] });
    labels.chain(written.match_expressions).try_for_each(Requirement::check)?;
    Ok(Selector::from_value(map, Selector::read))
}

/// An object with no metadata, such as the options of a CONNECT, cannot have labels and never matches.
pub(super) fn matches(selector: &Selector, object: Json<'_>) -> bool {
    object.has("metadata") && selector.selects(object.at(&["metadata", "labels"]))
}

impl Requirement {
    fn check(self) -> Result<(), String> {
        let Self { key, operator, values } = &self;
        if !is_qualified_name(key) {
            return Err(format!("{key:?} is not a label key"));
        }
        if let Some(value) = values.iter().find(|value| !is_label_value(value)) {
            return Err(format!("{value:?} is not a label value"));
        }
        match (operator, values.is_empty()) {
            (Operator::In | Operator::NotIn, true) => Err(format!("operator {operator:?} needs values")),
            (Operator::Exists | Operator::DoesNotExist, false) => Err(format!("operator {operator:?} takes no values")),
            _ => Ok(()),
        }
    }
}
