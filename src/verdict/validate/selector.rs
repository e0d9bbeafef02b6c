//! Label maps and selectors, wherever they appear.

use std::collections::HashMap;

use crate::verdict::json::Json;
use crate::verdict::names::{is_label_value, is_qualified_name};
use crate::verdict::rule::Check;
use crate::verdict::selector::Selector;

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
