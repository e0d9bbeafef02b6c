//! A label selector: in a workload, a rule, a Service, a NetworkPolicy or a webhook configuration.

use std::fmt;

use serde_json::Value;

use super::json::{Json, Scan};

/// With no requirement, it selects everything.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selector(Vec<Requirement>);

#[derive(Clone, Debug)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Selector {
    /// From `matchLabels` and `matchExpressions`.
    pub fn read(selector: Json<'_>) -> Self {
        let mut this = Self::of_labels(selector.get("matchLabels"));
        this.0.extend(selector.get("matchExpressions").items().map(|expression| Requirement {
            key: expression.get("key").text().into(),
            operator: expression.get("operator").text().into(),
            values: expression.get("values").items().map(|value| value.text().into()).collect(),
        }));
        this
    }

    /// From a plain map, as a Service has.
    pub fn of_labels(labels: Json<'_>) -> Self {
        let is = |(key, value): (Json<'_>, Json<'_>)| Requirement {
            key: key.text().into(),
            operator: "In".to_owned(),
            values: vec![value.text().into()],
        };
        Self(labels.members().map(is).collect())
    }

    /// `form` is [`Self::read`] or [`Self::of_labels`].
    pub fn from_value(value: &Value, form: fn(Json<'_>) -> Self) -> Self {
        Scan::TRUSTED.read(&value.to_string()).map(|tokens| form(Json(&tokens))).unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The labels that it demands outright.
    pub fn required(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|it| match &it.values[..] {
            [value] if it.operator == "In" => Some((&*it.key, &**value)),
            _ => None,
        })
    }

    /// `label` gives the value under a key.
    pub fn matches<T: AsRef<str>>(&self, label: impl Fn(&str) -> Option<T>) -> bool {
        self.0.iter().all(|requirement| requirement.holds(label(&requirement.key).as_ref().map(T::as_ref)))
    }

    /// `labels` is an object's map of them.
    pub fn selects(&self, labels: Json<'_>) -> bool {
        self.matches(|key| Some(labels.member(key)).filter(|value| value.exists()).map(Json::text))
    }

    /// For an object of which only some labels are known: `label` gives `None` for the others.
    pub fn decide<'l>(&self, label: impl Fn(&str) -> Option<Option<&'l str>>) -> Option<bool> {
        let mut answer = Some(true);
        for requirement in &self.0 {
            match label(&requirement.key) {
                Some(value) if !requirement.holds(value) => return Some(false),
                Some(_) => {}
                None => answer = None,
            }
        }
        answer
    }

    /// Whether there are labels that all of these select.
    pub fn can_all_match<'s>(selectors: impl Iterator<Item = &'s Self>) -> bool {
        let mut all: Vec<_> = selectors.flat_map(|selector| &selector.0).collect();
        all.sort_by_key(|requirement| &requirement.key);
        all.chunk_by(|a, b| a.key == b.key).all(|on_key| {
            let listed = on_key.iter().flat_map(|requirement| &requirement.values).map(|value| Some(value.as_str()));
            // No label can have a space, so that stands for any value that is not listed.
            [None, Some(" ")]
                .into_iter()
                .chain(listed)
                .any(|label| on_key.iter().all(|requirement| requirement.holds(label)))
        })
    }
}

/// As the `labelSelector` of a list.
impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |Requirement { key, operator, values }: &Requirement| match operator.as_str() {
            "Exists" => key.clone(),
            "DoesNotExist" => format!("!{key}"),
            _ => format!("{key} {} ({})", operator.to_lowercase(), values.join(",")),
        };
        out.write_str(&self.0.iter().map(term).collect::<Vec<_>>().join(","))
    }
}

impl Requirement {
    /// An operator that we do not know rules nothing out.
    fn holds(&self, label: Option<&str>) -> bool {
        let is_listed = label.is_some_and(|label| self.values.iter().any(|value| value == label));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => label.is_some(),
            "DoesNotExist" => label.is_none(),
            _ => true,
        }
    }
}
