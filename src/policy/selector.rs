//! A label selector in a rule.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::verdict::json::Json;
use crate::verdict::names::{is_label_value, is_qualified_name};

#[derive(Debug)]
pub(super) struct Selector(Vec<Requirement>);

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

impl Selector {
    pub fn parse(value: &Value) -> Result<Self, String> {
        // serde would read a list as a struct's fields in order, and an empty one as a selector of everything.
        let map = Some(value)
            .filter(|value| value.is_object())
            .ok_or("must be a map with matchLabels or matchExpressions")?;
        let written = Written::deserialize(map).map_err(|error| error.to_string())?;
        let labels = written.match_labels.into_iter();
        let labels = labels.map(|(key, value)| Requirement { key, operator: Operator::In, values: vec![value] });
        labels.chain(written.match_expressions).map(Requirement::checked).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// An object with no metadata, such as the options of a CONNECT, cannot have labels and never matches.
    pub fn matches(&self, object: Json<'_>) -> bool {
        let labels = object.at(&["metadata", "labels"]);
        object.has("metadata") && self.0.iter().all(|requirement| requirement.holds(labels))
    }
}

impl Requirement {
    fn checked(self) -> Result<Self, String> {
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
            _ => Ok(self),
        }
    }

    fn holds(&self, labels: Json<'_>) -> bool {
        let label = labels.member(&self.key);
        let listed = label.exists() && self.values.iter().any(|value| label.text() == *value);
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => label.exists(),
            Operator::DoesNotExist => !label.exists(),
        }
    }
}
