//! `FAILOPEN_RULES`: a policy per request.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use regex_lite::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::duration;
use super::table::{Codes, Errors, Policy};
use crate::policy::yaml;
use crate::verdict::json::Json;
use crate::verdict::names::{is_dns_label, is_dns_subdomain, is_label_value, is_qualified_name};
use crate::verdict::review::{Reach, Review};
use crate::verdict::schema::canonical;
use crate::verdict::{Checks, Selector};

const FIELDS: &str = "policy, errorCodes, errorMessages, timeoutMargin, checks, mark, until, paths, operations, apiGroups, resources, namespaces, objectSelector and finalizerRemoval";

#[derive(Debug, Default)]
pub(crate) struct Rules {
    rules: Vec<Arc<PolicyRule>>,
    /// The rules as they were given.
    pub written: Vec<Value>,
}

#[derive(Debug)]
pub(super) struct PolicyRule {
    pub policy: Policy,
    pub error_codes: Option<Codes>,
    pub error_messages: Option<Regex>,
    pub margin: Option<Duration>,
    pub checks: Option<Checks>,
    pub mark: bool,
    until: Option<Timestamp>,
    conditions: Vec<Condition>,
}

#[derive(Debug)]
enum Condition {
    Paths(Vec<String>),
    Operations(Vec<String>),
    ApiGroups(Vec<String>),
    Resources(Vec<String>),
    Namespaces(Vec<String>),
    ObjectSelector(Selector),
    FinalizerRemoval(bool),
}

impl Rules {
    /// Returns every mistake, each with the index and the field of its rule.
    pub fn parse(text: &str) -> Result<Self, Vec<String>> {
        let documents = yaml::read_yaml(text).map_err(|error| vec![format!("line {}: {}", error.line, error.cause)])?;
        let mut documents = documents.into_iter().filter(|document| !document.value.is_null());
        let written = match (documents.next(), documents.next()) {
            (None, _) => Vec::new(),
            (Some(yaml::Document { repeated_key: Some(key), .. }), _) => {
                return Err(vec![format!("a rule has {key:?} twice")]);
            }
            (Some(yaml::Document { value: Value::Array(rules), .. }), None) => rules,
            _ => return Err(vec!["must be one YAML or JSON list of rules".to_owned()]),
        };
        let (mut rules, mut errors) = (Vec::new(), Vec::new());
        for (index, rule) in written.iter().enumerate() {
            let mut report =
                |field: &str, error: &str| errors.push(format!("rule {index}: {}: {error}", field.escape_debug()));
            rules.extend(PolicyRule::parse(rule, &mut report).map(Arc::new));
        }
        if errors.is_empty() { Ok(Self { rules, written }) } else { Err(errors) }
    }

    /// How much of a review these rules look at.
    pub fn reach(&self) -> Reach {
        let reads_objects =
            |condition| matches!(condition, &Condition::ObjectSelector(_) | &Condition::FinalizerRemoval(_));
        let mut conditions = self.rules.iter().flat_map(|rule| &rule.conditions);
        if conditions.any(reads_objects) { Reach::BothObjects } else { Reach::Attributes }
    }

    pub(super) fn first_match(&self, path: &str, review: &Review<'_>) -> Option<(usize, &Arc<PolicyRule>)> {
        let matches =
            |rule: &PolicyRule| rule.conditions.iter().all(|condition| condition.holds(path, review, rule.policy));
        self.for_path(path).find(|(_, rule)| matches(rule))
    }

    /// The rules that a request on this path could match, with their indices.
    pub(super) fn for_path(&self, path: &str) -> impl Iterator<Item = (usize, &Arc<PolicyRule>)> {
        let rules_out =
            move |condition: &Condition| matches!(condition, Condition::Paths(paths) if !has_path(paths, path));
        self.rules.iter().enumerate().filter(move |(_, rule)| {
            !rule.conditions.iter().any(rules_out) && rule.until.is_none_or(|until| Timestamp::now() <= until)
        })
    }

    pub(super) fn may_admit(&self) -> bool {
        self.rules.iter().any(|rule| rule.checks == Some(Checks::Admit))
    }

    /// The first rule that can give a request on this path the policy Ignore.
    pub fn may_ignore(&self, path: &str) -> Option<usize> {
        let decisive = self
            .for_path(path)
            .find(|(_, rule)| rule.policy == Policy::Ignore || (rule.names_only_paths() && rule.until.is_none()));
        decisive.filter(|(_, rule)| rule.policy == Policy::Ignore).map(|(index, _)| index)
    }
}

impl PolicyRule {
    pub fn names_only_paths(&self) -> bool {
        self.conditions.iter().all(|condition| matches!(condition, Condition::Paths(_)))
    }

    fn parse(rule: &Value, report: &mut dyn FnMut(&str, &str)) -> Option<Self> {
        let (error_codes, error_messages, margin, checks, mark, until, conditions) = Default::default();
        let mut this =
            Self { policy: Policy::Inherit, error_codes, error_messages, margin, checks, mark, until, conditions };
        if rule.get("policy").is_none() {
            report("policy", "a rule must be a map with a policy: Ignore, Inherit, Repair or Fail");
        }
        for (field, value) in rule.as_object()? {
            let parsed = match field.as_str() {
                "policy" => Policy::parse(&scalar(value)).map(|parsed| this.policy = parsed),
                "errorCodes" => Codes::parse(&scalar(value)).map(|parsed| this.error_codes = Some(parsed)),
                "errorMessages" => {
                    let text = value.as_str().ok_or_else(|| "must be one regular expression".to_owned());
                    text.and_then(Errors::parse_messages).map(|parsed| this.error_messages = Some(parsed))
                }
                "timeoutMargin" => duration::parse(&scalar(value)).map(|parsed| this.margin = Some(parsed)),
                "checks" => Checks::parse(&scalar(value)).map(|parsed| this.checks = Some(parsed)),
                "mark" if value == true && rule.get("paths").is_none() => {
                    Err("needs paths, since only a mutating hook may patch".to_owned())
                }
                "mark" => {
                    value.as_bool().map(|mark| this.mark = mark).ok_or_else(|| "must be true or false".to_owned())
                }
                "until" => scalar(value)
                    .parse()
                    .map(|time| this.until = Some(time))
                    .map_err(|_| "must be a time such as 2030-01-31T08:00:00Z".to_owned()),
                _ => Condition::parse(field, value).map(|parsed| this.conditions.push(parsed)),
            };
            parsed.unwrap_or_else(|error| report(field, &error));
        }
        Some(this)
    }
}

/// `errorCodes` may be written as `"500,503"`, `500` or `[500, 503]`.
fn scalar(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(scalar).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

impl Condition {
    fn parse(field: &str, value: &Value) -> Result<Self, String> {
        let list = |expected: &str, spell: fn(&str) -> String, valid: fn(&str) -> bool| {
            let items = value.as_array().filter(|items| !items.is_empty()).ok_or("must be a list that is not empty")?;
            let item = |item: &Value| {
                let text = item.as_str().map(|text| spell(text.trim())).filter(|text| valid(text));
                text.ok_or_else(|| format!("{item} is not {expected}"))
            };
            items.iter().map(item).collect::<Result<Vec<_>, String>>()
        };
        match field {
            "paths" => list("a path, exact or ending in /*", str::to_owned, |path| {
                path.starts_with('/') && !path.strip_suffix("/*").unwrap_or(path).contains(['*', '?'])
            })
            .map(Self::Paths),
            "operations" => list("CREATE, UPDATE, DELETE, CONNECT or *", str::to_uppercase, |operation| {
                matches!(operation, "CREATE" | "UPDATE" | "DELETE" | "CONNECT" | "*")
            })
            .map(Self::Operations),
            "apiGroups" => {
                list("an API group", str::to_lowercase, |group| matches!(group, "" | "*") || is_dns_subdomain(group))
                    .map(Self::ApiGroups)
            }
            "resources" => list("a resource or resource/subresource", str::to_lowercase, |resource| {
                resource.splitn(2, '/').all(|part| part == "*" || is_dns_label(part))
            })
            .map(Self::Resources),
            "namespaces" => list("a namespace's name", str::to_lowercase, is_dns_label).map(Self::Namespaces),
            "objectSelector" => parse(value).map(Self::ObjectSelector),
            "finalizerRemoval" => {
                value.as_bool().map(Self::FinalizerRemoval).ok_or_else(|| "must be true or false".to_owned())
            }
            _ => Err(format!("unknown field; a rule takes {FIELDS}")),
        }
    }

    fn holds(&self, path: &str, review: &Review<'_>, policy: Policy) -> bool {
        let fits = |pattern: &str, value: Json<'_>| pattern == "*" || value.text() == pattern;
        match self {
            Self::Paths(paths) => has_path(paths, path),
            Self::Operations(operations) => {
                operations.iter().any(|operation| fits(operation, review.field("operation")))
            }
            Self::ApiGroups(groups) => groups.iter().any(|group| fits(group, review.field("resource").get("group"))),
            Self::Resources(resources) => resources.iter().any(|resource| {
                let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                fits(resource, review.field("resource").get("resource"))
                    && fits(subresource, review.field("subResource"))
            }),
            Self::Namespaces(namespaces) => namespaces.iter().any(|namespace| review.field("namespace").is(namespace)),
            Self::ObjectSelector(selector) => {
                let objects = ["object", "oldObject"].map(|field| review.field(field));
                let mut objects = objects.into_iter().filter(|object| object.exists()).peekable();
                match policy {
                    // Adding or removing a label must not buy an allow.
                    Policy::Ignore => objects.peek().is_some() && objects.all(|object| matches(selector, object)),
                    _ => selector.is_empty() || objects.any(|object| matches(selector, object)),
                }
            }
            Self::FinalizerRemoval(wanted) => only_removes_finalizers(review) == *wanted,
        }
    }
}

fn has_path(patterns: &[String], path: &str) -> bool {
    patterns.iter().any(|pattern| pattern.strip_suffix('*').map_or(pattern == path, |prefix| path.starts_with(prefix)))
}

fn only_removes_finalizers(review: &Review<'_>) -> bool {
    let (new, old) = (review.field("object"), review.field("oldObject"));
    if !review.field("operation").is("UPDATE") || !old.get("metadata").has("deletionTimestamp") {
        return false;
    }
    let [kept, had] =
        [new, old].map(|object| object.at(&["metadata", "finalizers"]).items().map(Json::text).collect::<HashSet<_>>());
    let rest = |map: Json<'_>, aside: &[&str]| -> BTreeMap<_, _> {
        let members = map.members().filter(|(key, _)| !aside.iter().any(|name| key.is(name)));
        members.map(|(key, value)| (canonical(key), canonical(value))).collect()
    };
    let aside = ["finalizers", "managedFields"];
    kept.len() < had.len()
        && kept.is_subset(&had)
        && rest(new.get("metadata"), &aside) == rest(old.get("metadata"), &aside)
        && rest(new, &["metadata"]) == rest(old, &["metadata"])
}

// A rule's `objectSelector`, which is read more strictly than a manifest's.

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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn matches(rule: &str, request: Value) -> bool {
        let rules = Rules::parse(&format!("[{rule}]")).unwrap();
        let text = json!({"request": request}).to_string();
        rules.first_match("/hooks/pods", &Review::read(&text, rules.reach()).unwrap()).is_some()
    }

    #[test]
    fn resources_match_as_in_a_webhook_configuration() {
        let table = [
            ("pods", true, false),
            ("*", true, false),
            ("*/*", true, true),
            ("pods/*", true, true),
            ("*/exec", false, true),
            ("nodes/*", false, false),
        ];
        for (pattern, plain, exec) in table {
            let rule = format!("{{resources: ['{pattern}'], policy: Ignore}}");
            let request = |subresource| json!({"resource": {"resource": "pods"}, "subResource": subresource});
            assert_eq!((matches(&rule, request("")), matches(&rule, request("exec"))), (plain, exec), "{pattern}");
        }
    }

    #[test]
    fn every_given_field_must_match() {
        let rule = "{paths: [/hooks/*], operations: [create], apiGroups: [''], namespaces: [shop], policy: ignore}";
        assert!(matches(rule, json!({"operation": "CREATE", "namespace": "shop"})));
        assert!(!matches(rule, json!({"operation": "CREATE"})));
        assert!(!matches(rule, json!({"operation": "UPDATE", "namespace": "shop"})));
        assert!(!matches(rule, json!({"operation": "CREATE", "namespace": "shop", "resource": {"group": "apps"}})));
        assert!(!matches("{paths: [/hooks, /hooks/pods/*], policy: Ignore}", json!({})));
    }

    #[test]
    fn removing_a_label_buys_no_allow() {
        let rule = |policy| {
            format!("{{objectSelector: {{matchExpressions: [{{key: k, operator: DoesNotExist}}]}}, policy: {policy}}}")
        };
        let (plain, labelled) = (json!({"metadata": {}}), json!({"metadata": {"labels": {"k": "v"}}}));
        assert!(matches(&rule("Ignore"), json!({"object": plain, "oldObject": null})));
        assert!(!matches(&rule("Ignore"), json!({"object": plain, "oldObject": labelled})));
        assert!(matches(&rule("Fail"), json!({"object": plain, "oldObject": labelled})));
        assert!(!matches(&rule("Ignore"), json!({"object": {"kind": "PodExecOptions"}})));
        assert!(!matches(&rule("Ignore"), json!({})));
    }

    #[test]
    fn finalizer_removal_changes_nothing_else() {
        let object = |finalizers: &[&str], size: u8| {
            let metadata = json!({"deletionTimestamp": "t", "finalizers": finalizers, "managedFields": finalizers});
            json!({"metadata": metadata, "spec": {"size": size}})
        };
        let check = |new: Value| {
            let request = json!({"operation": "UPDATE", "object": new, "oldObject": object(&["a", "b"], 1)});
            matches("{finalizerRemoval: true, policy: Ignore}", request)
        };
        assert!(check(object(&["b"], 1)));
        assert!(!check(object(&["b"], 2)) && !check(object(&["c"], 1)) && !check(object(&["a", "b"], 1)));
    }

    #[test]
    fn each_mistake_names_its_rule_and_field() {
        let errors = Rules::parse("[{policy: Ignore}, {path: [/x], policy: Open}, {paths: [], objectSelector: []}]")
            .unwrap_err();
        let starts =
            ["rule 1: path:", "rule 1: policy:", "rule 2: policy:", "rule 2: paths:", "rule 2: objectSelector:"];
        assert!(
            errors.len() == starts.len() && errors.iter().zip(starts).all(|(error, start)| error.starts_with(start)),
            "{errors:?}"
        );
        assert!(Rules::parse("[{paths: [/a], paths: [/b], policy: Ignore}]").is_err());
    }
}
