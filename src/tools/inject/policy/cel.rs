//! A MutatingAdmissionPolicy, and the pieces of CEL that it is made of.
//!
//! Whatever comes from a manifest enters an expression through [`literal`], and so stays data.

use std::fmt::Write;

use regex_lite::{Captures, Regex};
use serde_json::{Value, json};

use crate::tools::inject::plan::labelled;
use crate::tools::inject::record::ANNOTATION;
use crate::tools::manifest::value::{put, set};
use crate::tools::manifest::{ANNOTATIONS, PortRef, handler_port_pointers};
use crate::verdict::hook_rules::NAME_LABEL;

/// The first minor version of Kubernetes with MutatingAdmissionPolicy in beta, and the first with it in `v1`.
pub(super) const BETA: u32 = 34;
pub(super) const STABLE: u32 = 36;

pub(super) struct Policy {
    pub name: String,
    pub namespace: String,
    pub scope: Scope,
    /// Names and expressions.
    pub variables: Vec<(String, String)>,
    /// Each gives a JSON patch, and sees the object as the one before it left it.
    pub mutations: Vec<String>,
    /// The text of its annotation.
    pub record: Option<String>,
}

pub(super) enum Scope {
    /// New pods with these labels.
    Pods(Value),
    /// Every write to the Service of this name.
    Service(String),
    /// Every write to a NetworkPolicy.
    NetworkPolicies,
}

/// With no version given, this is the stable one.
pub(crate) fn api_version(kube_minor: Option<u32>) -> &'static str {
    match kube_minor {
        Some(..STABLE) => "admissionregistration.k8s.io/v1beta1",
        _ => "admissionregistration.k8s.io/v1",
    }
}

impl Policy {
    pub fn objects(&self, api_version: &str) -> [Value; 2] {
        let (group, resource, operations): (_, _, &[&str]) = match self.scope {
            Scope::Pods(_) => ("", "pods", &["CREATE"]),
            Scope::Service(_) => ("", "services", &["CREATE", "UPDATE"]),
            Scope::NetworkPolicies => ("networking.k8s.io", "networkpolicies", &["CREATE", "UPDATE"]),
        };
        // A list with a default left out would differ from the stored one, and so count as drift on every apply.
        let mut rule = json!({
            "apiGroups": [group],
            "apiVersions": ["v1"],
            "scope": "Namespaced",
            "operations": operations,
            "resources": [resource],
        });
        let mut matching = json!({"namespaceSelector": {"matchLabels": {NAME_LABEL: self.namespace}}});
        match &self.scope {
            Scope::Pods(labels) => set(&mut matching, "objectSelector", json!({"matchLabels": labels})),
            Scope::Service(name) => set(&mut rule, "resourceNames", json!([name])),
            Scope::NetworkPolicies => {}
        }
        set(&mut matching, "resourceRules", json!([rule]));
        // A final line break has YAML show an expression as a block of lines.
        let block = |text: &String| if text.contains('\n') { format!("{text}\n") } else { text.clone() };
        let variable = |(name, text): &(String, String)| json!({"name": name, "expression": block(text)});
        let mutation = |text| json!({"patchType": "JSONPatch", "jsonPatch": {"expression": block(text)}});
        let spec = json!({
            "failurePolicy": "Ignore",
            "reinvocationPolicy": "Never",
            "matchConstraints": matching,
            "variables": Value::from_iter(self.variables.iter().map(variable)),
            "mutations": Value::from_iter(self.mutations.iter().map(mutation)),
        });
        let object = |kind, spec| labelled([api_version, kind, "", &self.name], json!({"spec": spec}));
        let mut policy = object("MutatingAdmissionPolicy", spec);
        put(&mut policy, ANNOTATIONS, self.record.as_ref().map(|record| json!({ANNOTATION: record})));
        [policy, object("MutatingAdmissionPolicyBinding", json!({"policyName": self.name}))]
    }
}

/// A JSON value as a CEL literal, on one line.
pub(super) fn literal(value: impl Into<Value>) -> String {
    write(&value.into(), 0)
}

/// The same, with a line for each item down to `levels` deep.
pub(super) fn write(value: &Value, levels: usize) -> String {
    // The items of a CEL list or map must have one type.
    let inner = |item: &Value, is_all_text: bool| {
        let text = write(item, levels.saturating_sub(1));
        if is_all_text { text } else { format!("dyn({text})") }
    };
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::String(text) => return string(text),
        Value::Array(list) => {
            let is_all_text = list.iter().all(Value::is_string);
            ('[', list.iter().map(|item| inner(item, is_all_text)).collect(), ']')
        }
        Value::Object(map) => {
            let is_all_text = map.values().all(Value::is_string);
            ('{', map.iter().map(|(key, item)| format!("{}: {}", string(key), inner(item, is_all_text))).collect(), '}')
        }
        other => return other.to_string(),
    };
    if levels == 0 || items.len() < 2 {
        return format!("{open}{}{close}", items.join(", "));
    }
    format!("{open}\n{}\n{close}", indent(&items.join(",\n")))
}

/// The values that an expression of ours appends to the list at this pointer. This undoes [`write`].
pub(super) fn appended(expression: &str, list: &str) -> Option<Vec<Value>> {
    let (token, escape) =
        (Regex::new(r#""(?:[^"\\]|\\.)*"|dyn\(|\)"#).ok()?, Regex::new(r"\\\\|\\U([0-9a-f]{8})").ok()?);
    let unescape = |found: &Captures<'_>| {
        let letter = found.get(1).and_then(|code| char::from_u32(u32::from_str_radix(code.as_str(), 16).ok()?));
        letter
            .map_or(r"\\".to_owned(), |letter| Value::from(letter.to_string()).to_string().trim_matches('"').to_owned())
    };
    let as_json = |found: &Captures<'_>| {
        let string = found.get(0).map(|it| it.as_str()).filter(|it| it.starts_with('"'));
        string.map(|it| escape.replace_all(it, unescape).into_owned()).unwrap_or_default()
    };
    let value = |rest| serde_json::Deserializer::from_str(&token.replace_all(rest, as_json)).into_iter().next()?.ok();
    expression.split(&format!(r#"path: "{list}/-", value: "#)).skip(1).map(value).collect()
}

fn string(text: &str) -> String {
    let mut quoted = String::from('"');
    for letter in text.chars() {
        let _ = match letter {
            '"' | '\\' => write!(quoted, "\\{letter}"),
            ' '..='~' => write!(quoted, "{letter}"),
            _ => write!(quoted, "\\U{:08x}", u32::from(letter)),
        };
    }
    quoted + "\""
}

fn indent(text: &str) -> String {
    text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

/// The arguments of this function and of those below are expressions.
pub(super) fn add(path: &str, value: &str) -> String {
    format!(r#"JSONPatch{{op: "add", path: {path}, value: {value}}}"#)
}

pub(super) fn replace(path: &str, value: &str) -> String {
    format!(r#"JSONPatch{{op: "replace", path: {path}, value: {value}}}"#)
}

pub(super) fn remove(path: &str) -> String {
    format!(r#"JSONPatch{{op: "remove", path: {path}}}"#)
}

/// The operations of these lists in turn, if the condition holds.
pub(super) fn when(condition: &str, lists: &[String]) -> String {
    match lists {
        [only] if !only.contains('\n') => format!("({condition} ? {only} : [])"),
        _ => format!("({condition} ?\n{}\n: [])", indent(&lists.join(" +\n"))),
    }
}

pub(super) fn all(conditions: &[String]) -> String {
    conditions.join(" &&\n")
}

/// Adds an empty list or map to the object, if it has nothing at this pointer. The pointer is ours, and has no escapes.
pub(super) fn create_if_absent(pointer: &str, empty: &str) -> String {
    let absent = format!("!object{}.hasValue()", pointer.replace('/', ".?"));
    when(&absent, &[format!("[{}]", add(&literal(pointer), empty))])
}

/// Sets a label or an annotation. `map` is `labels` or `annotations`.
pub(super) fn set_metadata(map: &str, key: &str, value: &str) -> [String; 2] {
    let operation = add(&literal(metadata_pointer(map, key)), &literal(value));
    [create_if_absent(&format!("/metadata/{map}"), "{}"), format!("[{operation}]")]
}

pub(super) fn metadata_pointer(map: &str, key: &str) -> String {
    crate::verdict::pointer::child(&format!("/metadata/{map}"), key)
}

/// An annotation of the object, which is empty if it has none.
pub(super) fn annotation(key: &str) -> String {
    format!(r#"object.metadata.?annotations[?{}].orValue("")"#, literal(key))
}

pub(super) const ALL: &str = "variables.containers";

/// The variables through which a policy finds containers and ports by name. Each item of `containers` has:
///
/// - `name`, `spec`, and `path`, its JSON pointer;
/// - `ports`, `env`, and `words`, which are its command and then its arguments;
/// - `texts`, which are those words and the values of its variables;
/// - `portUses`, the port that each probe and lifecycle hook refers to, by pointer.
pub(super) fn container_variables() -> Vec<(String, String)> {
    let locate = |field: &str| {
        let item = format!(r#"{{"path": dyn("/spec/{field}/" + string(i)), "spec": dyn(c)}}"#);
        format!("object.spec.?{field}.orValue([]).transformList(i, c, {item})")
    };
    let uses: Vec<_> =
        handler_port_pointers().map(|at| format!(r#"    ?"{at}": c.spec{}"#, at.replace('/', ".?"))).collect();
    let containers = format!(
        r#"variables.located.map(c, {{
  "name": c.spec.name,
  "spec": c.spec,
  "path": c.path,
  "ports": dyn(c.spec.?ports.orValue([])),
  "env": dyn(c.spec.?env.orValue([])),
  "words": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([])),
  "texts": dyn(c.spec.?command.orValue([]) + c.spec.?args.orValue([]) + c.spec.?env.orValue([]).map(e, e.?value.orValue(""))),
  "portUses": dyn({{
{}
  }})
}})"#,
        uses.join(",\n")
    );
    let located = format!("{} +\n{}", locate("containers"), locate("initContainers"));
    vec![("located".to_owned(), located), ("containers".to_owned(), containers)]
}

/// Whether the port `p` of a container is the one that `port` refers to.
pub(super) fn is_port(port: PortRef<'_>) -> String {
    match port {
        PortRef::Name(name) => format!(r#"p.?name.orValue("") == {}"#, literal(name)),
        PortRef::Number(number) => format!(r#"p.containerPort == {number} && p.protocol == "TCP""#),
    }
}

/// Whether any container has a port `p` for which the condition holds.
pub(super) fn any_port(condition: &str) -> String {
    format!("{ALL}.exists(c, c.ports.exists(p, {condition}))")
}

/// The pointer to a field of a container's port `i`.
pub(super) fn port_field(container: &str, field: &str) -> String {
    format!(r#"{container}.path + "/ports/" + string(i) + "/{field}""#)
}

/// Gives a port another name or number, in whichever probes and hooks the container has by then.
pub(super) fn change_port(container: &str, from: PortRef<'_>, to: PortRef<'_>) -> [String; 2] {
    let field = if to.name().is_some() { "name" } else { "containerPort" };
    let (in_ports, in_uses) = (port_field(container, field), format!("{container}.path + at"));
    let [in_ports, in_uses] = [in_ports, in_uses].map(|path| replace(&path, &literal(to)));
    [
        format!("{container}.ports.transformList(i, p, {},\n  {in_ports})", is_port(from)),
        format!("{container}.portUses.transformList(at, port, port == {},\n  {in_uses})", literal(from)),
    ]
}
